"""Restore what a run changed, wherever nobody else has changed it too."""

import asyncio
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from django.db.models import Q, QuerySet
from msgspec import Meta, Struct, structs

from harness_site.auth.caller import Caller
from harness_site.db import bus, db, lock_rows, transaction
from harness_site.errors import Conflict, HarnessError
from harness_site.text import new_id
from runs.models import FileChange, Run, Steer
from runs.notify.events import ENDED_RUNS_TOPIC
from runs.notify.notices import notice_add
from runs.services.diff import DiffScope, LeftOut, not_captured
from runs.services.review import UNCHECKED, ended_check, latest_check, run_update
from runs.services.runs import run_get_to_direct
from runs.toolkit.tool import Args
from runs.worker.folders import folder_check
from runs.workspace import paths, worktrees
from runs.workspace.changes import capture, files, restoring
from runs.workspace.changes.records import ROWS_AT_ONCE
from runs.workspace.changes.work import Stretch, Work, commits_replace, is_under
from runs.workspace.sandbox.keeper.writes_recorder import IGNORED
from runs.workspace.worktrees.clones import Clone
from runs.workspace.worktrees.git import Git, some

UNCERTAIN = "someone else may have made this change; include_uncertain undoes it too"
UNDO_NOTE = "[Your changes to these files were undone:"
EARLIER = "another run of the conversation changed it; scope=conversation undoes that"
STAYS_IN_HISTORY = (
    "The undone content stays in the branch's history, since its commit is pushed, applied, under a commit of yours "
    "or in a submodule."
)

Paths = Annotated[list[Annotated[str, Meta(min_length=1)]], Meta(min_length=1, max_length=1000)]


class UndoRequest(Args):
    paths: Annotated[Paths, Meta(description="Only these files or folders.")] | None = None
    include_uncertain: Annotated[bool, Meta(description="Also files that the diff marks uncertain.")] = False
    scope: DiffScope = "run"


class Undone(Struct, omit_defaults=True):
    restored: list[str]
    skipped: list[LeftOut]
    removed: list[str] = []
    """Those of `restored` that the run had made, and that are now gone."""
    not_captured: list[LeftOut] = []
    """What stays as it is, because it was never recorded."""
    kept_in: str = ""
    """The folder that holds a copy of each file that was replaced or removed."""
    incomplete: bool = False
    """Something that was asked for was not restored. Caches, dependencies and new ignored files do not count."""
    next: str = ""


async def run_undo(*, caller: Caller, run_id: str, request: UndoRequest | None = None) -> Undone:
    request = request or UndoRequest()
    run, work, keeper = await db(_undoable, caller, run_id, request)
    undo = _Undo(work, request)
    if not undo.root.path.is_dir():
        raise Conflict(f"The run's workspace {undo.root.path} no longer exists.", code="workspace_gone")
    folder_check(work.run)
    if files.pending_files(work.run.id):  # The run ended while one of its keepers was frozen.
        await capture.recover(work.run.caller)
    result = await undo.restore_all()
    if result.restored:
        await db(_next_run_tell, run_id, result.restored)
        await db(_checks_outdate, run, keeper or run)
    if result.restored and keeper:
        message = f"Undo the changes to {some(result.restored, 1)}\n\nHarness-Run: {run_id}\n"
        restored = [str(undo.root.path / name) for name in result.restored]
        since = "" if request.scope == "conversation" or run.progress.is_recheck else keeper.id
        old_branch = keeper.branch
        result.next = await worktrees.deliver(keeper, message, undone=restored, undone_since=since)
        result.incomplete |= bool(result.next)
        await db(_save_branch, keeper)
        await db(commits_replace, keeper, Clone.of(keeper).state.rewritten)
        if keeper.branch:
            if warning := _branch_warning(keeper):
                await notice_add(run.caller, warning)
            unreached = await db(_not_reached, run, keeper, old_branch, is_whole_branch=not since)
            result.next = " ".join(filter(None, [result.next, *unreached, warning]))
    if result.restored and not keeper and (staged := await _staged(work.run, result.restored)):
        result.next = f"Changes to {some(staged)} are still staged in git, so your next commit would include them."
    if result.restored and not (result.incomplete or keeper or request.paths):
        await db(run_update, work.run, verdict=Run.Verdict.DISCARDED)
    return result


async def _staged(run: Run, names: list[str]) -> list[str]:
    """Those of the files that are staged, and not as they are now. Harness never writes the user's index."""
    with suppress(HarnessError):  # It is not a repository.
        git, options = Git.confined(run, Path(run.workspace)), ("--name-only", "--relative", "--no-renames")
        if staged := set(names).intersection(await git.names("diff", "--cached", *options)):
            unstaged = await git.names("ls-files", "--modified", "--others", "--exclude-standard")
            return sorted(staged.intersection(unstaged))
    return []


