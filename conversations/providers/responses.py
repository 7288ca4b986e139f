"""OpenAI's Responses. Nothing is stored there: reasoning comes back encrypted, and is sent again."""

import hashlib
from collections.abc import Iterator
from typing import Any

import msgspec

from conversations.messages import ToolCall, Turn, Usage
from conversations.providers.base import CacheDetails, DeltaKind, OnDelta, Request, ToolSpec, Wire, replayed
from conversations.providers.failures import Failure
from conversations.providers.quirks import Quirks
from harness_site.text import Json, json_decode

_DELTAS: dict[str, DeltaKind] = {
    "response.output_text.delta": "text",
    "response.refusal.delta": "text",
    "response.reasoning_text.delta": "thinking",
    "response.reasoning_summary_text.delta": "thinking",
}


class _Usage(msgspec.Struct):
    input_tokens: int = 0
    output_tokens: int = 0
    input_tokens_details: CacheDetails | None = None


class _Response(msgspec.Struct):
    output: list[Json] | None = None
    usage: _Usage | None = None
    error: Any = None
    incomplete_details: Json | None = None


class _Event(msgspec.Struct):
    type: str = "error"
    delta: Any = None
    item: Json | None = None
    response: _Response | None = None


class _Part(msgspec.Struct):
    text: str = ""
    refusal: str = ""


class _Item(msgspec.Struct):
    type: str
    name: str = ""
    arguments: str = ""
    content: list[_Part] | None = None


class ResponsesWire(Wire):
    path = "/responses"
    adds_tools = True

    def __init__(self, quirks: Quirks, on_delta: OnDelta, attempt: int) -> None:
        super().__init__(quirks, on_delta, attempt)
        self.items: list[Json] = []
        self.parsed: list[_Item] = []

    def body(self, model: str, request: Request) -> Json:
        body: Json = {
            "model": model,
            "instructions": request.system or None,
            "input": list(_input(request)),
            "tools": [_tool(tool) for tool in request.tools if not tool.is_found],
            "stream": True,
            "store": False,
        }
        if self.quirks.reasons:
            body["include"] = ["reasoning.encrypted_content"]
        if request.reasoning_effort:
            body["reasoning"] = {"effort": request.reasoning_effort}
        if request.cache_key:
            body["prompt_cache_key"] = hashlib.sha256(request.cache_key.encode()).hexdigest()  # At most 64 characters.
        return body

    def feed(self, data: bytes) -> bool:
        raw = json_decode(data)
        event = msgspec.convert(raw, _Event)
        if kind := _DELTAS.get(event.type):
            self.emit(kind, str(event.delta or ""))
        elif event.type == "response.function_call_arguments.delta":
            self.characters += len(str(event.delta))
        elif event.type == "response.output_item.done" and event.item:
            self.items.append(event.item)
        elif event.type == "error":
            raise Failure.of(raw)
        elif event.type == "response.failed" and event.response:
            raise Failure.of(event.response.error)
        elif event.type in ("response.completed", "response.incomplete") and event.response:
            self._end(event.response)
            self.ended, self.cut_off = True, event.type == "response.incomplete"
        return self.ended

    def _end(self, response: _Response) -> None:
        if (response.incomplete_details or {}).get("reason") == "content_filter":
            self.failure = Failure.filtered()
        self.items = response.output or self.items
        self.parsed = msgspec.convert(self.items, list[_Item])
        if usage := response.usage:
            cache = usage.input_tokens_details or CacheDetails()
            self.usage = Usage(
                usage.input_tokens, usage.output_tokens, cache.cached_tokens or 0, cache.cache_write_tokens or 0
            )

    def turn(self) -> Turn:
        messages = (item.content or () for item in self.parsed if item.type == "message")
        # Only a call's position is kept; its id and arguments are taken from the turn when it is sent.
        replay = [
            {"type": "function_call", "id": item.get("id")} if item["type"] == "function_call" else item
            for item in self.items
            if item["type"] in ("message", "function_call") or item.get("encrypted_content")
        ]
        while replay and replay[-1]["type"] == "reasoning":
            replay.pop()  # Reasoning is refused without the item that followed it.
        return Turn(
            role="assistant",
            content="\n\n".join("".join(part.text + part.refusal for part in parts) for parts in messages),
            tool_calls=tuple(self.call(i.name, i.arguments) for i in self.parsed if i.type == "function_call"),
            replay={"responses": replay} if any(i["type"] == "reasoning" or i.get("phase") for i in replay) else None,
        )


def _tool(tool: ToolSpec) -> Json:
    described = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    # Strict mode, the default here, would make every optional argument required.
    return {"type": "function", **described, "strict": False}


def _input(request: Request) -> Iterator[Json]:
    waiting = {tool.name: tool for tool in request.tools if tool.is_found}
    added: set[str] = set()
    for turn in request.turns:
        for item in _items(turn):
            # An added tool is in a namespace of its own name, and a call is refused without that.
            yield item | {"namespace": item["name"]} if item.get("name") in added else item
        if tools := [waiting.pop(name) for name in turn.found if name in waiting]:
            added.update(tool.name for tool in tools)
            yield {"type": "additional_tools", "role": "developer", "tools": list(map(_tool, tools))}


def _items(turn: Turn) -> Iterator[Json]:
    if turn.role == "tool":
        yield {"type": "function_call_output", "call_id": turn.call_id, "output": _content(turn)}
    elif turn.role != "assistant":
        yield {"role": "user", "content": _content(turn)}
    elif own := replayed(turn, "responses"):
        calls = iter(turn.tool_calls)
        yield from (item | _call(next(calls)) if item["type"] == "function_call" else item for item in own)
    else:
        if turn.content:
            yield {"type": "message", "role": "assistant", "content": turn.content}  # llama.cpp needs the type.
        yield from map(_call, turn.tool_calls)


def _call(call: ToolCall) -> Json:
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": call.arguments}


def _content(turn: Turn) -> str | list[Json]:
    if not turn.images:
        return turn.content
    text = [{"type": "input_text", "text": turn.content}] if turn.content else []
    return text + [{"type": "input_image", "image_url": image.url, "detail": "auto"} for image in turn.images]
