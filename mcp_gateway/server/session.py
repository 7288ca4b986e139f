"""A host's session. It sends tool output as progress, and requests for consent as dialogs."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from harness_site.db import db
from harness_site.errors import Conflict
from harness_site.text import json_text, shorten
from mcp_gateway.apps.asking import dialog_reply
from mcp_gateway.server import dialogs
from mcp_gateway.server.connection import Request, current_request
from runs import gate, shapes
from runs.models import Approval
from runs.policy import approvals
from runs.services.status import run_wait
from runs.toolkit import registry
from runs.toolkit.tool import Call, Session, Tool

OUTPUT_SECONDS = 0.25


class LocalRuns:
    def __init__(self, call: Call) -> None:
        self.call = call

    async def wait(self, run_id: str, seconds: float, seen: str) -> shapes.RunStatus:
        return await run_wait(caller=self.call.caller, run_id=run_id, seconds=seconds, seen=seen)

    async def answer(self, run_id: str, answers: dict[str, str]) -> None:
        await gate.call(self.call, registry.get("submit_user_input"), {"run_id": run_id, "input": json_text(answers)})

    async def decide(self, approval_id: str, allow: bool) -> None:
        if allow:
            await db(approvals.approval_approve, caller=self.call.caller, approval_id=approval_id)
        else:
            await db(approvals.approval_deny, caller=self.call.caller, approval_id=approval_id)


class _AppCall:
    """A call to another app. Whichever request waits for it shows its questions."""

    current: ContextVar["_AppCall | None"] = ContextVar("work", default=None)

    def __init__(self, handling: Awaitable[Any]) -> None:
        self.approval_id = ""
        self.changed = asyncio.Event()
        token = self.current.set(self)
        self.task = asyncio.ensure_future(handling)
        self.current.reset(token)
        self.task.add_done_callback(lambda _: self.changed.set())

    @contextmanager
    def asking(self, approval_id: str) -> Iterator[None]:
        self.approval_id = approval_id
        self.changed.set()
        try:
            yield
        finally:
            self.approval_id = ""
            self.changed.set()


class HostSession(Session):
    def __init__(self) -> None:
        super().__init__()
        self._call_numbers = itertools.count(1)
        self._to_repeat: dict[bytes, str] = {}
        """The ids of calls that returned unfinished, by their tool and arguments."""
        self._unfinished: dict[str, _AppCall] = {}
        """Other apps' calls whose results have not been collected, by the call's id."""
        self.exits.callback(lambda: [work.task.cancel() for work in self._unfinished.values()])
        self.exits.push_async_callback(db, approvals.approvals_withdraw, self.id)

    def call_id(self, request: Request, tool: Tool) -> str:
        """A repeated call reuses its earlier id once, and so finds its approval or job."""
        if self._to_repeat and (call_id := self._to_repeat.pop(request.fingerprint, "")):
            return call_id
        if request.params.get("inputResponses") and not tool.read_only:
            raise Conflict(
                "The call that this reply belongs to is no longer known, perhaps since a restart, and may have done "
                "part of its work. Its job and approval are in the admin; look there before you repeat it.",
                code="outcome_unknown",
            )
        return f"call_{next(self._call_numbers)}"

    def within(self, seconds: float | None, tool: Tool) -> Tool:
        """Another app's tool, whose call may take longer than a request. Repeating the call collects its result."""
        started = time.monotonic()

        async def handle(call: Call, args: Any) -> Any:
            work = self._unfinished.get(call.id) or _AppCall(tool.handler(call, args))
            self._unfinished[call.id] = work
            try:
                while not work.task.done():
                    await self._follow(dataclasses.replace(call, max_wait_seconds=seconds).since(started), work)
            except asyncio.CancelledError:
                self._unfinished.pop(call.id).task.cancel()
                raise
            return self._unfinished.pop(call.id).task.result()

        return dataclasses.replace(tool, handler=handle)

    async def _follow(self, call: Call, work: _AppCall) -> None:
        """Return once the work has ended, or its pending approval has changed."""
        work.changed.clear()
        if work.approval_id:
            async with self.awaiting_approval(call, work.approval_id):
                await work.changed.wait()
            return
        try:
            await asyncio.wait_for(work.changed.wait(), call.max_wait_seconds)
        except TimeoutError:
            self._to_repeat[current_request.get().fingerprint] = call.id
            raise Conflict(
                "Not done yet: the call is still running. Repeat this call with the same arguments to get its result; "
                "that will not start it again.",
                code="still_running",
            ) from None

    def output(self, call: Call, text: str) -> None:
        request = current_request.get(None)
        if request and text.strip() and time.monotonic() - request.output_at > OUTPUT_SECONDS:
            request.output_at = time.monotonic()
            request.progress(shorten(text.strip().rpartition("\n")[2], 200))

    def progressed(self, call: Call, message: str, done: float, total: float | None) -> None:
        if request := current_request.get(None):
            request.progress(message, done, total)

    @asynccontextmanager
    async def awaiting_approval(self, call: Call, approval_id: str) -> AsyncIterator[None]:
        """The approval is the call's own, or that of a job which the call follows with a timeout of its own."""
        if work := _AppCall.current.get():
            with work.asking(approval_id):
                yield
            return
        request = current_request.get()
        view = await db(_view, call, approval_id)
        if view.status != Approval.Status.PENDING:
            yield
            return
        is_own = view.asked_by == self.id
        request.progress(f"Waiting for approval: {view.admin_url}")
        can_show = not (request.stateless and call.consent == "wait")
        relay = partial(dialog_reply, call.caller)
        dialog = can_show and dialogs.approval_dialog(view, request.client, stateless=request.stateless, relay=relay)
        try:
            answered = dialogs.show(request, dialog, LocalRuns(call)) if dialog else None
        except dialogs.InputRequired:
            self._to_repeat[request.fingerprint] = call.id
            raise
        timeout = asyncio.timeout(call.max_wait_seconds if is_own else None)

        def stop_waiting_if_declined(task: asyncio.Task[bool]) -> None:
            if not task.cancelled() and not task.result():
                with suppress(RuntimeError):  # The wait has already ended.
                    timeout.reschedule(0)

        try:
            async with timeout:
                if answered:
                    answered.add_done_callback(stop_waiting_if_declined)
                yield
        except TimeoutError:
            if is_own:
                self._to_repeat[request.fingerprint] = call.id
            raise _still_pending(view, is_own) from None
        except asyncio.CancelledError:
            if is_own:
                await db(approvals.approvals_withdraw, self.id, call_id=call.id)
            raise
        finally:
            if answered and (await db(_view, call, approval_id)).status != Approval.Status.PENDING:
                request.connection.stop(approval_id)


def _view(call: Call, approval_id: str) -> shapes.ApprovalView:
    return approvals.approval_view(Approval.objects.get(id=approval_id), caller=call.caller)


def _still_pending(approval: shapes.ApprovalView, is_own: bool) -> Conflict:
    then = "repeat this call with the same arguments" if is_own else f"wait for {approval.asked_by}"
    return Conflict(
        f"Not done yet: it needs a person's consent. {approval.reason} They can answer at {approval.admin_url} "
        f"or with: {approval.command}\nThen {then}.",
        code="approval_pending",
        approval_id=approval.id,
    )
