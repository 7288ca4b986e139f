"""Tool outputs as a model is sent them: new ones cut to fit its window, and old ones replaced by a line.

The result depends only on the history and the window, so each request repeats the last one's bytes until the next
batch is masked, in whichever process makes it. The stored messages stay whole.
"""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from conversations.messages import ToolCall, Turn
from conversations.tokens import BYTES_PER_TOKEN, text_tokens, tokens_estimate
from harness_site.text import gist

OUTPUT_PREFIX = "output:"
"""This prefix and a call's id form the path at which `read` shows that call's stored output."""

# Shares of the available window. Together they stay under the share at which a summary is written.
ONE_STEP = 0.4
KEPT = 0.2
BATCH = 0.25
# After a batch, the kept part is billed again at the full price, so a batch must be large enough to save more.
MAX_KEPT_TOKENS = 24_000
MAX_BATCH_TOKENS = 40_000
SMALLEST_MASKED_TOKENS = 150
CUT_NOTE_TOKENS = 60


class Recall(NamedTuple):
    """How the model can get an output again."""

    can_read: bool
    """It has `read`, which shows any stored output."""
    repeatable: Container[str]
    """The tools that change nothing."""
    exempt: Container[str] = ()
    """The tools whose outputs are never masked."""


def outputs_shorten(turns: Sequence[Turn], room: float, recall: Recall) -> list[Turn]:
    """`room` is in tokens."""
    sent = list(turns)
    calls = {call.id: call for turn in turns for call in turn.tool_calls}
    kept_tokens, batch_tokens = min(KEPT * room, MAX_KEPT_TOKENS), min(BATCH * room, MAX_BATCH_TOKENS)
    unmasked: list[tuple[int, int]] = []
    total = last_batch = 0
    for step in _steps(turns, calls):
        sizes = [tokens_estimate(turns[index]) for index in step]
        if sum(sizes) > ONE_STEP * room:
            share = _size_limit(sizes, ONE_STEP * room)
            for index in step:
                sent[index] = _cut(turns[index], calls[turns[index].call_id], share, recall)
            sizes = [tokens_estimate(sent[index]) for index in step]
        # Only what the model has read is masked: the outputs of the steps before this one.
        fresh = sum(sizes)
        if total + fresh >= kept_tokens + batch_tokens and total >= batch_tokens:
            while unmasked and total + fresh > kept_tokens:
                index, size = unmasked.pop(0)
                total -= size
                sent[index] = _masked(turns[index], calls[turns[index].call_id], recall)
            last_batch = step[0]
        for index, size in zip(step, sizes, strict=True):
            if size >= SMALLEST_MASKED_TOKENS and _is_maskable(calls[turns[index].call_id], recall):
                unmasked.append((index, size))
                total += size
    # Usage reported before the latest batch includes outputs that are no longer sent.
    if not any(turn.usage for turn in sent[last_batch:]):
        sent = [replace(turn, usage=None) if turn.usage else turn for turn in sent]
    return sent


def _steps(turns: Sequence[Turn], calls: Container[str]) -> Iterator[list[int]]:
    """The positions of each reply's results."""
    step: list[int] = []
    for index, turn in enumerate(turns):
        if turn.call_id in calls:
            step.append(index)
        elif turn.role == "assistant" and step:
            yield step
            step = []
    if step:
        yield step


def _size_limit(sizes: Sequence[int], tokens: float) -> float:
    """The size to cut the largest to, so that all fit."""
    for taken, size in enumerate(sorted(sizes)):
        if size > (share := tokens / (len(sizes) - taken)):
            break
        tokens -= size
    return share


def _is_maskable(call: ToolCall, recall: Recall) -> bool:
    return call.name not in recall.exempt and (recall.can_read or call.name in recall.repeatable)


def _advice(call: ToolCall, recall: Recall, *, from_line: int = 0) -> str:
    """How to get the output again. A file is read in its current state; other output is read from the store."""
    is_repeatable = call.name in recall.repeatable
    if is_repeatable and (call.name == "read" or not recall.can_read):
        return "Ask for that part, and for less at a time." if from_line else "Repeat the call if you need it."
    if not recall.can_read:
        return "Do not repeat the call only to see more."
    offset = f', "offset": {from_line}' if from_line else ""
    caution = "" if is_repeatable else ", so do not repeat the call for that"
    return f'read {{"path": "{OUTPUT_PREFIX}{call.id}"{offset}}} shows it{caution}.'


def _masked(turn: Turn, call: ToolCall, recall: Recall) -> Turn:
    size = "an image" if turn.images else f"{len(turn.content):,} characters"
    what = f"{call.name} {gist(call.arguments, 80)}, {size}"
    return replace(turn, content=f"[Old output left out: {what}. {_advice(call, recall)}]", images=())


def _cut(turn: Turn, call: ToolCall, tokens: float, recall: Recall) -> Turn:
    """Keeps the start and the end. The end holds a command's outcome, or a tool's note on how to continue."""
    if text_tokens(turn.content) <= max(tokens, 2 * CUT_NOTE_TOKENS):
        return turn
    data, size = turn.content.encode(), int(max(tokens - CUT_NOTE_TOKENS, CUT_NOTE_TOKENS) * BYTES_PER_TOKEN)
    start, end = data[: size * 3 // 4].decode(errors="ignore"), data[-(size // 4) :].decode(errors="ignore")
    start, end = start.rpartition("\n")[0] or start, end.partition("\n")[2] or end
    line = start.count("\n") + 1 + turn.content.startswith("\n", len(start))
    what = f"A part of {len(turn.content) - len(start) - len(end):,} characters does not fit in your window"
    return replace(turn, content=f"{start}\n[{what}. {_advice(call, recall, from_line=line)}]\n{end}")
