"""Rank tools for a request in plain words, by what they mean and by the words that they share."""

import asyncio
import functools
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from runs.embedding import Encoder, Vector, encoder_if_ready
from runs.tool import HARNESS_APP, Tool

if TYPE_CHECKING:
    import bm25s

MAX_CHARACTERS = 1_000
KEYWORD_WEIGHT = 0.15
HALF_KEYWORD_SCORE = 3
"""The BM25 score, about that of one rare word, that earns half of the keyword weight."""

_WORD_BREAK = re.compile(r"[_.\-]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")


async def tool_search(query: str, tools: Iterable[Tool], limit: int) -> list[tuple[Tool, float]]:
    """The best first. A score is from 0 to 1: about 0.5 for a good match, and under 0.2 for none."""
    if not (tools := list(tools)) or not query.strip():
        return []
    scores = await asyncio.to_thread(_scores, query[:MAX_CHARACTERS], tools, await encoder_if_ready())
    ranked = sorted(zip(tools, scores, strict=True), key=lambda found: -found[1])
    return [found for found in ranked[:limit] if found[1] > 0]


def _scores(query: str, tools: Sequence[Tool], encoder: Encoder | None) -> list[float]:
    import numpy as np

    texts = tuple(map(_text, tools))
    index = _keyword_index(texts)
    shared = index.get_scores_from_ids(index.get_tokens_ids(_stems([query])[0]))
    scores = shared / (shared + HALF_KEYWORD_SCORE)
    if encoder:
        meaning = np.stack([_vector(encoder, text) for text in texts]) @ encoder.embed(query)
        scores = KEYWORD_WEIGHT * scores + (1 - KEYWORD_WEIGHT) * meaning
    return list(scores.tolist())


def _text(tool: Tool) -> str:
    app = "" if tool.app == HARNESS_APP else tool.app.rpartition(".")[2]
    name = _WORD_BREAK.sub(" ", f"{app} {tool.name}").strip()
    return f"{name}: {tool.description[:MAX_CHARACTERS]} {' '.join(tool.tags)}".strip()


@functools.lru_cache(maxsize=16_384)
def _vector(encoder: Encoder, text: str) -> Vector:
    return encoder.embed(text)


def _stems(texts: Sequence[str]) -> list[list[str]]:
    import bm25s
    from Stemmer import Stemmer

    words = [_WORD_BREAK.sub(" ", text) for text in texts]
    stems: list[list[str]] = bm25s.tokenize(
        words, stopwords="en_plus", stemmer=Stemmer("english"), return_ids=False, show_progress=False
    )
    return stems


@functools.lru_cache(maxsize=8)
def _keyword_index(texts: tuple[str, ...]) -> "bm25s.BM25":
    import bm25s

    index = bm25s.BM25()
    index.index([stems or ["-"] for stems in _stems(texts)], show_progress=False)
    return index
