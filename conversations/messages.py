"""The parts of a conversation, in the one form that the loop, the store and every provider share."""

from typing import Any, Literal

import msgspec


class ToolCall(msgspec.Struct, frozen=True, omit_defaults=True):
    id: str
    """A unique id made by Harness, since providers reuse their ids."""
    name: str
    arguments: str
    """JSON text as the model wrote it, which may be broken."""


class Image(msgspec.Struct, frozen=True):
    media_type: str
    data: str
    """Base64."""

    @property
    def url(self) -> str:
        return f"data:{self.media_type};base64,{self.data}"


class Usage(msgspec.Struct, frozen=True, omit_defaults=True):
    prompt_tokens: int = 0
    """All of the input, the cached parts included."""
    completion_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    billed_usd: float | None = None
    """The amount that the provider reports as charged, if it reports one."""

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


class Turn(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One message."""

    role: Literal["user", "assistant", "tool", "summary", "note"]
    """A note is a message from Harness to the model. It is sent as the user's, as a summary is."""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    """The call that a tool message answers."""
    is_error: bool = False
    images: tuple[Image, ...] = ()
    found: tuple[str, ...] = ()
    """The tools that a tool message has made available. Some APIs add their definitions in its place."""
    is_briefing: bool = False
    """A note about the workspace and its instructions. It is not summarized, since the loop adds it again."""
    model: str = ""
    """`provider/name` of the model that wrote an assistant message."""
    replay: Any = None
    """That model's own fields (reasoning, signatures), stored untouched and sent back only to it."""
    prefix: int = 0
    """A checksum of all that was sent before this reply, where the model binds its thinking to that."""
    usage: Usage | None = None
    estimate: Usage | None = None
    """Used in place of a usage that the provider did not report."""
    cost_usd: float | None = None
    duration_ms: int = 0
    step: int = 0
    covers: int = 0
    """How many of the conversation's first messages a summary replaces."""
    covered_replies: int = 0
    """How many of the replaced messages are the assistant's."""
