"""Desktop notifications, where there is a desktop."""

import asyncio
import html
import os
import shutil
import subprocess
import sys

from harness_site.config import desktop_address
from harness_site.errors import Unavailable
from harness_site.text import shorten
from harness_site.writable import trusted_path

_APPLESCRIPT = "on run {t, b}\ndisplay notification b with title t\nend run"


def environment() -> dict[str, str]:
    """What a program needs to find the desktop, and no secret."""
    own = {name: os.environ[name] for name in ("HOME", "LANG") if name in os.environ}
    return desktop_address() | own | {"PATH": trusted_path()}


def _command(title: str, body: str) -> list[str] | None:
    """The text is passed as arguments, so that it is never read as a script, an option or markup."""
    if sys.platform == "darwin":
        return ["osascript", "-e", _APPLESCRIPT, "--", title, body]
    if desktop_address() and shutil.which("notify-send", path=trusted_path()):
        return ["notify-send", "--app-name=Harness", "--", title, html.escape(body, quote=False).replace("\\", "\\\\")]
    return None


def exists() -> bool:
    return bool(_command("", ""))


async def show(title: str, body: str) -> None:
    await asyncio.to_thread(show_blocking, title, body)


def show_blocking(title: str, body: str) -> None:
    if not (command := _command(shorten(title, 100), shorten(body, 400))):
        raise Unavailable("There is no desktop to notify here. On Linux it takes a desktop session and notify-send.")
    try:
        subprocess.run(command, env=environment(), stdin=subprocess.DEVNULL, capture_output=True, timeout=5, check=True)
    except subprocess.SubprocessError as error:
        reason = (getattr(error, "stderr", None) or b"no answer").decode(errors="replace").strip()
        raise Unavailable(f"The desktop did not take the notification: {reason}") from None
