"""Moves a run's recorded changes onto what git has brought in, so that only the run's own part of each remains."""

import asyncio
import io
import os
import subprocess
import tempfile
from pathlib import Path

import msgspec

from harness_site.db import db, lock_rows, transaction
from harness_site.text import clean
from runs.models import FileChange, Run
from runs.workspace.changes import files
from runs.workspace.changes.checkout import Blob, Checkout
from runs.workspace.changes.records import ROWS_AT_ONCE, in_order
from runs.workspace.changes.versions import Version, same, version_of
from runs.workspace.changes.work import Stretch, stretches_of
from runs.workspace.sandbox.keeper.contents import EXECUTABLE, LINK, PLAIN, Contents, Unrecorded
from runs.workspace.sandbox.repository import system_git

Pair = tuple[Blob | None, Blob | None]


class _Conflict(Exception):
    """Git's changes cannot be separated from the other changes to this file."""


async def rebase(checkout: Checkout, run_ids: list[str], start: str, end: str, *, if_present: bool) -> bool:
    """Attribute the differences between the two commits to git. An empty name means an empty tree.

    With `if_present`, this applies only to files that have the difference now. Returns whether any row changed.
    """
    nothing = "" if start and end else (await checkout.git("hash-object", "-t", "tree", os.devnull)).strip()
    fields = (await checkout.git("diff-tree", "-r", "-z", "--no-renames", start or nothing, end or nothing)).split("\0")
    has_changed = False
    for at in range(0, len(fields) - 1, 2 * ROWS_AT_ONCE):
        some = fields[at : at + 2 * ROWS_AT_ONCE]
        pairs = {f"{checkout.top}/{name}": _pair(line) for line, name in zip(some[::2], some[1::2], strict=False)}
        stretches = await db(_last_stretches, run_ids, list(pairs))
        gone = [path for path, stretch in stretches.items() if _is_only_gits_change(stretch, pairs[path])]
        changed = await _merge_all(checkout, pairs, {p: s for p, s in stretches.items() if p not in gone}, if_present)
        dropped = [row for path in gone for row in stretches[path].rows]
        if changed or dropped:
            await db(_store, run_ids, changed, dropped)
            has_changed = True
    return has_changed


def _pair(line: str) -> Pair:
    old_mode, new_mode, old, new, _ = line[1:].split()
    is_file = (PLAIN, EXECUTABLE, LINK).__contains__
    return Blob(old_mode, old) if is_file(old_mode) else None, Blob(new_mode, new) if is_file(new_mode) else None


def _blob(version: Version | None) -> Blob | None:
    return Blob(version.mode, version.digest) if version else None


def _is_only_gits_change(stretch: Stretch, pair: Pair) -> bool:
    return (_blob(stretch.first.before), _blob(stretch.last.after)) == pair


def _last_stretches(run_ids: list[str], paths: list[str]) -> dict[str, Stretch]:
    found: dict[str, list[FileChange]] = {}
    storable = [path for path in paths if clean(path) == path]
    for row in in_order(FileChange.objects.filter(path__in=storable)):
        if row.run_id in run_ids and not row.undone and not any(v and v.is_in_row for v in (row.before, row.after)):
            found.setdefault(row.path, []).append(row)
    return {path: stretches[-1] for path, its in found.items() if (stretches := stretches_of(its))}


async def _merge_all(
    checkout: Checkout, pairs: dict[str, Pair], stretches: dict[str, Stretch], if_present: bool
) -> list[FileChange]:
    if not stretches:
        return []
    names = {path: path[len(checkout.top) + 1 :] for path in stretches}
    old, new = ([(name, blob) for path, name in names.items() if (blob := pairs[path][side])] for side in (0, 1))
    async with checkout.files(old) as old_folder, checkout.files(new) as new_folder:
        changed = []
        for path, name in names.items():
            merger = _Merger(stretches[path], pairs[path], old_folder / name, new_folder / name)
            changed += await asyncio.to_thread(merger.rows, if_present=if_present)
        return changed


