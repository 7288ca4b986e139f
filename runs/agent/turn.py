"""One turn of the model: what it is sent, how that is kept within its window, and how its reply is logged."""

import time
from collections.abc import Mapping

from msgspec.structs import replace

from conversations.compaction import NEARLY_FULL, compact, is_nearly_full, room_of
from conversations.history import history_load
from conversations.masking import Recall, outputs_shorten
from conversations.messages import Turn
from conversations.prices import pricing_get
from conversations.providers import ContextOverflow, ProviderError, Reply, Request, ToolSpec
from harness_site.db import db
from runs.agent import spending, written_calls
from runs.agent.briefing import briefing_renew
from runs.agent.session import RunSession
from runs.notify.notices import notice_add
from runs.policy.budget import CapReached
from runs.toolkit.tool import Tool

DELTA_EVENTS = {"text": "assistant.message.delta", "thinking": "assistant.thinking.delta"}
MAX_OVERFLOWS = 4
# Their outputs are instructions, a person's answers, or the place where a tool was added.
NEVER_MASKED = ("skill", "AskUserQuestion", "find_tool")


class _Learned:
    """What this process has found out while it works on the run."""

    def __init__(self) -> None:
        self.window: int | None = None
        """The window learned from the provider's refusals, if it is smaller than the advertised one."""
        self.output_share = 1.0
        """Lowered when the window was correct but the token estimate was too low, as for digits or base64."""
        self.notices: set[str] = set()


async def model_ask(session: RunSession, system: str, tools: Mapping[str, Tool]) -> Reply | None:
    """None if there is nothing to act on: the model has been corrected, or its attempts have reached a cap."""
    run, journal = session.run, session.journal
    if (corrections := written_calls.corrections_in_a_row(session.history)) >= written_calls.MAX_CORRECTIONS:
        raise ProviderError(
            f"{session.model.name} made no tool call that could be run, {corrections} times in a row. Use a model "
            "that can call tools, and turn on its server's support for that (--jinja for llama.cpp, "
            "--enable-auto-tool-choice for vLLM)."
        )
    step, started = run.steps + 1, time.monotonic()
    try:
        reply = await _ask_within_window(session, system, tools)
    except CapReached:
        return None
    await _notice_once(session, spending.unpriced_notice(session, reply.turn))
    await _notice_once(session, _effort_notice(session, reply))

    duration_ms = round((time.monotonic() - started) * 1000)
    turn = replace(reply.turn, step=step, duration_ms=duration_ms, cost_usd=session.pricing.cost(reply.turn.usage))
    run.steps, run.progress.attempts = step, 0
    journal.changed("steps", "progress")
    journal.emit("llm.turn.completed", tool_calls=len(turn.tool_calls), duration_ms=duration_ms)
    spending.charge(session, turn)
    session.add(turn)
    if turn.content.strip():
        journal.emit("assistant.message", content=turn.content)
    problem = reply.bad_call
    if tools and not (problem or turn.tool_calls):
        has_called = any(each.tool_calls for each in session.history)
        if written_calls.is_written_call(turn.content, tools, has_called=has_called):
            problem = "it was written as text"
    if problem:
        journal.emit("run.step.completed")
        session.add(Turn(role="note", content=written_calls.correction(problem), step=step))
        await session.commit_step()
    return None if problem else reply


async def _ask_within_window(session: RunSession, system: str, tools: Mapping[str, Tool]) -> Reply:
    await _pricing_load(session)
    request = _request(session, system, tools)
    start_tokens = request.start_tokens
    if session.wants_compaction or is_nearly_full(request.turns, session.pricing.context_window, start_tokens):
        await _compact(session, start_tokens)
        request = _request(session, system, tools)
    session.journal.emit("run.step.started", step=session.run.steps + 1)
    learned = session.state(_Learned)
    for overflows in range(MAX_OVERFLOWS):
        window = session.pricing.context_window
        try:
            return await _complete(session, request)
        except ContextOverflow as overflow:
            limit, refused_tokens = overflow.token_limit, request.tokens
            if limit and limit >= window:
                learned.output_share /= 2
            else:
                learned.window = limit or min(window, refused_tokens) * 2 // 3
            await _pricing_load(session)
            request = _request(session, system, tools)
            is_smaller = request.tokens < refused_tokens
            seems_to_fit = is_smaller and request.tokens <= NEARLY_FULL * session.pricing.context_window
            if seems_to_fit and overflows < MAX_OVERFLOWS / 2:
                continue
            if await _compact(session, start_tokens, force=True):
                request = _request(session, system, tools)
            elif not is_smaller and not request.tokens < (limit or window) < window:
                raise
    return await _complete(session, request)


