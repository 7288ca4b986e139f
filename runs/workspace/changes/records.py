"""Adds to a run's stored changes."""

import os
from collections.abc import Iterable
from datetime import UTC, datetime
from functools import cache

from django.db.models import Q, QuerySet
from django.db.models.functions import Coalesce

from harness_site.db import IS_SQLITE, lock_paths, query, transaction
from harness_site.text import clean, shorten
from runs.models import ChangeNote, FileChange, Run
from runs.notify.notices import notice_store
from runs.workspace.changes.versions import Version, same
from runs.workspace.sandbox.keeper.contents import FOLDER
from runs.workspace.sandbox.keeper.ignores import DEPENDENCY_FOLDERS
from runs.workspace.sandbox.keeper.writes_recorder import IGNORED

ROWS_AT_ONCE = 250
MAX_NOTES = 1_000
MAX_PATH_BYTES = 2_000  # PostgreSQL cannot index a much longer one.

IGNORED_AND_CHANGED = "ignored, so undo does not restore what it held before"


def moment(time_ns: int) -> datetime:
    return datetime.fromtimestamp(time_ns / 10**9, UTC)


def rows_for(
    run_id: str, path: str, before: Version | None, after: Version | None, *, doubt: bool, times_ns: tuple[int, int]
) -> Iterable[FileChange]:
    """One row for a file and one for a folder, since either may have replaced the other.

    The times are when the change began, or 0 if that is not known, and when it had ended.
    """
    for end, is_folder in (("", False), ("/", True)):
        old, new = (each if each and (each.mode == FOLDER) == is_folder else None for each in (before, after))
        if not same(old, new):
            times = {"began_at": moment(times_ns[0]) if times_ns[0] else None, "updated_at": moment(times_ns[1])}
            yield FileChange(run_id=run_id, path=path + end, before=old, after=new, doubt=doubt, **times)


def in_order(rows: QuerySet[FileChange]) -> QuerySet[FileChange]:
    """The rows in time order, without loading the contents that 1.0.0 stored in them."""
    return rows.defer("before_data", "after_data").order_by(Coalesce("began_at", "updated_at"), "id")


def overlap(one: FileChange, other: FileChange) -> bool:
    """Two calls were writing the file at once, so each row may hold the other's change too."""
    return bool(
        one.began_at and other.began_at and max(one.began_at, other.began_at) < min(one.updated_at, other.updated_at)
    )


def missed(run_id: str, path: str, reason: str, *, existed: bool = True) -> ChangeNote:
    if reason == IGNORED and existed and os.path.basename(path.rstrip("/")) not in DEPENDENCY_FOLDERS:
        reason = IGNORED_AND_CHANGED
    return ChangeNote(run_id=run_id, kind=ChangeNote.Kind.NOT_CAPTURED, subject=path, text=reason)


@transaction()
def store(run_id: str, changes: list[FileChange], notes: list[ChangeNote], *, scanned_ns: int = 0) -> bool:
    """Store at most about `ROWS_AT_ONCE` rows. Returns whether the list of changed files may have changed.

    For changes that a scan found, `scanned_ns` is when the previous scan began.
    """
    if not lock_if_exists(run_id):  # A job that the run started can outlast it.
        return False
    storable = []
    for change in changes:
        if clean(change.path) != change.path:
            notes.append(missed(run_id, change.path, "its name is not UTF-8"))
        elif len(change.path.encode()) > MAX_PATH_BYTES:
            notes.append(missed(run_id, change.path, "its path is too long"))
        else:
            storable.append(change)
    if notes:
        _add_notes(Run.objects.only("caller").get(id=run_id), notes)
    return bool(storable) and _merge(run_id, storable, moment(scanned_ns) if scanned_ns else None)


def lock_if_exists(run_id: str) -> bool:
    """Until the transaction ends, nobody else records changes for the run, or deletes it."""
    lock = "" if IS_SQLITE else " FOR NO KEY UPDATE"
    return bool(query(f"SELECT 1 FROM {Run._meta.db_table} WHERE id = %s{lock}", run_id))


