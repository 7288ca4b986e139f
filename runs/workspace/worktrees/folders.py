"""Where clones are stored in Harness's home, and how they are deleted with all that was kept for them."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from harness_site import home
from harness_site.auth.keys import digest
from harness_site.config import config
from runs.models import Run
from runs.workspace.sandbox.keeper.temporary import tree_remove as tree_remove
from runs.workspace.sandbox.layout import cache_folder
from runs.workspace.worktrees.state import state_file, state_read


def path_of(conversation_id: str) -> Path:
    return config.home / "conversations" / digest(conversation_id)[:16]


def folder_of(conversation_id: str) -> Path:
    """Holds the conversation's clones."""
    (folder := path_of(conversation_id)).mkdir(parents=True, exist_ok=True)
    if not (folder / "id").exists():
        home.write_private(folder / "id", conversation_id)
    return folder


@asynccontextmanager
async def scratch_folder() -> AsyncIterator[Path]:
    (caches := home.path("cache")).mkdir(exist_ok=True)
    # Named like a cache, so that retention deletes one that a crash left.
    (folder := caches / os.urandom(8).hex()).mkdir()
    try:
        yield folder
    finally:
        await asyncio.to_thread(tree_remove, folder)


def holds_undelivered_work(last: Run) -> bool:
    """Whether a clone of that run's conversation has work that is nowhere else."""
    states = map(state_read, path_of(last.conversation_id).glob("clone-*"))
    # For a clone that 1.0.0 made, only the run has this information.
    return any(state.has_undelivered if state.is_configured else not last.branch for state in states)


def folder_rename_for_removal(conversation_folder: Path) -> Path:
    """Rename it and its clones' sandbox homes, which is quick. The next run then makes new ones."""
    renamed = conversation_folder.with_name(f"{os.urandom(8).hex()}.old")
    for clone in conversation_folder.glob("clone-*"):
        with suppress(FileNotFoundError):
            cache_folder(str(clone)).rename(cache_folder(str(renamed / clone.name)))
    with suppress(FileNotFoundError):
        conversation_folder.rename(renamed)
    return renamed


def folder_remove(conversation_folder: Path) -> None:
    """With its clones' sandbox homes, and a repository's shared caches once its last clone has gone."""
    for clone in list(conversation_folder.glob("clone-*")):
        shared = state_read(clone).shared_cache
        tree_remove(cache_folder(str(clone)))
        tree_remove(clone)
        state_file(clone).unlink(missing_ok=True)
        others = conversation_folder.parent.glob("*/clone-*")
        if shared and not any(state_read(other).shared_cache == shared for other in others):
            tree_remove(Path(shared))
    tree_remove(conversation_folder)
