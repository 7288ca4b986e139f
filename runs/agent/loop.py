"""The agent loop: ask the model, execute its calls, and repeat until it answers or reaches a limit.

All its state is in the database, so any process can resume a run after any commit.
"""

import logging
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

from conversations.messages import Turn
from conversations.prices import pricing_get
from conversations.providers import model_resolve
from harness_site import traces
from harness_site.auth.rights import rights_check
from harness_site.db import OUTAGE
from harness_site.errors import HarnessError, internal_error
from harness_site.text import first_argument
from runs.agent import inbox, repetition, spending
from runs.agent.attempts import attempts_run
from runs.agent.briefing import Briefer
from runs.agent.calls import calls_close, calls_open, calls_run
from runs.agent.check_files import check_files_note
from runs.agent.checks import answer_judge, recheck
from runs.agent.crashes import crash_count
from runs.agent.network import network_prepare
from runs.agent.opening import run_open
from runs.agent.session import RunSession
from runs.agent.turn import model_ask
from runs.agent.workspace import workspace_leave, workspace_prepare, workspace_publish
from runs.models import Run
from runs.policy.rights import RUNNING
from runs.services import lifecycle
from runs.services.lifecycle import Ending, StopReason
from runs.toolkit import registry
from runs.worker.leases import Lease, LeaseLost
from runs.workspace.sandbox import process

logger = logging.getLogger(__name__)

CONTINUE_NOTE = "[Your reply was empty or reached the token limit. Continue from where you stopped.]"
MAX_UNFINISHED_REPLIES = 3


async def execute(run: Run, lease: Lease) -> None:
    session = RunSession(run, lease)
    process.may_run.set(lease.is_safely_held)
    try:
        with _traced(session), session.until_crashes_reset:
            await crash_count(session)
            await _work_to_end(session)
    except (LeaseLost, *OUTAGE):
        raise
    except Exception:
        await session.journal.fail_run()
        raise
    finally:
        session.journal.close()
    logger.info("%s (%s) after %d steps", run.status, run.stop_reason, run.steps)


@contextmanager
def _traced(session: RunSession) -> Iterator[None]:
    run = session.run
    about = {"gen_ai.request.model": run.model, "gen_ai.conversation.id": run.conversation_id, "harness.run.id": run.id}
    with traces.span("invoke_agent", "", about, parent=run.caller.traceparent) as span:
        if span.traceparent:  # For its calls, the runs that it starts, and its next owner.
            run.caller = run.caller.in_trace(span.traceparent)
            session.journal.changed("caller")
        yield
        span.set(
            {
                "harness.run.status": str(run.status),
                "harness.run.stop_reason": str(run.stop_reason),
                "harness.run.steps": run.steps,
                "harness.run.cost_usd": run.cost_usd,
            }
        )
        if run.status == Run.Status.FAILED:
            span.fail(str(run.stop_reason))


async def _work_to_end(session: RunSession) -> None:
    run = session.run
    with inbox.watching(session) as unless_cancelled:
        await spending.open_reply_charge(session)  # After a crash.
        await run_open(session)
        while True:
            async with session.exits:
                ending = await unless_cancelled(_or_failure(run, partial(_work, session)))
            await spending.open_reply_charge(session)  # After a cancel.
            ending = await workspace_leave(session, ending)
            await check_files_note(session)
            if run.delivers and ending.reason == StopReason.FINISHED:
                publish = partial(workspace_publish, session, ending)
                ending = await unless_cancelled(_or_failure(run, publish, ending.output))
            calls_close(session, f"The run ended ({ending.reason}) before this call did.")
            await session.journal.commit(partial(lifecycle.run_end_unless_steered, run, ending))
            if run.has_ended:
                return
            session.has_steers = True  # A steer arrived just before that commit.


async def _or_failure(run: Run, work: Callable[[], Awaitable[Ending]], output: str = "") -> Ending:
    try:
        return await work()
    except (LeaseLost, *OUTAGE):
        raise
    except HarnessError as error:
        return Ending(StopReason.ERROR, output, error.message)
    except Exception:
        logger.exception("%s failed", run.id)
        return Ending(StopReason.ERROR, output, internal_error().message)


async def _work(session: RunSession) -> Ending:
    run, journal, unfinished = session.run, session.journal, session.run.progress.unfinished
    if run.error:  # An earlier owner marked the run as failed.
        return Ending(StopReason.ERROR, error=run.error)
    session.model = model_resolve(run.model)
    session.pricing = await pricing_get(session.model)
    if run.request.allowed_tools and not run.steps:
        await registry.server_names_check(run.caller, run.request.allowed_tools)
    await rights_check(run.caller, RUNNING)
    await network_prepare(session)
    await workspace_prepare(session)
    if run.request.attempts > 1:
        return await attempts_run(session)
    if run.progress.is_recheck:
        return await recheck(session)
    briefer = await Briefer.open(session)
    cut_off = False

    while True:
        if calls := calls_open(session.history):
            session.doing("; ".join(f"{call.name} {first_argument(call.arguments)}" for call in calls))
            await calls_run(session, calls, await registry.catalog(run.caller), cut_off)
            journal.emit("run.step.completed")
            await session.commit_step()
        if reason := run.progress.gave_up:
            return Ending(StopReason.GAVE_UP, output=reason, error=f"The agent gave up: {reason}")
        if session.has_steers:
            await inbox.collect(session)
        if session.history[-1].role == "assistant":
            if ending := await answer_judge(session, "".join([*unfinished, session.history[-1].content])):
                return ending
            continue
        if ending := _limit_ending(session):
            return ending

        await rights_check(run.caller, RUNNING)
        session.doing("Waiting for the model")
        await briefer.update()
        reply = await model_ask(session, briefer.system, await briefer.tools())
        if reply is None:  # The model has been corrected, or a cap was reached between attempts.
            continue
        cut_off = reply.cut_off
        if reply.turn.tool_calls:
            unfinished.clear()
            continue
        journal.emit("run.step.completed")
        if cut_off or not reply.turn.content.strip():
            unfinished.append(reply.turn.content)
            session.add(Turn(role="note", content=CONTINUE_NOTE, step=run.steps))
            await session.commit_step()


def _limit_ending(session: RunSession) -> Ending | None:
    run = session.run
    if len(unfinished := run.progress.unfinished) >= MAX_UNFINISHED_REPLIES:
        problem = f"The model's reply was empty or cut off {len(unfinished)} times in a row."
        return Ending(StopReason.ERROR, output="".join(unfinished), error=problem)
    if cap := session.cap_reached:
        session.journal.emit("run.cost_limit_reached", max_cost_usd=run.max_cost_usd, message=cap)
        return Ending(StopReason.COST_LIMIT, output=f"Stopped before the task was done. {cap}")
    if session.repetition.rounds >= repetition.STOP_AT:
        problem = f"The model repeated the same calls {session.repetition.rounds} times, with the same results."
        return Ending(StopReason.LOOP_DETECTED, error=problem)
    if run.steps >= run.max_steps:
        problem = f"Stopped after {run.steps} steps (max_steps). Continue the run to give it more steps."
        return Ending(StopReason.MAX_STEPS_REACHED, error=problem)
    return None
