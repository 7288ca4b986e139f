"""The stored changes: adding to them, and reading them back file by file."""

from datetime import UTC, datetime

from django.db.models import QuerySet

from harness_site.db import transaction
from harness_site.text import clean, shorten
from runs.models import ChangeNote, FileChange, Run
from runs.workspace.changes.versions import same

MAX_NOTES_AT_ONCE = 1_000

Stretch = tuple[FileChange, FileChange]
"""The first and last of a file's changes that follow each other with nobody else's between them."""


@transaction()
def store(changes: list[FileChange], notes: list[ChangeNote], *, since_ns: int = 0, more: bool = False) -> None:
    """`since_ns` is when a scanned change may have begun. `more` says that another batch follows."""
    for change in changes:
        if clean(change.path) != change.path:
            notes.append(ChangeNote(run_id=change.run_id, subject=change.path, text="its name is not UTF-8"))
    wanted = {each.run_id for each in changes} | {each.run_id for each in notes}
    runs = Run.objects.only("caller", "parent").in_bulk(wanted)  # A crashed run may have been deleted since.
    changes = [change for change in changes if change.run_id in runs and clean(change.path) == change.path]
    _merge(changes, since_ns)
    notes = [note for note in notes if note.run_id in runs]
    if excess := notes[MAX_NOTES_AT_ONCE:]:
        rest = f"{len(excess):,} more paths, too many to name"
        notes[MAX_NOTES_AT_ONCE:] = [ChangeNote(run_id=id, subject="…", text=rest) for id in {n.run_id for n in excess}]
    for note in notes:
        note.subject, note.text = shorten(clean(note.subject), 600), shorten(clean(note.text), 200)
    ChangeNote.objects.bulk_create(notes, ignore_conflicts=True)
    if changes and not more:
        for run in runs.values():
            _list_files(run)


def _merge(changes: list[FileChange], since_ns: int) -> None:
    """A run that changes a file again extends its last row, so only the first and the latest content are kept."""
    same_paths = FileChange.objects.filter(path__in=[change.path for change in changes], undone=False)
    since = datetime.fromtimestamp(since_ns / 10**9, UTC) if since_ns else datetime.now(UTC)
    light = same_paths.defer("before_data", "after_data").order_by("id")
    latest = {(row.run_id, row.path): row for row in light.filter(run_id__in={each.run_id for each in changes})}
    recent = {row.path: row for row in light.filter(updated_at__gte=since)}
    new = []
    for change in changes:
        # Workspaces that lie inside each other have a shadow each, and both see a change.
        if (twin := recent.get(change.path)) and twin.run_id != change.run_id and same(twin.after, change.after):
            change.doubt = True
            FileChange.objects.filter(id=twin.id).update(doubt=True)
        last = latest.get((change.run_id, change.path))
        if last and same(last.after, change.before):
            last.after, last.after_data, last.doubt = change.after, change.after_data, last.doubt or change.doubt
            if same(last.before, last.after):
                last.delete()
            else:
                last.save(update_fields=("after", "after_data", "doubt", "updated_at"))
        elif not (last and same(last.before, change.before) and same(last.after, change.after)):  # Again after a crash.
            new.append(change)
    FileChange.objects.bulk_create(new)


def _list_files(run: Run) -> None:
    start = len(prefix(run))
    names = changes_of(run, family([run.id])).order_by("path").values_list("path", flat=True).distinct()
    Run.objects.filter(id=run.id).update(files_changed=[name[start:] for name in names])
    if run.parent:
        _list_files(run.parent)


def prefix(run: Run) -> str:
    return f"{run.caller.workspace}/"


def family(run_ids: list[str]) -> list[str]:
    """With their subagents, whose work is theirs too."""
    children = list(Run.objects.filter(parent_id__in=run_ids).values_list("id", flat=True))
    return run_ids + (family(children) if children else [])


def changes_of(run: Run, run_ids: list[str]) -> QuerySet[FileChange]:
    """What those runs changed in this run's workspace."""
    rows = FileChange.objects.filter(run_id__in=run_ids, path__startswith=prefix(run))
    return rows.defer("before_data", "after_data").order_by("updated_at", "id")


def stretches(rows: QuerySet[FileChange]) -> dict[str, list[Stretch]]:
    """By file. One that ends as it began is left out, and a doubt about any change carries to the last."""
    found: dict[str, list[Stretch]] = {}
    for row in rows:
        of_file = found.setdefault(row.path, [])
        if of_file and same((last := of_file[-1][1]).after, row.before) and last.undone == row.undone:
            row.doubt |= last.doubt
            of_file[-1] = of_file[-1][0], row
        else:
            of_file.append((row, row))
    real = ((path, [each for each in found[path] if not same(each[0].before, each[1].after)]) for path in sorted(found))
    return {path: of_file for path, of_file in real if of_file}


def contents(wanted: list[Stretch]) -> list[tuple[bytes, bytes]]:
    """Each one's compressed bytes, before and after."""
    rows = FileChange.objects.filter(id__in={row.id for stretch in wanted for row in stretch})
    data = {id: both for id, *both in rows.values_list("id", "before_data", "after_data")}
    return [(bytes(data[first.id][0]), bytes(data[last.id][1])) for first, last in wanted]
