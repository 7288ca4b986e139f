"""Whether this process can store new work now."""

import asyncio
import functools
import tempfile
import time
from pathlib import Path

from django.db import connection

from harness_site.config import config
from harness_site.db import IS_SQLITE, OUTAGE, db, query

PROBE_BYTES = 256 * 1024
DATABASE_SECONDS = 2


async def storage_problem() -> str:
    """Empty if there is no problem. The result is cached for one second, since these requests need no key."""
    return await asyncio.shield(_check_once(asyncio.get_running_loop(), int(time.monotonic())))


@functools.lru_cache(1)
def _check_once(loop: asyncio.AbstractEventLoop, _second: int) -> asyncio.Task[str]:
    return loop.create_task(_check())


async def _check() -> str:
    try:
        for folder in {config.home, Path(connection.settings_dict["NAME"]).parent if IS_SQLITE else config.home}:
            await asyncio.to_thread(_write_in, folder)
    except OSError as error:
        return f"Harness cannot write to its disk: {error.strerror}."
    try:
        if not IS_SQLITE:
            # A standby server refuses this.
            await asyncio.wait_for(db(query, "SELECT pg_current_wal_lsn()"), DATABASE_SECONDS)
    except (TimeoutError, *OUTAGE):
        return "Harness cannot write to its database."
    return ""


def _write_in(folder: Path) -> None:
    with tempfile.TemporaryFile(dir=folder) as file:
        file.write(bytes(PROBE_BYTES))
        file.flush()