@transaction()
def _next_run_tell(run_id: str, restored: list[str]) -> None:
    """Tell the next run about the undo. Otherwise the model would assume that its changes are still there."""
    lock_rows(Run, [run_id])
    if run := Run.objects.filter(id=run_id).only("conversation_id").first():
        text = f"{UNDO_NOTE} {some(restored, 50)}. Redo them only if you are asked to.]"
        Steer.objects.create(run=run, conversation_id=run.conversation_id, text=text)


def _branch_warning(keeper: Run) -> str:
    state = Clone.of(keeper).state
    warnings = [state.is_changed_since_check() and UNCHECKED, state.is_undone_in_history and STAYS_IN_HISTORY]
    return " ".join(each for each in warnings if each)


def _not_reached(run: Run, keeper: Run, old_branch: str, *, is_whole_branch: bool) -> list[str]:
    """Where the undone changes still are, since an undo changes only the clone and its branch."""
    runs = Run.objects.filter(conversation_id=run.conversation_id, id__gte="" if is_whole_branch else run.id)
    remotes = set(runs.exclude(pushed_to="").values_list("pushed_to", flat=True))
    places = [f"{remote} lacks the undo until you push again." for remote in remotes]
    if runs.filter(verdict=Run.Verdict.APPLIED).exists():
        places.append("Your checkout lacks the undo until you apply the branch again.")
    if old_branch not in ("", keeper.branch):
        reason = f"since you have checked out or changed {old_branch}"
        places.append(f"The undo is on the new branch {keeper.branch}, {reason}. It lacks any commit that you added.")
    return places


def _undoable(caller: Caller, run_id: str, request: UndoRequest) -> tuple[Run, Work, Run | None]:
    run = run_get_to_direct(caller=caller, run_id=run_id)
    if run.branch and run.verdict == Run.Verdict.DISCARDED:
        raise Conflict("This run's work has been discarded.", code="workspace_gone")
    work = Work.of(run, with_conversation=request.scope == "conversation")
    keeper = worktrees.clone_keeper(work.run)
    sharing = Q(id__in=[run_id, *work.run_ids])
    if keeper:  # Delivering the undo would also commit the unfinished work of the conversation's next run.
        sharing |= Q(conversation_id=keeper.conversation_id)
    for active in Run.objects.filter(sharing, status__in=Run.UNFINISHED):
        ended_check(active)
    if len(work.prefixes) > 1 and not keeper:
        raise Conflict(f"Run {run.id} ended before it had a worktree. Undo the run before it.")
    # A push that waits for approval, or a later run in another clone, would still deliver the undone changes.
    for parent in _won_by(keeper) if keeper else ():
        ended_check(parent)
        latest_check(parent)
    return run, work, keeper


