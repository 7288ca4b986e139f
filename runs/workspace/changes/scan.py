"""Where no listener reports a call's writes, the workspace is compared before and after.

A scan cannot tell who changed a file. So a change is uncertain, unless the call names the file as one that it writes,
or the workspace is the run's own clone.
"""

import asyncio
import fcntl
import os
import stat
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

import msgspec

from harness_site.auth.caller import Caller
from runs.models import ChangeNote, FileChange
from runs.workspace.changes import files, logs, records, snapshots
from runs.workspace.changes.naming import Named
from runs.workspace.changes.snapshots import MAX_SCANNED_FILES, Snapshot
from runs.workspace.changes.versions import version_of
from runs.workspace.sandbox.keeper.contents import Contents, Signature, Unrecorded, signature, status_of
from runs.workspace.sandbox.keeper.ignores import DEPENDENCY_FOLDERS, entries
from runs.workspace.sandbox.keeper.writes_recorder import IGNORED, MOVED_IN

SUFFIX = ".scan"
MAX_IGNORED_ENTRIES = 3_000
MAX_POLLED_FILES = 100
POLL_SECONDS = 0.05

TOO_MANY = f"a scan follows only {MAX_SCANNED_FILES:,} files"


class Scanner:
    """One session's view of its workspace. While it watches, its file holds the snapshot, in case of a crash."""

    def __init__(self, caller: Caller, contents: Contents, path: Path) -> None:
        self._caller, self._contents, self._path = caller, contents, path
        self._file = path.open("a+b", buffering=0)
        fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self._snapshot, self._named = Snapshot(), Named()
        self._first_writes: dict[str, Signature] = {}
        self._poller: asyncio.Task[None] | None = None

    @property
    def is_watching(self) -> bool:
        return self._poller is not None

    async def begin(self, named: Named, *, is_fresh: bool = False) -> None:
        """Later changes may be the run's. Pass `is_fresh` directly after `end`, which took a snapshot."""
        if not is_fresh:
            self._snapshot, _ = await snapshots.take(self._caller, self._snapshot)
        await snapshots.keep_contents(self._caller, self._snapshot, self._contents)
        await asyncio.to_thread(self._save)
        self._named, self._first_writes = named, {}
        self._poller = asyncio.create_task(self._poll({path: _signature(path) for path in self._polled()}))

    async def end(self, findings: logs.Findings) -> None:
        """Store what has changed since `begin`."""
        self._stop_polling()
        old, (new, changed) = self._snapshot, await snapshots.take(self._caller, self._snapshot)
        await snapshots.fetch_contents(self._caller, old, changed, self._contents)
        changes, notes = await asyncio.to_thread(self._compare, old, new, changed)
        await logs.store_all(self._caller.run_id, changes, notes, findings, scanned_ns=old.at_ns)
        if self._named.runs_git or self._caller.origin:
            await asyncio.to_thread(_read_reflogs, old, new, findings)
        self._snapshot = new
        self._file.truncate(0)

    async def recover(self, findings: logs.Findings) -> None:
        """For a file that a crash left. The user may have changed anything since, so no file counts as named."""
        with suppress(msgspec.DecodeError):  # Empty between calls, or half written before one began.
            self._snapshot = msgspec.msgpack.decode(await asyncio.to_thread(self._path.read_bytes), type=Snapshot)
            await self.end(findings)

    def close(self, *, keep: bool = False) -> None:
        """With `keep`, its file is left for `recover`."""
        self._stop_polling()
        if not keep:
            self._path.unlink(missing_ok=True)
        self._file.close()

    def _save(self) -> None:
        data, disk = msgspec.msgpack.encode(self._snapshot), os.statvfs(self._path)
        # Skipped on a nearly full disk; the record is then lost only in a crash.
        if len(data) * 8 < disk.f_bavail * disk.f_frsize:
            self._file.write(data)

    def _polled(self) -> list[str]:
        return [] if self._caller.origin else sorted(self._named.files | self._named.trees)[:MAX_POLLED_FILES]

    async def _poll(self, before: dict[str, Signature]) -> None:
        """Note how each named file looked once it had been written. If it changes again, that may be the user."""
        last = dict(before)
        while last:
            await asyncio.sleep(POLL_SECONDS)
            for path in list(last):
                if (now := _signature(path)) == last[path] and now != before[path]:
                    self._first_writes[path] = last.pop(path)
                else:
                    last[path] = now

    def _stop_polling(self) -> None:
        if self._poller:
            self._poller.cancel()
        self._poller = None

    def _is_surely_the_runs(self, path: str) -> bool:
        was_written_again = path in self._first_writes and self._first_writes[path] != _signature(path)
        return bool(self._caller.origin) or (self._named.has(path) and not was_written_again)

    def _compare(self, old: Snapshot, new: Snapshot, changed: list[bytes]) -> tuple[list[FileChange], list[ChangeNote]]:
        run_id, changes, now_ns = self._caller.run_id, list[FileChange](), time.time_ns()
        missed = dict.fromkeys(_changed_ignored_folders(old, new), (IGNORED, True))
        for name in changed:
            path, was, entry = os.fsdecode(name), old.entries.get(name), new.entries.get(name)
            if reason := _why_unknown(old, name) or (IGNORED if entry and entry.reason and not was else ""):
                status = status_of(path.rstrip("/"))
                if status.st_ctime_ns >= old.at_ns if status else was:
                    missed[self._caller.workspace if reason == TOO_MANY else path] = (
                        reason,
                        bool(_why_unknown(old, name)),
                    )
                continue
            try:
                after = version_of(files.read(self._contents, Path(path), "diff"))
            except Unrecorded as error:
                missed[path] = str(error), True
                continue
            before, doubt = version_of(was.saved if was else None), not self._is_surely_the_runs(path)
            changes += records.rows_for(run_id, path, before, after, doubt=doubt, times_ns=(0, now_ns))

        sources = (
            path for path, (_, existed) in missed.items() if existed and Path(path).name not in DEPENDENCY_FOLDERS
        )
        if any(path.endswith("/") or not os.path.lexists(path) for path in sources):
            moved = set(_moved_in(changes, old.at_ns))
            missed |= dict.fromkeys(moved, (MOVED_IN, True))
            changes = [change for change in changes if change.path not in moved]
        needed = {f"{folder}/" for change in changes if not change.doubt for folder in Path(change.path).parents}
        for change in changes:
            change.doubt &= change.path not in needed
        return changes, [records.missed(run_id, path, why, existed=existed) for path, (why, existed) in missed.items()]


