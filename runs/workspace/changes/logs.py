"""Stores what a keeper, or a file tool, has written to a log of writes."""

import asyncio
import time
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

from harness_site.auth.caller import Caller
from harness_site.db import db, insert_rows, query, transaction
from harness_site.home import try_lock
from runs.models import ChangeNote, FileChange
from runs.models.changes import ChangeLog
from runs.workspace.changes import files, records
from runs.workspace.changes.versions import Version, version_of
from runs.workspace.sandbox.keeper import writes_log
from runs.workspace.sandbox.keeper.contents import Contents, Unrecorded, status_of

SUFFIX = ".log"
INCOMPLETE = "the record of a call's writes broke off, through a crash or a full disk"

# A write that began just before its writer died is still the run's.
_LAST_WRITE_NS = 10**9


@dataclass
class Findings:
    """What was read from a run's logs and scans, besides the rows."""

    has_other_files: bool = False
    """The list of changed files must be made again."""
    kept_bytes: list[int] = field(default_factory=lambda: [0, 0])
    written: dict[str, str] = field(default_factory=dict)
    """By path, the digest that each file was left with. Empty for one that was not recorded."""
    deleted: list[str] = field(default_factory=list)
    """Ignored files that are gone."""
    reflogs: dict[str, list[str]] = field(default_factory=dict)
    """By git folder, the lines that the run's commands added."""


class Log:
    def __init__(self, caller: Caller, path: Path, position: int = 0) -> None:
        self.path = path
        self.is_closed = self.has_lost_writer = False
        self._caller, self._position = caller, position

    def has_more(self) -> bool:
        return (status := status_of(str(self.path))) is not None and status.st_size > self._position

    def has_writer(self) -> bool:
        with self.path.open("rb") as file:
            return not try_lock(file)

    async def store(self, findings: Findings) -> None:
        """Store the log's new records in small batches. The log is deleted once it is complete and stored."""
        while self.has_more():
            changes, notes, position = await asyncio.to_thread(self._read, findings)
            if position == self._position:  # An incomplete record.
                break
            if changes or notes:
                position = await db(self._store, changes, notes, position, findings)
            self._position = position
        if self.is_closed:
            self.path.unlink(missing_ok=True)

    def _read(self, findings: Findings) -> tuple[list[FileChange], list[ChangeNote], int]:
        run_id, changes, notes, position = self._caller.run_id, list[FileChange](), [], self._position
        with self.path.open("rb") as file:
            file.seek(position)
            for record, position in islice(writes_log.read(file), 2 * records.ROWS_AT_ONCE):  # noqa: B007
                match record:
                    case writes_log.END, path, before, after, doubt, since_ns, until_ns:
                        old, new = version_of(before), version_of(after)
                        changes += records.rows_for(run_id, path, old, new, doubt=doubt, times_ns=(since_ns, until_ns))
                        if new and not doubt:
                            findings.written[path] = new.digest
                    case writes_log.MISSED, path, reason, existed:
                        notes.append(records.missed(run_id, path, reason, existed=existed))
                        findings.written[path] = ""
                    case writes_log.DELETED, paths:
                        findings.deleted += paths
                    case writes_log.HEAD, git_dir, line:
                        findings.reflogs.setdefault(git_dir, []).append(line)
                    case writes_log.KEPT, old_bytes, new_bytes:
                        findings.kept_bytes = [findings.kept_bytes[0] + old_bytes, findings.kept_bytes[1] + new_bytes]
                    case (writes_log.CLOSED,):
                        self.is_closed = True
        return changes, notes, position

    @transaction()
    def _store(self, changes: list[FileChange], notes: list[ChangeNote], position: int, findings: Findings) -> int:
        """Returns how far the log is stored. A process that froze may store it at the same time as the new owner."""
        if not (records.lock_if_exists(run_id := self._caller.run_id) and self.path.exists()):
            return position
        if (stored := position_of(self.path)) > self._position:
            return stored
        if stored:
            ChangeLog.objects.filter(name=self.path.name).update(position=position)
        else:
            insert_rows(ChangeLog, ("name", "run_id", "position"), [(self.path.name, run_id, position)])
        findings.has_other_files |= records.store(run_id, changes, notes)
        return position

    async def finish(self, findings: Findings) -> None:
        """Call it after the writer exits. If the log was not closed, files with unfinished writes are read now."""
        await self.store(findings)
        if self.is_closed:
            return
        changes, notes = await asyncio.to_thread(self._unfinished) if self.path.exists() else ([], [])
        notes.append(records.missed(self._caller.run_id, self._caller.workspace, INCOMPLETE))
        await store_all(self._caller.run_id, changes, notes, findings)
        self.is_closed = True
        self.path.unlink(missing_ok=True)

    def _unfinished(self) -> tuple[list[FileChange], list[ChangeNote]]:
        begun: dict[str, tuple[Version | None, int]] = {}
        with self.path.open("rb") as file:
            for record, _ in writes_log.read(file):
                if record[0] == writes_log.BEGIN:
                    begun[record[1]] = version_of(record[2]), record[3]
                elif record[0] in (writes_log.END, writes_log.MISSED):
                    begun.pop(record[1], None)
        run_id, changes, notes = self._caller.run_id, list[FileChange](), []
        contents, ended_ns = Contents(str(files.contents_folder(run_id))), self.path.stat().st_mtime_ns + _LAST_WRITE_NS
        for path, (before, time_ns) in begun.items():
            try:
                after = version_of(files.read(contents, Path(path), "diff"))
            except Unrecorded as error:
                notes.append(records.missed(run_id, path, str(error)))
                continue
            status = status_of(path) or status_of(str(Path(path).parent))
            doubt = (status.st_ctime_ns if status else time.time_ns()) > ended_ns
            changes += records.rows_for(run_id, path, before, after, doubt=doubt, times_ns=(time_ns, ended_ns))
        return changes, notes


async def store_all(
    run_id: str, changes: list[FileChange], notes: list[ChangeNote], findings: Findings, *, scanned_ns: int = 0
) -> None:
    """Store in small transactions, so that other runs do not wait."""
    for start in range(0, len(changes), records.ROWS_AT_ONCE):
        some = changes[start : start + records.ROWS_AT_ONCE]
        findings.has_other_files |= await db(records.store, run_id, some, [], scanned_ns=scanned_ns)
    if notes:
        await db(records.store, run_id, [], notes)


def position_of(path: Path) -> int:
    """ORM code."""
    rows = query(f"SELECT position FROM {ChangeLog._meta.db_table} WHERE name = %s", path.name)
    return rows[0][0] if rows else 0
