"""Carry out the tool calls of one model turn, and give each exactly one result."""

import asyncio
import difflib
import itertools
import time
from collections.abc import Mapping, Sequence
from typing import Any

from conversations.messages import Image, ToolCall, Turn
from harness_site.db import OUTAGE
from harness_site.errors import HarnessError, Invalid, NotFound
from harness_site.text import clean, json_decode
from runs import gate
from runs.agent.session import RunSession
from runs.toolkit.tool import Call, Result, Tool
from runs.worker.leases import UNKNOWN_OUTCOME
from runs.workspace.seen import Seen

MAX_RESULT_CHARACTERS = 100_000


class Found(dict[str, tuple[str, ...]]):
    """Kept in `Session.state`: the deferred tools that a `find_tool` call has found, by its id."""


def calls_open(history: Sequence[Turn]) -> list[ToolCall]:
    """The latest turn's calls that have no result yet."""
    answered = set()
    for turn in reversed(history):
        if turn.role != "tool":
            return [call for call in turn.tool_calls if call.id not in answered]
        answered.add(turn.call_id)
    return []


async def calls_run(session: RunSession, calls: Sequence[ToolCall], tools: Mapping[str, Tool], cut_off: bool) -> None:
    """Adjacent calls that cannot affect each other run in parallel; all others run in the model's order.

    The caller commits the last result, with the end of the step.
    """

    def group_key(call: ToolCall) -> object:
        tool = tools.get(call.name)
        return tool.read_only if tool and tool.repeatable else call.id

    async def run_one(call: ToolCall) -> None:
        await _run(session, call, tools, cut_off)
        if (tool := tools.get(call.name)) and not tool.read_only and calls_open(session.history):
            await session.journal.commit()

    for _, group in itertools.groupby(calls, group_key):
        if len(together := list(group)) == 1:
            await run_one(together[0])
        else:
            async with asyncio.TaskGroup() as tasks:
                for call in together:
                    tasks.create_task(run_one(call))


def calls_close(session: RunSession, reason: str) -> None:
    """Close the open calls when the run ends. A call without a result would make the provider refuse later requests."""
    for call in calls_open(session.history):
        session.emit_once("tool.call.started", call_id=call.id, tool=call.name, arguments=call.arguments)
        has_started = call.id in session.run.progress.begun or call.id in session.started
        effect = "It may have had some effect." if has_started else "It was not carried out."
        _finish(session, call, Result(f"{reason} {effect}", failed=True), 0)


async def _run(session: RunSession, call: ToolCall, tools: Mapping[str, Tool], cut_off: bool) -> None:
    started, tool = time.monotonic(), tools.get(call.name)
    session.emit_once("tool.call.started", call_id=call.id, tool=call.name, arguments=call.arguments)
    try:
        if call.id in session.run.progress.begun:
            raise HarnessError(UNKNOWN_OUTCOME)
        if not tool:
            like = difflib.get_close_matches(call.name, tools) or [name for name in tools if not tools[name].deferred]
            raise NotFound(f"There is no tool {call.name!r}. Use one of: {', '.join(like) or 'none'}.")
        result = await gate.call(Call(session.run.caller, session, call.id), tool, _arguments(call, cut_off))
    except HarnessError as error:
        result = Result(f"Error: {error.message}", failed=True)
    except OUTAGE:
        session.lease.abandon()  # In a task group, the error would be wrapped, and the loop would not recognize it.
        raise
    _finish(session, call, result, round((time.monotonic() - started) * 1000))


def _arguments(call: ToolCall, cut_off: bool) -> Any:
    try:
        return json_decode(call.arguments.strip() or "{}")
    except HarnessError as error:
        cause = "your reply reached the token limit" if cut_off else error.message
        raise Invalid(
            f"The arguments were cut off or broken, so the call was not run ({cause}). "
            "Send it again as one valid JSON object; split a large file over several calls."
        ) from None


def _finish(session: RunSession, call: ToolCall, result: Result, duration_ms: int) -> None:
    text = clean(result.text).strip("\n") if result.text.strip() else "(no output)"
    if len(text) > MAX_RESULT_CHARACTERS:
        text = f"{text[:MAX_RESULT_CHARACTERS]}\n[Cut at {MAX_RESULT_CHARACTERS} of {len(text)} characters.]"
    text += session.repetition.note(call, text)
    images = tuple(Image(block["mimeType"], block["data"]) for block in result.blocks if block["type"] == "image")
    run = session.run
    session.call_forget(call.id)
    run.progress.seen = session.state(Seen).versions
    session.add(
        Turn(
            role="tool",
            content=text,
            call_id=call.id,
            is_error=result.failed,
            images=images,
            found=session.state(Found).pop(call.id, ()),
            duration_ms=duration_ms,
            step=run.steps,
        )
    )
    error = text.partition("\n")[0] if result.failed else None
    session.journal.emit(
        "tool.call.completed", call_id=call.id, tool=call.name, output=text, error=error, duration_ms=duration_ms
    )
