"""The cap on what a tool shows a model. The tool adds the note that says how to get the rest."""

from typing import NamedTuple

from harness_site.config import config
from harness_site.text import clean

MAX_LINES = 2_000
DEFAULT_MAX_BYTES = 50_000
MAX_BYTES = config.max_tool_output_bytes or DEFAULT_MAX_BYTES
LIMITS = f"{MAX_LINES:,} lines or {MAX_BYTES // 1000} KB"
"""For tools' descriptions."""


class Kept(NamedTuple):
    text: str
    """Whole lines, unless a single line is over the cap."""
    omitted_bytes: int

    @property
    def lines(self) -> int:
        return self.text.count("\n") + (self.text[-1:] not in ("", "\n"))


def decode(data: bytes) -> str:
    """A file's or a program's bytes as text that is safe to store and send."""
    return clean(data.decode(errors="replace"))


def head(text: str, *, max_lines: int = MAX_LINES, max_bytes: int = MAX_BYTES) -> Kept:
    """Keep the start, as for a file or a listing."""
    data = text.encode()
    kept = data[:max_bytes]
    if len(kept) < len(data):
        kept = kept[: kept.rfind(b"\n") + 1] or kept
    if kept.count(b"\n") >= max_lines:
        kept = kept[: len(kept) - len(kept.split(b"\n", max_lines)[-1])]
    return _kept(kept, data)


def tail(text: str, *, max_lines: int = MAX_LINES, max_bytes: int = MAX_BYTES) -> Kept:
    """Keep the end, where a command reports its outcome."""
    data = text.encode()
    kept = data[-max_bytes:]
    if len(kept) < len(data) and data[-max_bytes - 1 : -max_bytes] != b"\n":
        kept = kept[kept.find(b"\n") + 1 :] or kept
    lines = kept.removesuffix(b"\n").rsplit(b"\n", max_lines)
    if len(lines) > max_lines:
        kept = kept[len(lines[0]) + 1 :]
    return _kept(kept, data)


def _kept(kept: bytes, data: bytes) -> Kept:
    text = kept.decode(errors="ignore")  # A cut inside a line may split a character.
    return Kept(text, len(data) - len(text.encode()))
