"""Replace secrets in a text by masks, and masks by their values where a model edits the file that holds them."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import quote

from harness_site.errors import Invalid
from runs.workspace.secrets.values import Secret, looks_random

MASK_START = "[masked-secret:"
SHORTEST_PART = 8
MAX_INDEXED_CHARACTERS = 100_000
"""Parts are recognised for this much of a workspace's secrets. Whole values always are."""

_MASK = re.compile(rf"{re.escape(MASK_START)}[\w.#@-]+\]")
# Every part of `SHORTEST_PART` characters covers one whole block, wherever the blocks begin.
_BLOCK = 4
_BLOCKS = re.compile(f".{{{_BLOCK}}}", re.DOTALL)
# How tools mark the places where they have cut a text.
_CUT_BEFORE = re.compile(r"(?:\A|…|\.\.\.|\]\n)\Z")
_CUT_AFTER = re.compile(r"\n?\Z|…|\.\.\.|\n\[")


class _Span(NamedTuple):
    start: int
    end: int
    label: str


class Masker:
    """A label stands for one text only, and stays the same when more secrets are added after these."""

    def __init__(self, secrets: Iterable[Secret] = ()) -> None:
        self.secrets = tuple(secrets)
        self._labels: dict[str, str] = {}
        self._common: list[tuple[str, str, str]] = []
        uses: Counter[str] = Counter()

        def label_for(name: str) -> str:
            uses[name := re.sub(r"[^\w.-]", "_", name)[:64]] += 1
            return name if uses[name] == 1 else f"{name}#{uses[name]}"

        for name, value, is_common in self.secrets:
            if is_common:
                named = rf"""\b{re.escape(name)}["']?[ \t]*[=: ][ \t]*["']?({re.escape(value)})(?![\w.(\[-])"""
                in_url = rf"://[^\s:/@]*+:({re.escape(value)})@"
                self._common.append((value, f"{named}|{in_url}", label_for(name)))
                continue
            for spelling in (value, json.dumps(value)[1:-1], quote(value, safe="")):
                if spelling not in self._labels:
                    self._labels[spelling] = label_for(name)

    def __bool__(self) -> bool:
        return bool(self._labels or self._common)

    def mask(self, text: str) -> str:
        pieces, position = [], 0
        for start, end, label in self._spans(text):
            pieces += [text[position:start], f"{MASK_START}{label}]"]
            position = end
        return "".join([*pieces, text[position:]])

    def mask_json(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self.mask_json(name): self.mask_json(each) for name, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.mask_json(each) for each in value]
        return self.mask(value) if isinstance(value, str) else value

    def unmasking(self, file_text: str) -> Callable[[str], str]:
        """For text written to this file: replace each mask with the file's value. Other masks are refused."""
        values = {f"{MASK_START}{label}]": file_text[start:end] for start, end, label in self._spans(file_text)}

        def value_of(mask: re.Match[str]) -> str:
            if mask[0] not in values and mask[0] not in file_text:
                raise _refusal(mask[0], "this file does not hold that secret")
            return values.get(mask[0], mask[0])

        return lambda text: _MASK.sub(value_of, text)

    def settled(self, text: str) -> int:
        """How much of the start of a stream's text is masked the same way, whatever follows."""
        if not self:
            return len(text)
        if self._common:  # These depend on what comes before them in the line.
            return text.rfind("\n") + 1
        line_start, end = text.rfind("\n") + 1, len(text)
        while end > line_start and any(text[end - 1 :] in value for value in self._labels):
            end -= 1
        return min([end, *(span.start for span in self._spans(text) if span.end > end)])

    def _spans(self, text: str) -> list[_Span]:
        """In order, and with no overlap."""
        if not self:
            return []
        blocks = _BLOCKS.findall(text)
        found = [*self._whole(text, blocks), *self._parts(text, blocks)]
        for value, pattern, label in self._common:
            if value in text:
                found += (_Span(*match.span(match.lastindex or 0), label) for match in re.finditer(pattern, text))
        found += (_Span(*mask.span(), "") for mask in _MASK.finditer(text))  # So that masking twice changes nothing.
        spans: list[_Span] = []
        for start, end, label in sorted(found, key=lambda span: (span.start, -span.end)):
            covered = spans[-1].end if spans else 0
            if end > covered:
                spans.append(
                    _Span(max(start, covered), end, label if start >= covered else f"{label}@-{end - covered}")
                )
        return [span for span in spans if span.label]

    def _whole(self, text: str, blocks: list[str]) -> Iterator[_Span]:
        """A large file has thousands of secrets, so only those whose last block is in the text are searched for."""
        for value in {
            value for block in self._by_last_block.keys() & {"", *blocks} for value in self._by_last_block[block]
        }:
            end = 0
            while (start := text.find(value, end)) >= 0:
                yield _Span(start, end := start + len(value), self._labels[value])

    def _parts(self, text: str, blocks: list[str]) -> Iterator[_Span]:
        """Fragments of a secret that was cut or wrapped. A fragment that is only words may be ordinary text."""
        reached: dict[tuple[str, int], int] = {}  # So that a long part is followed once, and not from each block.
        for number in itertools.compress(itertools.count(), map(self._index.__contains__, blocks)):
            for value, offset in self._index[blocks[number]].items():
                if reached.get((value, shift := number * _BLOCK - offset), 0) > offset:
                    continue
                first, last = _extent(value, offset, text, shift)
                start, end, reached[value, shift] = first + shift, last + shift, last
                if not SHORTEST_PART <= last - first < len(value):
                    continue
                is_cut_after = first == 0 and _CUT_AFTER.match(text, end)
                is_cut_before = last == len(value) and _CUT_BEFORE.search(text, max(start - 3, 0), start)
                if is_cut_after or is_cut_before or looks_random(value[first:last]):
                    yield _Span(start, end, f"{self._labels[value]}@{first}-{last}")

    @cached_property
    def _by_last_block(self) -> dict[str, list[str]]:
        """Each secret under the blocks that can be its last whole one, or under "" if it may cover none."""
        index: dict[str, list[str]] = {}
        for value in self._labels:
            starts = range(len(value) - 2 * _BLOCK + 1, len(value) - _BLOCK + 1)
            for block in [value[start : start + _BLOCK] for start in starts] if starts[0] >= 0 else [""]:
                index.setdefault(block, []).append(value)
        return index

    @cached_property
    def _index(self) -> dict[str, dict[str, int]]:
        """For each block, the secrets that have it, and where they first do."""
        index: dict[str, dict[str, int]] = {}
        room = MAX_INDEXED_CHARACTERS
        for value in self._labels:
            if len(value) > SHORTEST_PART and (room := room - len(value)) >= 0:
                for offset in range(len(value) - _BLOCK + 1):
                    if len(set(block := value[offset : offset + _BLOCK])) > 1:  # Texts are full of 0000 and ----.
                        index.setdefault(block, {}).setdefault(value, offset)
        return index


def _extent(value: str, offset: int, text: str, shift: int) -> tuple[int, int]:
    """How far around `offset` the value matches the text, in which it would start at `shift`."""
    first, last, lowest, highest = offset, offset, max(-shift, 0), min(len(value), len(text) - shift)
    while first > lowest and value[first - 1] == text[first + shift - 1]:
        first -= 1
    while last < highest and value[last] == text[last + shift]:
        last += 1
    return first, last


def masks_refuse(command: str) -> None:
    """A shell would treat a mask as the value, and might overwrite the real value with it."""
    if mask := _MASK.search(command):
        raise _refusal(mask[0], "a command would get only that text")


def _refusal(mask: str, reason: str) -> Invalid:
    return Invalid(
        f"{mask} stands for a secret that you are not shown, and {reason}. Nothing was done. Have a program read the "
        "value from where it is, as in: grep '^NAME=' .env >> other.env",
        code="masked_secret",
    )
