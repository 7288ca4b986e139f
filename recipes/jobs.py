"""Start, find, await and cancel jobs. Every interface calls these."""

import math
import time
from contextlib import suppress
from functools import partial

import msgspec
from django.db.models import Count, QuerySet

from harness_site.auth.caller import Caller, Scope
from harness_site.db import bus, db, lock_name, lock_rows, retried_transaction, transaction
from harness_site.db.paging import newest_first
from harness_site.errors import Conflict, Forbidden, HarnessError, Invalid, NotFound
from harness_site.text import new_id, shorten
from recipes.checks import plan_check
from recipes.execution import Execution, cancel_topic, ending, job_close, job_topic
from recipes.models import Job
from recipes.plans import Plan, Progress
from recipes.steps import RELAY
from runs.models import Approval, AuditEntry, Run
from runs.policy.approvals import ConsentDenied, approvals_pending
from runs.policy.audit import audit_add
from runs.services.lifecycle import inbox_topic, run_interrupt
from runs.toolkit.names import tool_resolve
from runs.toolkit.tool import Call, Session, Tool
from runs.worker import leases, supervisor
from runs.worker.leases import Lease
from runs.workspace.workspaces import workspace_resolve

MAX_IDEMPOTENCY_KEY_CHARACTERS = 200


async def execution_prepare(*, caller: Caller, plan: Plan, never_asks: bool = False) -> tuple[Execution, list[Tool]]:
    """A dry run: check all that can be checked without running anything. Also returns the steps' tools."""
    caller.require(Scope.TOOLS_CALL)
    if plan.recipe:
        # A model may have written the recipe that the owner runs.
        caller = caller.with_token_scopes()
    tools, progress = await plan_check(caller=caller, plan=plan), Progress()
    if plan.workspace or any(tool.workspace or tool.name == RELAY for tool in tools):
        folder, is_known = await db(workspace_resolve, caller=caller, wanted=plan.workspace)
        caller = caller.replace(workspace=str(folder), workspace_granted=caller.workspace_granted and is_known)
        progress = Progress(needs_folder=not is_known)
    return Execution(new_id("job"), caller, plan, progress, never_asks=never_asks), tools


async def execution_open(*, caller: Caller, plan: Plan, never_asks: bool) -> tuple[Execution, list[Tool]]:
    """Like `execution_prepare`, for a plan that will run. A refused step is audited, as it would be by the gate."""
    try:
        return await execution_prepare(caller=caller, plan=plan, never_asks=never_asks)
    except HarnessError as error:
        if error.status == Forbidden.status and "step" in error.details:
            tool = await tool_resolve(caller, plan.steps[error.details["step"] - 1].tool)
            note = f"{error.code}, at step {error.details['step']} of {plan.recipe or 'a plan'}"
            call = Call(caller, Session(caller.run_id))
            await audit_add(call, tool.full_name, AuditEntry.Decision.REFUSED, note, tool.tier)
        raise


async def job_start(*, caller: Caller, plan: Plan, never_asks: bool = False, idempotency_key: str = "") -> Job:
    """Queue a plan. The same idempotency key finds the job that it started, and starts no other."""
    if len(idempotency_key) > MAX_IDEMPOTENCY_KEY_CHARACTERS:
        raise Invalid(f"An idempotency key may have {MAX_IDEMPOTENCY_KEY_CHARACTERS} characters.")
    # Before the check, which would fail if an app has gone down since.
    if idempotency_key and (earlier := await db(_started_earlier, caller, plan, idempotency_key)):
        return earlier
    execution, _ = await execution_open(caller=caller, plan=plan, never_asks=never_asks)
    return await db(_queue, execution.as_job(idempotency_key=idempotency_key))


@transaction()
def _queue(job: Job) -> Job:
    if job.idempotency_key:
        lock_name("job", job.tenant, job.key, job.idempotency_key)
        if earlier := _started_earlier(job.caller, job.plan, job.idempotency_key):
            return earlier
    leases.limit_check(Job, job.caller)
    leases.offer(job)
    job.save(force_insert=True)
    return job


