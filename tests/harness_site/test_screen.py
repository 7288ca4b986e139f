"""Layout for terminals of any width."""

import io
import random

from rich.cells import cell_len

from harness_site.screen import Screen

PIECES = ("a", "word", " ", "  ", "\n", "\t", "数据库", "é", "\x1b[2J", "\r", "x" * 50, "\u202e")


def test_no_line_is_wider_than_the_terminal_and_no_text_is_lost():
    chance, screen = random.Random(1), Screen(io.StringIO())
    for _ in range(300):
        text = "." + "".join(chance.choices(PIECES, k=chance.randrange(30)))
        screen.width = None
        whole = screen.field("Label", [(text, "")], indent=10)
        screen.width = chance.randrange(30, 120)
        field = screen.field("Label", [(text, "")], indent=10)
        table = screen.table("ABCDE", [[("12345678", ""), ("running", ""), ("-", ""), ("folder", ""), (text, "")]])

        assert all(cell_len(line) <= screen.width and line.isprintable() for line in (*field, *table))
        assert "".join("".join(field).split()) == "".join("".join(whole).split())