def _signature(path: str) -> Signature:
    return signature(status_of(path))


def _why_unknown(old: Snapshot, name: bytes) -> str:
    """Why the old snapshot cannot say what was at this path. Empty if it can."""
    if entry := old.entries.get(name):
        return entry.reason
    folders = (name[:end] + b"/" for end in range(1, len(name) + 1) if name[end : end + 1] in b"/")
    return IGNORED if any(folder in old.entries for folder in folders) else "" if old.is_whole else TOO_MANY


def _moved_in(changes: list[FileChange], since_ns: int) -> Iterator[str]:
    """New files with old times. They were moved from an unrecorded place, so undo might delete the only copy."""
    recorded = {"", *(change.before.digest for change in changes if change.before)}  # A folder has no digest.
    for change in changes:
        is_new = not change.before and change.after and change.after.digest not in recorded
        if is_new and (status := status_of(change.path)) and status.st_mtime_ns < since_ns:
            yield change.path


def _changed_ignored_folders(old: Snapshot, new: Snapshot) -> set[str]:
    """The ignored folders in which something changed. They are searched breadth first, up to a limit."""
    folders = [os.fsdecode(name) for name in new.entries if name.endswith(b"/") and name in old.entries]
    touched = {folder for folder in folders if (status := status_of(folder)) and status.st_ctime_ns >= old.at_ns}
    waiting, entries_left = deque((folder, folder) for folder in folders), MAX_IGNORED_ENTRIES
    while waiting and entries_left > 0:
        folder, inner = waiting.popleft()
        for path, status in islice(entries(inner), 0 if folder in touched else entries_left):
            entries_left -= 1
            if status.st_ctime_ns >= old.at_ns:
                touched.add(folder)
            elif stat.S_ISDIR(status.st_mode):
                waiting.append((folder, path))
    return touched


def _read_reflogs(old: Snapshot, new: Snapshot, findings: logs.Findings) -> None:
    for git_dir, length in new.reflogs.items():
        lines, start = findings.reflogs.setdefault(os.fsdecode(git_dir), []), old.reflogs.get(git_dir, 0)
        if length > start:
            with suppress(OSError), open(os.open(git_dir + b"/logs/HEAD", os.O_NONBLOCK), "rb") as file:
                file.seek(start)
                lines += os.fsdecode(file.read(min(length - start, 1 << 20))).split("\n")
