"""Changing part of a text file while every other byte stays: its BOM, its line endings, and what is not UTF-8."""

import difflib
import re
from collections import Counter

from harness_site.config import MIB
from harness_site.errors import Invalid
from harness_site.text import clean, shorten

MAX_EDIT_BYTES = 10 * MIB
BOM = "\ufeff"
_HINT_LINES = 5_000
_NOT_UTF8 = re.compile("[\udc80-\udcff]")


def is_binary(data: bytes) -> bool:
    return b"\0" in data[:8000]  # Git's own test.


def decode(data: bytes, name: str) -> str:
    if is_binary(data):
        raise Invalid(f"{name} is binary or UTF-16, not UTF-8 text. Change it with a shell command.", code="binary")
    return data.decode(errors="surrogateescape")


def encode(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def require_one_encoding(old: str, new: str, name: str) -> None:
    """Refuse to add UTF-8 to a file in another encoding. A file with only a few invalid bytes counts as UTF-8."""
    if old.isascii() or not (others := len(_NOT_UTF8.findall(old))):
        return
    letters, new_letters = (Counter(re.findall("[^\0-\x7f\udc80-\udcff]", text)) for text in (old, new))
    if others > letters.total() and (added := new_letters - letters):
        raise Invalid(
            f"{name} is not UTF-8 (it may be Windows-1252), and {next(iter(added))!r} would be written as UTF-8, "
            "which leaves a file in two encodings. Keep to ASCII, or use a command that writes the file's encoding.",
            code="not_utf8",
        )


def as_saved(data: bytes) -> str:
    """The text of a user's file, for reading only: with no BOM, and with LF for each line ending."""
    return clean(data.decode("utf-8-sig", errors="replace")).replace("\r\n", "\n").replace("\r", "\n")


def prose(data: bytes, name: str) -> str:
    """`as_saved`, for what goes into a prompt."""
    if is_binary(data):
        raise Invalid(f"{name} is UTF-16 or binary. Save it as UTF-8.", code="binary")
    return as_saved(data)


def split_lines(text: str) -> list[str]:
    """With their endings. `str.splitlines` would also split at form feeds and U+2028."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)


def bare(line: str) -> str:
    return line.removesuffix("\n").removesuffix("\r")


def ending_at(text: str, position: int) -> str:
    """The ending of the line at `position`, or of the one before if that has none."""
    end = text.find("\n", position)
    end = text.rfind("\n") if end < 0 else end
    return "\r\n" if end > 0 and text[end - 1] == "\r" else "\n"


def closest_line_hint(text: str, wanted: str) -> str:
    """Where the model should look when `wanted` is not in the file."""
    first = next((line.strip() for line in wanted.split("\n") if line.strip()), "")[:200]
    lines = text.split("\n", _HINT_LINES)[:_HINT_LINES]
    stripped = [line.strip()[:200] for line in lines]
    for match in difflib.get_close_matches(first, set(stripped), n=1, cutoff=0.8):
        index = stripped.index(match)
        return f" The closest to its first line is line {index + 1}: {shorten(clean(bare(lines[index])), 200)!r}."
    return ""


def replace(text: str, old: str, new: str, *, everywhere: bool, name: str) -> tuple[str, int, int]:
    """The new text, the number of replacements, and the line of the first. LF and CRLF match each other."""
    old, new = old.replace("\r\n", "\n"), new.replace("\r\n", "\n")
    if old == new:
        raise Invalid("old_text and new_text are the same, so nothing would change.")
    pattern = re.compile((r"\r?\n" if "\r\n" in text else "\n").join(map(re.escape, old.split("\n"))))
    # The substring test takes linear time. A pattern that fails on repetitive text does not.
    if old.removesuffix("\r") not in text.replace("\r\n", "\n") or not (first := pattern.search(text)):
        raise Invalid(
            f"old_text is not in {name}.{closest_line_hint(text, old)} "
            "Read the file and copy the text exactly, with its indentation and without line numbers.",
            code="no_match",
        )
    line = text.count("\n", 0, first.start()) + 1
    # From inside the first match, since a second one may overlap it.
    second = pattern.search(text, first.start() + 1 + first[0].startswith("\r\n"))
    if second and not everywhere:
        other_line = text.count("\n", 0, second.start()) + 1
        raise Invalid(
            f"old_text appears {max(2, len(pattern.findall(text)))} times in {name}, first on lines {line} and "
            f"{other_line}. Include a nearby line to choose one, or set replace_all.",
            code="ambiguous_match",
        )
    if len(text) + (len(new) - len(old)) * (len(pattern.findall(text)) if second else 1) > 2 * MAX_EDIT_BYTES:
        raise Invalid(f"That would grow {name} past {2 * MAX_EDIT_BYTES:,} bytes. Use a shell command.")
    if "\r\n" not in text or "\n" not in new:
        return (*pattern.subn(lambda _: new, text), line)

    def replacement(match: re.Match[str]) -> str:
        # A line that is only quoted for context keeps its own ending, which matters where they are mixed.
        quoted = {line.replace("\r\n", "\n"): line for line in split_lines(match[0])}
        ending = ending_at(text, match.start())
        return "".join(quoted.get(line) or line.replace("\n", ending) for line in split_lines(new))

    return (*pattern.subn(replacement, text), line)
