"""Reads back what a run and its subagents changed, file by file. ORM code, except `changed_paths`."""

import asyncio
import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from harness_site.auth.caller import Caller
from harness_site.db import db, lock_rows, transaction
from runs.models import ChangeNote, FileChange, Run
from runs.workspace.changes import files
from runs.workspace.changes.records import IGNORED_AND_CHANGED, ROWS_AT_ONCE, in_order, overlap
from runs.workspace.changes.versions import same
from runs.workspace.sandbox.keeper.writes_recorder import IGNORED

Status = Literal["added", "modified", "deleted"]


class Stretch(NamedTuple):
    """Consecutive changes to a file, with no change by anyone else between them."""

    rows: list[FileChange]

    @property
    def first(self) -> FileChange:
        return self.rows[0]

    @property
    def last(self) -> FileChange:
        return max(reversed(self.rows), key=lambda row: row.updated_at)

    @property
    def doubt(self) -> bool:
        return any(row.doubt for row in self.rows)


def stretches_of(rows: Iterable[FileChange]) -> list[Stretch]:
    """One file's stretches, in time order. A stretch that ends in its starting state is left out."""
    found: list[Stretch] = []
    for row in rows:
        last = found[-1].last if found else None
        # Two scans may have found the same change.
        follows = last and (same(last.after, row.before) or same(last.after, row.after) or overlap(last, row))
        if last and follows and last.undone == row.undone:
            found[-1].rows.append(row)
        else:
            found.append(Stretch([row]))
    return [each for each in found if not same(each.first.before, each.last.after)]


def status_of(stretches: list[Stretch]) -> Status:
    return "deleted" if not stretches[-1].last.after else "modified" if stretches[0].first.before else "added"


def family(run_ids: list[str]) -> list[str]:
    """These runs and their subagents, whose work counts as theirs. Attempts are not included."""
    children = list(Run.objects.filter(parent_id__in=run_ids, parent__attempts=[]).values_list("id", flat=True))
    return run_ids + (family(children) if children else [])


@dataclass(frozen=True)
class Work:
    run: Run
    """The run whose workspace holds the files."""
    run_ids: list[str]
    prefixes: tuple[str, ...]
    """The folders that names are relative to. There are several if attempts worked in clones of their own."""

    @classmethod
    def of(cls, run: Run, *, with_conversation: bool = False) -> "Work":
        """A run with attempts has only the winner's work. A recheck has the work that it checked."""
        workers = own = _workers(run)
        if with_conversation or run.progress.is_recheck:
            others = Run.objects.filter(conversation_id=run.conversation_id).only("winner", "caller")
            others = others if with_conversation else others.filter(id__lte=run.id)
            workers = [each for other in others for each in _workers(other)]
        places = [own[-1], *(each for each in workers if each.caller.origin)]
        prefixes = tuple({f"{each.caller.workspace}/": None for each in places})
        return cls(own[-1], family([each.id for each in workers]), prefixes)

    def name(self, path: str) -> str | None:
        """None for a path outside the workspace, where a subagent worked."""
        return next((path[len(prefix) :] for prefix in self.prefixes if path.startswith(prefix)), None)

    def relative(self, path: str) -> str:
        """The relative form of a path that a person gave. Empty for the workspace itself."""
        whole = os.path.normpath(os.path.join(self.prefixes[0], path))
        return whole if (name := self.name(f"{whole}/")) is None else name.removesuffix("/")

    def names(self, *, folders: bool = False) -> list[str]:
        """The sorted names of the changed files, or folders. It loads few whole rows, since there may be many."""
        paths = FileChange.objects.filter(run_id__in=self.run_ids).values_list("path", flat=True).iterator()
        counts = Counter(name for path in paths if path.endswith("/") == folders and (name := self.name(path)))
        repeated = [name for name, count in counts.items() if count > 1]
        return sorted(counts.keys() - {name for name, stretches in self.stretches(repeated) if not stretches})

    def stretches(self, names: list[str]) -> Iterator[tuple[str, list[Stretch]]]:
        for start in range(0, len(names), ROWS_AT_ONCE):
            found: dict[str | None, list[FileChange]] = {}
            some = names[start : start + ROWS_AT_ONCE]
            paths = [prefix + name for prefix in self.prefixes for name in some]
            # By path alone, or SQLite would choose the run's index and read all of its rows for each batch.
            for row in in_order(FileChange.objects.filter(path__in=paths)):
                if row.run_id in self.run_ids:
                    found.setdefault(self.name(row.path), []).append(row)
            yield from ((name, stretches_of(found.get(name, []))) for name in some)

    def undone_names(self, names: list[str]) -> set[str]:
        return {name for name, stretches in self.stretches(names) if stretches and stretches[-1].last.undone}

    def moves(self, names: list[str]) -> dict[str, str]:
        """For each of those files that was moved and not changed, its name at the other end of the move."""
        removed, added = defaultdict[tuple[str, str], list[str]](list), defaultdict[tuple[str, str], list[str]](list)
        for name, stretches in self.stretches(names):
            if len(stretches) == 1 and not (stretches[0].last.undone or stretches[0].doubt):
                old, new = stretches[0].first.before, stretches[0].last.after
                if not (old and new) and (version := old or new) and version.size:
                    (removed if old else added)[version.digest, version.mode].append(name)
        pairs = [pair for content in removed for pair in zip(removed[content], added[content], strict=False)]
        return {**dict(pairs), **{new: old for old, new in pairs}}

    def notes(self, kind: ChangeNote.Kind) -> dict[str, str]:
        notes = ChangeNote.objects.filter(run_id__in=self.run_ids, kind=kind).order_by("id")
        return dict(notes.values_list("subject", "text"))

    def not_captured(self) -> dict[str, str]:
        """The reasons, by name."""
        found = {}
        for path, reason in sorted(self.notes(ChangeNote.Kind.NOT_CAPTURED).items()):
            name = "." if f"{path}/" in self.prefixes else self.name(path) or path
            # Every Python package has one, and together they would push the real changes off the page.
            if not name.endswith("/__pycache__/"):
                found[name] = reason
        return found


