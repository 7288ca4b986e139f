"""Git LFS keeps files beside git's objects, so a fetch does not bring them."""

import asyncio
import hashlib
import os
import re
import secrets
from pathlib import Path

from harness_site.config import MIB
from harness_site.errors import Invalid
from runs.workspace import paths
from runs.workspace.worktrees.checkout import Checkout
from runs.workspace.worktrees.commits import new_changes
from runs.workspace.worktrees.parts import Part

MAX_POINTER_BYTES = 1024
_POINTER = re.compile(r"^oid sha256:([0-9a-f]{64})$", re.MULTILINE)


async def lfs_deliver(part: Part, users: Checkout, commit: str) -> None:
    """Copy the files that new commits point to into the user's store."""
    store = part.git_dir / "lfs" / "objects"
    if not store.exists():
        return
    blobs = {each.object_id for each in await new_changes(part.git, commit) if each.mode.startswith("100")}
    sizes = await part.git("cat-file", "--batch-check=%(objectname) %(objectsize)", stdin="\n".join(blobs).encode())
    small = [blob for blob, size in re.findall(r"(\w+) (\d+)", sizes) if int(size) <= MAX_POINTER_BYTES]
    for oid in set(_POINTER.findall(await part.git("cat-file", "--batch", stdin="\n".join(small).encode()))):
        place = Path(oid[:2], oid[2:4], oid)
        await asyncio.to_thread(_copy_checked, store / place, users.lfs_folder / "objects" / place)


def _copy_checked(source: Path, target: Path) -> None:
    """Verify the hash: the agent could have written the source, and git-lfs assumes that a file's name is its hash."""
    if paths.status_of(target) or not paths.status_of(source):
        return
    draft, digest = target.with_name(f".{secrets.token_hex(8)}.tmp"), hashlib.sha256()
    try:
        with paths.opened(source) as reader, paths.opened(draft, append=True) as writer:
            while data := reader.read(MIB):
                digest.update(data)
                writer.write(data)
        if digest.hexdigest() != target.name:
            raise Invalid(f"The Git LFS file {target.name} is damaged.")
        with paths.parent_of(target) as folder:
            os.replace(draft.name, target.name, src_dir_fd=folder, dst_dir_fd=folder)
    finally:
        if paths.status_of(draft):
            paths.remove(draft)
