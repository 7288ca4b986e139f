"""Anthropic's Messages, with prompt caching and thinking."""

import re
from collections.abc import Container, Sequence

import msgspec

from conversations.messages import ToolCall, Turn, Usage
from conversations.providers.base import OnDelta, Request, Wire, replayed
from conversations.providers.failures import Failure
from conversations.providers.quirks import Quirks
from harness_site.text import Json, json_decode, json_text

_CACHED = {"cache_control": {"type": "ephemeral"}}
_THINKING_BUDGETS = {"minimal": 1024, "low": 2048, "medium": 8192, "high": 16_384}
_LARGEST_THINKING_BUDGET = 24_576
_THINKING_BLOCKS = ("thinking", "redacted_thinking")
_PROPERTY_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


class _Block(msgspec.Struct):
    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    data: str = ""
    name: str = ""
    input: Json | None = None


class _Delta(msgspec.Struct):
    text: str = ""
    thinking: str = ""
    signature: str = ""
    partial_json: str = ""
    stop_reason: str | None = None
    stop_details: Json | None = None


class _Usage(msgspec.Struct, omit_defaults=True):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None


class _Message(msgspec.Struct):
    usage: _Usage | None = None


class _Event(msgspec.Struct):
    type: str = "error"
    index: int = 0
    message: _Message | None = None
    content_block: _Block | None = None
    delta: _Delta | None = None
    usage: _Usage | None = None


class MessagesWire(Wire):
    path = "/v1/messages"
    headers = {"anthropic-version": "2026-10-21"}
    adds_tools = True

    def __init__(self, quirks: Quirks, on_delta: OnDelta, attempt: int) -> None:
        super().__init__(quirks, on_delta, attempt)
        self.blocks: dict[int, tuple[_Block, list[str]]] = {}
        self.counts: dict[str, int] = {}

    def body(self, model: str, request: Request) -> Json:
        messages = _messages(request.turns, {tool.name for tool in request.tools if tool.is_found})
        # The last cache mark writes the cache. The one before it finds the previous request's entry, at any distance.
        for message in [] if request.is_summary else messages[-1:-4:-2]:
            message["content"][-1] = message["content"][-1] | _CACHED
        body: Json = {"model": model, "max_tokens": self.quirks.max_output_tokens, "messages": messages, "stream": True}
        if request.system:
            body["system"] = [{"type": "text", "text": request.system, **_CACHED}]
        if request.tools:
            body["tools"] = [
                {"name": tool.name, "description": tool.description, "input_schema": _input_schema(tool.parameters)}
                | ({"defer_loading": True} if tool.is_found else {})
                for tool in request.tools
            ]
        return body | self._thinking(request.reasoning_effort, messages)

    def _thinking(self, effort: str, messages: list[Json]) -> Json:
        if effort in ("", "none"):
            return {}
        if not self.quirks.thinking_budget:
            return {
                "thinking": {"type": "adaptive", "display": "summarized"},
                "output_config": {"effort": "low" if effort == "minimal" else effort},
            }
        # With a thinking budget, a round of tool calls must begin with thinking. A round from another model has none.
        opening = "thinking"
        for message in reversed(messages):
            if message["role"] == "assistant":
                opening = message["content"][0]["type"]
            elif message["content"][0]["type"] != "tool_result":
                break
        if opening not in _THINKING_BLOCKS:
            return {}
        return {
            "thinking": {"type": "enabled", "budget_tokens": _THINKING_BUDGETS.get(effort, _LARGEST_THINKING_BUDGET)}
        }

    def feed(self, data: bytes) -> bool:
        raw = json_decode(data)
        event = msgspec.convert(raw, _Event)
        delta = event.delta
        if event.type == "content_block_delta" and delta and event.index in self.blocks:
            block, pieces = self.blocks[event.index]
            pieces.append(delta.text or delta.thinking or delta.partial_json)
            block.signature += delta.signature
            self.characters += len(delta.partial_json)
            if delta.text or delta.thinking:
                self.emit("text" if delta.text else "thinking", pieces[-1])
        elif event.type == "content_block_start" and event.content_block:
            self.blocks[event.index] = event.content_block, [event.content_block.text or event.content_block.thinking]
        elif event.type == "message_start" and event.message:
            self._count(event.message.usage)
        elif event.type == "message_delta" and delta:
            self._count(event.usage)
            if delta.stop_reason == "refusal":
                self.failure = Failure.filtered((delta.stop_details or {}).get("explanation"))
            self.cut_off = delta.stop_reason in ("max_tokens", "model_context_window_exceeded")
        elif event.type == "message_stop":
            self.ended = True
        elif event.type == "error":
            raise Failure.of(raw)
        return self.ended

    def _count(self, usage: _Usage | None) -> None:
        if usage:
            self.counts |= msgspec.to_builtins(usage)  # Each figure is the total so far.
            read, written = (self.counts.get(f"cache_{kind}_input_tokens", 0) for kind in ("read", "creation"))
            prompt_tokens = self.counts.get("input_tokens", 0) + read + written
            self.usage = Usage(prompt_tokens, self.counts.get("output_tokens", 0), read, written)

    def turn(self) -> Turn:
        texts, calls = [], []
        replay: list[Json] = []
        for block, pieces in self.blocks.values():
            text = "".join(pieces)
            if block.type == "tool_use":
                calls.append(self.call(block.name, text or (json_text(block.input) if block.input else "")))
                replay.append({"type": "tool_use"})  # A placeholder; the rest is taken from the turn.
            elif block.type == "text":
                texts.append(text)
                replay += [{"type": "text", "text": text}] if text.strip() else []
            elif block.type == "thinking" and block.signature:
                replay.append({"type": "thinking", "thinking": text, "signature": block.signature})
            elif block.type == "redacted_thinking":
                replay.append({"type": "redacted_thinking", "data": block.data})
        while replay and replay[-1]["type"] in _THINKING_BLOCKS:
            replay.pop()  # A message may not end in thinking.
        has_thinking = any(block["type"] in _THINKING_BLOCKS for block in replay)
        return Turn(
            role="assistant",
            content="".join(texts),
            tool_calls=tuple(calls),
            replay={"messages": replay} if has_thinking else None,
        )


