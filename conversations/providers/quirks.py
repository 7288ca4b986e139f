"""Where a provider or a family of models differs from its wire's standard form."""

import functools
import re
from typing import Any

import msgspec


class Quirks(msgspec.Struct, frozen=True, kw_only=True):
    images: bool = True
    """False if the model is known not to accept images. Otherwise this is learned from a refusal."""
    reasons: bool = True
    """False where asking for an effort, or for its encrypted reasoning, fails with HTTP 400."""
    refused_efforts: tuple[str, ...] = ()
    binds_thinking: bool = False
    """Its thinking is refused once the system prompt, the tools or an earlier message has changed."""
    adds_tools: bool = False
    """The model accepts a tool that is added partway through the history, if its wire supports that."""
    is_hosted: bool = False
    """A paid service runs it, even behind a server on this machine, as with Ollama's cloud models."""
    extra_body: dict[str, Any] = {}

    # Chat Completions
    replayed_fields: tuple[str, ...] = ("reasoning_content", "reasoning", "reasoning_details")
    """The fields of a reply that go back to the model that wrote them."""
    reports_cost: bool = False
    """`usage.cost` is what it charged, in US dollars."""
    message_placeholder: dict[str, Any] = {}
    call_placeholder: dict[str, Any] = {}
    """What it requires on an assistant message, or on its first call, when another model wrote it."""

    # Anthropic's Messages
    max_output_tokens: int = 32_000
    thinking_budget: bool = False
    """Thinking takes a number of tokens, not an effort."""


# Each pattern is searched for in `provider/name`. Later rows override earlier ones.
_ROWS: list[tuple[str, dict[str, Any]]] = [
    (r"^deepseek/(?!.*(flash|vision))|gpt-3\.5|gpt-oss|/o[13]-mini", {"images": False}),
    (r"/(ft:|chat)?gpt-[34]|-chat-latest", {"reasons": False}),
    (r"^openai(-responses)?/gpt-(5\.[4-9]|[6-9])", {"adds_tools": True}),
    # In thinking mode, a message with calls and no `reasoning_content` fails with HTTP 400.
    (r"^deepseek/", {"message_placeholder": {"reasoning_content": ""}}),
    # It refuses message fields that it does not know.
    (r"^groq/", {"replayed_fields": ()}),
    # Gemini checks a signature on each step's first call, and documents this value for calls that it did not make.
    (
        r"^gemini/",
        {"call_placeholder": {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}},
    ),
    (r"^anthropic/claude-|[:-]cloud$", {"is_hosted": True}),
    (r"^openrouter/", {"reports_cost": True}),
    # Claude caches only on request, through OpenRouter too.
    (r"^openrouter/anthropic/", {"extra_body": {"cache_control": {"type": "ephemeral"}}}),
    (r"claude-(3-7|[a-z]+-4(-[015]\b|-20|$))", {"thinking_budget": True}),
    (r"^anthropic/.*claude-[a-z]+-(4-[5-9]\b|[5-9])", {"adds_tools": True}),
    # These models think by default, so sending no effort would cause more thinking than sending a low one.
    (r"claude-[a-z]+-(5[-.][1-9]\b|[6-9])", {"binds_thinking": True, "refused_efforts": ("none",)}),
    (r"claude-3-5", {"max_output_tokens": 8192}),
]


@functools.lru_cache(256)
def quirks_of(model_id: str) -> Quirks:
    found = (fields for pattern, fields in _ROWS if re.search(pattern, model_id, re.IGNORECASE))
    return Quirks(**{name: value for fields in found for name, value in fields.items()})
