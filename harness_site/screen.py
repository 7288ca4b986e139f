"""Lay text out for a terminal. In a pipe nothing is coloured, wrapped or cut."""

import os
from collections.abc import Sequence
from typing import IO, Literal

from rich.cells import cell_len, chop_cells, set_cell_size

from harness_site.text import printable

Style = Literal["", "bold", "dim", "good", "bad", "busy", "wait"]
CODES = {"bold": 1, "dim": 2, "bad": 31, "good": 32, "wait": 33, "busy": 36}
MAX_PROSE_COLUMNS = 100
MIN_TEXT_COLUMNS = 24
GAP = "  "


class Screen:
    """All text passes through `paint`, so none of it can control the terminal."""

    def __init__(self, stream: IO[str]) -> None:
        self.width = (os.get_terminal_size(stream.fileno()).columns or 80) if stream.isatty() else None
        self.has_colour = stream.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"

    def paint(self, text: str, style: Style = "") -> str:
        text = printable(text)
        return f"\x1b[{CODES[style]}m{text}\x1b[0m" if style and text and self.has_colour else text

    def wrap(self, text: str, *, indent: int = 0) -> list[str]:
        """The text's lines, each of which fits beside `indent` columns."""
        lines = printable(text.replace("\r\n", "\n")).strip("\n").split("\n")
        if not self.width:
            return lines
        room = max(min(self.width, MAX_PROSE_COLUMNS) - indent, 8)
        return [part for line in lines for part in _fold(line.expandtabs(4), room)]

    def field(self, label: str, parts: Sequence[tuple[str, Style]], *, indent: int) -> list[str]:
        """A label with its text beside it, or under it where the terminal is narrow.

        Only a label starts a line, so a text cannot look like another field.
        """
        is_narrow = bool(self.width and self.width - indent < MIN_TEXT_COLUMNS)
        indent = len(GAP) if is_narrow else indent
        lines = [self.paint(line, style) for text, style in parts for line in self.wrap(text, indent=indent)]
        head = self.paint(label, "bold")
        if not is_narrow:
            head += " " * (indent - len(label)) + lines.pop(0)
        return [head, *((" " * indent + line).rstrip() for line in lines)]

    def table(self, header: Sequence[str], rows: Sequence[Sequence[tuple[str, Style]]]) -> list[str]:
        """The last column takes the room that is left.

        Where that is too little, the columns before it are dropped, except the first three. If that is still too
        little, it gets a line of its own.
        """
        cells: list[list[tuple[str, Style]]] = [[(name, "dim") for name in header]]
        cells += [[(" ".join(printable(text).split()), style) for text, style in row] for row in rows]
        widths = [max(cell_len(text) for text, _ in column) for column in zip(*cells, strict=True)]
        wanted, width = min(widths.pop(), MIN_TEXT_COLUMNS), self.width or 10**6

        def room() -> int:
            return width - sum(widths) - len(GAP) * len(widths)

        while room() < wanted and len(widths) > 3:
            widths.pop()
        lines = []
        for *row, (last, style) in cells:
            first = [self.paint(set_cell_size(text, n), tone) for (text, tone), n in zip(row, widths, strict=False)]
            if room() >= wanted:
                lines.append(GAP.join([*first, self.paint(_cut(last, room()), style)]))
            else:
                lines += [GAP.join(first), GAP + self.paint(_cut(last, width - len(GAP)), style)]
        return [line.rstrip() for line in lines]


def _cut(text: str, columns: int) -> str:
    return text if cell_len(text) <= columns else set_cell_size(text, columns - 1) + "…"


def _fold(line: str, columns: int) -> list[str]:
    """Break at spaces, and inside a word that is longer than a line. `textwrap` would count wide characters as one."""
    lines, used = [""], 0
    for number, word in enumerate(line.split(" ")):
        if used + bool(number) + (size := cell_len(word)) <= columns:
            lines[-1] += " " * bool(number) + word
            used += bool(number) + size
        else:
            lines[-1:] = [*filter(str.strip, lines[-1:]), *(chop_cells(word, columns) or [""])]
            used = cell_len(lines[-1])
    return lines