def _merge(run_id: str, changes: list[FileChange], scanned_at: datetime | None) -> bool:
    """A run that changes a file again extends its last row, so only the first and the latest content are kept."""
    paths = {change.path for change in changes}
    lock_paths(paths)  # Another run may be storing a change to one of them.
    began_at = scanned_at or min(change.began_at or change.updated_at for change in changes)
    wanted = Q(run_id=run_id) | Q(updated_at__gte=began_at), Q(path__in=paths, undone=False)
    latest: dict[str, FileChange] = {}
    recent: dict[str, list[FileChange]] = {}
    for row in in_order(FileChange.objects.filter(*wanted)):
        if row.run_id == run_id:
            latest[row.path] = row
        if row.updated_at >= began_at:
            recent.setdefault(row.path, []).append(row)

    root_of = cache(lambda run_id: Run.objects.only("caller").get(id=run_id).caller.lineage[0])
    new: list[FileChange] = []
    obsolete: list[int] = []
    for change in changes:
        meanwhile, last = recent.get(change.path, []), latest.get(change.path)
        if scanned_at and not _trim_to_unrecorded(
            change, [row for row in meanwhile if not row.doubt or row.run_id == run_id]
        ):
            continue
        if not change.doubt:  # Another run's scan may have seen this change first.
            obsolete += (row.id for row in meanwhile if row.doubt and not row.began_at and row.run_id != run_id)
        if concurrent := [
            row.id for row in meanwhile if overlap(row, change) and root_of(row.run_id) != root_of(run_id)
        ]:
            change.doubt = True
            FileChange.objects.filter(id__in=concurrent).update(doubt=True)
        if last and last.doubt == change.doubt and same(last.after, change.before):
            last.after, last.after_data, last.updated_at = change.after, b"", max(last.updated_at, change.updated_at)
            if same(last.before, last.after):
                del latest[change.path]
                if last.id:
                    obsolete.append(last.id)
            elif last.id:
                last.save(update_fields=("after", "after_data", "updated_at"))
        else:
            new.append(change)
            latest[change.path] = change
    FileChange.objects.bulk_create(row for row in new if not same(row.before, row.after))
    if obsolete:
        FileChange.objects.filter(id__in=obsolete).delete()
    return bool(new or obsolete)


def _trim_to_unrecorded(change: FileChange, known: list[FileChange]) -> bool:
    """Trim a scanned change to the part that was not recorded by other means since the last scan."""
    if not known:
        return True
    if known[-1].run_id == change.run_id:
        change.before = known[-1].after
    else:
        change.doubt = True
    return not same(known[-1].after, change.after)


def _add_notes(run: Run, notes: list[ChangeNote]) -> None:
    if lost := [note for note in notes if note.text not in (IGNORED, IGNORED_AND_CHANGED)]:
        reasons: dict[str, str] = {}
        for note in lost:
            reasons.setdefault(note.text, os.path.relpath(note.subject, run.caller.workspace))
        told = set(run.change_notes.filter(text__in=reasons).values_list("text", flat=True))
        for reason, name in reasons.items():
            if reason not in told:
                what = "Some changes were not recorded" if name == "." else f"The change to {name} was not recorded"
                notice_store(run.caller, f"{what}, and cannot be undone: {reason}. The diff lists all such paths.")
    room = max(MAX_NOTES - run.change_notes.count(), 0)
    if len(notes) > room:
        notes = sorted(notes, key=lambda note: note.text == IGNORED)
        is_harmless = notes[room].text == IGNORED
        rest = "more paths, too many to name"
        notes[room:] = [
            missed(run.id, "… (ignored)", IGNORED, existed=False) if is_harmless else missed(run.id, "…", rest)
        ]
    for note in notes:
        note.subject, note.text = shorten(clean(note.subject), 600), shorten(clean(note.text), 200)
    ChangeNote.objects.bulk_create(notes, ignore_conflicts=True)
