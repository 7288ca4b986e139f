"""OpenAI's Chat Completions, with the deviations of the many compatible servers."""

from collections.abc import Sequence
from typing import Any

import msgspec

from conversations.messages import Image, Turn, Usage
from conversations.providers.base import CacheDetails, OnDelta, Request, Wire, replayed
from conversations.providers.failures import Failure
from conversations.providers.quirks import Quirks
from harness_site.text import Json, json_decode, json_text


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | Json | None = None


class _CallDelta(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Delta(msgspec.Struct):
    content: str | list[Json] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    tool_calls: list[_CallDelta] | None = None


class _Choice(msgspec.Struct):
    delta: _Delta | None = None
    message: _Delta | None = None
    """The whole reply, from a server that does not stream."""
    finish_reason: str | None = None
    error: Any = None
    """OpenRouter's, for a reply that failed after it began."""


class _Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    prompt_tokens_details: CacheDetails | None = None
    prompt_cache_hit_tokens: int | None = None
    cost: Any = None
    is_byok: bool | None = None


class _Groq(msgspec.Struct):
    usage: _Usage | None = None
    error: str | None = None


class _Chunk(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    x_groq: _Groq | None = None
    error: Any = None


class _Call:
    def __init__(self, remote_id: str | None, index: int | None) -> None:
        self.remote_id, self.index = remote_id, index
        self.name = ""
        self.arguments: list[str] = []
        self.extra: Json = {}


class ChatWire(Wire):
    path = "/chat/completions"

    def __init__(self, quirks: Quirks, on_delta: OnDelta, attempt: int) -> None:
        super().__init__(quirks, on_delta, attempt)
        self.text: list[str] = []
        self.reasoning: dict[str, list[str]] = {"reasoning_content": [], "reasoning": []}
        self.details: list[Json] = []
        self.calls: list[_Call] = []

    def body(self, model: str, request: Request) -> Json:
        messages = [{"role": "system", "content": request.system}] if request.system else []
        body: Json = {
            "model": model,
            "messages": messages + self._messages(request.turns),
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if request.tools:
            body["tools"] = [
                {
                    "type": "function",
                    "function": {"name": t.name, "description": t.description, "parameters": t.parameters},
                }
                for t in request.tools
            ]
        if request.reasoning_effort:
            body["reasoning_effort"] = request.reasoning_effort
        return body

    def _messages(self, turns: Sequence[Turn]) -> list[Json]:
        messages: list[Json] = []
        images: list[Image] = []
        for index, turn in enumerate(turns):
            if turn.role == "assistant":
                messages.append(self._assistant(turn))
            elif turn.role == "tool":
                messages.append({"role": "tool", "tool_call_id": turn.call_id, "content": turn.content})
                images += turn.images
                # Only a user message can hold an image, and no user message may come between a reply's tool results.
                if images and (index + 1 == len(turns) or turns[index + 1].role != "tool"):
                    messages.append(_user("The images from those results:", images))
                    images = []
            elif messages and messages[-1]["role"] == "user" and isinstance(messages[-1]["content"], str):
                # Many open models' templates refuse two messages of the user in a row.
                messages[-1] = _user(f"{messages[-1]['content']}\n\n{turn.content}", turn.images)
            else:
                messages.append(_user(turn.content, turn.images))
        return messages

    def _assistant(self, turn: Turn) -> Json:
        own = replayed(turn, "chat") or {}
        message: Json = {"role": "assistant", "content": turn.content or None}
        if turn.tool_calls:
            extras = own.get("calls") or [self.quirks.call_placeholder] + [{}] * (len(turn.tool_calls) - 1)
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | extra
                for call, extra in zip(turn.tool_calls, extras, strict=True)
            ]
        return {**message, **self.quirks.message_placeholder, **own.get("message", {})}

    def feed(self, data: bytes) -> bool:
        if data == b"[DONE]":
            self.ended = True
            return True
        chunk = msgspec.convert(json_decode(data), _Chunk, strict=False)
        if chunk.error:
            raise Failure.of(chunk.error)
        if chunk.x_groq and chunk.x_groq.error:
            raise Failure("refused", f"it stopped with {chunk.x_groq.error}", status=503)
        if usage := chunk.usage or (chunk.x_groq and chunk.x_groq.usage):
            self.usage = _usage(usage, self.quirks) or self.usage
        for choice in chunk.choices or ():
            if choice.error:
                raise Failure.of(choice.error)
            if choice.delta:
                self._read(choice.delta)
            elif choice.message and not (self.text or self.calls):
                self._read(choice.message)
                self.ended = True
            if choice.finish_reason:
                self._finish(choice.finish_reason)
        return False

    def _finish(self, reason: str) -> None:
        self.ended, self.cut_off = True, reason == "length"  # Some servers send no [DONE].
        # Gemini adds its own reason after a colon.
        kind, _, detail = reason.partition(": ")
        if kind == "content_filter":
            self.failure = Failure.filtered(detail)
        elif kind in ("error", "insufficient_system_resource", "function_call_filter"):
            self.failure = Failure("refused", f"it stopped with {reason}", status=503)

    def _read(self, delta: _Delta) -> None:
        if thinking := delta.reasoning_content or delta.reasoning:
            self.reasoning["reasoning_content" if delta.reasoning_content else "reasoning"].append(thinking)
            self.emit("thinking", thinking)
        if text := delta.content or delta.refusal:
            if not isinstance(text, str):
                text = "".join(str(part.get("text", "")) for part in text)
            self.text.append(text)
            self.emit("text", text)
        if delta.reasoning_details:
            self.details += delta.reasoning_details
        for fragment in delta.tool_calls or ():
            function = fragment.function or _Function()
            call = self._call_of(fragment, function)
            if not call.name or not (fragment.id or any(call.arguments) or function.name == call.name):
                call.name += function.name or ""  # Some servers send a name in pieces, and others repeat it.
            if function.arguments is not None:
                arguments = function.arguments
                call.arguments.append(arguments if isinstance(arguments, str) else json_text(arguments))
                self.characters += len(call.arguments[-1])
            if fragment.extra_content:
                call.extra = {"extra_content": fragment.extra_content}

    def _call_of(self, fragment: _CallDelta, function: _Function) -> _Call:
        """Servers leave out the index, or give every call index 0, or one id, or none."""
        for call in reversed(self.calls):
            same_index = fragment.index is None or fragment.index == call.index
            if same_index and (not fragment.id or call.remote_id in (fragment.id, None)):
                # A name after whole arguments begins another call.
                if function.name and function.arguments and _is_whole("".join(call.arguments)):
                    break
                call.remote_id = call.remote_id or fragment.id
                return call
        self.calls.append(_Call(fragment.id or None, fragment.index))
        return self.calls[-1]

    def turn(self) -> Turn:
        fields: Json = {name: "".join(pieces) for name, pieces in self.reasoning.items()}
        if self.details:  # These hold the same text, with its signatures.
            fields |= {"reasoning": "", "reasoning_details": _joined(self.details)}
        replay: Json = {}
        if message := {name: fields[name] for name in self.quirks.replayed_fields if fields.get(name)}:
            replay["message"] = message
        if any(call.extra for call in self.calls):
            replay["calls"] = [call.extra for call in self.calls]
        return Turn(
            role="assistant",
            content="".join(self.text),
            tool_calls=tuple(self.call(call.name, "".join(call.arguments)) for call in self.calls),
            replay={"chat": replay} if replay else None,
        )


def _user(text: str, images: Sequence[Image]) -> Json:
    if not images:
        return {"role": "user", "content": text}
    parts: list[Json] = [{"type": "text", "text": text}] if text else []
    parts += ({"type": "image_url", "image_url": {"url": image.url}} for image in images)
    return {"role": "user", "content": parts}


def _is_whole(arguments: str) -> bool:
    try:
        return arguments.rstrip().endswith("}") and bool(msgspec.json.decode(arguments, type=msgspec.Raw))
    except (msgspec.DecodeError, RecursionError):
        return False


def _joined(details: list[Json]) -> list[Json]:
    """OpenRouter streams a reasoning block in pieces, and requires it to be sent back whole."""
    blocks: list[Json] = []
    for piece in details:
        field = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(str(piece.get("type")))
        if field and blocks and all(blocks[-1].get(key) == piece.get(key) for key in ("type", "index")):
            text = f"{blocks[-1].get(field) or ''}{piece.get(field) or ''}"
            blocks[-1] |= {key: value for key, value in piece.items() if value} | {field: text}
        else:
            blocks.append(dict(piece))
    return blocks


def _usage(usage: _Usage, quirks: Quirks) -> Usage | None:
    if not usage.prompt_tokens:
        return None  # A server that does not count tokens sends zeros.
    cache = usage.prompt_tokens_details or CacheDetails()
    # With the user's own key behind a router, the figure is only the router's fee.
    is_billed = quirks.reports_cost and isinstance(usage.cost, int | float) and not usage.is_byok
    return Usage(
        prompt_tokens=usage.prompt_tokens,
        # Gemini and xAI charge for reasoning as output, and count it only in the total.
        completion_tokens=max(usage.completion_tokens or 0, (usage.total_tokens or 0) - usage.prompt_tokens),
        cache_read_tokens=cache.cached_tokens or usage.prompt_cache_hit_tokens or 0,
        cache_write_tokens=cache.cache_write_tokens or 0,
        billed_usd=float(usage.cost) if is_billed else None,
    )
