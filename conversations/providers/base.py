"""What goes to a model and what comes back, on any wire."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, ClassVar, Literal

import msgspec

from conversations.messages import ToolCall, Turn, Usage
from conversations.providers.quirks import Quirks
from harness_site.errors import HarnessError
from harness_site.text import Json, json_decode, json_text, new_id

DeltaKind = Literal["text", "thinking"]
OnDelta = Callable[[DeltaKind, str, int], None]
"""Takes the kind of text, the text and the attempt, from 1. A later attempt replaces all that the earlier ones sent."""


class ToolSpec(msgspec.Struct, frozen=True):
    name: str
    description: str
    schema: Json

    @property
    def parameters(self) -> Json:
        """The schema with the plain object root that providers insist on. An upstream's tool may have another."""
        root = {key: value for key, value in self.schema.items() if key not in ("anyOf", "oneOf", "allOf", "not")}
        return {"properties": {}} | root | {"type": "object"}


class Request(msgspec.Struct, frozen=True):
    system: str
    turns: Sequence[Turn]
    tools: Sequence[ToolSpec]
    reasoning_effort: str = ""
    cache_key: str = ""
    """The same for requests that share a prefix, so that they reach the same cache."""
    is_summary: bool = False


class Reply(msgspec.Struct, frozen=True):
    turn: Turn
    cut_off: bool
    """It ended at the token limit."""


class ProviderError(HarnessError):
    status = 502
    code = "provider_error"


class RequestRefused(ProviderError):
    """The provider is up and takes the key, but not this request."""


class ContextOverflow(RequestRefused):
    code = "context_overflow"


class Failure(Exception):
    """One attempt's failure, in the provider's words. It may quote the key, so it never leaves this package."""

    def __init__(
        self,
        kind: Literal["refused", "unreachable", "broken"],
        message: str,
        *,
        status: int = 0,
        code: str = "",
        retry_after: float = 0,
    ) -> None:
        super().__init__(message)
        self.kind, self.message, self.status, self.code, self.retry_after = kind, message, status, code, retry_after

    @classmethod
    def filtered(cls) -> "Failure":
        return cls("refused", "its content filter stopped the reply", status=200, code="content_filter")

    @classmethod
    def of(cls, body: Any, status: int = 0, retry_after: float = 0) -> "Failure":
        """From an error's JSON, in any of the shapes in use. An error inside a stream has no status."""
        error = body[0] if isinstance(body, list) and body else body
        error = error.get("error") or error if isinstance(error, dict) else error
        if not isinstance(error, dict):
            return cls("refused" if status else "broken", str(error), status=status, retry_after=retry_after)
        code = f"{error.get('type') or ''} {error.get('code') or ''}"
        if not status:
            status = error["code"] if isinstance(error.get("code"), int) else 400 if "invalid" in code else 503
        message = str(error.get("message") or error.get("detail") or json_text(error))
        return cls("refused", message, status=status, code=code, retry_after=retry_after)


class Wire(ABC):
    """One exchange in one protocol: it writes the request's body, then reads the reply's events."""

    sdk: ClassVar[Literal["openai", "anthropic"]]
    path: ClassVar[str]

    def __init__(self, quirks: Quirks, emit: Callable[[DeltaKind, str], None]) -> None:
        self.quirks, self.emit = quirks, emit
        self.usage: Usage | None = None
        self.ended = self.cut_off = False

    @abstractmethod
    def body(self, model: str, request: Request) -> Json: ...

    @abstractmethod
    def feed(self, data: bytes) -> bool:
        """Take one event, and say whether it was the last."""

    @abstractmethod
    def turn(self) -> Turn: ...

    def call(self, name: str, arguments: str) -> ToolCall:
        if "\\u" in arguments:
            with suppress(HarnessError):
                arguments = json_text(json_decode(arguments))  # An escape may hide a NUL or half a character.
        # No arguments at all are fine for a tool that takes none, unless the reply ended before they began.
        return ToolCall(new_id("call"), name, arguments if arguments.strip() or self.cut_off else "{}")


def replayed(turn: Turn, wire: str) -> Any:
    """The fields that a wire stored with the turn. Another model's have been taken away by now."""
    return turn.replay.get(wire) if turn.replay else None
