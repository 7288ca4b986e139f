"""Push a run's branch from the user's repository, with the user's logins, which no sandbox sees."""

import asyncio
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness_site import home
from harness_site.auth.caller import HOME_KEY, Caller
from harness_site.auth.keys import digest
from harness_site.errors import Conflict, Invalid
from harness_site.text import shorten
from runs.policy.grants import is_granted
from runs.toolkit.tool import HARNESS_APP
from runs.workspace.sandbox.repository import repository_of
from runs.workspace.worktrees.checkout import Checkout
from runs.workspace.worktrees.git import Git, without_logins

PUSH_GRANT = "push"


@dataclass(frozen=True)
class Remote:
    git: Git
    name: str
    addresses: tuple[str, ...]
    """Where a push goes, without logins."""
    is_only: bool

    @classmethod
    async def of(cls, git: Git, branch: str) -> Self:
        """Where the user's own `git push` would go from that branch."""
        names = (await git("remote")).split()
        keys = (f"branch.{branch}.pushRemote", "remote.pushDefault", f"branch.{branch}.remote")
        chosen = [(await git.attempt("config", "--get", key)).text.strip() for key in keys]
        name = next((each for each in (*chosen, "origin") if each in names), names[0] if len(names) == 1 else "")
        if not names:
            raise Invalid(
                f"{git.folder} has no remote to push to. Add one: git remote add origin URL", code="no_remote"
            )
        if not name:
            fix = "Choose one: git config remote.pushDefault NAME"
            raise Invalid(f"{git.folder} has several remotes ({', '.join(names)}). {fix}", code="no_remote")
        addresses = (await git("remote", "get-url", "--push", "--all", "--", name)).split("\n")
        return cls(git, name, tuple(map(without_logins, addresses)), len(names) == 1)

    @property
    def grant(self) -> str:
        return f"{PUSH_GRANT}:{self.git.folder}"

    async def is_granted(self, caller: Caller) -> bool:
        tool = f"{HARNESS_APP}.{self.grant}"
        return await is_granted(key=caller.key, tool=tool, fingerprint=self.fingerprint, sessions=("", *caller.lineage))

    def grant_command(self, caller: Caller) -> str:
        for_key = () if caller.key == HOME_KEY else ("--key", caller.key)
        return home.command("grant", f"{HARNESS_APP}.{self.grant}", *for_key)

    @property
    def fingerprint(self) -> str:
        """A grant expires when the address changes, which a run in the user's folder could cause."""
        return digest("\n".join(self.addresses))

    @property
    def shown(self) -> str:
        return f"{self.name} ({', '.join(self.addresses)})"

    async def push(self, users: Checkout, commit: str, branch: str) -> None:
        """Only that commit, to only that name, and never forced. Repeating it changes nothing."""
        # With hooks off, nothing else uploads LFS files. Their URL is the user's, as the branch is not checked out.
        if await self._uses_lfs(users, commit):
            await self._send("lfs", "push", self.name, commit)
        options = ("--quiet", "--no-verify", "--no-follow-tags", "--no-signed", "--recurse-submodules=check")
        await self._send("push", *options, "--", self.name, f"{commit}:refs/heads/{branch}")

    async def _uses_lfs(self, users: Checkout, commit: str) -> bool:
        if "lfs" not in users.filter_names:
            return False
        unpushed = (commit, "--not", f"--remotes={self.name}")
        return bool(
            await users.git("log", "-1", "--format=%H", "--no-textconv", "--no-renames", "-G^oid sha256:", *unpushed)
        )

    async def _send(self, *arguments: str) -> None:
        git = self.git.with_settings(f"remote.{self.name}.mirror=false", "advice.pushUpdateRejected=false")
        done = await git.attempt(*arguments, variables={"GCM_INTERACTIVE": "never"})
        if not done.ok:
            raise Conflict(f"The push to {self.shown} failed:\n{shorten(without_logins(done.error), 1500)}")


def is_push_grant(name: str) -> bool:
    return name.partition(":")[0] == f"{HARNESS_APP}.{PUSH_GRANT}"


async def push_grant(caller: Caller, name: str) -> tuple[str, str]:
    """The full name and fingerprint for `harness.push:FOLDER`. With no folder it means the current one."""
    folder = await asyncio.to_thread(lambda: os.path.realpath(os.path.expanduser(name.partition(":")[2] or ".")))
    remote = await remote_in(caller, folder)
    return f"{HARNESS_APP}.{remote.grant}", remote.fingerprint


async def remote_in(caller: Caller, folder: str) -> Remote:
    """Where a run that started there now would push."""
    if not (repository := await asyncio.to_thread(repository_of, folder)):
        raise Invalid(f"{folder} is not in a git repository. Name one: {HARNESS_APP}.{PUSH_GRANT}:FOLDER")
    git = Git.as_user(caller.replace(workspace=folder), Path(repository.top))
    return await Remote.of(git, await git.current_branch())