def _input_schema(schema: Json) -> Json:
    """An argument named like `ids[]` or `$filter` makes the API refuse the request, so those are described in text."""
    invalid = {name: each for name, each in schema["properties"].items() if not _PROPERTY_NAME.fullmatch(name)}
    if not invalid:
        return schema
    required = schema.get("required", ())
    rest = {"properties": invalid, "required": [name for name in required if name in invalid]}
    return schema | {
        "properties": {name: each for name, each in schema["properties"].items() if name not in invalid},
        "required": [name for name in required if name not in invalid],
        "additionalProperties": True,
        "description": f"It also takes these, under exactly these names: {json_text(rest)}",
    }


def _messages(turns: Sequence[Turn], found: Container[str]) -> list[Json]:
    messages: list[Json] = []
    for turn in turns:
        role = "assistant" if turn.role == "assistant" else "user"
        if not messages or messages[-1]["role"] != role:
            messages.append({"role": role, "content": []})
        messages[-1]["content"] += _blocks(turn, found)
    return messages


def _blocks(turn: Turn, found: Container[str]) -> list[Json]:
    if own := replayed(turn, "messages"):
        calls = iter(turn.tool_calls)
        return [_call(next(calls)) if block["type"] == "tool_use" else block for block in own]
    blocks: list[Json] = [{"type": "text", "text": turn.content}] if turn.content else []
    for image in turn.images:
        blocks.append(
            {"type": "image", "source": {"type": "base64", "media_type": image.media_type, "data": image.data}}
        )
    if turn.role == "tool":
        # The API puts each tool's definition in place of its reference, and refuses other content beside one.
        blocks = [{"type": "tool_reference", "tool_name": name} for name in turn.found if name in found] or blocks
        return [{"type": "tool_result", "tool_use_id": turn.call_id, "content": blocks, "is_error": turn.is_error}]
    return blocks + [_call(call) for call in turn.tool_calls]


def _call(call: ToolCall) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": msgspec.Raw(call.arguments)}
