"""Reads and matches one ignore file, as gitignore(5) describes it.

A keeper asks while a command waits, thousands of times a second, so it can neither ask git nor compile each pattern.
"""

import ctypes
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_MAX_BYTES = 1024 * 1024
_TRAILING_SPACES = re.compile(r"((?:\\.|[^\\])*?) *", re.DOTALL)
_WILDCARD = re.compile(r"[*?]|[\[\\].*", re.DOTALL)
_fnmatch = ctypes.CDLL(None).fnmatch


class _Pattern(NamedTuple):
    parts: list[str]
    literal: str
    """Part of every name that matches."""
    extension: str | None
    """What follows the last dot of every name that matches, if that is certain."""
    is_negated: bool
    is_for_folders: bool
    is_anchored: bool


def _extension(name: str) -> str:
    return name.rpartition(".")[2]


def _pattern(line: str) -> _Pattern | None:
    if line.endswith(" ") and (trimmed := _TRAILING_SPACES.fullmatch(line)):
        line = trimmed[1]
    if line.startswith("#") or not (glob := line.removeprefix("!").removesuffix("/")):
        return None
    parts = glob.removeprefix("/").split("/")
    if parts[-1] == "**" and "/" in glob:
        parts.append("*")  # What is inside the folder, and not the folder.
    pieces = _WILDCARD.split(parts[-1])
    extension = _extension(pieces[-1]) if len(pieces) == 1 or "." in pieces[-1] else None
    return _Pattern(parts, max(pieces, key=len), extension, line.startswith("!"), line.endswith("/"), "/" in glob)


def _parts_match(parts: Sequence[str], names: Sequence[str]) -> bool:
    reached = {0}
    for part in map(os.fsencode, parts):
        if part == b"**":
            reached = set(range(min(reached), len(names) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(names) and not _fnmatch(part, os.fsencode(names[at]), 0)}
        if not reached:
            return False
    return len(names) in reached


class IgnoreFile:
    def __init__(self, path: str, folder: str) -> None:
        """Its patterns are relative to `folder`. A file that cannot be read has none."""
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                data = (file.read(_MAX_BYTES) or b"").removeprefix(b"\xef\xbb\xbf")
        except OSError:
            data = b""
        lines = os.fsdecode(data).replace("\r", "\n").split("\n")
        self.patterns = [pattern for line in reversed(lines) if line and (pattern := _pattern(line))]
        self._start = len(folder) + 1
        self._extensions = {pattern.extension for pattern in self.patterns}
        self._candidates: dict[str | None, list[_Pattern]] = {}

    def verdict(self, path: str, name: str, is_folder: bool) -> bool | None:
        """Whether it ignores the path. None if no pattern matches."""
        key = extension if (extension := _extension(name)) in self._extensions else None
        if (candidates := self._candidates.get(key)) is None:
            candidates = self._candidates[key] = [each for each in self.patterns if each.extension in (key, None)]
        for pattern in candidates:
            if pattern.literal in name and (is_folder or not pattern.is_for_folders):
                names = path[self._start :].split("/") if pattern.is_anchored else [name]
                if _parts_match(pattern.parts, names):
                    return not pattern.is_negated
        return None
