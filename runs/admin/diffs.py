"""A run's changes, a page of whole files at a time."""

import codecs
import itertools
import re
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from django.http import HttpRequest
from django.utils.safestring import SafeString, mark_safe

from harness_site.db import on_loop
from harness_site.text import printable, shorten
from harness_site.ui.callers import caller_of
from harness_site.ui.markup import path as path_html
from harness_site.ui.markup import url_of
from runs.admin.colours import Piece, Span, changed_spans, coloured, line_html
from runs.admin.patches import TONES
from runs.admin.transcript import position
from runs.models import Run
from runs.services.diff import ChangedFile, DiffQuery, DiffScope, diff_finish_masked, diff_gather
from runs.workspace.changes.patches import COMMENT
from runs.workspace.changes.work import Work

PAGE_FILES = 50
PAGE_LINES = 4000
LINES_BESIDE_OTHERS = 800
"""A longer diff of one file is shown only on a page of its own."""
LISTED_FILES = 2000
SHOWN_LINE_CHARACTERS = 2000
COLOUR_CPU_SECONDS = 0.3
# More than a page's files can hold, so that the service never ends a page inside a file.
UNLIMITED_BYTES = 2**30

_HUNK = re.compile(r"@@ -(\d+)(?:,\d+)? \+(\d+)")
_FILE = re.compile(r'diff --git ("?)a/(.*?)"? "?b/\2"?')


class Line(NamedTuple):
    sign: str
    """`+`, `-` or a space; `@` for a line about the file."""
    text: str
    old: int = 0
    new: int = 0


@dataclass
class FileDiff:
    path: str
    lines: list[Line] = field(default_factory=list)
    about: ChangedFile | None = None
    number: int = 0
    html: str = ""
    moved: str = ""
    """The name that it was moved to or from, if its content is the same."""

    @property
    def added(self) -> int:
        return sum(line.sign == "+" for line in self.lines)

    @property
    def removed(self) -> int:
        return sum(line.sign == "-" for line in self.lines)


def _path_in(header: str) -> str:
    if not (named := _FILE.fullmatch(header)):
        return header
    return codecs.escape_decode(named[2].encode())[0].decode(errors="replace") if named[1] else named[2]


def diff_files(patch: str) -> list[FileDiff]:
    """Git's patch, by file, with line numbers."""
    files: dict[str, FileDiff] = {}
    lines, old, new, in_header = list[Line](), 0, 0, True
    for line in patch.removesuffix("\n").split("\n"):
        if line.startswith("diff --git "):
            lines, in_header = files.setdefault(path := _path_in(line), FileDiff(path)).lines, True
        elif hunk := _HUNK.match(line):
            old, new, in_header = int(hunk[1]), int(hunk[2]), False
            lines.append(Line("@", line.removesuffix("\r")))
        elif in_header:
            if line.startswith(COMMENT):  # The readable form of a binary patch.
                text = line.removeprefix(COMMENT)
                lines.append(Line(text[0], text[1:]) if text.startswith(("+", "-", " ")) else Line("@", text))
            elif line.startswith(("Binary ", "old mode", "new mode")):
                lines.append(Line("@", "A binary file" if line.startswith("Binary ") else line))
        elif line.startswith(("+", "-", " ")):
            in_old, in_new = line[0] != "+", line[0] != "-"
            lines.append(Line(line[0], line[1:], old * in_old, new * in_new))
            old, new = old + in_old, new + in_new
        else:
            lines.append(Line("@", line))
    return list(files.values())


def _pieces(path: str, lines: list[Line], deadline: float) -> dict[int, list[Piece]]:
    """The old and new side of each hunk are lexed separately, since each comes from one version of the file."""
    found: dict[int, list[Piece]] = {}
    for is_code, group in itertools.groupby(range(len(lines)), lambda index: lines[index].sign != "@"):
        hunk = list(group)
        for own, other in ("-+", "+-") if is_code else ():
            if any(lines[index].sign == own for index in hunk):
                side = [index for index in hunk if lines[index].sign != other]
                found.update(zip(side, coloured(path, [lines[index].text for index in side], deadline), strict=True))
    return found


def _marks(lines: list[Line], deadline: float) -> dict[int, list[Span]]:
    """Removed lines are compared, in order, with the added ones that follow them."""
    found: dict[int, list[Span]] = {}
    for block in re.finditer(r"(-+)@?(\++)", "".join(line.sign for line in lines)):
        for old, new in zip(range(*block.span(1)), range(*block.span(2)), strict=False):
            if time.thread_time() < deadline:
                found[old], found[new] = changed_spans(lines[old].text, lines[new].text)
    return found


