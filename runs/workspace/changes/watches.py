"""Who may be changing a workspace just now. A watch is a locked file, so other processes see it, even after a crash."""

import asyncio
import fcntl
import hashlib
import os
import re
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from weakref import WeakValueDictionary

import msgspec

from harness_site.config import config
from harness_site.home import try_lock
from runs.workspace.changes.versions import Content

BEAT_SECONDS = 1
# A dead process's shells get a little time to end.
LAST_WORDS_NS = (BEAT_SECONDS + 3) * 10**9

_locks: WeakValueDictionary[Path, asyncio.Lock] = WeakValueDictionary()


class Watch(msgspec.Struct):
    run_id: str
    words: frozenset[str] = frozenset()
    """Of the command, as a clue to who changed a file when several were running."""
    background: bool = False
    before: dict[bytes, Content] | None = None
    """For a file tool, which changes only these."""
    ended_ns: int = 0
    """For one whose process died: nothing later is its doing."""


def words_of(text: str) -> frozenset[str]:
    return frozenset(re.findall(r"[\w.+@-]+", text))


def folder_for(workspace: str) -> Path:
    return config.home / "changes" / hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]


@asynccontextmanager
async def locked(folder: Path) -> AsyncIterator[None]:
    """Held to scan a workspace, and to open or close a watch on it. Never while a command runs."""
    async with _locks.setdefault(folder, asyncio.Lock()):
        (folder / "watches").mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("ab") as file:
            # Waiting in a thread could take the last one, which the holder of another such lock needs.
            while not try_lock(file):  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            yield


class Held:
    """An open watch of this process."""

    def __init__(self, folder: Path, watch: Watch) -> None:
        self._path = folder / "watches" / secrets.token_hex(8)
        self._file = self._path.open("xb", buffering=0)
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._file.write(msgspec.msgpack.encode(watch))
        self._beat()

    def _beat(self) -> None:
        os.utime(self._file.fileno())
        self._timer = asyncio.get_running_loop().call_later(BEAT_SECONDS, self._beat)

    def release(self) -> None:
        """Unless it was closed, whoever scans next finishes its work, as after a crash."""
        self._timer.cancel()
        self._file.close()

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self.release()


def files_in(folder: Path) -> list[Path]:
    with suppress(FileNotFoundError):
        return [folder / "watches" / name for name in os.listdir(folder / "watches")]
    return []


def watches_in(folder: Path) -> dict[Path, Watch]:
    found = {}
    for path in files_in(folder):
        with path.open("rb") as file:
            try:
                found[path] = watch = msgspec.msgpack.decode(file.read(), type=Watch)
            except msgspec.DecodeError:  # Half written, so its call never began.
                path.unlink()
                continue
            if try_lock(file):
                watch.ended_ns = os.fstat(file.fileno()).st_mtime_ns + LAST_WORDS_NS
    return found


def changed_at_ns(path: Path) -> int:
    """For a file that is gone, when its folder changed."""
    for each in (path, *path.parents):
        with suppress(OSError):
            return each.lstat().st_ctime_ns
    return time.time_ns()


def author(watches: list[Watch], word: str) -> tuple[str, bool]:
    """The run that changed the file with that name, if that can be told, and whether it is certain."""
    naming = {watch.run_id for watch in watches if word in watch.words}
    in_a_call = {watch.run_id for watch in watches if not watch.background}
    if len(in_a_call) == 1 and naming <= in_a_call:
        return in_a_call.pop(), True
    return naming.pop() if len(naming) == 1 else "", False
