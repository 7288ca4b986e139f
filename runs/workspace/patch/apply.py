"""Compute every file's new content first, then write them all. On failure, restore the ones already written."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from harness_site.errors import Conflict, Invalid, NotFound
from runs.workspace import paths, textfile
from runs.workspace.patch.parse import FilePatch, Hunk
from runs.workspace.secrets import Masker
from runs.workspace.textfile import BOM, bare


class _File(NamedTuple):
    data: bytes
    mode: int | None


class Change(NamedTuple):
    """A file that exists after a call, with its earlier content. For a moved file, that is the source's content."""

    path: Path
    old: bytes
    new: bytes


def patched(text: str, hunks: list[Hunk], name: str) -> str:
    bom = BOM if text.startswith(BOM) else ""
    lines = textfile.split_lines(text.removeprefix(bom))
    plain = [bare(line) for line in lines]
    usual_ending = textfile.ending_at(text, 0)
    unterminated = bool(lines) and not text.endswith("\n")
    if unterminated:
        lines[-1] += textfile.ending_at(text, len(text))
    result: list[str] = []
    cursor = 0
    for number, hunk in enumerate(hunks, 1):
        start = _locate(plain, hunk, cursor, f"Hunk {number} for {name}")
        result += lines[cursor:start]
        cursor = start
        ending = textfile.ending_at(lines[min(start, len(lines) - 1)], 0) if lines else usual_ending
        for line in hunk.lines:
            if line.sign == "+":
                result.append(line.text + ("\n" if line.text.endswith("\r") else ending))
            else:
                ending = textfile.ending_at(lines[cursor], 0)
                result += [lines[cursor]] * (line.sign == " ")
                cursor += 1
        if cursor == len(lines) and (marked := [line.sign for line in hunk.lines if line.unterminated]):
            unterminated = marked != ["-"]
    result += lines[cursor:]
    if unterminated and result:
        result[-1] = bare(result[-1])
    return bom + "".join(result).removeprefix(bom)


def _locate(lines: list[str], hunk: Hunk, cursor: int, label: str) -> int:
    """Where the hunk starts. An ambiguous match is refused, since a guess could silently change the wrong place."""
    for anchor in hunk.anchors:
        # Several hunks may have the same anchor, so it can be before the cursor.
        found = [index for index, line in enumerate(lines) if line.strip() == anchor]
        found = found or [index for index, line in enumerate(lines) if line.strip().startswith(anchor)]
        if not found:
            raise Invalid(f"{label} follows {anchor!r}, which is not a line there. Read the file.", code="no_match")
        cursor = next((index for index in found if index >= cursor), cursor)
    old = [line.text.removesuffix("\r") for line in hunk.lines if line.sign != "+"]
    if not old:
        if hunk.start is not None:
            return max(cursor, min(hunk.start, len(lines)))
        return min(cursor + 1, len(lines)) if hunk.anchors and not hunk.at_end else len(lines)
    if old[0].startswith(BOM) and lines[:1] == [old[0][1:]]:
        old[0] = lines[0]
    if hunk.start is not None and hunk.start >= cursor and lines[hunk.start : hunk.start + len(old)] == old:
        return hunk.start
    first = max(cursor, len(lines) - len(old)) if hunk.at_end else cursor
    for is_exact in (True, False):
        have, wanted = (lines, old) if is_exact else ([*map(str.rstrip, lines)], [*map(str.rstrip, old)])
        starts = list(islice(_occurrences(have, wanted, first), 2))
        if len(starts) == 1 or (starts and hunk.anchors):
            return starts[0]
        if starts:
            raise Invalid(
                f"{label} fits at line {starts[0] + 1} and at line {starts[1] + 1}. Give it more context lines.",
                code="ambiguous_match",
            )
    hint = textfile.closest_line_hint("\n".join(lines), "\n".join(old))
    raise Invalid(
        f"{label} does not match the file.{hint} Read the file, copy its lines exactly, and keep hunks in order.",
        code="no_match",
    )


