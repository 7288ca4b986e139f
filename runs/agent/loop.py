"""The agent loop: ask the model, carry out its calls, and go on until it answers or a limit stops it.

All that it knows is in the database, so any process can pick a run up after any commit.
"""

import asyncio
import logging
import time
from collections.abc import Mapping
from functools import partial

import msgspec

from conversations.compaction import is_nearly_full
from conversations.messages import Turn
from conversations.prices import pricing_get
from conversations.providers import ContextOverflow, Reply, Request, ToolSpec, model_resolve
from harness_site.db import OUTAGE
from harness_site.errors import HarnessError, internal_error
from runs.agent import inbox, repetition
from runs.agent.calls import calls_close, calls_open, calls_run
from runs.agent.opening import run_open, workspace_leave, workspace_prepare
from runs.agent.prompt import system_prompt
from runs.agent.session import RunSession
from runs.models import Run
from runs.notify import desktop
from runs.services import lifecycle
from runs.services.lifecycle import Ending, StopReason
from runs.toolkit import registry
from runs.toolkit.tool import Tool
from runs.worker.leases import Lease, LeaseLost
from runs.workspace.sandbox import process

logger = logging.getLogger(__name__)

DELTA_EVENTS = {"text": "assistant.message.delta", "thinking": "assistant.thinking.delta"}
GO_ON = "[Your reply was empty or reached the token limit. Go on from where you stopped.]"
MAX_UNFINISHED_REPLIES = 3


async def execute(run: Run, lease: Lease) -> None:
    session = RunSession(run, lease)
    process.may_go_on.set(lease.is_sure)
    try:
        await _see_through(session)
    except (LeaseLost, *OUTAGE):
        raise
    except Exception:
        await session.journal.give_up()
        raise
    finally:
        session.journal.close()
    logger.info("%s (%s) after %d steps", run.status, run.stop_reason, run.steps)
    if not run.parent_id and run.status != Run.Status.CANCELLED:
        desktop.notify(f"Harness run {run.status}", run.error or run.output)


async def _see_through(session: RunSession) -> None:
    run = session.run
    with inbox.watching(session) as unless_cancelled:
        await run_open(session)
        while True:
            async with session.exits:
                ending = await unless_cancelled(_work_or_fail(session))
            ending = await workspace_leave(session, ending)
            calls_close(session, f"The run ended ({ending.reason}) before this call did.")
            await session.journal.commit(partial(lifecycle.run_end_unless_steered, run, ending))
            if run.has_ended:
                return
            session.has_mail = True  # A steer slipped in before that commit.


async def _work_or_fail(session: RunSession) -> Ending:
    if session.run.error:  # An earlier owner gave up.
        return Ending(StopReason.ERROR, error=session.run.error)
    try:
        return await _work(session)
    except (LeaseLost, *OUTAGE):
        raise
    except HarnessError as error:
        return Ending(StopReason.ERROR, error=error.message)
    except Exception:
        logger.exception("%s failed", session.run.id)
        return Ending(StopReason.ERROR, error=internal_error().message)


async def _work(session: RunSession) -> Ending:
    run, journal, unfinished = session.run, session.journal, session.run.progress.unfinished
    session.model = model_resolve(run.model)
    session.pricing = await pricing_get(session.model)
    if run.request.allowed_tools and not run.steps:
        await registry.server_names_check(run.caller, run.request.allowed_tools)
    await workspace_prepare(session)
    system = await asyncio.to_thread(system_prompt, run)
    cut_off = False

    while True:
        if calls := calls_open(session.history):
            await calls_run(session, calls, await registry.catalog(run.caller), cut_off)
            journal.emit("run.step.completed")
            await session.commit_step()
        if session.has_mail:
            await inbox.collect(session)
        if session.history[-1].role == "assistant":
            return Ending(StopReason.FINISHED, output="".join([*unfinished, session.history[-1].content]))
        if ending := _limit_ending(session):
            return ending
        if session.wants_compaction or is_nearly_full(session.history, session.pricing.context_window):
            await session.compact()

        reply = await _ask_model(session, system, await registry.catalog(run.caller))
        cut_off = reply.cut_off
        if reply.turn.tool_calls:
            unfinished.clear()
            continue
        journal.emit("run.step.completed")
        if cut_off or not reply.turn.content.strip():
            unfinished.append(reply.turn.content)
            session.add(Turn(role="note", content=GO_ON, step=run.steps))
            await session.commit_step()


def _limit_ending(session: RunSession) -> Ending | None:
    run = session.run
    if len(unfinished := run.progress.unfinished) >= MAX_UNFINISHED_REPLIES:
        problem = f"The model's reply was empty or cut off {len(unfinished)} times running."
        return Ending(StopReason.ERROR, output="".join(unfinished), error=problem)
    if cap := session.cap_reached:
        session.journal.emit("run.cost_limit_reached", max_cost_usd=run.max_cost_usd, message=cap)
        return Ending(StopReason.COST_LIMIT, output=f"Stopped before the task was done. {cap}")
    if session.repetition.rounds >= repetition.STOP_AT:
        problem = f"The model repeated the same calls {session.repetition.rounds} times, with the same results."
        return Ending(StopReason.LOOP_DETECTED, error=problem)
    if run.steps >= run.max_steps:
        problem = f"Stopped after {run.steps} steps (max_steps). Continue the run to let it go on."
        return Ending(StopReason.MAX_STEPS_REACHED, error=problem)
    return None


async def _ask_model(session: RunSession, system: str, tools: Mapping[str, Tool]) -> Reply:
    run, journal = session.run, session.journal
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
