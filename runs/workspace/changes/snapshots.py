"""The state of every file in a workspace at one moment. A file that git stores unchanged is not copied."""

import asyncio
import os
import stat
from pathlib import Path

import msgspec

from harness_site.auth.caller import Caller
from runs.workspace.changes import files
from runs.workspace.changes.checkout import Blob, Checkout
from runs.workspace.changes.records import ROWS_AT_ONCE
from runs.workspace.sandbox.keeper import contents as kept
from runs.workspace.sandbox.keeper.contents import Contents, Saved, Unrecorded
from runs.workspace.sandbox.keeper.ignores import GIT_FOLDER, Ignores
from runs.workspace.sandbox.keeper.writes_recorder import IGNORED

MAX_SCANNED_FILES = 200_000
NOT_IN_GIT = "git no longer has its old content"

# Copying so few files is quicker than asking git about all.
_FEW_FILES = 20


class Entry(msgspec.Struct, array_like=True, gc=False):
    signature: int
    saved: Saved | None = None
    reason: str = ""
    """Why it cannot be saved."""
    repository: int = -1
    """The place in `Snapshot.tops` of the repository that stores its content, if that was not copied."""


class Snapshot(msgspec.Struct):
    at_ns: int = 0
    entries: dict[bytes, Entry] = {}
    """By path. An ignored folder's ends in a slash."""
    tops: list[bytes] = []
    reflogs: dict[bytes, int] = {}
    """By git folder, the length of HEAD's reflog."""
    is_whole: bool = True


async def take(caller: Caller, earlier: Snapshot) -> tuple[Snapshot, list[bytes]]:
    """A new snapshot, and the paths that differ from the earlier one. Their contents are not yet kept."""
    new, changed = await asyncio.to_thread(_walk, caller, earlier)
    for top in map(os.fsdecode, new.tops):
        if not os.path.isdir(git_dir := f"{top}/{GIT_FOLDER}"):
            git_dir = (await Checkout(caller, top).git("rev-parse", "--absolute-git-dir", may_fail=True)).strip()
        if git_dir:
            status = kept.status_of(f"{git_dir}/logs/HEAD")
            new.reflogs[os.fsencode(os.path.realpath(git_dir))] = status.st_size if status else 0
    return new, changed


def _walk(caller: Caller, old: Snapshot) -> tuple[Snapshot, list[bytes]]:
    tree, clock, changed = files.tree_of(caller), files.record_folder(caller.run_id), []
    os.utime(clock)  # Files get their times from a coarser clock than `time` reads.
    new = Snapshot(clock.stat().st_ctime_ns)
    # A repository keeps its place in the list, since entries refer to it.
    tops = dict.fromkeys([*old.tops, *([os.fsencode(tree["top"])] if tree["git_dir"] else [])])
    for path, status, left_out in Ignores(tree).walk(caller.workspace):
        if left_out is None or kept.is_special(status):
            if path.endswith(f"/{GIT_FOLDER}"):
                tops[os.fsencode(os.path.dirname(path))] = None
            continue
        if len(new.entries) == MAX_SCANNED_FILES:
            new.is_whole = False
            break
        name, signature = os.fsencode(left_out or path), hash(kept.signature(status))
        entry = old.entries.get(name)
        if not entry or entry.signature != signature or (entry.reason == IGNORED) != bool(left_out):
            entry = Entry(signature, reason=IGNORED if left_out else "")
            changed.append(name)
        new.entries[name] = entry
    new.tops = list(tops)
    return new, changed + [name for name in old.entries if name not in new.entries]


async def keep_contents(caller: Caller, snapshot: Snapshot, contents: Contents) -> None:
    """For each file whose content is not kept yet, keep a reference to git's object, or else a copy."""
    waiting = {name for name, entry in snapshot.entries.items() if not entry.saved and not entry.reason}
    for repository, top in enumerate(snapshot.tops):
        inside = top + b"/"
        if sum(name.startswith(inside) for name in waiting) > _FEW_FILES:
            options = ("-z", "-v", "--stage", "--modified")
            listing = await Checkout(caller, os.fsdecode(top)).git("ls-files", *options, may_fail=True)
            await asyncio.to_thread(_refer_to_git, snapshot, repository, os.fsencode(listing), waiting)
    await asyncio.to_thread(_copy, snapshot, waiting, contents)


def _refer_to_git(snapshot: Snapshot, repository: int, listing: bytes, waiting: set[bytes]) -> None:
    clean: dict[bytes, bytes] = {}
    for line in listing.split(b"\0"):
        about, _, tracked = line.partition(b"\t")
        # A modified file is listed a second time. With a letter other than H, git has not looked at the file.
        if about.startswith(b"H "):
            clean[tracked] = about.split()[2]
        else:
            clean.pop(tracked, None)
    for tracked, digest in clean.items():
        if (name := b"%b/%b" % (snapshot.tops[repository], tracked)) in waiting:
            entry, status = snapshot.entries[name], kept.status_of(os.fsdecode(name))
            is_file = status and not stat.S_ISDIR(status.st_mode) and status.st_size <= kept.MAX_FILE_BYTES
            if status and is_file and entry.signature == hash(kept.signature(status)):
                entry.saved, entry.repository = kept.described(status, digest.decode()), repository
                waiting.remove(name)


def _copy(snapshot: Snapshot, names: set[bytes], contents: Contents) -> None:
    for name in sorted(names):
        entry = snapshot.entries[name]
        try:
            entry.saved = files.read(contents, Path(os.fsdecode(name)), "undo")
        except Unrecorded as error:
            entry.reason = str(error)


async def fetch_contents(caller: Caller, snapshot: Snapshot, names: list[bytes], contents: Contents) -> None:
    """Copy the named files' contents that only git stores, since git may delete them."""
    for repository, top in enumerate(snapshot.tops):
        entries = ((os.fsdecode(name[len(top) + 1 :]), snapshot.entries.get(name)) for name in names)
        in_git = [(name, entry) for name, entry in entries if entry and entry.repository == repository]
        for start in range(0, len(in_git), ROWS_AT_ONCE):
            some = in_git[start : start + ROWS_AT_ONCE]
            blobs = [(name, Blob(entry.saved.mode, entry.saved.digest)) for name, entry in some if entry.saved]
            async with Checkout(caller, os.fsdecode(top)).files(blobs) as folder:
                await asyncio.to_thread(_copy_from, folder, some, contents)


def _copy_from(folder: Path, in_git: list[tuple[str, Entry]], contents: Contents) -> None:
    for name, entry in in_git:
        was, entry.saved, entry.repository, entry.reason = entry.saved, None, -1, NOT_IN_GIT
        try:
            copy = files.read(contents, folder / name, "undo")
        except Unrecorded as error:
            entry.reason = str(error)
            continue
        if was and copy and copy.size == was.size:  # Git's filters may not reproduce the original bytes.
            entry.saved, entry.reason = was._replace(digest=copy.digest, is_text=copy.is_text), ""