def _started_earlier(caller: Caller, plan: Plan, idempotency_key: str) -> Job | None:
    keyed = Job.objects.exclude(idempotency_key="")
    job = keyed.filter(key=caller.key, tenant=caller.tenant, idempotency_key=idempotency_key).first()
    # The recipe may have been edited since.
    if job and job.plan != (msgspec.structs.replace(plan, steps=job.plan.steps) if plan.recipe else plan):
        raise Conflict(
            f"That idempotency key started {job.id}, with a different request. Use a new key.",
            code="idempotency_key_reused",
        )
    return job


def _visible(caller: Caller) -> QuerySet[Job]:
    caller.require(Scope.RUNS_READ, Scope.TOOLS_CALL, Scope.APPROVE)
    return Job.objects.filter(tenant=caller.tenant)


def job_is_own(*, caller: Caller, job: Job) -> bool:
    """Consent is given to one key, so the rest of its tenant sees a job's status, and not its arguments or results."""
    return caller.key == job.key or caller.can(Scope.ADMIN)


def job_get(*, caller: Caller, job_id: str) -> Job:
    if not (job := _visible(caller).filter(id=job_id).first()):
        raise NotFound(f"There is no job {shorten(job_id, 80)!r}.")
    job.results_load()
    return job


def job_list(
    *, caller: Caller, status: str | None = None, recipe: str = "", limit: int = 50, cursor: str = ""
) -> tuple[list[Job], str | None]:
    wanted = {name: value for name, value in {"status": status, "recipe": recipe}.items() if value}
    return newest_first(_visible(caller).filter(**wanted).defer("plan", "progress"), limit=limit, cursor=cursor)


def job_counts(*, caller: Caller) -> dict[str, int]:
    """A job that waits for consent counts as pending."""
    counts = dict(_visible(caller).values_list("status").annotate(Count("id")))
    ended = {status.value: counts.get(status, 0) for status in Job.ENDED}
    return {"pending": sum(counts.get(status, 0) for status in Job.UNFINISHED), **ended}


def job_runs(job: Job) -> QuerySet[Run]:
    """The agent runs that its steps started."""
    return Run.objects.filter(job_id=job.id).order_by("id")


@retried_transaction
def job_cancel(*, caller: Caller, job_id: str) -> Job:
    """Stop a job and the runs that it started. Finished steps are not undone."""
    lock_rows(Job, [job_id])
    job = job_get(caller=caller, job_id=job_id)
    if not (job_is_own(caller=caller, job=job) or caller.can(Scope.APPROVE)):
        raise Forbidden(f"Job {job.id} belongs to the key {job.key!r}. Cancel it with that key, or in the admin.")
    if job.has_ended:
        raise Conflict(f"Job {job.id} has already ended. Wait for it to read its result.", code="job_not_active")
    is_running = job.status == Job.Status.PENDING and bool(job.owner and job.epoch)
    effect = "It may have had some effect." if job.progress.has_begun or is_running else "It was not carried out."
    step = min(job.progress.done + 1, len(job.plan.steps))
    error = {"code": "cancelled", "message": f"The job was cancelled at step {step}. {effect}", "step": step}
    ended = ending(msgspec.structs.replace(job.progress, error=error))
    Job.objects.filter(id=job.id).update(epoch=job.epoch + 1, owner="", **ended)  # Its owner can write nothing more.
    job_close(job.id)
    for run_id in job_runs(job).filter(status__in=Run.UNFINISHED).values_list("id", flat=True):
        run_interrupt(run_id)
    bus.publish(cancel_topic(job.id))
    job.refresh_from_db()
    return job


def job_approval(job: Job) -> Approval | None:
    """The approval that the job is waiting for."""
    return approvals_pending(job.id).first() if job.status == Job.Status.CONSENT_PENDING else None


