"""One repository inside a clone, beside the user's checkout of it: the top, or a submodule."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from runs.workspace.sandbox.tool_settings import read_text
from runs.workspace.worktrees.checkout import Checkout
from runs.workspace.worktrees.clones import Clone
from runs.workspace.worktrees.git import Git

BASE_REF = "refs/harness/base"
"""The user's commit from which it was made. It need not be on any branch."""
NOT_USERS = ("--not", "--remotes", "--glob=refs/harness/*")
"""Leaves out the commits that the user's repository has."""


@dataclass(frozen=True)
class Part:
    clone: Clone
    path: Path
    users: Checkout | None
    """None for a submodule that the user has not checked out."""

    @classmethod
    async def top_of(cls, clone: Clone) -> Self:
        return cls(clone, clone.path, await Checkout.of(clone.run))

    @property
    def git(self) -> Git:
        """Uses the user's filters, even if the agent has changed the clone's settings."""
        git = Git.confined(self.clone.run, self.path, clone=self.clone.path)
        if not (self.users and self.clone.state.is_configured):
            return git
        git = git.with_options(read_paths=[self.users.lfs_folder / "objects"])
        return git.with_settings(*map("=".join, self.users.filters.items()))

    @property
    def git_dir(self) -> Path:
        """Git may move a submodule's git folder into its parent's at any time."""
        named = read_text(str(self.path / ".git")).removeprefix("gitdir:").replace("\0", "").strip()
        folder = Path(os.path.normpath(self.path / named))
        return folder if named and folder.is_relative_to(self.clone.path) else self.path / ".git"

    def name_of(self, path: str = "") -> str:
        """From the top of the clone."""
        return str((self.path / path).relative_to(self.clone.path))

    def own(self, names: list[str]) -> list[str]:
        """Takes paths from the top of the clone. Returns those in this part, relative to its top."""
        paths = (self.clone.path / name for name in names)
        return [str(path.relative_to(self.path)) for path in paths if path.is_relative_to(self.path)]

    async def submodules(self) -> list[Self]:
        """Includes the submodules whose folders are empty."""
        if not await asyncio.to_thread(os.path.lexists, self.path / ".gitmodules"):
            return []
        theirs = await self.users.submodules() if self.users else {}
        return [type(self)(self.clone, self.path / path, theirs.get(path)) for path in await self.git.gitlinks()]

    @property
    def is_checked_out(self) -> bool:
        return os.path.lexists(self.path / ".git") and self.path == self.path.resolve()

    async def with_submodules(self) -> list[Self]:
        """All that are checked out, each after those inside it."""
        inner = [
            part for each in await self.submodules() if each.is_checked_out for part in await each.with_submodules()
        ]
        return [*inner, self]
