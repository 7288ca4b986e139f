"""Carry out a plan for an MCP host: answer within its patience, ask its user, or leave a job to wait on."""

import asyncio
import dataclasses
import time

from harness_site.caller import Caller
from harness_site.db import db
from harness_site.errors import HarnessError
from mcp_gateway import envelopes
from mcp_gateway.server.connection import current_request
from mcp_gateway.server.dialogs import InputRequired
from recipes import jobs
from recipes.execution import Execution, ending
from recipes.models import Job
from recipes.plans import Consent, Json, Plan
from recipes.wire import requires
from runs import wire
from runs.models import Approval
from runs.tool import Call, Result, Tool


class _Asking(dict[str, str]):
    """The jobs of calls that a stateless client will send again with a dialog's reply, by the call's id."""


async def plan_call(
    call: Call,
    plan: Plan,
    *,
    consent: Consent = "auto",
    sync: bool = True,
    idempotency_key: str = "",
    beside: Json | None = None,
) -> Result:
    """`wh_call`'s envelope, as the value. A failure is an envelope too. It leaves room for what goes `beside` it."""
    caller, started, never_asks = _as_launched(call.caller), time.monotonic(), consent == "deny"
    room = wire.MAX_RESULT_BYTES - (min(wire.size(beside), 2000) if beside else 0)
    job_id = call.session.state(_Asking).pop(call.id, "")
    try:
        if not job_id and (idempotency_key or not sync):
            job = await jobs.job_start(caller=caller, plan=plan, never_asks=never_asks, idempotency_key=idempotency_key)
            if not sync:
                return Result({"ok": True, "jobId": job.id, "status": job.status})
            job_id = job.id
        elif not job_id:
            execution, tools = await jobs.execution_prepare(caller=caller, plan=plan, never_asks=never_asks)
    except HarnessError as error:
        return envelopes.refusal(error)

    try:
        if not job_id:
            job_id = execution.id
            if result := await _at_once(execution, tools, call.max_wait_seconds, room):
                return result
        if call.max_wait_seconds is not None:
            call = dataclasses.replace(
                call, max_wait_seconds=max(call.max_wait_seconds + started - time.monotonic(), 0)
            )
        job, approval = await _wait(call, job_id, consent)
    except InputRequired:
        call.session.state(_Asking)[call.id] = job_id
        raise
    except asyncio.CancelledError:
        # With an idempotency key, the caller means to come back for the result.
        if not idempotency_key and _is_unwanted():
            await jobs.job_abandon(caller=caller, job_id=job_id)
        raise
    if not job.has_ended:
        return envelopes.unfinished(job.id, requires(approval, caller=caller) if approval else None)
    return _ended(job, room)


def _is_unwanted() -> bool:
    """A connection that merely drops does not leave a plan half done."""
    request = current_request.get(None)
    return not request or request.is_unwanted


def _as_launched(caller: Caller) -> Caller:
    """A bridge's folder is where its plans work by default. One that is not registered still needs approval."""
    request = current_request.get(None)
    folder = request.channel.launch_folder if request else ""
    return caller.replace(workspace=folder) if folder and not caller.workspace else caller


async def _at_once(execution: Execution, tools: list[Tool], seconds: float | None, room: int) -> Result | None:
    """The answer, unless the work has become a job."""
    task = execution.start(tools)
    try:
        async with asyncio.timeout(seconds):
            await execution.settled.wait()
    except TimeoutError:
        await execution.become_job()
    except asyncio.CancelledError:
        if _is_unwanted() and len(execution.plan.steps) > 1:
            await execution.become_job()  # Cancelled as a job, it stops its runs too, and shows how far it came.
        elif _is_unwanted() and not execution.lease:
            task.cancel()
        raise
    if execution.lease:
        return None
    task.result()
    progress = execution.progress
    if wire.size(envelope := envelopes.outcome(progress)) <= room:
        return Result(envelope, progress.blocks, failed=bool(progress.error))
    job = execution.as_job(**ending(progress))
    await db(job.save, force_insert=True)  # So that the rest can be read without doing the work again.
    return _ended(job, room)


async def _wait(call: Call, job_id: str, consent: Consent) -> tuple[Job, Approval | None]:
    if consent != "auto":
        return await jobs.job_wait(caller=call.caller, job_id=job_id, seconds=call.max_wait_seconds, until_asked=True)
    try:
        return await jobs.job_follow(call, job_id)
    except HarnessError as error:
        if error.code != "approval_pending":
            raise
    # The host's patience is at an end, or it has declined to show the dialog.
    return await db(jobs.job_look, caller=call.caller, job_id=job_id)


def _ended(job: Job, room: int) -> Result:
    envelope = envelopes.outcome(job.progress) | {"jobId": job.id}
    fitted = envelopes.fit(envelope, value_name="value", job_id=job.id, room=room)
    return Result(fitted, job.progress.blocks, failed=bool(job.progress.error))
