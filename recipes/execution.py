"""Execute a plan, one step at a time. It is stored as a job only if it continues after its call returns."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import msgspec
from django.utils import timezone

from harness_site.auth.caller import Caller
from harness_site.db import OUTAGE, bus, db, transaction
from harness_site.errors import HarnessError, internal_error
from harness_site.text import Json
from recipes import variables
from recipes.checks import plan_check
from recipes.models import Job, StepOutcome, StepResult
from recipes.plans import Outcome, Plan, Progress
from recipes.steps import failure, masked, secrets_check, secrets_in, step_result_check, step_target, step_tool
from runs import gate
from runs.policy.approvals import ConsentNeeded, approvals_withdraw
from runs.toolkit.names import tool_resolve
from runs.toolkit.registry import SERVER_PREFIX
from runs.toolkit.tool import Call, Session, Tool
from runs.worker import folders, leases, supervisor
from runs.worker.leases import UNKNOWN_OUTCOME, Lease, LeaseLost
from runs.workspace.sandbox import process
from runs.workspace.workspaces import workspace_obtain

logger = logging.getLogger(__name__)

T = TypeVar("T")


def job_topic(job_id: str) -> str:
    return f"job:{job_id}"


def cancel_topic(job_id: str) -> str:
    return f"job-cancel:{job_id}"


def ending(progress: Progress) -> dict[str, Any]:
    """The fields of a job that has ended."""
    return {
        "progress": progress,
        "status": Job.Status.FAILED if progress.error else Job.Status.COMPLETED,
        "error_code": progress.error["code"] if progress.error else "",
        "ended_at": timezone.now(),
        "due_at": None,
    }


def job_close(job_id: str) -> None:
    """Store the effects of a job's end, in the same transaction."""
    StepResult.objects.filter(job_id=job_id).delete()
    approvals_withdraw(job_id)
    bus.publish(job_topic(job_id))


