"""What is stored about a clone. It is kept beside the clone, where no sandbox can write."""

import json
from pathlib import Path

import msgspec

from harness_site import home


class State(msgspec.Struct, omit_defaults=True):
    """A clone that 1.0.0 made starts with the defaults."""

    is_incomplete: bool = False
    """It is being made, or a crash interrupted that."""
    is_configured: bool = False
    shared_cache: str = ""
    branch: str = ""
    onto: str = ""
    """The branch that the user was on."""
    start: str = ""
    """The commit on which the agent's work began."""
    is_users_start: bool = False
    """Whether `start` contains only the user's work, and none by an agent."""
    kept: str = ""
    """The latest commit that an undo must not rewrite: it is the user's, or it has been pushed or applied."""
    run_starts: dict[str, str] = {}
    """The value of `delivered` when each run began."""
    has_uncommitted: bool = False
    copied: list[str] = []
    needs_setup: bool = False
    has_setup_begun: bool = False
    leftovers: dict[str, str] = {}
    """What setup left that git does not ignore: each file with its digest, or a large folder with none."""
    commit: str = ""
    """The latest commit made for a check or for delivery."""
    draft: str = ""
    """A commit that Harness made for a check and has not delivered. Its next commit replaces it."""
    passed: str = ""
    """The latest commit that passed a check."""
    is_checking: bool = False
    """A check has begun on that commit, and what it leaves is still to be removed."""
    delivered: str = ""
    """Where Harness last put the user's branch."""
    is_undone_in_history: bool = False
    """What the latest undo took out is still in a commit that could not be rewritten."""
    rewritten: dict[str, str] = {}
    """Each commit that the latest rewrite replaced, with its replacement, or with nothing if it was dropped."""
    has_undelivered: bool = False
    """It holds work that is nowhere else."""

    def is_changed_since_check(self, tip: str = "") -> bool:
        """Whether a check passed on another commit than `tip`, which by default is the clone's latest."""
        return self.passed not in ("", tip or self.commit)


def state_file(clone: Path) -> Path:
    return clone.with_name(f"state-of-{clone.name}")


def state_read(clone: Path) -> State:
    try:
        return msgspec.convert(json.loads(state_file(clone).read_bytes()), State)
    except FileNotFoundError:
        return State()


def state_write(clone: Path, state: State) -> None:
    # Unlike msgspec, json can write a file name that is not UTF-8.
    home.write_private(state_file(clone), json.dumps(msgspec.to_builtins(state)))