class _Undo:
    def __init__(self, work: Work, request: UndoRequest) -> None:
        self.root = paths.Root(Path(work.run.caller.workspace))
        self._work, self._request, self._result = work, request, Undone([], [])
        self._wanted = [work.relative(path) for path in request.paths or [""]]
        self._kept = files.undone_folder() / new_id("undone")
        self._was_undone = False

    async def restore_all(self) -> Undone:
        work, result = self._work, self._result
        names = [name for name in await db(work.names) if any(is_under(name, each) for each in self._wanted)]
        folders = [name for name in await db(work.names, folders=True) if self._is_folder_wanted(name)]
        # A file may have replaced a folder, or a folder a file. So new entries are removed first, deepest first.
        opened = await self._folders_open(folders, were_removed=False)
        await self._files(names, are_new=True)
        await self._folders_close([each for each in opened if not each.first.before])
        opened += await self._folders_open(folders, were_removed=True)
        await self._files(names, are_new=False)
        await self._folders_close([each for each in opened if each.first.before])

        result.not_captured = await db(not_captured, work, self._wanted)
        known = [*names, *(name.removesuffix("/") for name in folders)]
        for path in filter(None, self._wanted):
            if not any(is_under(name, path) for name in known):
                result.skipped.append(LeftOut(path, await db(self._why_unknown, path)))
        result.restored.sort()
        result.skipped.sort(key=lambda each: each.path)
        result.kept_in = str(self._kept) if self._kept.exists() else ""
        result.incomplete = bool(result.skipped) or any(each.reason != IGNORED for each in result.not_captured)
        if not result.restored and not result.skipped:
            result.next = "That was already undone." if self._was_undone else "There was no file to restore."
        return result

    def _why_unknown(self, path: str) -> str:
        if missed := not_captured(self._work, [path]):
            return missed[-1].reason
        others = Work.of(self._work.run, with_conversation=True).names()
        return EARLIER if any(is_under(name, path) for name in others) else "the run did not change it"

    def _is_folder_wanted(self, name: str) -> bool:
        return any(is_under(name, each) or is_under(each, name.removesuffix("/")) for each in self._wanted)

    def _outstanding(self, names: list[str]) -> list[tuple[str, list[Stretch]]]:
        return self._not_undone(list(self._work.stretches(names)))

    def _not_undone(self, changed: list[tuple[str, list[Stretch]]]) -> list[tuple[str, list[Stretch]]]:
        found = [(name, [each for each in stretches if not each.last.undone]) for name, stretches in changed]
        self._was_undone |= not all(stretches for _, stretches in found)
        return [(name, stretches) for name, stretches in found if stretches]

    async def _files_outstanding(self, names: list[str]) -> list[tuple[str, list[Stretch]]]:
        """With each undone change that is there again, as after `git stash pop`."""
        changed = await db(list, self._work.stretches(names))
        undone = [(name, stretches) for name, stretches in changed if all(each.last.undone for each in stretches)]
        return self._not_undone(changed) + await asyncio.to_thread(self._returned, undone)

    def _returned(self, undone: list[tuple[str, list[Stretch]]]) -> list[tuple[str, list[Stretch]]]:
        return [
            (name, stretches[-1:])
            for name, stretches in undone
            if stretches and restoring.is_at(self.root, self.root.path / name, stretches[-1].last.after)
        ]

    async def _files(self, names: list[str], *, are_new: bool) -> None:
        for start in range(0, len(names), ROWS_AT_ONCE):
            done: list[FileChange] = []
            for name, stretches in await self._files_outstanding(names[start : start + ROWS_AT_ONCE]):
                if (stretches[0].first.before is None) == are_new:
                    try:
                        await self._file(self.root.path / name, stretches)
                    except HarnessError as error:
                        self._result.skipped.append(LeftOut(name, error.message))
                    else:
                        self._result.restored.append(name)
                        if are_new:
                            self._result.removed.append(name)
                        done += stretches[0].rows
            await db(_mark_undone, done)

    async def _file(self, path: Path, stretches: list[Stretch]) -> None:
        stretch, *later = stretches
        if later:
            raise Conflict("someone else also changed it, between the run's own changes")
        if (stretch.doubt or stretch.last.undone) and not self._request.include_uncertain:
            raise Conflict(UNCERTAIN)
        first, old, new = stretch.first, stretch.first.before, stretch.last.after
        in_row = await db(files.row_content, first, before=True) if old and old.is_in_row else None

        def restore() -> None:
            data = files.content(first.run_id, old) if old and not old.is_in_row else in_row
            restoring.file_restore(self.root, path, old, new, data, self._kept)
            if not old and new and new.is_in_row:
                restoring.emptied_remove(path.parent, self.root.path)

        await paths.changing(restore)

    async def _folders_open(self, names: list[str], *, were_removed: bool) -> list[Stretch]:
        def is_opened(name: str, whole: Stretch) -> bool:
            old, new = whole.first.before, whole.last.after
            # A folder above a wanted file may have been created or removed with it. Its permissions are not restored.
            is_wanted = not (old and new) or any(is_under(name, each) for each in self._wanted)
            is_due = (
                is_wanted and (new is None) == were_removed and (self._request.include_uncertain or not whole.doubt)
            )
            return is_due and restoring.folder_open(self.root, self.root.path / name, old, new)

        def open_all(found: list[tuple[str, list[Stretch]]]) -> list[Stretch]:
            joined = ((name, Stretch([row for each in stretches for row in each.rows])) for name, stretches in found)
            return [whole for name, whole in joined if is_opened(name, whole)]

        opened = []
        for start in range(0, len(names), ROWS_AT_ONCE):
            opened += await asyncio.to_thread(
                open_all, await db(self._outstanding, names[start : start + ROWS_AT_ONCE])
            )
        return opened

    async def _folders_close(self, opened: list[Stretch]) -> None:
        def close_all(batch: list[Stretch]) -> list[FileChange]:
            closed = (each for each in batch if restoring.folder_close(Path(each.last.path), each.first.before))
            return [row for each in closed for row in each.rows]

        opened.sort(key=lambda each: each.last.path, reverse=True)
        for start in range(0, len(opened), ROWS_AT_ONCE):
            await db(_mark_undone, await asyncio.to_thread(close_all, opened[start : start + ROWS_AT_ONCE]))


def _mark_undone(rows: list[FileChange]) -> None:
    if rows:
        with transaction():
            FileChange.objects.filter(id__in=[row.id for row in rows]).update(undone=True)


@transaction()
def _save_branch(run: Run) -> None:
    lock_rows(Run, run.caller.lineage)
    run.save(update_fields=["branch"])
    _won_by(run).update(branch=run.branch)
    bus.publish(ENDED_RUNS_TOPIC)


def _won_by(attempt: Run) -> QuerySet[Run]:
    conversation = Run.objects.filter(conversation_id=attempt.conversation_id).values("id")
    return Run.objects.filter(id=attempt.parent_id, winner__in=conversation)


def _checks_outdate(run: Run, keeper: Run) -> None:
    """Mark each check that ran on the undone changes."""
    own, keepers = (Q(conversation_id=each.conversation_id, id__gte=each.id) for each in (run, keeper))
    for each in [*Run.objects.filter(own | keepers, ended_at__isnull=False), *_won_by(keeper)]:
        if each.checked:
            run_update(each, checked=structs.replace(each.checked, is_outdated=True))
