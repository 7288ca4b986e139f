"""Keep the packages that setup installed, so that the next clone with the same inputs gets a copy at once.

A warm cache saves only the download. Unpacking, resolving and compiling are most of an install. The copy is taken
before any model has worked in the clone, and is stored where no sandbox can write.
"""

import asyncio
import hashlib
import mmap
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from runs.workspace.sandbox.environment import command_environment
from runs.workspace.sandbox.keeper.temporary import tree_remove
from runs.workspace.sandbox.layout import cache_folder
from runs.workspace.sandbox.programs import is_confined
from runs.workspace.sandbox.tool_settings import read_text
from runs.workspace.workspaces import workspace_extras
from runs.workspace.worktrees.commits import digest_of
from runs.workspace.worktrees.folders import scratch_folder
from runs.workspace.worktrees.git import listing
from runs.workspace.worktrees.inputs import Sources, Used
from runs.workspace.worktrees.parts import Part

MAX_AGE_SECONDS = 12 * 3600
"""Unpinned requirements may resolve to another version later."""
MAX_KEPT = 2
# What a virtualenv, npm, pnpm and both kinds of yarn write. Any other setup is always run.
_INSTALL_MARKS = {"pyvenv.cfg", ".package-lock.json", ".modules.yaml", ".yarn-integrity", ".yarn-state.yml"}
_INTERPRETERS = ("python", "python3", "node")


class Mentions(msgspec.Struct):
    """Scripts and editable installs hold the paths of the clone and of its sandbox's home."""

    names: list[bytes]
    """The parts of those paths that differ between clones. They have the same length for every clone."""
    files: dict[str, list[bytes]]
    """The files and links that hold one, in each of the two folders."""


def _folders(top: Part) -> dict[str, Path]:
    return {"clone": top.path, "home": cache_folder(str(top.path))}


def _names(top: Part) -> list[bytes]:
    return [os.fsencode(Path(*folder.parts[-2:])) for folder in _folders(top).values()]


async def place_for(parts: list[Part]) -> Path:
    """A path named after all of setup's inputs except the tracked files. Each copy adds their digest."""
    top = parts[-1]
    run, state = top.clone.run, top.clone.state
    submodules = [part.name_of() for part in parts]
    variables = command_environment(confined=True) | (await workspace_extras(run.caller)).variables

    def on_disk() -> object:
        programs = [os.path.realpath(path) for name in _INTERPRETERS if (path := shutil.which(name))]
        copied = [(name, digest_of(top.path / name)) for name in state.copied]
        sparse = read_text(f"{top.path}/.git/info/sparse-checkout")
        return [(path, os.stat(path).st_mtime_ns) for path in programs], copied, sparse

    terms = (run.tenant, run.project, submodules, sorted(variables.items()), await asyncio.to_thread(on_disk))
    return Path(state.shared_cache, "installs", hashlib.sha256(ascii(terms).encode()).hexdigest()[:32])


def _survey(folder: Path, entries: list[str], names: list[bytes]) -> tuple[list[bytes], bool]:
    """Which files hold one of the names, and whether packages were installed there."""
    mentioning, has_mark = [], False
    pending = [os.path.join(folder, entry.rstrip("/")) for entry in entries]
    while pending:
        path = pending.pop()
        has_mark |= os.path.basename(path) in _INSTALL_MARKS
        if os.path.islink(path):
            is_mentioned = any(name in os.fsencode(os.readlink(path)) for name in names)
        elif os.path.isdir(path):
            pending += (entry.path for entry in os.scandir(path))
            continue
        # Python corrects the path in a compiled module when it loads one.
        elif os.path.isfile(path) and os.path.getsize(path) and not path.endswith(".pyc"):
            with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                is_mentioned = any(data.find(name) >= 0 for name in names)
        else:
            continue
        if is_mentioned:
            mentioning.append(os.fsencode(os.path.relpath(path, folder)))
    return mentioning, has_mark


async def keep(parts: list[Part], place: Path, sources: Sources, used: Used) -> None:
    """If this fails, the next clone runs setup itself."""
    top = parts[-1]
    if not is_confined(top.clone.run.caller):  # It may have installed anywhere.
        return
    folders, mentions = _folders(top), Mentions(_names(top), {})
    made = [
        part.name_of(path) for part in parts for path in await part.git.names("ls-files", "--others", "--directory")
    ]
    with suppress(OSError):
        entries = {"clone": made, "home": await asyncio.to_thread(os.listdir, folders["home"])}
        for kind, folder in folders.items():
            mentions.files[kind], has_mark = await asyncio.to_thread(_survey, folder, entries[kind], mentions.names)
            if kind == "clone" and not has_mark:
                return
        async with scratch_folder() as draft:
            for kind, folder in folders.items():
                tar = ("tar", "-cf", f"{draft}/{kind}.tar", "--null", "-T", "-")
                names = listing(f"./{entry}" for entry in entries[kind])
                if not (await top.git.run(*tar, stdin=names, folder=folder, write_paths=[draft])).ok:
                    return
            (draft / "mentions").write_bytes(msgspec.msgpack.encode(mentions))
            (draft / "used").write_bytes(msgspec.msgpack.encode(used))
            await asyncio.to_thread(lambda: _store(draft, place.with_suffix(f".{sources.digest(used)}")))


def _store(draft: Path, place: Path) -> None:
    place.parent.mkdir(parents=True, exist_ok=True)
    tree_remove(place)
    draft.rename(place)
    for old in sorted(place.parent.iterdir(), key=os.path.getmtime)[:-MAX_KEPT]:
        tree_remove(old)


def _matching(place: Path, sources: Sources) -> Path | None:
    for kept in place.parent.glob(f"{place.name}.*"):
        used = msgspec.msgpack.decode((kept / "used").read_bytes(), type=Used)
        if time.time() - kept.stat().st_mtime < MAX_AGE_SECONDS and kept.suffix == f".{sources.digest(used)}":
            return kept
    return None


async def restore(top: Part, place: Path, sources: Sources) -> bool:
    """Restore into a clone in which nothing has run yet. If this returns False, setup runs over any files left."""
    if not (top.users and is_confined(top.clone.run.caller)):
        return False
    with suppress(OSError):
        if not (kept := await asyncio.to_thread(_matching, place, sources)):
            return False
        mentions = msgspec.msgpack.decode((kept / "mentions").read_bytes(), type=Mentions)
        renames = list(zip(mentions.names, _names(top), strict=True))
        for kind, folder in _folders(top).items():
            tar = ("tar", "-xpf", f"{kept}/{kind}.tar", "--no-same-owner")
            # The sandbox checks each change of a mode or a time, which would take longer than the unpacking. The clone
            # has the same links as the archived clone had, so no link is on an entry's path. A home's links may differ.
            runner = top.users.users_git if kind == "clone" else top.git
            if not (await runner.run(*tar, folder=folder, read_paths=[kept])).ok:
                return False
            await asyncio.to_thread(_rename_in, [folder / os.fsdecode(name) for name in mentions.files[kind]], renames)
        return True
    return False


def _rename_in(paths: list[Path], renames: list[tuple[bytes, bytes]]) -> None:
    for path in paths:
        if path.is_symlink():
            target = os.fsencode(os.readlink(path))
            for old, new in renames:
                target = target.replace(old, new)
            path.unlink()
            os.symlink(target, path)
            continue
        path.chmod((mode := path.stat().st_mode) | 0o200)
        with path.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
            for old, new in renames:
                start = 0
                while (start := data.find(old, start)) >= 0:
                    data[start : (start := start + len(new))] = new
        path.chmod(mode)
