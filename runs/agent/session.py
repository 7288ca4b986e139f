"""A run while this process works on it: its history, its journal, and what its tools may ask of it."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from typing import TypeVar

from conversations.messages import Turn
from conversations.prices import Pricing
from conversations.providers import Model
from harness_site.db import db, transaction
from harness_site.errors import HarnessError
from harness_site.text import gist
from runs.agent.journal import Journal
from runs.agent.repetition import Repetition
from runs.models import Approval, Run
from runs.policy import budget
from runs.policy.approvals import ConsentDenied
from runs.toolkit.tool import Call, Session, Tool
from runs.worker.leases import Lease

T = TypeVar("T")


class RunSession(Session):
    model: Model
    pricing: Pricing

    def __init__(self, run: Run, lease: Lease) -> None:
        super().__init__(run.id)
        self.run = run
        self.lease = lease
        self.journal = Journal(run, lease)
        self.history: list[Turn] = []
        self.repetition = Repetition()
        self.started: set[str] = set()
        """The calls that this process has started."""
        self.is_first_owner = run.status == Run.Status.QUEUED
        self.may_have_changed_files = not self.is_first_owner
        self.has_steers = False
        """A steer may be waiting."""
        self.wants_compaction = False
        self.cap_reached = ""
        """The cost cap that forbids another model call, as of the last step's commit."""
        self.asking = asyncio.Lock()
        """A person is asked one question at a time."""
        self.until_crashes_reset = ExitStack()
        """Closed by `crashes_reset`, or when this process stops working on the run."""

    def crashes_reset(self) -> None:
        """Record that the run has passed the point at which its earlier owners died."""
        self.until_crashes_reset.close()
        if self.run.progress.crashes:
            self.run.progress.crashes = 0
            self.journal.changed("progress")

    def doing(self, text: str) -> None:
        """Show this as `progress.current`."""
        self.run.progress.current = gist(text, 160)
        self.journal.changed("progress")

    def add(self, turn: Turn) -> None:
        self.history.append(turn)
        self.journal.add(turn)

    async def commit_step(self) -> None:
        """Commit, and in the same transaction check the cost caps."""
        self.crashes_reset()
        caps = partial(budget.limit_reached, self.run.caller.lineage)
        self.cap_reached = await self.journal.commit(caps)

    async def write(self, function: Callable[[], T]) -> T:
        def attempt() -> T | HarnessError:
            # A refusal rolls back only its own writes, not the journal's.
            try:
                with transaction():
                    return function()
            except HarnessError as refusal:
                return refusal

        if isinstance(outcome := await self.journal.commit(attempt), HarnessError):
            raise outcome
        return outcome

    def output(self, call: Call, text: str) -> None:
        if call.id in self.run.progress.logged:
            self.journal.emit_delta("tool.output.delta", text, call_id=call.id)

    @asynccontextmanager
    async def awaiting_approval(self, call: Call, approval_id: str) -> AsyncIterator[None]:
        approval = await db(Approval.objects.get, id=approval_id)
        about = {"call_id": call.id, "approval_id": approval_id, "tool": approval.tool.removeprefix("harness.")}
        self.emit_once("tool.approval_required", arguments=approval.arguments, reason=approval.reason, **about)
        await self.journal.commit()
        try:
            with self.lease.idle():
                yield
        except ConsentDenied as denial:
            self.emit_once("tool.approval_denied", reason=denial.message, **about)
            raise
        self.emit_once("tool.approval_granted", **about)

    def emit_once(self, type: str, *, call_id: str, **payload: object) -> None:
        """Log an event of an unfinished call, unless an earlier owner has."""
        logged = self.run.progress.logged.setdefault(call_id, [])
        if type not in logged:
            logged.append(type)
            self.journal.changed("progress")
            self.journal.emit(type, call_id=call_id, **payload)

    def call_forget(self, call_id: str) -> None:
        """Drop an ended call's saved state, which a later owner does not need."""
        self.run.progress.logged.pop(call_id, None)
        self.run.progress.begun.discard(call_id)
        self.journal.changed("progress")

    @asynccontextmanager
    async def awaiting_work(self) -> AsyncIterator[None]:
        self.crashes_reset()
        with self.lease.idle():
            yield
        await self.journal.commit(partial(budget.delegated_load, self.run))

    async def starting(self, call: Call, tool: Tool) -> None:
        self.started.add(call.id)
        self.may_have_changed_files |= not tool.read_only
        if not tool.repeatable:
            self.run.progress.begun.add(call.id)
            self.journal.changed("progress")
            await self.lease.before_effect(self.journal.commit)
