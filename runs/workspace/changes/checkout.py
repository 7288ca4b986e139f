"""One git checkout in a workspace, with the queries that change recording needs. Git runs in the sandbox."""

import asyncio
import os
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self, TypedDict, Unpack

from harness_site.auth.caller import Caller
from harness_site.config import MIB
from harness_site.errors import Unavailable
from runs.workspace import sandbox
from runs.workspace.changes.files import confined, record_folder


class Access(TypedDict, total=False):
    write_paths: list[Path]
    variables: dict[str, str]


class Blob(NamedTuple):
    mode: str
    digest: str


@dataclass(frozen=True)
class Checkout:
    caller: Caller
    top: str

    @classmethod
    async def of(cls, caller: Caller, git_dir: str) -> Self | None:
        """None if that is no longer a repository, or if its working tree is elsewhere."""
        if os.path.basename(git_dir) == ".git":
            top = os.path.dirname(git_dir)
        else:
            # A linked worktree's folder names its `.git` file, and a submodule's settings name its folder.
            linked = await sandbox.run(confined(caller), ["head", "-c", "4096", f"{git_dir}/gitdir"])
            named = await cls(caller, caller.workspace).git(
                "config", "--file", f"{git_dir}/config", "core.worktree", may_fail=True
            )
            place = os.path.dirname(linked.text.strip()) if linked.ok else named.strip()
            guess = os.path.normpath(os.path.join(git_dir, place)) if place else caller.workspace
            found = await cls(caller, guess).git("rev-parse", "--absolute-git-dir", "--show-toplevel", may_fail=True)
            its_dir, _, top = found.removesuffix("\n").partition("\n")
            if os.path.realpath(its_dir) != git_dir:
                return None
        is_related = f"{top}/".startswith(f"{caller.workspace}/") or caller.workspace.startswith(f"{top}/")
        return cls(caller, top) if is_related and os.path.exists(f"{git_dir}/HEAD") else None

    async def git(self, *arguments: str, stdin: str = "", may_fail: bool = False, **options: Unpack[Access]) -> str:
        done = await sandbox.git(
            confined(self.caller),
            *("-C", self.top, *arguments),
            stdin=os.fsencode(stdin),
            timeout_seconds=180,
            max_output_bytes=128 * MIB,
            **options,
        )
        if not done.ok and not may_fail:
            raise Unavailable(f"git failed: {done.error}")
        return os.fsdecode(done.stdout) if done.ok else ""

    @asynccontextmanager
    async def files(self, blobs: Iterable[tuple[str, Blob]]) -> AsyncIterator[Path]:
        """A temporary folder with these files as a checkout would write them, with line endings and filters applied.

        A file that cannot be written is left out.
        """
        folder = Path(tempfile.mkdtemp(prefix="checkout-", dir=record_folder(self.caller.run_id))).resolve()
        try:
            if listing := "".join(f"{blob.mode} {blob.digest}\t{name}\0" for name, blob in blobs):
                there = Access(write_paths=[folder], variables={"GIT_INDEX_FILE": str(folder / "index")})
                whole = ("-c", "core.splitIndex=false", "-c", "core.sparseCheckout=false")
                await self.git(*whole, "update-index", "-z", "--index-info", stdin=listing, may_fail=True, **there)
                await self.git(*whole, "checkout-index", "--all", f"--prefix={folder}/files/", may_fail=True, **there)
            yield folder / "files"
        finally:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
