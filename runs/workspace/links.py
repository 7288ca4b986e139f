"""Distinguish the user's symbolic links and git pointers from those that a command may have made.

A sandbox gets access to the targets of the user's links. If a command's links were followed too, it could widen its own
sandbox. So each keeper logs when its command could write in which folders, and that is compared with a file's change
time, which no program can set. All of this blocks.
"""

import functools
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from harness_site.writable import is_in_home, mark_writable, record_of

_MAX_LINKS = 40
_CLOCK_TICK_SECONDS = 0.01  # Files are stamped from a clock that can be this far behind.
_UNFINISHED_SECONDS = 86_400


def _log_of(folder: str) -> Path:
    return record_of(folder) / "times"


def activity_logs(writable: Sequence[str]) -> list[str]:
    """The spec of the keeper's `activity` handler, for a command that can write in these folders."""
    for folder in writable:
        mark_writable(folder)
    return [str(_log_of(folder)) for folder in writable if not is_in_home(folder)]


def is_users(path: str) -> bool:
    """Whether this entry (not its target) last changed while no command could write it."""
    try:
        return not is_in_home(path) and _is_users(path, os.lstat(path).st_ctime)
    except OSError:
        return False


@functools.lru_cache(4096)
def _is_users(path: str, changed: float) -> bool:
    import psutil

    for folder in (path, *map(str, Path(path).parents)):
        ends: dict[tuple[int, float], float] = {}
        with suppress(FileNotFoundError), _log_of(folder).open() as log:
            for line in log:
                with suppress(ValueError):  # A full disk can cut a line.
                    keeper, start, end = line.split()
                    ends[int(keeper), float(start)] = float(end)
        for (pid, began), ended in ends.items():
            if ended == math.inf and not psutil.pid_exists(pid):
                ended = began + _UNFINISHED_SECONDS
            if began - _CLOCK_TICK_SECONDS <= changed <= ended:
                return False
    return True


def resolved(path: str) -> tuple[str, list[str]]:
    """Where an absolute path leads, and each link on the way."""
    real, links, parts = "", list[str](), path.split("/")[::-1]
    while parts:
        if (part := parts.pop()) == "..":
            real = real.rpartition("/")[0]
        elif part not in ("", "."):
            try:
                target = os.readlink(entry := f"{real}/{part}")
            except OSError:
                real = entry
                continue
            links.append(entry)
            if len(links) > _MAX_LINKS:
                return entry, links
            real = "" if target.startswith("/") else real
            parts += target.split("/")[::-1]
    return real or "/", links


def followed(path: str) -> str | None:
    """Where an absolute path leads, if that exists and every link on the way is the user's."""
    if not os.path.isabs(path) or not os.path.exists(path):
        return None
    real, links = resolved(path)
    return real if all(map(is_users, links)) else None
