"""Desktop notifications, where there is a desktop."""

import asyncio
import html
import logging
import os
import shutil
import subprocess
import sys
import threading

from harness_site.config import desktop_address
from harness_site.errors import Unavailable
from harness_site.text import shorten
from harness_site.writable import trusted_path

logger = logging.getLogger(__name__)

_showing = threading.BoundedSemaphore(16)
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
    await asyncio.to_thread(_show_blocking, title, body)


def show_soon(title: str, body: str) -> None:
    """Returns at once, on any thread. It is dropped if too many others are still being shown."""

    def work() -> None:
        try:
            _show_blocking(title, body)
        except Unavailable as error:
            logger.debug("%s", error)
        finally:
            _showing.release()

    if _showing.acquire(blocking=False):
        threading.Thread(target=work, name="notify", daemon=False).start()  # A command waits for it before it exits.


def _show_blocking(title: str, body: str) -> None:
    if not (command := _command(shorten(title, 100), shorten(body, 400))):
        raise Unavailable("There is no desktop to notify here. On Linux this needs a desktop session and notify-send.")
    try:
        subprocess.run(command, env=environment(), stdin=subprocess.DEVNULL, capture_output=True, timeout=5, check=True)
    except subprocess.SubprocessError as error:
        reason = (getattr(error, "stderr", None) or b"no answer").decode(errors="replace").strip()
        raise Unavailable(f"The desktop did not accept the notification: {reason}") from None