def _occurrences(lines: list[str], wanted: list[str], start: int) -> Iterator[int]:
    # The longest line is likely the rarest, and `index` finds it far faster than a loop here could.
    key = wanted.index(max(wanted, key=len))
    with suppress(ValueError):
        while True:
            start = lines.index(wanted[key], start + key) - key
            if lines[start : start + len(wanted)] == wanted:
                yield start
            start += 1


def apply(root: paths.Root, files: list[FilePatch], masker: Masker) -> tuple[list[str], list[Change]]:
    """Returns a line for each file, and what has changed. Call it through `paths.changing`."""
    before: dict[Path, _File | None] = {}
    after: dict[Path, _File | None] = {}

    def load(name: str) -> Path:
        path = root.resolve(name, write=True)
        if path not in before:
            before[path] = after[path] = None
            if status := paths.status_of(path):
                data = paths.read_bytes(path, max_bytes=textfile.MAX_EDIT_BYTES)
                before[path] = after[path] = _File(data, stat.S_IMODE(status.st_mode))
        return path

    report, sources = [], dict[Path, Path]()
    for file in files:
        path = load(file.path)
        target = load(file.move_to) if file.move_to else path
        if (file.action == "delete" or file.move_to) and os.path.islink(root.path / file.path):
            raise Invalid(f"{file.path} is a link. Move or delete it with a shell command.")
        old = after[path]
        if old is None and file.action != "add":
            raise NotFound(f"{file.path} does not exist. Check the path, or add it as new.", code="file_not_found")
        if after[target] and (file.action == "add" or target != path):
            raise Conflict(f"{root.show(target)} already exists. Update it, or delete it earlier in the patch.")
        after[path] = None
        new = _changed(old or _File(b"", None), file, masker)
        if file.action != "delete":
            after[target], sources[target] = new, sources.get(path, path)
        elif file.hunks and new.data.removeprefix(BOM.encode()):
            raise Invalid(f"{file.path} has lines that the patch does not delete. Read it first.", code="no_match")
        verb = "moved" if file.move_to else {"add": "added", "update": "updated", "delete": "deleted"}[file.action]
        report.append(f"{verb} {root.show(path)}" + (f" to {root.show(target)}" if file.move_to else ""))

    if before == after:
        raise Invalid("The patch changes nothing. Mark lines to remove with - and lines to add with +.")
    with ExitStack() as rollback:
        # Deletions last: a crash then leaves a moved file in two places rather than none.
        for path in sorted((path for path in after if after[path] != before[path]), key=lambda path: not after[path]):
            for folder in reversed(path.parents):
                if not folder.exists():
                    rollback.callback(_remove_folder, folder)
            _put(path, after[path])
            rollback.callback(_put, path, before[path])
        rollback.pop_all()
    olds = {path: before[source] for path, source in sources.items()}
    return report, [
        Change(path, old.data if old else b"", now.data) for path, old in olds.items() if (now := after[path])
    ]


def _changed(old: _File, file: FilePatch, masker: Masker) -> _File:
    data, mode = old
    if file.hunks:
        text = textfile.decode(data, file.path)
        unmasked = masker.unmasking(text)
        for hunk in file.hunks:
            hunk.anchors = list(map(unmasked, hunk.anchors))
            for line in hunk.lines:
                line.text = unmasked(line.text)
        changed = patched(text, file.hunks, file.path)
        textfile.require_one_encoding(text, changed, file.path)
        data = textfile.encode(changed)
    if file.executable or (file.executable is False and mode):
        mode = paths.with_execute(mode or 0o644, file.executable)
    return _File(data, mode)


def _put(path: Path, file: _File | None) -> None:
    if file:
        paths.write_bytes(path, file.data, mode=file.mode)
    else:
        paths.remove(path)


def _remove_folder(folder: Path) -> None:
    with suppress(Invalid, NotFound), paths.parent_of(folder) as parent:
        os.rmdir(folder.name, dir_fd=parent)
