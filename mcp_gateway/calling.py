"""Execute a plan for an MCP host: answer before it times out, ask its user, or return a job to wait on."""

import asyncio
import time
from dataclasses import dataclass, field

from harness_site.auth.caller import Caller
from harness_site.db import db
from harness_site.errors import HarnessError
from harness_site.text import Json
from mcp_gateway import envelopes
from mcp_gateway.server.connection import current_request
from mcp_gateway.server.dialogs import InputRequired
from recipes import jobs
from recipes.execution import Execution, ending
from recipes.models import Job
from recipes.plans import Consent, Plan
from recipes.shapes import requires
from runs import shapes
from runs.models import Approval
from runs.toolkit.tool import Call, Result, Tool, progress_followed

MAX_EXTRA_BYTES = 2000


class _JobsByCall(dict[str, str]):
    """The jobs of calls that a stateless client will send again with a dialog's reply, by the call's id."""


async def plan_call(
    call: Call,
    plan: Plan,
    *,
    consent: Consent = "auto",
    sync: bool = True,
    idempotency_key: str = "",
    extra: Json | None = None,
) -> Result:
    """The result's value is `wh_call`'s envelope, also for a failure. It leaves space for the data in `extra`."""
    caller, never_asks = _with_launch_folder(call.caller), consent == "deny"
    max_bytes = shapes.MAX_RESULT_BYTES - (min(shapes.size(extra), MAX_EXTRA_BYTES) if extra else 0)
    waiter = _Waiter(call, consent, max_bytes, has_idempotency_key=bool(idempotency_key))
    if job_id := call.session.state(_JobsByCall).pop(call.id, ""):
        return await waiter.for_job(job_id)

    if idempotency_key or not sync:
        try:
            job = await jobs.job_start(caller=caller, plan=plan, never_asks=never_asks, idempotency_key=idempotency_key)
        except HarnessError as error:
            return envelopes.refusal(error)
        return await waiter.for_job(job.id) if sync else Result({"ok": True, "jobId": job.id, "status": job.status})

    try:
        execution, tools = await jobs.execution_open(caller=caller, plan=plan, never_asks=never_asks)
    except HarnessError as error:
        return envelopes.refusal(error)
    return await waiter.for_execution(execution, tools) or await waiter.for_job(execution.id)


@dataclass
class _Waiter:
    call: Call
    consent: Consent
    max_bytes: int
    has_idempotency_key: bool
    """With one, the caller can collect the result later."""
    started: float = field(default_factory=time.monotonic)

    async def for_execution(self, execution: Execution, tools: list[Tool]) -> Result | None:
        """The answer, unless the work has become a job."""
        try:
            with progress_followed(execution.id, self.call):
                await _wait_for_end_or_job(execution, tools, self.call.max_wait_seconds)
        except asyncio.CancelledError:
            await self._abandon(execution.id)
            raise
        if execution.lease:
            return None
        progress = execution.progress
        if shapes.size(envelope := envelopes.outcome(progress)) <= self.max_bytes:
            return Result(envelope, envelopes.blocks_after(progress.blocks), failed=bool(progress.error))
        job = execution.as_job(**ending(progress))
        await db(execution.job_insert, job)  # So that the rest can be read without doing the work again.
        return self._ended(job)

    async def for_job(self, job_id: str) -> Result:
        try:
            with progress_followed(job_id, self.call):
                job, approval = await _follow(self.call.since(self.started), job_id, self.consent)
        except InputRequired:
            self.call.session.state(_JobsByCall)[self.call.id] = job_id
            raise
        except asyncio.CancelledError:
            await self._abandon(job_id)
            raise
        if job.has_ended:
            return self._ended(job)
        return envelopes.unfinished(job.id, requires(approval, caller=self.call.caller) if approval else None)

    async def _abandon(self, job_id: str) -> None:
        if _was_cancelled_by_client() and not self.has_idempotency_key:
            # A client that cancels and then disconnects cancels this task twice.
            await asyncio.shield(jobs.job_abandon(caller=self.call.caller, job_id=job_id))

    def _ended(self, job: Job) -> Result:
        envelope = envelopes.outcome(job.progress) | {"jobId": job.id}
        fitted = envelopes.fit(envelope, value_name="value", job_id=job.id, max_bytes=self.max_bytes)
        return Result(fitted, envelopes.blocks_after(job.progress.blocks), failed=bool(job.progress.error))


def _was_cancelled_by_client() -> bool:
    """Whether the client cancelled. A dropped connection must not leave a plan half done."""
    request = current_request.get(None)
    return not request or request.was_cancelled_by_client


def _with_launch_folder(caller: Caller) -> Caller:
    """A bridge's folder is where its plans work by default. One that is not registered still needs approval."""
    request = current_request.get(None)
    folder = request.channel.launch_folder if request else ""
    return caller.replace(workspace=folder) if folder and not caller.workspace else caller


async def _wait_for_end_or_job(execution: Execution, tools: list[Tool], seconds: float | None) -> None:
    """Start the work, and return once it has ended or become a job. After `seconds`, it becomes one."""
    task = execution.start(tools)
    try:
        async with asyncio.timeout(seconds):
            await execution.settled.wait()
    except TimeoutError:
        await execution.become_job()
    except asyncio.CancelledError:
        if _was_cancelled_by_client() and len(execution.plan.steps) > 1:
            await execution.become_job()  # Cancelled as a job, it stops its runs too, and records its progress.
        elif _was_cancelled_by_client() and not execution.lease:
            task.cancel()
        raise
    if not execution.lease:
        task.result()


async def _follow(call: Call, job_id: str, consent: Consent) -> tuple[Job, Approval | None]:
    if consent != "auto":
        return await jobs.job_wait(caller=call.caller, job_id=job_id, seconds=call.max_wait_seconds, until_asked=True)
    try:
        return await jobs.job_follow(call, job_id)
    except HarnessError as error:
        if error.code != "approval_pending":
            raise
    # The host's time limit has passed, or it has declined the dialog.
    return await db(jobs.job_with_approval, caller=call.caller, job_id=job_id)