def job_with_approval(*, caller: Caller, job_id: str) -> tuple[Job, Approval | None]:
    """The job, and the approval that it waits for."""
    job = job_get(caller=caller, job_id=job_id)
    if not (approval := job_approval(job)) and not job.has_ended:
        job.status = Job.Status.PENDING  # So that the person who just answered never sees it still waiting.
    return job, approval


async def job_wait(
    *, caller: Caller, job_id: str, seconds: float | None, until_asked: bool = False, seen: str = ""
) -> tuple[Job, Approval | None]:
    """The job once it has ended or `seconds` have passed, and the approval that it waits for.

    `until_asked` also returns when it waits for an approval, other than `seen`, or no longer waits for `seen`.
    """
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)

    def if_done() -> tuple[Job, Approval | None] | None:
        # Each step wakes the waiter, and the plan and results may be large.
        unfinished = _visible(caller).filter(id=job_id, status__in=Job.UNFINISHED).only("status").first()
        if unfinished and time.monotonic() < deadline:
            approval = job_approval(unfinished) if until_asked else None
            if not until_asked or (approval.id if approval else "") == seen:
                return None
        return job_with_approval(caller=caller, job_id=job_id)

    with bus.listen(job_topic(job_id)) as listener:
        while not (outcome := await db(if_done)):
            await listener.wait(deadline - time.monotonic())
    return outcome


async def job_follow(call: Call, job_id: str) -> tuple[Job, Approval | None]:
    """Wait for a job for as long as the call may, and let its session show each approval to the person."""
    started = time.monotonic()

    def left() -> float | None:
        return call.since(started).max_wait_seconds

    wait = partial(job_wait, caller=call.caller, job_id=job_id, until_asked=True)
    while True:
        async with call.session.awaiting_work():
            job, approval = await wait(seconds=left())
        if job.has_ended or left() == 0:
            return job, approval
        if approval:
            with suppress(ConsentDenied):  # Raised only to tell the session. The job reports the denial.
                async with call.session.awaiting_approval(call, approval.id):
                    await wait(seconds=left(), seen=approval.id)
                    await db(approval.refresh_from_db, fields=["status"])
                    if approval.status not in (Approval.Status.PENDING, Approval.Status.APPROVED):
                        raise ConsentDenied(f"The request was {approval.status}.")


async def job_abandon(*, caller: Caller, job_id: str) -> None:
    """Call it when the caller that waited for the job has been cancelled."""
    with suppress(HarnessError):
        await db(job_cancel, caller=caller, job_id=job_id)


def job_is_for_call_of(job: Job, session_id: str) -> bool:
    """Whether `run_recipe` started it in that session."""
    return bool(session_id) and job.idempotency_key.startswith(f"{session_id}:")


def _is_run_cancelled(job: Job) -> bool:
    return Run.objects.filter(id=job.caller.run_id, cancel_requested=True).exists()


async def _cancel_with_run(job: Job) -> None:
    """The run cannot do this itself while no process works on it."""
    with bus.listen(inbox_topic(job.caller.run_id)) as listener:
        while not await db(_is_run_cancelled, job):
            await listener.wait(math.inf)
    await job_abandon(caller=job.caller, job_id=job.id)


async def execute(job: Job, lease: Lease) -> None:
    is_for_run = job_is_for_call_of(job, job.caller.run_id)
    if is_for_run and await db(_is_run_cancelled, job):
        await job_abandon(caller=job.caller, job_id=job.id)
        return
    if job.progress.done:
        await db(job.results_load)
    execution = Execution(job.id, job.caller, job.plan, job.progress, never_asks=job.never_asks)
    execution.job, execution.lease = job, lease
    work = execution.start()
    if is_for_run:
        watcher = supervisor.spawn(_cancel_with_run(job))
        work.add_done_callback(lambda _: watcher.cancel())
    await execution.wait_or_cancel()
