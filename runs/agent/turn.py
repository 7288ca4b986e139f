"""One turn of the model: what it is sent, and how its reply is logged and charged."""

import time
from collections.abc import Mapping

import msgspec

from conversations.compaction import is_nearly_full
from conversations.providers import ContextOverflow, Reply, Request, ToolSpec
from runs.agent.session import RunSession
from runs.toolkit.tool import Tool

DELTA_EVENTS = {"text": "assistant.message.delta", "thinking": "assistant.thinking.delta"}


async def model_ask(session: RunSession, system: str, tools: Mapping[str, Tool]) -> Reply:
    run, journal = session.run, session.journal
    if session.wants_compaction or is_nearly_full(session.history, session.pricing.context_window):
        await session.compact()
    # Found tools go last, in the order of finding, so that the prompt's start stays the same.
    offered = [tool for tool in tools.values() if not tool.deferred or run.caller.allowed_tools is not None]
    offered += [tools[name] for name in run.progress.activated if name in tools and tools[name] not in offered]
    specs = [ToolSpec(tool.catalog_name, tool.description, tool.schema) for tool in offered]
    step, started = run.steps + 1, time.monotonic()
    journal.emit("run.step.started", step=step)

    async def complete() -> Reply:
        # Readers drop a step's deltas when a later attempt begins, so attempts also count on across owners.
        first_attempt = run.progress.attempts

        def on_delta(kind: str, text: str, attempt: int) -> None:
            if run.progress.attempts != first_attempt + attempt:
                run.progress.attempts = first_attempt + attempt
                journal.changed("progress")
            journal.emit_delta(DELTA_EVENTS[kind], text, step=step, attempt=run.progress.attempts)

        journal.emit("llm.turn.requested", step=step, model=run.model)
        effort = run.request.reasoning_effort or ""
        request = Request(
            system=system, turns=session.history, tools=specs, reasoning_effort=effort, cache_key=run.conversation_id
        )
        return await session.model.complete(request, on_delta)

    try:
        reply = await complete()
    except ContextOverflow:
        if not await session.compact(force=True):
            raise
        reply = await complete()

    usage, duration_ms = reply.turn.usage, round((time.monotonic() - started) * 1000)
    cost_usd = session.pricing.cost(usage) if usage else None
    turn = msgspec.structs.replace(reply.turn, step=step, duration_ms=duration_ms, cost_usd=cost_usd)
    run.steps, run.progress.attempts = step, 0
    journal.changed("steps", "progress")
    journal.emit("llm.turn.completed", tool_calls=len(turn.tool_calls), duration_ms=duration_ms)
    session.charge(turn)
    session.add(turn)
    if turn.content.strip():
        journal.emit("assistant.message", content=turn.content)
    return reply
