"""A scripted model, for demos and for users' own tests. It keeps no state: the history selects the next turn."""

import asyncio
import re
from pathlib import Path

import msgspec

from conversations.messages import ToolCall, Turn, Usage
from conversations.providers.base import OnDelta, ProviderError, Reply, Request
from conversations.providers.model import Model
from harness_site.config import config
from harness_site.errors import HarnessError
from harness_site.text import Json, json_decode, json_text, new_id, shorten


class _Call(msgspec.Struct):
    name: str
    arguments: str | Json = "{}"


class _Usage(msgspec.Struct, forbid_unknown_fields=True):
    prompt: int = 0
    completion: int = 0


class _Turn(msgspec.Struct):
    content: str = ""
    tool_calls: list[_Call] = []
    usage: _Usage = msgspec.field(default_factory=lambda: _Usage(100, 50))
    cost_usd: float | None = None
    error: str = ""
    hang: bool = False


class FakeModel(Model, frozen=True):
    async def _reply(self, request: Request, on_delta: OnDelta, *_: object) -> Reply:
        turn = await _next_turn(request)
        if turn.error:
            raise ProviderError(turn.error)
        for word in re.findall(r"\s*\S+|\s+", turn.content):
            on_delta("text", word, 1)
        if turn.hang:
            await asyncio.Event().wait()
        calls = tuple(
            ToolCall(new_id("call"), c.name, c.arguments if isinstance(c.arguments, str) else json_text(c.arguments))
            for c in turn.tool_calls
        )
        usage = Usage(turn.usage.prompt, turn.usage.completion, billed_usd=turn.cost_usd)
        return Reply(Turn(role="assistant", content=turn.content, tool_calls=calls, model=self.id, usage=usage), False)


async def _next_turn(request: Request) -> _Turn:
    if request.is_summary:
        return _Turn("The fake model does not summarize.")
    if not config.fake_turns:
        prompt = next((turn.content for turn in reversed(request.turns) if turn.role == "user"), "")
        return _Turn(f"This is the fake model, so nothing was done. You said: {shorten(prompt, 200)}")
    script = await asyncio.to_thread(_script, config.fake_turns)
    position = sum(turn.covered_replies + (turn.role == "assistant") for turn in request.turns)
    return script[position] if position < len(script) else _Turn("The fake model's script has no more turns.")


def _script(setting: str) -> list[_Turn]:
    is_inline = setting.startswith(("[", "{"))
    try:
        return msgspec.convert(
            json_decode(setting if is_inline else Path(setting).expanduser().read_bytes()), list[_Turn]
        )
    except (OSError, HarnessError, msgspec.ValidationError) as error:
        raise ProviderError(
            f"Cannot read HARNESS_FAKE_TURNS{'' if is_inline else f' ({setting})'}: {error}. "
            'It takes a JSON array like [{"content": "Hello"}], or the path of a file that holds one.'
        ) from None
