"""A diff's lines as HTML, with syntax colours and a mark on what changed within a line."""

import difflib
import functools
import re
import time
from collections.abc import Sequence
from html import escape
from pathlib import PurePosixPath
from typing import Any

from harness_site.text import printable

# Lexing and comparing take quadratic time at worst.
MAX_LINE_CHARACTERS = 500
MIN_SIMILARITY = 0.4
CLASSES = {
    "Comment": "c",
    "Keyword": "k",
    "Operator.Word": "k",
    "Literal.String": "s",
    "Literal": "n",
    "Name.Builtin": "n",
    "Name.Attribute": "n",
    "Name.Function": "f",
    "Name.Class": "f",
    "Name.Decorator": "f",
    "Name.Tag": "f",
    "Generic.Heading": "f",
    "Generic.Subheading": "f",
}

Piece = tuple[str, str]
"""A CSS class, and text."""
Span = tuple[int, int]

_WORD = re.compile(r"\w+|\s+|.")


@functools.lru_cache(maxsize=256)
def _lexer(name: str) -> Any:
    from pygments.lexers import find_lexer_class_for_filename

    found = find_lexer_class_for_filename(name)
    return found and found()


@functools.cache
def _class_of(token: Any) -> str:
    name = ".".join(token) + "."
    return next((css for prefix, css in CLASSES.items() if name.startswith(f"{prefix}.")), "")


def coloured(path: str, lines: list[str], deadline: float) -> list[list[Piece]]:
    """Each line's pieces. Past the deadline, which is a `time.thread_time()`, lines stay plain."""
    plain, name = [[("", line)] for line in lines], PurePosixPath(path)
    if time.thread_time() > deadline or any(len(line) > MAX_LINE_CHARACTERS for line in lines):
        return plain
    if not (lexer := _lexer(f"file{name.suffix.lower()}" if name.suffix else name.name)):
        return plain
    found: list[list[Piece]] = [[]]
    for _, token, text in lexer.get_tokens_unprocessed("\n".join(lines) + "\n"):
        first, *rest = text.split("\n")
        found[-1].append((css := _class_of(token), first))
        found += [[(css, part)] for part in rest]
        if rest and time.thread_time() > deadline:
            break
    found += plain[len(found) :]
    # A lexer may drop or change text, and the reader must see what is there.
    return [
        its if "".join(text for _, text in its) == line else [("", line)]
        for line, its in zip(lines, found, strict=False)
    ]


def changed_spans(old: str, new: str) -> tuple[list[Span], list[Span]]:
    """The words that differ. Empty if the lines have little in common."""
    if max(len(old), len(new)) > MAX_LINE_CHARACTERS:
        return [], []
    before, after = _WORD.findall(old), _WORD.findall(new)
    matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
    if matcher.ratio() < MIN_SIMILARITY:
        return [], []

    def span(words: list[str], start: int, end: int) -> Span:
        return sum(map(len, words[:start])), sum(map(len, words[:end]))

    changes = [change for change in matcher.get_opcodes() if change[0] != "equal"]
    return [span(before, *change[1:3]) for change in changes], [span(after, *change[3:]) for change in changes]


def _between(pieces: list[Piece], start: int, end: int | None) -> str:
    html, at = [], 0
    for css, whole in pieces:
        if text := escape(printable(whole[max(start - at, 0) : None if end is None else max(end - at, 0)])):
            html.append(f'<span class="{css}">{text}</span>' if css else text)
        at += len(whole)
    return "".join(html)


def line_html(pieces: list[Piece], marked: Sequence[Span]) -> str:
    html, at = "", 0
    for start, end in marked:
        if start < end:
            html += f"{_between(pieces, at, start)}<mark>{_between(pieces, start, end)}</mark>"
            at = end
    return html + _between(pieces, at, None)
