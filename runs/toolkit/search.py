"""Rank tools for a request in plain words, by what they mean and by the words that they share."""

import asyncio
import functools
import logging
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from runs.toolkit import embedding
from runs.toolkit.embedding import Encoder, Vector, encoder_if_ready
from runs.toolkit.queues import OwnThreads
from runs.toolkit.tool import HARNESS_APP, Tool

if TYPE_CHECKING:
    import bm25s

MAX_CHARACTERS = 600
MAX_WORDS = 40
INDEX_WAIT_SECONDS = 8
"""Thousands of new tools take longer than this to embed. Until they are embedded, searches rank by keywords."""
SIMILAR_WORD_COSINE = 0.55
WEAK_MATCH = 0.35
GOOD_MATCH = 0.45
TOP_MATCHES = 10
TOP_MATCHES_WEIGHT = 0.2
KEYWORD_WEIGHT = 0.02
HALF_KEYWORD_SCORE = 3
"""The BM25 score, about that of one rare word, that earns half of the keywords' weight."""

_ACTIONS = re.compile(
    "add|call|check|create|delete|find|get|list|look|make|open|query|read|run|search|send|set|show|tools?|update|use"
    "|view|want|write"
)
"""Words that fit tools on any subject."""

_NAME_BREAK = re.compile(r"[_.\-]+|(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_SENTENCE_BREAK = re.compile(r"(?<=[.!?:])\s+")

# One thread each, so that concurrent searches build an index only once.
_keyword_thread, _meaning_thread = OwnThreads("keyword search"), OwnThreads("search by meaning")


async def tool_search(query: str, tools: Iterable[Tool], limit: int) -> list[tuple[Tool, float]]:
    """The best first, with scores from 0 to 1. By meaning, a good match has about 0.5, an unrelated tool 0.2."""
    if not (tools := list(tools)) or not (query := query[:MAX_CHARACTERS].strip()):
        return []
    texts = tuple(map(_text, tools))
    scores = await _keyword_thread.run(_by_keywords, query, texts)
    if encoder := await encoder_if_ready():
        with suppress(TimeoutError):
            meaning = await asyncio.wait_for(
                _meaning_thread.run(_by_meaning, encoder, query, texts), INDEX_WAIT_SECONDS
            )
            scores = KEYWORD_WEIGHT * scores + (1 - KEYWORD_WEIGHT) * meaning
    ranked = sorted(zip(tools, scores.tolist(), strict=True), key=lambda found: -found[1])
    return [found for found in ranked[:limit] if found[1] > 0]


async def words_unexplained(query: str, tool: Tool) -> list[str]:
    """The query's words that are similar to none of the tool's words. All of them, if the model is not ready."""
    asked = _words(query)
    if not (encoder := await encoder_if_ready()):
        return asked

    def work() -> list[str]:
        words = _Parts(encoder, [_words(_text(tool))])
        return [word for word in asked if words.nearest([_vector(encoder, word)])[0] < SIMILAR_WORD_COSINE]

    return await embedding.thread.run(work)


async def is_about(query: str, tool: Tool, score: float) -> bool:
    """Whether the tool is related to the query's subject. Even the top result may be unrelated."""
    subject = [word for word in _words(query) if not _ACTIONS.fullmatch(word)] or _words(query)
    named, described = (set(_stems(text)) for text in (_NAME_BREAK.sub(" ", tool.catalog_name), _text(tool)))
    stems = list(map(_stem, subject))
    if not named.isdisjoint(stems) or sum(stem in described for stem in stems) > len(stems) / 2:
        return True
    unexplained = await words_unexplained(" ".join(subject), tool)
    share = 1 - sum(_stem(word) not in described for word in unexplained) / len(subject)
    return share > 0 and score >= (WEAK_MATCH if share > 1 / 2 else GOOD_MATCH)


@functools.lru_cache(maxsize=4_096)
def _text(tool: Tool) -> str:
    app = "" if tool.app == HARNESS_APP else tool.app.rpartition(".")[2]
    name = _NAME_BREAK.sub(" ", f"{app} {tool.name}").strip()
    return f"{name}: {tool.description[:MAX_CHARACTERS]} {' '.join(tool.tags)}".strip()


def _words(text: str) -> list[str]:
    """The words that carry meaning."""
    return [word for word in re.findall(r"[^\W_]{2,}", text.lower()) if word not in _stop_words()] or [text]


@functools.cache
def _stop_words() -> frozenset[str]:
    from bm25s.stopwords import STOPWORDS_EN_PLUS

    return frozenset(STOPWORDS_EN_PLUS)


def _by_keywords(query: str, texts: tuple[str, ...]) -> Vector:
    index = _keyword_index(texts)
    scores: Vector = index.get_scores_from_ids(index.get_tokens_ids(_stems(query)))
    return scores / (scores + HALF_KEYWORD_SCORE)


def _stems(text: str) -> list[str]:
    return list(map(_stem, _words(text)))


@functools.lru_cache(maxsize=16_384)
def _stem(word: str) -> str:
    from snowballstemmer.english_stemmer import EnglishStemmer

    return str(EnglishStemmer().stemWord(word))


@functools.lru_cache(maxsize=4)
def _keyword_index(texts: tuple[str, ...]) -> "bm25s.BM25":
    import bm25s

    logging.getLogger("bm25s").setLevel(logging.WARNING)  # It sets itself to DEBUG when it is imported.
    index = bm25s.BM25()
    index.index(list(map(_stems, texts)), show_progress=False)
    return index


def _by_meaning(encoder: Encoder, query: str, texts: tuple[str, ...]) -> Vector:
    """The score is half sentence similarity and half word similarity, since a sentence averages out single words."""
    full_texts, sentences, words = _meaning_index(encoder, texts)
    asked = _words(query)[:MAX_WORDS]
    as_written, bare = [encoder.embed(query)], [encoder.embed(" ".join(asked))]
    similarity = (full_texts.nearest(as_written) + full_texts.nearest(bare) + sentences.nearest(as_written)) / 3
    scores = (similarity + words.nearest([_vector(encoder, word) for word in asked])) / 2
    # Pseudo-relevance feedback: tools that are similar to the best matches get a higher score.
    topic = full_texts.nearest([_vector(encoder, texts[index]) for index in (-scores).argsort()[:TOP_MATCHES]])
    return ((1 - TOP_MATCHES_WEIGHT) * scores + TOP_MATCHES_WEIGHT * topic).astype("float32")


class _Parts:
    """The vectors of each tool's parts, such as its sentences."""

    def __init__(self, encoder: Encoder, parts_by_tool: Sequence[Sequence[str]]) -> None:
        import numpy as np

        rows: dict[str, int] = {}
        self._rows = np.array([rows.setdefault(part, len(rows)) for parts in parts_by_tool for part in parts])
        self._starts = np.cumsum([0, *map(len, parts_by_tool[:-1])])
        self._vectors = np.stack([_vector(encoder, part) for part in rows])

    def nearest(self, asked: Sequence[Vector]) -> Vector:
        """For each tool, the mean over `asked` of the cosine between that vector and the tool's nearest part."""
        import numpy as np

        # Not `@`, whose threads busy-wait on every core.
        cosines = np.einsum("pd,ad->pa", self._vectors, np.stack(asked))
        means: Vector = np.maximum.reduceat(cosines[self._rows], self._starts).mean(axis=1)
        return means


@functools.lru_cache(maxsize=4)
def _meaning_index(encoder: Encoder, texts: tuple[str, ...]) -> tuple[_Parts, _Parts, _Parts]:
    return (
        _Parts(encoder, [[text] for text in texts]),
        _Parts(encoder, [_SENTENCE_BREAK.split(text) for text in texts]),
        _Parts(encoder, [_words(text) for text in texts]),
    )


@functools.lru_cache(maxsize=16_384)
def _vector(encoder: Encoder, text: str) -> Vector:
    return encoder.embed(text)
