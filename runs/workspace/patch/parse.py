"""Unified diffs and the `*** Begin Patch` form, read into the same few types."""

import codecs
import re
from dataclasses import dataclass, field
from typing import Literal

from harness_site.errors import Invalid
from harness_site.text import shorten

_RANGES = re.compile(r"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_SECTION = re.compile(r"\*\*\* (Add|Update|Delete) File: *(.+)")
_GIT_NAMES = re.compile(r'diff --git ("?)(?:a/)?(.+)\1 \1(?:b/)?\2\1')
_GIT_MODE = re.compile(r"(new file|deleted file|new) mode (\d+)")
_NO_FILE = "/dev/null"


@dataclass
class Line:
    sign: str
    """A space, `-` or `+`."""
    text: str
    unterminated: bool = False


@dataclass
class Hunk:
    lines: list[Line] = field(default_factory=list)
    start: int | None = None
    """How many lines the patch says come before it."""
    anchors: list[str] = field(default_factory=list)
    """Lines that come before it, such as the head of its function."""
    at_end: bool = False


@dataclass
class FilePatch:
    action: Literal["add", "update", "delete"]
    path: str
    move_to: str = ""
    executable: bool | None = None
    hunks: list[Hunk] = field(default_factory=list)


def parse(patch: str) -> list[FilePatch]:
    patch = patch.removeprefix("\ufeff")
    if patch.partition("\n")[0].endswith("\r"):
        patch = patch.replace("\r\n", "\n")
    lines = patch.rstrip("\n").split("\n")
    enveloped = any(line.rstrip() == "*** Begin Patch" for line in lines) or patch.lstrip().startswith("*** Begin")
    if not (files := _enveloped(lines) if enveloped else _unified(lines)):
        raise Invalid(
            "The patch names no file. Send a unified diff (--- a/path, +++ b/path, @@), or the *** Begin Patch form.",
            code="invalid_patch",
        )
    return files


def _bad_line(lines: list[str], index: int, expected: str) -> Invalid:
    return Invalid(
        f"Line {index + 1} of the patch is {shorten(lines[index], 120)!r}: {expected}.", code="invalid_patch"
    )


def _read_hunk(lines: list[str], index: int, hunk: Hunk, removes: int = 0, adds: int = 0) -> int:
    """Read to the hunk's end, and return where that is. Models miscount, so counts decide only unclear cases."""
    first = index
    while index < len(lines) and (line := lines[index])[:1] in ("", " ", "-", "+", "\\"):
        # A removed "-- x" and an added "++ y" look like the next file's header.
        if _is_header(lines, index) and (removes, adds) != (1, 1):
            break
        if line == "-- " and hunk.start is not None and (removes, adds) == (0, 0):  # The signature of a mailed patch.
            return len(lines)
        if not line.startswith("\\"):
            hunk.lines.append(Line(line[:1] or " ", line[1:]))
            removes, adds = removes - (line[:1] != "+"), adds - (line[:1] != "-")
        elif hunk.lines:
            hunk.lines[-1].unterminated = True
        index += 1
    # An empty line is context that lost its space, except after the last line, where it only separates files.
    for line in reversed(lines[first:index]):
        if line:
            break
        hunk.lines.pop()
    return index


def _enveloped(lines: list[str]) -> list[FilePatch]:
    files: list[FilePatch] = []
    index = next((n for n, line in enumerate(lines) if line.strip() == "*** Begin Patch"), -1) + 1
    anchors: list[str] = []
    closed = False
    while index < len(lines):
        line = lines[index].rstrip()
        if line in ("*** End Patch", "*** Begin Patch"):
            closed = line == "*** End Patch"
        elif section := _SECTION.fullmatch(line):
            files.append(FilePatch(section[1].lower(), section[2]))  # type: ignore[arg-type]
            anchors, closed = [], False
        elif closed or not lines[index]:
            pass
        elif not files:
            raise _bad_line(lines, index, "expected *** Add File:, *** Update File: or *** Delete File:")
        elif line.startswith("*** Move to:") and files[-1].action == "update":
            files[-1].move_to = line.partition(":")[2].strip()
        elif line == "*** End of File" and files[-1].hunks:
            files[-1].hunks[-1].at_end = True
        elif line.startswith("@@"):
            anchors += [] if _RANGES.match(line) else filter(None, [line[2:].removesuffix("@@").strip()])
        else:
            while not lines[index - 1]:
                index -= 1
            end = _read_hunk(lines, index, hunk := Hunk(anchors=anchors))
            if not hunk.lines:
                raise _bad_line(lines, min(end, len(lines) - 1), "each line of a hunk starts with a space, - or +")
            for each in hunk.lines:
                if files[-1].action == "add" and (each.sign, each.text) == (" ", ""):
                    each.sign = "+"
            files[-1].hunks.append(hunk)
            index, anchors = end, []
            continue
        index += 1
    if not closed:
        raise Invalid(
            "The patch has no *** End Patch line, so it may be cut off. Send all of it.", code="invalid_patch"
        )
    return files


def _is_header(lines: list[str], index: int) -> bool:
    following = lines[index : index + 3]
    return len(following) == 3 and all(map(str.startswith, following, ("--- ", "+++ ", "@@")))


def _unquoted(name: str) -> str:
    """Git quotes an unusual name as C does; `diff` follows a name with a tab and the time."""
    name = name.partition("\t")[0].rstrip()
    if not re.fullmatch(r'"(?:[^\\]|\\[abtnvfr"\\]|\\[0-3][0-7]{2})+"', name):
        return name
    return codecs.decode(name[1:-1].encode(), "unicode_escape").encode("latin-1").decode(errors="replace")


def _from_header(old_line: str, new_line: str) -> FilePatch:
    old, new = _unquoted(old_line[4:]), _unquoted(new_line[4:])
    if old.startswith(("a/", _NO_FILE)) and new.startswith(("b/", _NO_FILE)):
        old, new = old.removeprefix("a/"), new.removeprefix("b/")
    if new == _NO_FILE:
        return FilePatch("delete", old)
    return FilePatch("add" if old == _NO_FILE else "update", new)


def _unified(lines: list[str]) -> list[FilePatch]:
    files: list[FilePatch] = []
    index, in_git_header = 0, False
    while index < len(lines):
        line = lines[index]
        if line.startswith("diff --git "):
            names = _GIT_NAMES.fullmatch(line)
            files.append(FilePatch("update", _unquoted(names[1] + names[2] + names[1]) if names else ""))
            in_git_header = True
        elif _is_header(lines, index):
            named = _from_header(line, lines[index + 1])
            if not in_git_header:
                files.append(named)
            elif not files[-1].move_to:
                files[-1].action, files[-1].path = named.action, named.path
            index, in_git_header = index + 1, False
        elif line.startswith(("GIT binary patch", "Binary files ", "copy from ")):
            raise _bad_line(lines, index, "binary changes and copies need a shell command")
        elif in_git_header and (mode := _GIT_MODE.fullmatch(line)):
            if not mode[2].startswith("100"):
                raise _bad_line(lines, index, "links and submodules need a shell command")
            files[-1].executable = mode[2] == "100755"
            if mode[1] != "new":
                files[-1].action = "add" if mode[1] == "new file" else "delete"
        elif in_git_header and line.startswith("rename from "):
            files[-1].path = _unquoted(line.removeprefix("rename from "))
        elif in_git_header and line.startswith("rename to "):
            files[-1].move_to = _unquoted(line.removeprefix("rename to "))
        elif line.startswith("@@") and files:
            hunk, removes, adds = Hunk(), 0, 0
            if ranges := _RANGES.match(line):
                removes, adds = int(ranges[2] or 1), int(ranges[3] or 1)
                hunk.start = max(0, int(ranges[1]) - bool(removes))
            files[-1].hunks.append(hunk)
            index, in_git_header = _read_hunk(lines, index + 1, hunk, removes, adds), False
            continue
        elif files and line.startswith(("-", "+")):
            raise _bad_line(lines, index, "it is outside any hunk; each line of a hunk starts with a space, - or +")
        index += 1
    if not all(file.path for file in files):
        raise Invalid("A diff --git section of the patch has no --- and +++ lines. Add them.", code="invalid_patch")
    return files
