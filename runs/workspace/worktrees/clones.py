"""Which clone a run works in, and what Harness remembers about it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from harness_site import home
from harness_site.auth.keys import digest
from runs.models import Run
from runs.workspace.changes import storage


class State(msgspec.Struct, omit_defaults=True):
    """Stored beside the clone, where no sandbox can write. A clone that 1.0.0 made has none."""

    start: str = ""
    """The commit on which the agent's work began."""
    commit: str = ""
    """The latest that was committed for a check or for delivery."""
    is_checking: bool = False
    """A check has begun on that commit, and what it leaves is still to be removed."""


@dataclass
class Clone:
    path: Path
    state: State

    @classmethod
    def of(cls, run: Run) -> Self:
        path = _path_of(run)
        try:
            return cls(path, msgspec.json.decode(_state_file(path).read_bytes(), type=State))
        except FileNotFoundError:
            return cls(path, State())

    def save(self) -> None:
        home.write_private(_state_file(self.path), msgspec.json.encode(self.state).decode())


def _state_file(clone: Path) -> Path:
    return clone.with_name(f"state-of-{clone.name}")


def _path_of(run: Run) -> Path:
    return storage.path_of(run.conversation_id) / f"clone-{digest(run.workspace)[:8]}"


def has_clone(run: Run) -> bool:
    """A subagent works in its parent's, and does not count."""
    return _works_in_clone_of(run, run)


def clone_keeper(run: Run) -> Run | None:
    """The run whose conversation's clone this one works in: itself, or one that started it. ORM code."""
    lineage = Run.objects.filter(id__in=run.caller.lineage)
    return next((each for each in lineage if _works_in_clone_of(run, each)), None)


def deliverer_for(run: Run) -> Run | None:
    """In whose name an ending run hands over its clone's work. None if another run is still to do that. ORM code."""
    if has_clone(run):
        return run
    keeper = clone_keeper(run)
    active = Run.objects.filter(status__in=Run.UNFINISHED)
    return keeper if keeper and not active.filter(conversation_id=keeper.conversation_id).exists() else None


def _works_in_clone_of(run: Run, keeper: Run) -> bool:
    return bool(run.caller.origin) and Path(run.caller.workspace).is_relative_to(_path_of(keeper))


def latest_branch(run: Run) -> str:
    """Where the conversation's work in this folder is so far, if anywhere. ORM code."""
    earlier = Run.objects.filter(conversation_id=run.conversation_id, workspace=run.workspace).exclude(branch="")
    return earlier.order_by("id").values_list("branch", flat=True).last() or ""
