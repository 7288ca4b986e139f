"""Mask all that comes out of a tool call: its output while it runs, its result, and its error."""

import asyncio
from dataclasses import replace
from typing import Any

import msgspec

from harness_site.errors import HarnessError
from runs.toolkit.tool import Call, Result, Tool
from runs.workspace.secrets.files import Named
from runs.workspace.secrets.known import masker_for
from runs.workspace.secrets.masks import Masker


class _Stream:
    """Buffers the end of the output for as long as it may be the start of a secret."""

    def __init__(self, call: Call, named: Named) -> None:
        self._call, self._named = call, named
        self._text = ""
        self._showing: asyncio.Task[None] | None = None

    def add(self, text: str) -> None:
        self._text += text
        if not self._showing:
            self._showing = asyncio.create_task(self._show_settled())

    def stop(self) -> None:
        if self._showing:
            self._showing.cancel()

    def show(self, masker: Masker, length: int | None = None) -> None:
        if text := self._text[:length]:
            self._text = self._text[len(text) :]
            self._call.session.output(self._call, masker.mask(text))

    async def _show_settled(self) -> None:
        while self._text:
            text = self._text
            masker = await masker_for(self._call.caller, self._named)  # It may have written a secret file just now.
            has_grown = len(self._text) > len(text)
            self.show(masker, masker.settled(text))
            if not has_grown:
                break
        self._showing = None


def _is_in_workspace(call: Call, tool: Tool) -> bool:
    return bool(call.caller.workspace and (tool.workspace or call.caller.lineage))


async def secrets_read(call: Call, tool: Tool) -> Masker | None:
    """Read the workspace's secret files as they are now, if the call can reach them."""
    return await masker_for(call.caller) if _is_in_workspace(call, tool) else None


async def arguments_masked(call: Call, tool: Tool, arguments: Any) -> Any:
    """For the audit log. A host's model may have read the secret with tools of its own."""
    masker = await secrets_read(call, tool)
    return await asyncio.to_thread(masker.mask_json, arguments) if masker else arguments


async def handle_masked(call: Call, tool: Tool, args: Any, named: Named) -> Result:
    """Call the tool's handler."""
    if not _is_in_workspace(call, tool):
        return Result.of(await tool.handler(replace(call, output=lambda text: call.session.output(call, text)), args))
    stream = _Stream(call, named)
    try:
        result = Result.of(await tool.handler(replace(call, output=stream.add), args))
    except HarnessError as error:
        masker = await masker_for(call.caller, named)
        error.message, error.details = masker.mask(error.message), masker.mask_json(error.details)
        error.args, error.blocks = (error.message,), _blocks(masker, error.blocks)
        raise
    finally:
        stream.stop()
    masker = await masker_for(call.caller, named)
    stream.show(masker)
    return await asyncio.to_thread(_result, masker, result) if masker else result


def _result(masker: Masker, result: Result) -> Result:
    plain = result.value if isinstance(result.value, str) else msgspec.json.decode(result.text)
    hidden = masker.mask_json(plain)
    value = result.value if hidden == plain else msgspec.convert(hidden, type(result.value))
    return Result(value, _blocks(masker, result.blocks), result.failed)


def _blocks(masker: Masker, blocks: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
    return tuple(block if block["type"] in ("image", "audio") else masker.mask_json(block) for block in blocks)