def lines_html(path: str, lines: list[Line], deadline: float) -> SafeString:
    # A carriage return is shown as an escape, unless every line has one.
    end = "\r" * all(line.text.endswith("\r") for line in lines if line.sign != "@")
    lines = [line._replace(text=shorten(line.text.removesuffix(end), SHOWN_LINE_CHARACTERS)) for line in lines]
    marks, pieces, rows = _marks(lines, deadline), _pieces(path, lines, deadline), []
    for index, line in enumerate(lines):
        code = line_html(pieces.get(index, [("", line.text)]), marks.get(index, ()))
        numbers = f'data-old="{line.old or ""}" data-new="{line.new or ""}"'
        gutter = f'<button {numbers} aria-label="Line {line.new or line.old}"></button>' * bool(line.old or line.new)
        sign = line.sign.replace("@", " ")
        rows.append(f'<div class="{TONES.get(line.sign, "")}">{gutter}<b>{sign}</b><code>{code}</code></div>')
    return mark_safe(f'<div class="diff numbered">{"".join(rows)}</div>')


def _list_html(names: list[str], files: list[FileDiff], start: int, scope: DiffScope) -> SafeString:
    """Built without a template, whose loop would take most of the page's rendering time."""
    shown, rows = {file.number: file for file in files}, []
    first = max(0, min(start - PAGE_FILES, len(names) - LISTED_FILES))
    for number, name in enumerate(names[first : first + LISTED_FILES], first):
        page, tally = f"?scope={scope}&amp;from={number}", ""
        if file := shown.get(number):
            page, tally = "", f'<i class="tally good">+{file.added}</i><i class="tally bad">-{file.removed}</i>'
            if file.moved or (file.about and file.about.undone):
                tally = f'<i class="tally plain">{"moved" if file.moved else "undone"}</i>'
        rows.append(f'<a href="{page}#file-{number}"><span>{path_html(printable(name))}</span>{tally}</a>')
    return mark_safe("".join(rows))


def changes_page(request: HttpRequest, run: Run, scope: DiffScope) -> dict[str, Any]:
    """The files from the one numbered `from`; or only the `file` of that number, from its `line`."""
    alone, first_line = position(request, "file"), position(request, "line") or 0
    start = min((position(request, "from") if alone is None else alone) or 0, 10**8)
    query = DiffQuery(scope=scope, cursor=f"{start}-0")
    gathered = diff_gather(
        caller=caller_of(request, run.tenant),
        run_id=run.id,
        query=query,
        max_bytes=UNLIMITED_BYTES,
        max_entries=PAGE_FILES if alone is None else 1,
    )
    diff = on_loop(diff_finish_masked(gathered))
    work = Work.of(run, with_conversation=scope == "conversation")
    names = work.names() if len(diff.files) < diff.total_files else [file.path for file in diff.files]
    may_have_moves = len(names) <= LISTED_FILES and any(file.status != "modified" for file in diff.files)
    moves = work.moves(names) if may_have_moves else {}
    files, room, deadline = diff_files(diff.diff), PAGE_LINES, time.thread_time() + COLOUR_CPU_SECONDS
    # Matched by position, since masking a secret may have changed a name in the patch.
    for number, (file, about) in enumerate(zip(files, diff.files, strict=False), start):
        file.number, file.about, file.moved = number, about, moves.get(about.path, "")
        if len(files) == 1:
            file.html = lines_html(file.path, file.lines[first_line : first_line + PAGE_LINES], deadline)
        elif not file.moved and len(file.lines) <= min(room, LINES_BESIDE_OTHERS):
            file.html, room = lines_html(file.path, file.lines, deadline), room - len(file.lines)
    has_more_lines = len(files) == 1 and len(files[0].lines) > first_line + PAGE_LINES
    return {
        "diff": diff,
        "files": files,
        "listed": _list_html(names, files, start, scope),
        "undo_url": url_of(run, "undo"),
        "earlier_files": max(0, start - PAGE_FILES) if start else None,
        "later_files": diff.next_cursor and diff.next_cursor.partition("-")[0],
        "later_lines": has_more_lines and first_line + PAGE_LINES,
    }
