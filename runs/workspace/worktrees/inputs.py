"""Which of a clone's files a setup used, so that its result can be reused for a commit that changed only others.

Linux's inotify reports each file and folder that is opened. Without it, the result is reused only for the same commit.
"""

import asyncio
import ctypes
import hashlib
import os
import re
import struct
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from runs.workspace.worktrees.git import Change
from runs.workspace.worktrees.parts import BASE_REF, Part

_OPEN, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x20, 0x40, 0x80, 0x100, 0x200
_OVERFLOW, _DONT_FOLLOW, _IS_FOLDER = 0x4000, 0x2000000, 0x40000000
_EVENT = struct.Struct("iIII")
_SOURCE = re.compile(rb"\.(pyi?|[cm]?[jt]sx?|vue|svelte|s?css|html|mdx?|rst|snap)$")


class Used(msgspec.Struct):
    """Paths from the top of the clone."""

    is_everything: bool = False
    """Setup used git, which can see every file and commit, or what it used is unknown."""
    files: set[bytes] = set()
    folders: set[bytes] = set()
    """The folders that setup listed, or in which it opened or created something."""


@dataclass(frozen=True)
class Sources:
    """The tracked files of a clone in which nothing has run yet."""

    top: Path
    commits: str
    entries: list[Change]

    @classmethod
    async def of(cls, top: Part) -> Self:
        start = top.clone.state.start
        rows = (row.partition("\t") for row in await top.git.names("ls-tree", "-r", start))
        entries = [Change(path, about.split()[0], about.split()[2]) for about, _, path in rows]
        return cls(top.path, await top.git("rev-parse", BASE_REF, f"{start}^{{tree}}"), entries)

    def digest(self, used: Used) -> str:
        """Equal for two commits that do not differ in anything that the setup used."""
        facts = self.commits if used.is_everything else sorted(set(self._facts(used)))
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

    def _facts(self, used: Used) -> Iterator[tuple[bytes, str]]:
        for name, mode, object_id in self.entries:
            path = os.fsencode(name)
            # Links and submodules are not watched, and attributes change what other files hold.
            if path in used.files or not mode.startswith("100") or path.endswith(b".gitattributes"):
                yield path, mode + object_id
            # inotify does not report a lookup of a missing file. Assume that setup looks for any file but source files.
            elif not _SOURCE.search(path):
                yield path, mode
            yield from ((each, "") for each in _with_folders(path) if os.path.dirname(each) in used.folders)

    @asynccontextmanager
    async def watched(self) -> AsyncIterator[Used]:
        """Wraps the setup. The yielded value is complete after the block ends."""
        used, loop = Used(), asyncio.get_running_loop()
        libc = ctypes.CDLL(None)
        if sys.platform != "linux" or (events := libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)) < 0:
            yield Used(is_everything=True)
            return
        try:
            folders = await asyncio.to_thread(self._watch, libc, events)
            used.is_everything = -1 in folders  # The user's limit on watches has been reached.
            loop.add_reader(events, _events_read, events, folders, used)
            yield used
            _events_read(events, folders, used)
        finally:
            loop.remove_reader(events)
            os.close(events)
        await asyncio.to_thread(self._add_unopened, used)

    def _watch(self, libc: ctypes.CDLL, events: int) -> dict[int, bytes]:
        inner = {os.path.dirname(os.fsencode(entry.path)) for entry in self.entries}
        folders = {b"", b".git", *(each for folder in inner for each in _with_folders(folder))}
        paths = {os.path.join(os.fsencode(self.top), folder): folder for folder in folders}
        mask = _OPEN | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _DONT_FOLLOW
        return {libc.inotify_add_watch(events, path, mask): paths[path] for path in paths if os.path.isdir(path)}

    def _add_unopened(self, used: Used) -> None:
        """A file can be used by moving its folder, or by a hard link, as when pnpm installs a local package."""
        for entry in self.entries:
            with suppress(OSError):
                if os.lstat(self.top / entry.path).st_nlink == 1:
                    continue
            used.files.add(os.fsencode(entry.path))


def _with_folders(path: bytes) -> Iterator[bytes]:
    while path:
        yield path
        path = os.path.dirname(path)


def _events_read(events: int, folders: dict[int, bytes], used: Used) -> None:
    with suppress(BlockingIOError):
        while data := os.read(events, 65536):
            end = 0
            while end < len(data):
                watch, mask, _, length = _EVENT.unpack_from(data, end)
                end += _EVENT.size + length
                _note(used, folders.get(watch, b""), data[end - length : end].rstrip(b"\0"), mask)


def _note(used: Used, folder: bytes, name: bytes, mask: int) -> None:
    path = os.path.join(folder, name)
    if mask & _OVERFLOW:
        used.is_everything = True
    elif folder == b".git":
        used.is_everything |= name in (b"HEAD", b"index", b"packed-refs")
    elif not (mask & _OPEN and mask & _IS_FOLDER and name):  # That folder has a watch of its own.
        used.folders.add(folder)
        used.files.add(path)