class _Merger:
    """For one file."""

    def __init__(self, stretch: Stretch, pair: Pair, old_file: Path, new_file: Path) -> None:
        self._stretch, self._pair, self._files = stretch, pair, (old_file, new_file)

    def rows(self, *, if_present: bool) -> list[FileChange]:
        """The rows that the merge changed."""
        first, last = self._stretch.first, self._stretch.last
        try:
            if if_present and _blob(self._merged(last.run_id, last.after)) != _blob(last.after):
                return []
            first.before = self._merged(first.run_id, first.before)
        except _Conflict:
            first.doubt |= not (if_present or self._was_in_conflict())
            return [first]
        for earlier, later in zip(self._stretch.rows, self._stretch.rows[1:], strict=False):
            try:
                between = self._merged(earlier.run_id, earlier.after), self._merged(later.run_id, later.before)
            except _Conflict:
                continue
            earlier.after, later.before = between
        return self._stretch.rows

    def _was_in_conflict(self) -> bool:
        """If so, the user began the merge, and all of the run's changes to the file are its own."""
        first = self._stretch.first
        return b"\n>>>>>>> " in ((first.before and files.content(first.run_id, first.before)) or b"")

    def _merged(self, run_id: str, version: Version | None) -> Version | None:
        """That version with git's change, kept among the run's contents."""
        contents = Contents(str(files.contents_folder(run_id)))
        try:
            old = version_of(files.read(contents, self._files[0], "compare"))
            new = version_of(files.read(contents, self._files[1], "undo"))
            if (bool(old), bool(new)) != (bool(self._pair[0]), bool(self._pair[1])):
                raise _Conflict
            if _blob(version) == _blob(new):
                return version
            if _blob(version) == _blob(old):
                return new and self._with_permissions(new, version)
            if not (version and old and new) or LINK in (version.mode, old.mode, new.mode):
                raise _Conflict
            data = self._merge_text(run_id, version)
            digest, is_text = contents.add(io.BytesIO(data), len(data), "undo")
        except Unrecorded:
            raise _Conflict from None
        mode = version.mode if old.mode == new.mode else new.mode
        merged = msgspec.structs.replace(new, digest=digest, mode=mode, size=len(data), is_text=is_text)
        return self._with_permissions(merged, version)

    def _with_permissions(self, merged: Version, version: Version | None) -> Version:
        """Git recreates the file with its own permissions, which is not the run's change either."""
        like = next((each for each in (self._stretch.last.after, version) if each and each.mode == merged.mode), merged)
        return msgspec.structs.replace(merged, permissions=like.permissions)

    def _merge_text(self, run_id: str, version: Version) -> bytes:
        with tempfile.TemporaryDirectory(prefix="harness-merge-") as folder:
            ours = files.contents_folder(run_id) / version.digest
            done = subprocess.run(
                [system_git(), "merge-file", "--stdout", ours, *self._files],
                cwd=folder,
                env={"GIT_CONFIG_NOSYSTEM": "1", "GIT_CEILING_DIRECTORIES": os.path.dirname(folder)},
                stdin=subprocess.DEVNULL,
                capture_output=True,
            )
        if done.returncode:
            raise _Conflict
        return done.stdout


@transaction()
def _store(run_ids: list[str], changed: list[FileChange], dropped: list[FileChange]) -> None:
    lock_rows(Run, run_ids)
    for row in changed:
        if same(row.before, row.after):
            dropped.append(row)
        else:
            FileChange.objects.filter(id=row.id).update(before=row.before, after=row.after, doubt=row.doubt)
    FileChange.objects.filter(id__in=[row.id for row in dropped]).delete()
    # Git also made and removed the folders that those files needed.
    folders = {f"{folder}/" for row in dropped for folder in Path(row.path).parents}
    FileChange.objects.filter(run_id__in=run_ids, path__in=folders).delete()
