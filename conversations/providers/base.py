"""A model's requests and replies, in any wire protocol."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Literal

import msgspec

from conversations.messages import ToolCall, Turn, Usage
from conversations.providers.failures import Failure
from conversations.providers.quirks import Quirks
from conversations.tokens import text_tokens, tokens_estimate
from harness_site.errors import HarnessError
from harness_site.text import Json, json_decode, json_text, new_id

DeltaKind = Literal["text", "thinking"]
OnDelta = Callable[[DeltaKind, str, int], None]
"""Takes the kind of text, the text and the attempt, from 1. A later attempt replaces all that the earlier ones sent."""
OnLost = Callable[[Turn], Awaitable[None]]
"""Called with an empty turn for an attempt that gave no reply and may be billed. It may raise to stop the retries."""
OnEstimate = Callable[[Usage | None], None]
"""Called periodically with the estimated usage of the streaming reply, and with None if that attempt fails."""


class ToolSpec(msgspec.Struct, frozen=True):
    name: str
    description: str
    schema: Json
    is_found: bool = False
    """Offered only from the message whose `found` names it, so that the earlier part of the request is unchanged."""

    @property
    def parameters(self) -> Json:
        """The schema with the plain object root that providers require. An MCP server's tool may have another."""
        root = {key: value for key, value in self.schema.items() if key not in ("anyOf", "oneOf", "allOf", "not")}
        return {"properties": {}} | root | {"type": "object"}


class CacheDetails(msgspec.Struct):
    """The cached part of a prompt, as both of OpenAI's protocols report it."""

    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class Request(msgspec.Struct, frozen=True):
    system: str
    turns: Sequence[Turn]
    tools: Sequence[ToolSpec]
    reasoning_effort: str = ""
    cache_key: str = ""
    """The same for requests that share a prefix, so that they reach the same cache."""
    is_summary: bool = False

    @property
    def start_tokens(self) -> int:
        """The estimated tokens of the system prompt and the tools."""
        return text_tokens(self.system) + text_tokens(json_text(self.tools))

    @property
    def tokens(self) -> int:
        return self.start_tokens + sum(map(tokens_estimate, self.turns))


class Reply(msgspec.Struct, frozen=True):
    turn: Turn
    cut_off: bool
    """It ended at the token limit."""
    bad_call: str = ""
    """Why the provider could not read the tool call that the model wrote."""
    effort: str | None = None
    """The `reasoning_effort` that was sent, which is the nearest one that the model supports."""


class ProviderError(HarnessError):
    status = 502
    code = "provider_error"

    @property
    def message_without_run(self) -> str:
        """For a request that is not part of a run, where there is no run to continue."""
        return self.message.replace("continue the run", "try again").replace("Continue the run", "Try again")


class RequestRefused(ProviderError):
    """The provider is up and accepts the key, but rejects this request."""


class ContextOverflow(RequestRefused):
    code = "context_overflow"

    def __init__(self, message: str, token_limit: int | None) -> None:
        super().__init__(message)
        self.token_limit = token_limit


class Wire(ABC):
    """One exchange in one protocol: it writes the request's body, then reads the reply's events."""

    path: ClassVar[str]
    headers: ClassVar[dict[str, str]] = {}
    adds_tools: ClassVar[bool] = False
    """Whether the protocol can add a tool partway through the history."""

    def __init__(self, quirks: Quirks, on_delta: OnDelta, attempt: int) -> None:
        self.quirks, self._on_delta, self._attempt = quirks, on_delta, attempt
        self.usage: Usage | None = None
        self.ended = self.cut_off = False
        self.characters = 0
        """The characters of text, thinking and arguments received so far."""
        self.failure: Failure | None = None
        """Why the reply cannot be used. The stream is still read to its end, since the usage comes last."""

    @abstractmethod
    def body(self, model: str, request: Request) -> Json: ...

    @abstractmethod
    def feed(self, data: bytes) -> bool:
        """Process one event. Returns whether it was the last."""

    @abstractmethod
    def turn(self) -> Turn: ...

    def emit(self, kind: DeltaKind, text: str) -> None:
        self.characters += len(text)
        self._on_delta(kind, text, self._attempt)

    def call(self, name: str, arguments: str) -> ToolCall:
        if "\\u" in arguments:
            with suppress(HarnessError):
                arguments = json_text(json_decode(arguments))  # An escape may encode a NUL or a lone surrogate.
        # Empty arguments are valid for a tool that takes none, unless the reply was cut off before they began.
        return ToolCall(new_id("call"), name, arguments if arguments.strip() or self.cut_off else "{}")


def replayed(turn: Turn, wire: str) -> Any:
    """The fields that a wire stored with the turn. Those of another model have already been removed."""
    return turn.replay.get(wire) if turn.replay else None