def _workers(run: Run) -> list[Run]:
    if not run.winner:
        return [run]
    conversation = Run.objects.filter(id=run.winner).values("conversation_id")
    return list(Run.objects.filter(conversation_id__in=conversation).order_by("id")) or [run]


def is_under(name: str, wanted: str) -> bool:
    return not wanted or f"{name}/".startswith(f"{wanted}/")


def files_changed_of(run: Run) -> list[str]:
    return Work.of(run).names()


@transaction()
def files_changed_refresh(caller: Caller) -> None:
    """For the run and those that started it."""
    lock_rows(Run, caller.lineage)
    for run in Run.objects.filter(id__in=caller.lineage).only("caller", "winner", "progress"):
        Run.objects.filter(id=run.id).update(files_changed=files_changed_of(run))


def new_binaries(run: Run) -> list[str]:
    work = Work.of(run)
    added = ((name, each[-1].last.after) for name, each in work.stretches(work.names()) if status_of(each) == "added")
    return [name for name, version in added if version and not version.is_text]


@transaction()
def changes_forget(run: Run, names: list[str]) -> None:
    """Remove the records of files that turn out not to be part of the work."""
    lock_rows(Run, run.caller.lineage)
    work = Work.of(run)
    FileChange.objects.filter(run_id__in=work.run_ids, path__in=[work.prefixes[0] + name for name in names]).delete()
    files_changed_refresh(run.caller)


@transaction()
def commits_replace(run: Run, rewritten: dict[str, str]) -> None:
    """Update the commits that the conversation's diffs list, after an undo has rewritten or dropped them."""
    lock_rows(Run, run.caller.lineage)
    notes = ChangeNote.objects.filter(run_id__in=Work.of(run, with_conversation=True).run_ids)
    for old, new in rewritten.items():
        if not new:
            notes.filter(subject=old).update(kind=ChangeNote.Kind.REPLACED_COMMIT)
        elif notes.filter(subject=old).exists():
            notes.filter(subject=new).delete()  # The result may be a commit that the agent had amended.
            notes.filter(subject=old).update(subject=new)


class ChangedPath(NamedTuple):
    path: str
    """Relative to the workspace. An ignored folder stands for all in it, and ends in a slash."""
    status: Status
    is_ignored: bool


async def changed_paths(run: Run) -> list[ChangedPath]:
    """What the run and its subagents have changed so far, with what could not be recorded."""

    def stored() -> tuple[Work, dict[str, Status], dict[str, str]]:
        work = Work.of(run)
        statuses = {name: status_of(each) for name, each in work.stretches(work.names()) if not each[-1].last.undone}
        return work, statuses, work.not_captured()

    work, statuses, reasons = await db(stored)

    def described() -> list[ChangedPath]:
        ignores, top = files.ignores_of(work.run.caller), work.prefixes[0]
        found = [ChangedPath(name, its, ignores.left_out(top + name, False) != "") for name, its in statuses.items()]
        for name, reason in reasons.items():
            if name not in statuses and not os.path.isabs(name):
                status: Status = (
                    "added" if reason == IGNORED else "modified" if os.path.lexists(top + name) else "deleted"
                )
                found.append(ChangedPath(name, status, reason in (IGNORED, IGNORED_AND_CHANGED)))
        return sorted(found)

    return await asyncio.to_thread(described) if statuses or reasons else []
