"""SQLite does not wait for the disk at each commit, so a power cut can lose the last ones. PostgreSQL does wait."""

import asyncio
import os
from contextlib import suppress

from django.conf import settings

from harness_site.db import IS_SQLITE


async def commits_sync() -> None:
    """Return once every commit so far is on the disk. Other writers continue meanwhile."""
    if IS_SQLITE:
        await asyncio.to_thread(_log_sync)


def _log_sync() -> None:
    database = os.path.realpath(str(settings.DATABASES["default"]["NAME"]))
    # Closing a file drops the process's locks on it, but SQLite holds none on its log.
    with suppress(FileNotFoundError), open(f"{database}-wal", "rb", 0) as log:
        os.fsync(log.fileno())
