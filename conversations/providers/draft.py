"""A request adapted to one model, based on its quirks and on what it has refused before."""

import zlib
from collections.abc import Hashable, Iterator, Sequence

import msgspec
from cachetools import LRUCache
from msgspec.structs import replace

from conversations.history import history_repair
from conversations.messages import Turn
from conversations.providers.base import Request, ToolSpec, Wire
from conversations.providers.chat import ChatWire
from conversations.providers.endpoints import Endpoint
from conversations.providers.failures import Failure
from conversations.providers.quirks import Quirks
from conversations.providers.responses import ResponsesWire

IMAGE_NOTE = "\n[An image is left out here: this model does not accept it.]"

_NEXT_EFFORT = {"max": "xhigh", "xhigh": "high", "none": "minimal", "minimal": "low"}
_ABOUT_RESPONSES = "v1/responses"
_ABOUT_EFFORT = r"(?i)effort|not support thinking|invalid (think|reasoning) value"
_ABOUT_REASONING = r"(?i)signature|thinking|reasoning|encrypted"
_ABOUT_IMAGES = r"(?i)image|multimodal|vision"
_CHAT, _FOUND_TOOLS = "Chat Completions", "tools added in the history"

# The request parts that a model refused. A part is stored once the request succeeds without it.
_refused: LRUCache[tuple[str, str, Hashable], bool] = LRUCache(10_000)
_encode = msgspec.json.Encoder(order="sorted").encode


class Draft:
    wire: type[Wire]
    request: Request
    prefix: int
    """The checksum of `request`, for a model whose thinking is valid only after an unchanged prefix."""

    def __init__(self, model_id: str, endpoint: Endpoint, quirks: Quirks, request: Request) -> None:
        self._model_id, self._endpoint, self._url, self._quirks = model_id, endpoint, endpoint.url, quirks
        self._whole = replace(request, turns=history_repair(request.turns))
        self._left_out: set[Hashable] = set()
        self._write()

    def drop_likely_causes(self, failure: Failure) -> bool:
        """Leave out the parts that may have caused the refusal. Returns whether there were any."""
        causes = self._likely_causes(failure) if failure.kind == "refused" else []
        if causes:
            self._left_out.update(causes)
            self._write()
        return bool(causes)

    def accepted(self) -> None:
        """Remember the parts that were left out, so that later requests do not fail on them again."""
        _refused.update({(self._model_id, self._url, part): True for part in self._left_out})

    def _likely_causes(self, failure: Failure) -> Sequence[Hashable]:
        request = self.request
        # OpenAI's newer models take tools only through Responses, also behind a gateway.
        if self.wire is ChatWire and failure.status in (400, 404) and failure.mentions(_ABOUT_RESPONSES):
            return [_CHAT]
        if failure.mentions(_ABOUT_IMAGES):
            may_be_images = failure.is_bad_request or failure.status in (404, 500)
        else:
            may_be_images = failure.is_bad_request and not (failure.is_policy_refusal or failure.is_out_of_credit)
        if not may_be_images:
            return []
        if failure.is_bad_request:
            if request.reasoning_effort and failure.mentions(_ABOUT_EFFORT):
                return [request.reasoning_effort]
            if failure.mentions(_ABOUT_REASONING) and (reasoned := [_part(t) for t in request.turns if t.replay]):
                return reasoned
            if any(tool.is_found for tool in request.tools) and not failure.mentions(_ABOUT_IMAGES):
                return [_FOUND_TOOLS]
        with_images = [_part(turn) for turn in request.turns if turn.images]
        # The older ones were probably accepted before.
        return with_images if self._left_out else with_images[-1:]

    def _accepts(self, part: Hashable) -> bool:
        return part not in self._left_out and (self._model_id, self._url, part) not in _refused

    def _write(self) -> None:
        self.wire = self._endpoint.wire if self._accepts(_CHAT) else ResponsesWire
        effort = self._whole.reasoning_effort if self._quirks.reasons else ""
        while effort and (effort in self._quirks.refused_efforts or not self._accepts(effort)):
            effort = _NEXT_EFFORT.get(effort, "")
        turns = [turn if self._accepts_whole(turn) else _plain(turn) for turn in self._whole.turns]
        # A found tool goes in the normal tool list if the wire cannot add it later, or a summary replaced its turn.
        adds = self.wire.adds_tools and self._quirks.adds_tools and self._accepts(_FOUND_TOOLS)
        placed = {name for turn in turns for name in turn.found} if adds else set()
        tools = [replace(t, is_found=False) if t.is_found and t.name not in placed else t for t in self._whole.tools]
        self.prefix = 0
        if self._quirks.binds_thinking:
            turns = list(self._with_valid_thinking(turns, tools))
        self.request = replace(self._whole, turns=turns, tools=tools, reasoning_effort=effort)

    def _accepts_whole(self, turn: Turn) -> bool:
        """Reasoning goes back only to the model that wrote it."""
        if not turn.images and not turn.replay:
            return True
        return (turn.model == self._model_id if turn.replay else self._quirks.images) and self._accepts(_part(turn))

    def _with_valid_thinking(self, turns: Sequence[Turn], tools: Sequence[ToolSpec]) -> Iterator[Turn]:
        """Send a thinking block only if everything before it is unchanged. The provider refuses it otherwise."""
        found = {tool.name: tool for tool in tools if tool.is_found}
        self.prefix = zlib.crc32(_encode((self._whole.system, [tool for tool in tools if not tool.is_found])))
        for turn in turns:
            sent = _plain(turn) if turn.replay and turn.prefix != self.prefix else turn
            added = [found[name] for name in sent.found if name in found]
            parts = (sent.content, sent.tool_calls, sent.call_id, sent.images, sent.replay, added)
            self.prefix = zlib.crc32(_encode(parts), self.prefix)
            yield sent


def _part(turn: Turn) -> int:
    return hash(turn.images or (turn.content, turn.tool_calls))


def _plain(turn: Turn) -> Turn:
    return replace(turn, content=turn.content + IMAGE_NOTE if turn.images else turn.content, images=(), replay=None)
