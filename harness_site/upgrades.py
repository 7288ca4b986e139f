"""Restart a server or worker when Harness is reinstalled while it runs, so that it does not mix old and new code.

Edits in a checkout cause no restart: they may be unfinished, or made by an agent.
"""

import asyncio
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from harness_site.config import CHECKOUT

logger = logging.getLogger(__name__)

PACKAGES = ("harness_site", "conversations", "runs", "recipes", "mcp_gateway")
WATCH_SECONDS = 0.5
INSTALL_SECONDS = 120


def _record() -> Path | None:
    """The installer's list of Harness's files. It is removed first and written last."""
    pattern = "django_agent_harness-*.dist-info/RECORD"
    return next((path for folder in sys.path for path in Path(folder).glob(pattern)), None)


def _modified_at(path: Path | None) -> int | None:
    with suppress(OSError):
        return path.stat().st_mtime_ns if path else None
    return None


_RECORD = _record()
_INSTALLED_AT = _modified_at(_RECORD)
VERSION = _RECORD.parent.stem.partition("-")[2] if _RECORD else "unknown"
"""From the folder's name, since loading `importlib.metadata` would slow the bridge's start."""


def code_files() -> list[Path]:
    sources = [path for package in PACKAGES for path in (CHECKOUT / package).rglob("*.py")]
    return [_RECORD, *sources] if _RECORD else sources


async def wait_for_installer() -> None:
    """Returns once an installer has begun to replace or remove Harness."""
    while _modified_at(_RECORD) == _INSTALLED_AT:  # noqa: ASYNC110
        await asyncio.sleep(WATCH_SECONDS)
    logger.info("Harness is being reinstalled. This process will restart with the new code.")


def restart() -> None:
    """Replace this process, once the installer is done. Returns if Harness was only removed."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)  # The event loop's handlers cannot run any more.
    deadline = time.monotonic() + INSTALL_SECONDS
    while time.monotonic() < deadline:
        is_installed = _record()
        time.sleep(WATCH_SECONDS)  # Some installers write a few files after the record.
        if is_installed:
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
