"""`notify.send`, `clipboard.*` and `perception.*`: the desktop of the user who runs Harness."""

import io
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from typing import Any, NamedTuple

import msgspec

from harness_site.errors import Unavailable
from harness_site.text import clean, shorten
from mcp_gateway.capabilities.base import NoArgs, capability, threads_of
from runs.notify import desktop
from runs.toolkit import images, truncate
from runs.toolkit.tool import Args, Call, Result, Tier

TIMEOUT_SECONDS = 4


class Clipboard(NamedTuple):
    variable: str
    """The environment variable that is set where these programs work."""
    write: tuple[str, ...]
    read: tuple[str, ...]
    error_when_empty: str = "\0"


_CLIPBOARDS = (
    Clipboard("HOME", ("pbcopy",), ("pbpaste",)),
    Clipboard("WAYLAND_DISPLAY", ("wl-copy",), ("wl-paste", "--no-newline", "--type", "text"), "Nothing is copied"),
    Clipboard("DISPLAY", ("xclip", "-selection", "clipboard"), ("xclip", "-selection", "clipboard", "-o"), "target"),
    Clipboard("DISPLAY", ("xsel", "--clipboard", "--input"), ("xsel", "--clipboard", "--output")),
)
_MAC_WINDOWS = """
ObjC.import("Cocoa");
const size = $.NSScreen.mainScreen.frame.size;
const listed = $.CGWindowListCopyWindowInfo($.kCGWindowListOptionOnScreenOnly, 0);
const windows = ObjC.deepUnwrap(ObjC.castRefToObject(listed)).filter(w => w.kCGWindowLayer === 0).map((w, n) => {
  const {X: x, Y: y, Width: width, Height: height} = w.kCGWindowBounds;
  return {title: w.kCGWindowName || "", app: w.kCGWindowOwnerName, x, y, width, height, focused: n === 0};
});
JSON.stringify({screen: {width: size.width, height: size.height}, windows});
"""


class NotifyArgs(Args):
    title: str
    body: str = ""


class TextArgs(Args):
    text: str


@capability("notify.send", Tier.SAFE, tags=("alert", "remind"))
async def notify(call: Call, args: NotifyArgs, app: str) -> dict[str, Any]:
    """Show the user a desktop notification."""
    await desktop.show(args.title, args.body)
    return {"sent": True}


@capability("clipboard.write", Tier.CAUTION)
async def clipboard_write(call: Call, args: TextArgs, app: str) -> dict[str, Any]:
    """Copy text to the user's clipboard."""
    await threads_of(app, "desktop").run(lambda: _run(_clipboard().write, args.text))
    return {"copied": True}


@capability("clipboard.read", Tier.SENSITIVE, read_only=True, tags=("paste",))
async def clipboard_read(call: Call, args: NoArgs, app: str) -> str:
    """Get the text that the user last copied to the clipboard."""

    def work() -> str:
        clipboard = _clipboard()
        return _run(clipboard.read, ignored_error=clipboard.error_when_empty)

    return await threads_of(app, "desktop").run(work)


@capability("perception.screenshot", Tier.SENSITIVE, read_only=True, tags=("capture", "picture", "display"))
async def screenshot(call: Call, args: NoArgs, app: str) -> Result:
    """Take a screenshot: an image of the user's whole screen."""
    return await threads_of(app, "desktop").run(_screenshot)


@capability("perception.observe", Tier.SENSITIVE, read_only=True, tags=("desktop", "applications"))
async def observe(call: Call, args: NoArgs, app: str) -> Any:
    """See which windows are open on the user's screen: their titles, programs and positions, and which is focused."""
    _require_display()
    if sys.platform == "darwin":
        return msgspec.json.decode(
            await threads_of(app, "desktop").run(_run, ("osascript", "-l", "JavaScript", "-e", _MAC_WINDOWS))
        )
    return await threads_of(app, "desktop").run(_x11_windows)


def _no_display(problem: str) -> Unavailable:
    return Unavailable(f"{problem} Start Harness from a desktop session.", code="no_display")


def _require_display() -> None:
    if not (sys.platform == "darwin" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")):
        raise _no_display("There is no display here: neither DISPLAY nor WAYLAND_DISPLAY is set.")


def _clipboard() -> Clipboard:
    _require_display()
    for clipboard in _CLIPBOARDS:
        if os.environ.get(clipboard.variable) and shutil.which(clipboard.write[0]):
            return clipboard
    raise Unavailable("The clipboard needs xclip, xsel or wl-clipboard. Install one.", code="no_clipboard")


def _run(command: tuple[str, ...], text: str = "", *, ignored_error: str = "\0") -> str:
    # Files and not pipes: a program that copies keeps running to serve the text, and would hold a pipe open.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        try:
            done = subprocess.run(
                command,
                input=text.encode(),
                stdout=output,
                stderr=errors,
                env=desktop.environment() | {"LC_CTYPE": "UTF-8" if sys.platform == "darwin" else "C.UTF-8"},
                timeout=TIMEOUT_SECONDS,
                start_new_session=True,
            )
        except subprocess.TimeoutExpired:
            raise Unavailable(f"{command[0]} gave no answer within {TIMEOUT_SECONDS} s.") from None
        output.seek(0)
        errors.seek(0)
        if done.returncode and ignored_error not in (problem := truncate.decode(errors.read(500)).strip()):
            raise Unavailable(f"{command[0]} failed: {problem}")
        return truncate.decode(output.read())


def _screenshot() -> Result:
    from PIL import ImageGrab

    _require_display()
    try:
        image = ImageGrab.grab()
    except (OSError, subprocess.SubprocessError) as error:
        raise _no_display(f"The screen cannot be captured: {error}.") from None
    image.save(png := io.BytesIO(), "PNG", compress_level=3)
    _, block = images.image_block(png.getvalue())
    return Result({"width": image.width, "height": image.height, "mimeType": block["mimeType"]}, blocks=(block,))


def _x11_windows() -> dict[str, Any]:
    from Xlib import X, display, error

    try:
        connection = display.Display()
    except error.DisplayError as problem:
        raise _no_display(f"Listing windows needs an X11 display: {shorten(str(problem), 200)}.") from None

    def value(window: Any, name: str) -> Any:
        found = window.get_full_property(connection.get_atom(name), X.AnyPropertyType)
        return found.value if found else b""

    with closing(connection):
        screen = connection.screen()
        root, windows = screen.root, []
        managed = [connection.create_resource_object("window", id) for id in value(root, "_NET_CLIENT_LIST_STACKING")]
        for window in reversed(managed or root.query_tree().children):
            with suppress(error.XError):  # The window has just been closed.
                title = value(window, "_NET_WM_NAME") or value(window, "WM_NAME")
                if title and window.get_attributes().map_state == X.IsViewable:
                    size, corner = window.get_geometry(), root.translate_coords(window, 0, 0)
                    names = {"title": truncate.decode(bytes(title)), "app": clean((window.get_wm_class() or [""])[-1])}
                    place = {"x": corner.x, "y": corner.y, "width": size.width, "height": size.height}
                    windows.append(names | place | {"focused": window.id in list(value(root, "_NET_ACTIVE_WINDOW"))})
    return {"screen": {"width": screen.width_in_pixels, "height": screen.height_in_pixels}, "windows": windows}
