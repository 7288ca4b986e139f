"""Open a pull request for a pushed branch, through the user's own `gh` or `glab`."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import msgspec

from harness_site.errors import Conflict, Unavailable
from harness_site.text import shorten
from runs.workspace.sandbox import Finished
from runs.workspace.worktrees.git import without_logins
from runs.workspace.worktrees.remotes import Remote

_HOST = re.compile(r"(?:\w+://)?(?:[^@/]+@)?([^:/]*)")
_PROGRAMS = {"gitlab": "glab", "github": "gh"}
_QUIET = {"GH_PROMPT_DISABLED": "1", "GH_NO_UPDATE_NOTIFIER": "1", "GLAB_CHECK_UPDATE": "false"}


class _Listed(msgspec.Struct):
    url: str = ""
    web_url: str = ""
    """GitLab's name for it."""


def host_of(remote: Remote) -> str:
    """Empty for a folder on this machine."""
    return found[1].lower() if (found := _HOST.match(remote.addresses[0])) else ""


def program_for(host: str) -> str:
    """Empty if the host's name does not say which forge it is, or whether it is one."""
    return next((program for word, program in _PROGRAMS.items() if word in host), "")


@dataclass(frozen=True)
class Forge:
    remote: Remote
    name: str
    program: str

    @classmethod
    async def of(cls, remote: Remote) -> Self:
        """By the remote's host, or else by which is installed and logged in there."""
        host = host_of(remote)
        names = [known] if (known := program_for(host)) else ["gh", "glab"]
        installed = [cls(remote, name, program) for name in names if (program := remote.git.program(name))]
        if not installed:
            raise Unavailable(
                f"A pull request needs {' or '.join(names)}, which is not on Harness's PATH. "
                f"Install it, and log in: {names[0]} auth login"
            )
        if len(installed) > 1 and host and not (await installed[0]._run("auth", "status", "--hostname", host)).ok:
            return installed[1]
        return installed[0]

    async def _run(self, *arguments: str) -> Finished:
        return await self.remote.git.run(self.program, *arguments, variables=_QUIET, timeout_seconds=120)

    @property
    def _repository(self) -> list[str]:
        """With several remotes, `gh` and `glab` could prompt, or choose a remote that was not approved."""
        return [] if self.remote.is_only else [f"--repo={self.remote.addresses[0]}"]

    async def find(self, branch: str) -> str:
        """The address of the branch's open pull request, if it has one."""
        if self.name == "gh":
            done = await self._run("pr", "list", *self._repository, "--head", branch, "--json", "url")
        else:
            done = await self._run("mr", "list", *self._repository, "--source-branch", branch, "--output", "json")
        with suppress(msgspec.DecodeError):
            for listed in msgspec.json.decode(done.stdout, type=list[_Listed]):
                return listed.web_url or listed.url
        return ""

    async def open(self, branch: str, *, onto: str, title: str, body: str) -> str:
        """Returns its URL. Without `onto` it targets the repository's default branch."""
        if self.name == "gh":
            arguments = ["pr", "create", "--head", branch, "--body", body, *(["--base", onto] if onto else [])]
        else:
            arguments = ["mr", "create", "--yes", "--source-branch", branch, "--description", body]
            arguments += ["--target-branch", onto] if onto else []
            # Despite `--repo`, it would look for the branch in a remote named upstream.
            arguments += [option.replace("--repo", "--head", 1) for option in self._repository]
        done = await self._run(*arguments, "--title", title, *self._repository)
        if done.ok and (addresses := re.findall(r"https?://\S+", done.text)):
            return str(addresses[-1])
        if address := await self.find(branch):
            return address
        raise Conflict(
            f"{self.name} could not open the pull request: {shorten(without_logins(done.error or done.text), 1500)}\n"
            f"To see whether it is logged in: {self.name} auth status"
        )
