"""Which clone a run works in, and what Harness remembers about it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness_site.auth.keys import digest
from runs.models import Run
from runs.workspace.worktrees.folders import path_of
from runs.workspace.worktrees.state import State, state_read, state_write

FINISH_PREFIX = "Finish the task: "


@dataclass
class Clone:
    run: Run
    path: Path
    state: State

    @classmethod
    def of(cls, run: Run) -> Self:
        path = _path_of(run)
        return cls(run, path, state_read(path))

    def save(self) -> None:
        state_write(self.path, self.state)


def _path_of(run: Run) -> Path:
    return path_of(run.conversation_id) / f"clone-{digest(run.workspace)[:8]}"


def has_clone(run: Run) -> bool:
    """A subagent works in its parent's clone, and does not count."""
    return _works_in_clone_of(run, run)


def branch_of(run: Run) -> str:
    """The name of the branch that will receive the run's work. Empty if it has no clone of its own."""
    return Clone.of(run).state.branch if has_clone(run) else ""


def clone_keeper(run: Run) -> Run | None:
    """The run whose conversation's clone this one works in: itself, or one that started it. ORM code."""
    lineage = Run.objects.filter(id__in=run.caller.lineage)
    return next((each for each in lineage if _works_in_clone_of(run, each)), None)


def deliverer_for(run: Run) -> Run | None:
    """The run under whose name an ending run delivers its clone's work. None if another run will do so. ORM code."""
    if has_clone(run):
        return run
    keeper = clone_keeper(run)
    active = Run.objects.filter(status__in=Run.UNFINISHED)
    return keeper if keeper and not active.filter(conversation_id=keeper.conversation_id).exists() else None


def _works_in_clone_of(run: Run, keeper: Run) -> bool:
    return bool(run.caller.origin) and Path(run.caller.workspace).is_relative_to(_path_of(keeper))


def author_of(run: Run) -> Run:
    """The run whose clone delivered this one's branch: the attempt that won, or itself. ORM code."""
    return (Run.objects.filter(id=run.winner).first() if run.winner else None) or run


def task_of(run: Run) -> str:
    """The prompt that describes the run's work. After a failed setup its own is like "Try again". ORM code."""
    before = Run.objects.filter(id=run.progress.follows).first() if run.progress.follows else None
    never_began = before and before.status == Run.Status.FAILED and not (before.steps or before.checked)
    has_no_task = never_began or run.progress.is_recheck or run.prompt.startswith(FINISH_PREFIX)
    return task_of(before) if before and has_no_task else run.prompt


def kept_commit(latest: Run, tip: str) -> str:
    """`State.kept` for a branch that `latest` delivered, and that is now at `tip`. ORM code."""
    state = Clone.of(author_of(latest)).state
    same_work = [latest, *Run.objects.filter(id=latest.parent_id, winner=latest.id)]
    is_taken = any(each.pushed_to or each.verdict == Run.Verdict.APPLIED for each in same_work)
    return tip if is_taken or tip != state.delivered else state.kept


def last_delivered(run: Run) -> Run | None:
    """The run whose branch has the work that this one continues. ORM code.

    That is in its own conversation, or else in its parent's if it is an attempt, or in the original of a fork.
    """
    in_folder = Run.objects.filter(workspace=run.workspace).order_by("id")
    own = in_folder.filter(conversation_id=run.conversation_id)
    if delivered := own.exclude(branch="").last():
        return delivered
    first = own.first() or run
    before = in_folder.filter(id=first.progress.follows or first.parent_id or "").first()
    return before and last_delivered(before)