class Execution(Session):
    is_plan = True

    def __init__(self, id: str, caller: Caller, plan: Plan, progress: Progress, *, never_asks: bool) -> None:
        super().__init__(id)
        self.caller, self.plan, self.progress, self.never_asks = caller, plan, progress, never_asks
        self.lease: Lease | None = None
        """None until it is a job."""
        self.settled = asyncio.Event()
        """Set once it has ended, or become a job."""
        self.job: Job | None = None
        """Set if it was taken from the queue."""
        self._task: asyncio.Task[None]
        self._saving = asyncio.Lock()
        self._stored: Json = {}
        """The results that are already stored as rows."""
        self._outcomes: deque[tuple[int, Outcome]] = deque()
        """The outcomes that are not stored yet, by step."""
        self._waiting: ExitStack | None = None
        """Open while a step waits, so that a lease taken meanwhile holds no slot."""

    def as_job(self, **fields: Any) -> Job:
        plan, caller = self.plan, self.caller
        title = plan.recipe or ", ".join(dict.fromkeys(step.tool for step in plan.steps))[:200]
        about = {"tenant": caller.tenant, "key": caller.key, "caller": caller, "recipe": plan.recipe, "title": title}
        state = {"plan": plan, "progress": self.progress, "never_asks": self.never_asks}
        return Job(id=self.id, **about | state | fields)

    @transaction()
    def job_insert(self, job: Job, save: Callable[[Job], None] = Job.save) -> None:
        save(job)
        self._outcomes_store()

    def _outcomes_store(self) -> None:
        new = [self._outcomes.popleft() for _ in range(len(self._outcomes))]  # A step may end meanwhile.
        StepOutcome.objects.bulk_create(StepOutcome(job_id=self.id, number=n, outcome=each) for n, each in new)

    def start(self, tools: list[Tool] | None = None) -> asyncio.Task[None]:
        self._task = supervisor.spawn(self._work(tools), self.id)
        self._task.add_done_callback(lambda _: self.settled.set())
        return self._task

    async def become_job(self) -> None:
        """Store the work in its current state, without interrupting the running step."""
        async with self._saving:
            if self.lease or self._task.done():
                return
            job = self.as_job()
            await db(self.job_insert, job, leases.hold)
            self.lease = supervisor.work_start(job, lambda *_: self.wait_or_cancel())
            if self._waiting:
                self._waiting.enter_context(self.lease.idle())
        self.settled.set()

    async def wait_or_cancel(self) -> None:
        """Let the work continue for as long as the lease is held and nobody cancels the job."""
        with bus.listen(cancel_topic(self.id)) as listener:
            self._task.add_done_callback(listener.wake)
            try:
                await listener.wait()
            finally:
                self._task.cancel()
                await asyncio.wait([self._task])

    async def _work(self, tools: list[Tool] | None) -> None:
        process.may_run.set(lambda: not self.lease or self.lease.is_safely_held())
        try:
            async with self.exits:
                await self._steps(tools)
        except LeaseLost:
            raise
        except Exception as error:
            if self.lease and isinstance(error, OUTAGE):
                raise
            if not isinstance(error, HarnessError):
                logger.exception("%s failed", self.id)
            reported = (error if isinstance(error, HarnessError) else internal_error()).as_json()["error"]
            self._progress_update(
                error=masked(msgspec.to_builtins(reported), self.progress.secrets) | {"code": reported["code"]}
            )
        async with self._saving:
            if self.lease:
                await super().write(partial(self._end, self.lease))

    def _end(self, lease: Lease) -> None:
        lease.write(**ending(self.progress))
        self._outcomes_store()
        job_close(self.id)

    async def _steps(self, tools: list[Tool] | None) -> None:
        plan, first = self.plan, self.progress.done
        if self.job:
            folders.folder_check(self.job)
        if self.progress.has_begun:
            raise failure(HarnessError(UNKNOWN_OUTCOME, code="outcome_unknown"), plan, first, None)
        for index, tool in enumerate(tools or await plan_check(caller=self.caller, plan=plan, start=first), first):
            try:
                try:
                    await self._step(index, tool)
                except ConsentNeeded:
                    await db(leases.limit_check, Job, self.caller)
                    await self.become_job()
                    await self._step(index, tool)
            except LeaseLost:
                raise
            except HarnessError as error:
                self._progress_update(blocks=self.progress.blocks + error.blocks)
                self._outcomes.append((index + 1, Outcome(blocks=error.blocks)))
                raise failure(error, plan, index, tool) from None

    async def _step(self, index: int, tool: Tool) -> None:
        step, is_last = self.plan.steps[index], index == len(self.plan.steps) - 1
        if self.lease:  # Hours may have passed, and the owner may have changed the app or disabled the tool.
            tool = step_tool(await tool_resolve(self.caller, tool.name, app=tool.app), self.plan)
        arguments = step.args
        if not self.plan.is_literal:
            arguments = variables.substitute(arguments, self.plan.params | self.progress.results)
        target, given = await step_target(self.caller, self.plan, tool, arguments)
        if target.name == "vault.write":
            self._progress_update(secrets=self.progress.secrets + secrets_in(given.get("value")))
        secrets_check(self.caller, target, given, self.progress.secrets)
        is_root = self.plan.workspace and target.catalog_name.startswith(SERVER_PREFIX)  # An MCP server may ask for it.
        if (target.workspace or is_root) and self.progress.needs_folder:
            await workspace_obtain(self._call("workspace"))
            await self._save(needs_folder=False)
        call, started = self._call(f"step_{index + 1}"), time.monotonic()
        result = await gate.call(call, tool, arguments)
        step_result_check(target, result, time.monotonic() - started)

        before, value = self.progress, msgspec.to_builtins(result.value)
        self._outcomes.append((index + 1, Outcome(value, result.blocks)))
        await self._save(
            done=index + 1,
            has_begun=False,
            value=value,
            results=before.results | {step.result_key: value} if step.result_key else before.results,
            blocks=before.blocks + result.blocks if step.result_key or is_last else before.blocks,
            secrets=before.secrets + secrets_in(value) if target.returns_secret else before.secrets,
        )

    def _call(self, id: str) -> Call:
        return Call(self.caller, self, id, "deny" if self.never_asks else "ask" if self.lease else "raise")

    def _progress_update(self, **changes: Any) -> None:
        self.progress = msgspec.structs.replace(self.progress, **changes)

    async def _save(self, status: Job.Status = Job.Status.PENDING, **changes: Any) -> None:
        self._progress_update(**changes)
        async with self._saving:
            if self.lease:
                await super().write(partial(self._store, self.lease, status))

    def _store(self, lease: Lease, status: Job.Status) -> None:
        results = self.progress.results
        lease.write(status=status, progress=msgspec.structs.replace(self.progress, results={}))
        new = (item for item in results.items() if self._stored.get(item[0], ...) is not item[1])
        StepResult.objects.bulk_create(StepResult(job_id=self.id, key=key, value=value) for key, value in new)
        self._stored = results
        self._outcomes_store()
        bus.publish(job_topic(self.id))

    async def write(self, function: Callable[[], T]) -> T:
        def with_lease_check() -> T:
            if self.lease:
                self.lease.write()
            return function()

        async with self._saving:  # So that it cannot become a job, and be cancelled, during the write.
            return await super().write(with_lease_check)

    async def starting(self, call: Call, tool: Tool) -> None:
        if not tool.repeatable:
            self._progress_update(has_begun=True)
            async with self._saving:  # It may be turning into a job.
                lease = self.lease
            if lease:
                await lease.before_effect(self._save)

    @asynccontextmanager
    async def awaiting_approval(self, call: Call, approval_id: str) -> AsyncIterator[None]:
        await self.become_job()  # A command that already runs can ask for a connection.
        await self._save(Job.Status.CONSENT_PENDING)
        async with self.awaiting_work():
            yield
        await self._save()

    @asynccontextmanager
    async def awaiting_work(self) -> AsyncIterator[None]:
        try:
            with ExitStack() as self._waiting:
                if self.lease:
                    self._waiting.enter_context(self.lease.idle())
                yield
        finally:
            self._waiting = None
