"""How Harness itself runs git for a worktree: in the sandbox, or as the user in the user's own repository."""

import os
import re
import secrets
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self, Unpack

from harness_site.auth.caller import Caller, Permissions
from harness_site.config import MIB
from harness_site.errors import Unavailable
from harness_site.text import clean
from harness_site.writable import is_trusted
from runs.models import Run
from runs.workspace import sandbox
from runs.workspace.sandbox.environment import without_secrets
from runs.workspace.sandbox.programs import Options

TIMEOUT_SECONDS = 600
GITLINK = "160000"
"""The mode of a submodule's entry."""

_ALWAYS = ("gc.auto=0", "maintenance.auto=false", "submodule.recurse=false", "log.showSignature=false")
_LOGINS = re.compile(
    r"(GH|GITHUB|GLAB|GITLAB|GCM)_\w+|(?i:(https?|all|no)_proxy)|(GIT|SSH)_ASKPASS|GIT_SSH(_COMMAND)?"
    r"|GIT_CONFIG_(GLOBAL|SYSTEM|NOSYSTEM|COUNT|KEY_\d+|VALUE_\d+)|KRB5CCNAME"
)


class Change(NamedTuple):
    path: str
    mode: str
    object_id: str
    """The object id of the new side. All zeros for a deletion."""


@dataclass(frozen=True)
class Git:
    caller: Caller
    folder: Path
    settings: tuple[str, ...] = ()
    options: Options | None = None

    @classmethod
    def confined(cls, run: Run, folder: Path, *, clone: Path | None = None) -> Self:
        """In the sandbox of the run's folder or its clone, with no network, whatever the run's own permissions.

        Attributes, settings and the scripts that filters run may all be the agent's.
        """
        caller = in_users_folder(run).replace(permissions=Permissions(network="deny"))
        return cls(caller.replace(workspace=str(clone), origin=run.workspace) if clone else caller, folder)

    @classmethod
    def as_user(cls, caller: Caller, top: Path) -> Self:
        """With the user's settings and logins. Only for what reads no working files and so starts no filter."""
        variables = {name: value for name, value in os.environ.items() if _LOGINS.fullmatch(name)}
        # Git looks up ssh and credential helpers there, and a run could have written one into the workspace.
        safe = (each for each in os.get_exec_path() if is_trusted(each) and not Path(each).is_relative_to(top))
        variables |= {"PATH": os.pathsep.join(safe), "GIT_CEILING_DIRECTORIES": str(top.parent)}
        caller = caller.replace(permissions=Permissions(sandbox="local", network="allow"))
        return cls(caller, top, options={"variables": variables})

    def with_settings(self, *settings: str) -> Self:
        return replace(self, settings=(*self.settings, *settings))

    def with_options(self, **more: Unpack[Options]) -> Self:
        """Add options for every call. Paths and variables are added to the existing ones."""
        old = self.options or {}
        more["read_paths"] = [*old.get("read_paths", ()), *more.get("read_paths", ())]
        more["write_paths"] = [*old.get("write_paths", ()), *more.get("write_paths", ())]
        more["variables"] = {**old.get("variables", {}), **more.get("variables", {})}
        return replace(self, options={**old, **more})

    def with_index_in(self, scratch: Path) -> Self:
        """With a new, empty index, so that the repository's own is not changed."""
        git = self.with_settings("core.sparseCheckout=false", "core.splitIndex=false", "index.sparse=false")
        index = scratch / f"index-{secrets.token_hex(4)}"
        return git.with_options(write_paths=[scratch], variables={"GIT_INDEX_FILE": str(index)})

    def _options(self, more: Options) -> Options:
        limits: Options = {"timeout_seconds": TIMEOUT_SECONDS, "max_output_bytes": 128 * MIB}
        return {"folder": self.folder, **limits, **(self.with_options(**more).options or {})}

    async def attempt(self, *arguments: str, **options: Unpack[Options]) -> sandbox.Finished:
        settings = (word for setting in (*_ALWAYS, *self.settings) for word in ("-c", setting))
        return await sandbox.git(self.caller, *settings, *arguments, **self._options(options))

    async def __call__(self, *arguments: str, **options: Unpack[Options]) -> str:
        """Its output, without the last line's end. Raises `Unavailable` if it fails."""
        done = await self.attempt(*arguments, **options)
        if not done.ok:
            raise Unavailable(f"git {arguments[0]} failed: {without_logins(done.error)}")
        return os.fsdecode(done.stdout).removesuffix("\n")

    def program(self, name: str) -> str | None:
        return shutil.which(name, path=(self.options or {}).get("variables", {}).get("PATH"))

    async def run(self, *argv: str, **options: Unpack[Options]) -> sandbox.Finished:
        """Another program, in the same way."""
        return await sandbox.run(self.caller, argv, **self._options(options))

    async def names(self, command: str, *arguments: str, **options: Unpack[Options]) -> list[str]:
        return (await self(command, "-z", *arguments, **options)).split("\0")[:-1]

    async def changes(self, command: str, *arguments: str) -> list[Change]:
        """The changes that `diff-tree`, `diff-index` or `log` prints."""
        fields = await self.names(command, "-r", "--raw", "--no-abbrev", "--no-renames", *arguments)
        pairs = zip(fields[1::2], map(str.split, fields[::2]), strict=True)
        return [Change(path, words[1], words[3]) for path, words in pairs]

    async def commit_of(self, name: str) -> str:
        """Empty if there is none."""
        return (await self.attempt("rev-parse", "--verify", "--quiet", f"{name}^{{commit}}")).text.strip()

    async def linked_commit(self, commit: str, submodule: str) -> str:
        """The submodule's commit as recorded in `commit`. Empty if it has none."""
        return (await self.attempt("rev-parse", "--verify", "--quiet", f"{commit}:{submodule}")).text.strip()

    async def current_branch(self) -> str:
        return os.fsdecode((await self.attempt("branch", "--show-current")).stdout).strip()

    async def contains(self, commit: str, ancestor: str) -> bool:
        return (await self.attempt("merge-base", "--is-ancestor", ancestor, commit)).ok

    async def filters_of(self, paths: Iterable[str], *options: str) -> dict[str, str]:
        """The filter that the attributes name, for each path that has one."""
        fields = await self.names("check-attr", *options, "--stdin", "filter", stdin=listing(paths))
        pairs = zip(fields[::3], fields[2::3], strict=True)
        return {path: name for path, name in pairs if name not in ("unspecified", "unset", "set")}

    async def gitlinks(self) -> dict[str, str]:
        """The commit of each submodule in the index."""
        found = re.findall(rf"\x00{GITLINK} (\w+) \d\t([^\0]+)", "\0" + await self("ls-files", "--stage", "-z"))
        return {path: commit for commit, path in found}


def in_users_folder(run: Run) -> Caller:
    """Not attributed to any run, since what git writes is not the agent's work."""
    return run.caller.replace(workspace=run.workspace, origin="", lineage=())


def listing(entries: Iterable[str]) -> bytes:
    """For a command that reads its input with `-z`."""
    return b"".join(os.fsencode(entry) + b"\0" for entry in entries)


def without_logins(text: str) -> str:
    """With no name or token in a web address. An ssh address needs its user's name."""
    return re.sub(r"https?://\S+", lambda address: without_secrets(address[0].partition("?")[0]), text)


def some(paths: Iterable[str], limit: int = 8) -> str:
    """A short list of paths, for use in a message."""
    names = sorted(map(clean, paths))
    return ", ".join(names[:limit]) + (f" and {len(names) - limit:,} more" if len(names) > limit else "")
