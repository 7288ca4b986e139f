"""The user's own checkout, or one of its submodules, and those of its settings that decide what a commit holds."""

import asyncio
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness_site.errors import Invalid
from runs.models import Run
from runs.worker.folders import folder_check
from runs.workspace.sandbox.borrowed import submodules_of
from runs.workspace.sandbox.repository import Repository, repository_of
from runs.workspace.worktrees.git import Git, in_users_folder

_FILTER_COMMAND = re.compile(r"filter\.(.+)\.(clean|smudge|process)")


@dataclass(frozen=True)
class Checkout:
    run: Run
    top: Path
    git_dir: Path
    settings: dict[str, str]
    """All the settings that the user's git sees there, logins included."""

    @classmethod
    async def of(cls, run: Run) -> Self:
        folder_check(run)
        if not (repository := await asyncio.to_thread(repository_of, run.workspace)):
            raise no_repository(run)
        return await cls._read(run, repository)

    @classmethod
    async def _read(cls, run: Run, repository: Repository) -> Self:
        top = Path(repository.top)
        listed = await Git.as_user(in_users_folder(run), top).names("config", "--list", "--show-scope")
        entries = (
            entry.partition("\n") for scope, entry in zip(listed[::2], listed[1::2], strict=True) if scope != "command"
        )
        return cls(run, top, Path(repository.git_dir), {key: value if has else "true" for key, has, value in entries})

    async def submodules(self) -> dict[str, Self]:
        found = await asyncio.to_thread(submodules_of, str(self.top))
        return {path: await self._read(self.run, repository) for path, repository in found.items()}

    @property
    def git(self) -> Git:
        """In the sandbox."""
        settings = (*map("=".join, self.filters.items()), f"core.attributesFile={self.attributes_file}")
        git = Git.confined(self.run, self.top).with_settings(*settings)
        return git.with_options(read_paths=[self.attributes_file, self.lfs_folder / "objects"])

    @property
    def users_git(self) -> Git:
        return Git.as_user(in_users_folder(self.run), self.top)

    def is_on(self, key: str) -> bool:
        return self.settings.get(key, "").lower() in ("true", "yes", "on", "1")

    @property
    def filter_names(self) -> set[str]:
        return {found[1] for key, value in self.settings.items() if value and (found := _FILTER_COMMAND.fullmatch(key))}

    @property
    def filters(self) -> dict[str, str]:
        """Each is required: git would otherwise take the unfiltered file when a filter cannot run in the sandbox."""
        settings = {}
        for name in self.filter_names:
            if process := self.settings.get(f"filter.{name}.process"):
                settings[f"filter.{name}.process"] = process
            for direction in ("clean", "smudge"):
                settings[f"filter.{name}.{direction}"] = self.settings.get(f"filter.{name}.{direction}") or "cat"
            settings[f"filter.{name}.required"] = "true"
        return settings

    @property
    def no_filters(self) -> list[str]:
        """Settings that turn them all off."""
        parts = ("clean=", "smudge=", "process=", "required=false")
        return [f"filter.{name}.{part}" for name in self.filter_names for part in parts]

    @property
    def attributes_file(self) -> Path:
        default = f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/git/attributes"
        return Path(os.path.realpath(self.top / os.path.expanduser(self.settings.get("core.attributesfile", default))))

    @property
    def lfs_folder(self) -> Path:
        storage = self.settings.get("lfs.storage")
        return Path(os.path.realpath(self.git_dir / storage)) if storage else self.git_dir / "lfs"

    async def is_checked_out(self, branch: str) -> bool:
        """Here, or in another of the user's worktrees."""
        return f"branch refs/heads/{branch}" in (await self.users_git("worktree", "list", "--porcelain")).split("\n")


def no_repository(run: Run) -> Invalid:
    if run.has_ended:
        message = f"The run's repository is no longer at {run.workspace}. Move it back, or use git for the branch."
    else:
        message = (
            f"A worktree needs a git repository with a commit, and {run.workspace} is not in one. "
            "Commit there first, or run without a worktree."
        )
    return Invalid(message, code="not_a_repository")
