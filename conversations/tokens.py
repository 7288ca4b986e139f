"""Token counts, estimated where the provider has not reported them."""

from collections.abc import Sequence

from conversations.messages import Turn

BYTES_PER_TOKEN = 4
IMAGE_TOKENS = 1500


def text_tokens(text: str) -> int:
    # By bytes, since scripts that take more bytes take more tokens too.
    return (len(text) if text.isascii() else len(text.encode(errors="replace"))) // BYTES_PER_TOKEN


def tokens_estimate(turn: Turn) -> int:
    calls = sum(text_tokens(call.name + call.arguments) for call in turn.tool_calls) if turn.tool_calls else 0
    return 4 + text_tokens(turn.content) + calls + IMAGE_TOKENS * len(turn.images)


def tokens_used(turns: Sequence[Turn], start_tokens: int = 0) -> int:
    """The last size that the provider reported, and an estimate of what followed.

    `start_tokens` is the size of the system prompt and the tools, which a reported size includes.
    """
    total = 0
    for turn in reversed(turns):
        if turn.role == "assistant" and turn.usage:
            return total + turn.usage.total_tokens
        total += tokens_estimate(turn)
    return total + start_tokens


def clip(text: str, tokens: float) -> str:
    """The text with its middle removed, if it is longer than `tokens`."""
    data, half = text.encode(errors="replace"), int(tokens * BYTES_PER_TOKEN) // 2
    if len(data) <= 2 * half + 1:
        return text
    start, end = data[:half].decode(errors="ignore"), data[len(data) - half :].decode(errors="ignore")
    return f"{start}\n[{len(text) - len(start) - len(end)} characters left out]\n{end}"
