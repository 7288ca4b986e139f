"""JSON with comments and trailing commas: read it, and change one member without changing any other character.

The standard parser reads a copy with those replaced by spaces. Claude Code's file can have several megabytes.
"""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

STRING = r'"[^"\\]*(?:\\.[^"\\]*)*"'
COMMENT = r"//[^\r\n]*|/\*(?s:.*?)\*/"
TRAILING_COMMA = r",(?=\s*[\]}])"
PUNCTUATION = re.compile(r"[\s,:]*")
REST_OF_LINE = re.compile(rf"(?>(?:[ \t]|{COMMENT})*)(?=\r?\n)")


class _Member(NamedTuple):
    name: str
    start: int
    value: int
    end: int


def _blanked(pattern: str, text: str) -> str:
    """Spaces for what the pattern finds outside strings, so that all else keeps its offset and its line."""

    def blank(found: re.Match[str]) -> str:
        return found[1] + re.sub(r"[^\r\n]", " ", found[2])

    # A thousand parts at a time, to bound the memory. Not `*+`, which Python gets wrong before 3.11.5.
    return re.sub(rf'((?:{STRING}|[^"/,]+|(?!{pattern})(?s:.)){{0,1000}})({pattern}|)', blank, text)


def _plain(text: str) -> str:
    return _blanked(TRAILING_COMMA, _blanked(COMMENT, text))


def loads(text: str) -> Any:
    """A text with nothing in it but comments is an empty object, as it is to the hosts."""
    plain = _plain(text)
    return json.loads(plain) if plain.strip() else {}


def _skip(plain: str, offset: int) -> int:
    found = PUNCTUATION.match(plain, offset)
    return found.end() if found else offset


def _members(plain: str, opening: int) -> list[_Member]:
    members, decoder, offset = [], json.JSONDecoder(), _skip(plain, opening + 1)
    while plain[offset] != "}":
        name, end = decoder.raw_decode(plain, offset)
        value = _skip(plain, end)
        members.append(_Member(name, offset, value, decoder.raw_decode(plain, value)[1]))
        offset = _skip(plain, members[-1].end)
    return members


def _locate(plain: str, path: Sequence[str]) -> tuple[int, list[_Member], _Member | None]:
    """Where the object that holds `path` opens, its members, and the one meant: the last of that name."""
    opening, members, member = 0, [], None
    for name in path:
        opening = member.value if member else plain.index("{")
        members = _members(plain, opening)
        member = next((each for each in reversed(members) if each.name == name), None)
    return opening, members, member


def _margin(text: str, offset: int) -> str:
    line = text[text.rfind("\n", 0, offset) + 1 : offset]
    return line[: len(line) - len(line.lstrip(" \t"))]


def put(text: str, path: Sequence[str], value: Any, newline: str) -> str:
    """Set a member of an object that exists."""
    if not _plain(text).strip():
        text += newline * bool(text and not text.endswith("\n")) + "{}" + newline
    plain = _plain(text)
    opening, members, member = _locate(plain, path)
    step = found[1] if (found := re.search(r'^([ \t]+)"', plain, re.MULTILINE)) else "  "

    def written(margin: str) -> str:
        indent = step if isinstance(value, dict) else None
        return json.dumps(value, indent=indent, ensure_ascii=False).replace("\n", newline + margin)

    if member:
        return text[: member.value] + written(_margin(text, member.start)) + text[member.end :]
    # Insert it first. There it needs only its own comma, and separates no member from its comment.
    outer = _margin(text, opening)
    margin = _margin(text, members[0].start) if members and "\n" in plain[opening : members[0].start] else outer + step
    added = f"{newline}{margin}{json.dumps(path[-1])}: {written(margin)}{',' * bool(members)}"
    if line := REST_OF_LINE.match(text, opening + 1):
        return text[: line.end()] + added + text[line.end() :]
    return text[: opening + 1] + added + newline + (margin if members else outer) + text[opening + 1 :]


def remove(text: str, path: Sequence[str]) -> str:
    """Remove a member, with one comma, and with its line if nothing else is on that."""
    _, members, member = _locate(_plain(text), path)
    if not member:
        return text
    commas = _blanked(COMMENT, text)
    before, after = text[: member.start], text[member.end :]
    if (comma := commas.find(",", member.end, _skip(commas, member.end))) >= 0:
        after = text[member.end : comma] + text[comma + 1 :]
    elif len(members) > 1:
        comma = commas.index(",", members[-2].end)
        before = text[:comma] + text[comma + 1 : member.start]
    if (line := re.match(r"[ \t]*\r?\n", after)) and before.rstrip(" \t").endswith("\n"):
        before, after = before.rstrip(" \t"), after[line.end() :]
    return remove(before + after, path)  # An earlier member of the same name would now take effect.