async def _pricing_load(session: RunSession) -> None:
    """Called often, since a local server may report its window only after the model is loaded."""
    pricing = await pricing_get(session.model)
    window = min(pricing.context_window, session.state(_Learned).window or pricing.context_window)
    session.pricing = replace(pricing, context_window=window)


def _request(session: RunSession, system: str, tools: Mapping[str, Tool]) -> Request:
    run = session.run
    core = [name for name, tool in tools.items() if not tool.deferred or run.caller.allowed_tools is not None]
    # In the order found, so that the request's prefix stays the same. A fork has them in its history, not in its run.
    found = [*run.progress.activated, *(name for turn in session.history for name in turn.found)]
    specs = [
        ToolSpec(name, tools[name].description, tools[name].schema, is_found=name not in core)
        for name in dict.fromkeys([*core, *(name for name in found if name in tools)])
    ]
    request = Request(system, (), specs, run.request.reasoning_effort or "", cache_key=run.conversation_id)
    # Found tools are left out of the sum, or finding one would change how earlier outputs are cut.
    room = room_of(session.pricing.context_window, replace(request, tools=specs[: len(core)]).start_tokens)
    recall = Recall("read" in tools, {name for name, tool in tools.items() if tool.read_only}, NEVER_MASKED)
    return replace(request, turns=outputs_shorten(session.history, room * session.state(_Learned).output_share, recall))


async def _complete(session: RunSession, request: Request) -> Reply:
    run, journal, step = session.run, session.journal, session.run.steps + 1
    # Readers drop a step's deltas when a later attempt begins, so attempt numbers continue across owners.
    first_attempt = run.progress.attempts

    def on_delta(kind: str, text: str, attempt: int) -> None:
        if run.progress.attempts != first_attempt + attempt:
            run.progress.attempts = first_attempt + attempt
            journal.changed("progress")
        journal.emit_delta(DELTA_EVENTS[kind], text, step=step, attempt=run.progress.attempts)

    journal.emit("llm.turn.requested", step=step, model=run.model)
    await _window_check(session, request)
    reply = await session.model.complete(request, on_delta, *spending.callbacks(session))
    if session.pricing.is_local:
        await _pricing_load(session)
        await _window_check(session, request)
    return reply


async def _window_check(session: RunSession, request: Request) -> None:
    name, window = session.model.name, session.pricing.context_window
    fix = "Give its server a larger one (OLLAMA_CONTEXT_LENGTH for Ollama), or name fewer allowed_tools."
    if session.pricing.is_local and request.start_tokens > window / 2:
        await _notice_once(session, f"The instructions and tools take over half of the window of {name}. {fix}")
    if session.pricing.truncates and request.tokens > window:
        raise ContextOverflow(f"The request does not fit in the window of {name}, {window:,} tokens. {fix}", window)


async def _compact(session: RunSession, start_tokens: int, *, force: bool = False) -> bool:
    """Summarize the older history. Returns whether anything changed."""
    conversation_id, journal = session.run.conversation_id, session.journal
    session.wants_compaction = False
    journal.emit("auto_compact.started", messages=len(session.history))
    await journal.commit()
    room = room_of(session.pricing.context_window, start_tokens)
    on_lost, on_estimate = spending.callbacks(session)
    summary = await compact(
        conversation_id, session.model, force=force, room=room, on_lost=on_lost, on_estimate=on_estimate
    )
    if summary:
        if summary.model:
            spending.charge(session, summary)
        session.history = await db(history_load, conversation_id)
        await briefing_renew(session)
    journal.emit("auto_compact.completed", messages=len(session.history), changed=bool(summary))
    return bool(summary)


def _effort_notice(session: RunSession, reply: Reply) -> str:
    asked = session.run.request.reasoning_effort
    if not asked or reply.effort in (asked, None):
        return ""
    instead = f"with {reply.effort!r}" if reply.effort else "without one"
    return f"{session.model.name} does not support the reasoning_effort {asked!r}, so it ran {instead}."


async def _notice_once(session: RunSession, notice: str) -> None:
    if notice and notice not in (sent := session.state(_Learned).notices):
        sent.add(notice)
        await notice_add(session.run.caller, notice)
