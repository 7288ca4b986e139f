"""What a host's tool calls belong to: it turns their output into progress, and their need of consent into a dialog."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import msgspec

from harness_site.db import db
from harness_site.errors import HarnessError
from harness_site.text import json_text, new_id, shorten
from mcp_gateway.server import dialogs
from mcp_gateway.server.connection import Request, current_request
from runs import approvals, gate, registry, watch, wire
from runs.models import Approval
from runs.tool import Call, Session

OUTPUT_SECONDS = 0.25


class LocalRuns:
    def __init__(self, call: Call) -> None:
        self.call = call

    async def wait(self, run_id: str, seconds: float, seen: str) -> wire.RunStatus:
        return await watch.run_wait(caller=self.call.caller, run_id=run_id, seconds=seconds, seen=seen)

    async def answer(self, run_id: str, answers: dict[str, str]) -> None:
        await gate.call(self.call, registry.get("submit_user_input"), {"run_id": run_id, "input": json_text(answers)})

    async def decide(self, approval_id: str, allow: bool) -> None:
        if allow:
            await db(approvals.approval_approve, caller=self.call.caller, approval_id=approval_id)
        else:
            await db(approvals.approval_deny, caller=self.call.caller, approval_id=approval_id)


class HostSession(Session):
    def __init__(self) -> None:
        super().__init__()
        self._put_off: dict[bytes, str] = {}
        """The ids of calls that returned before their approval was answered, by what they asked."""
        self.exits.push_async_callback(db, approvals.approvals_withdraw, self.id)

    def call_id(self, request: Request) -> str:
        """A call that was put off gets its id back, and so finds its approval. Once: an approval has one use."""
        return (self._put_off and self._put_off.pop(_asked(request), "")) or new_id("call")

    def output(self, call: Call, text: str) -> None:
        request = current_request.get(None)
        if request and text.strip() and time.monotonic() - request.output_at > OUTPUT_SECONDS:
            request.output_at = time.monotonic()
            request.progress(shorten(text.strip().rpartition("\n")[2], 200))

    @asynccontextmanager
    async def awaiting_approval(self, call: Call, approval_id: str) -> AsyncIterator[None]:
        request = current_request.get()
        approval = await db(Approval.objects.get, id=approval_id)
        if approval.status != Approval.Status.PENDING:
            yield
            return
        view = approvals.approval_view(approval, caller=call.caller)
        request.progress(f"Waiting for approval: {view.admin_url}")
        try:
            async with asyncio.timeout(call.max_wait_seconds) as patience:
                if dialog := dialogs.approval_dialog(view, request.client, stateless=request.stateless):
                    answered = await dialogs.show(request, dialog, LocalRuns(call))

                    def give_up_if_declined(_: object) -> None:
                        if not answered.cancelled() and not answered.result():
                            patience.reschedule(0)

                    answered.add_done_callback(give_up_if_declined)
                try:
                    yield
                finally:
                    if dialog:
                        answered.remove_done_callback(give_up_if_declined)
        except (TimeoutError, dialogs.InputRequired, asyncio.CancelledError) as stop:
            self._put_off[_asked(request)] = call.id
            if isinstance(stop, TimeoutError):
                raise _still_pending(view) from None
            raise
        finally:
            if call.id not in self._put_off.values():
                request.connection.stop(approval_id)


def _asked(request: Request) -> bytes:
    return msgspec.json.encode([request.params.get("name"), request.params.get("arguments")], order="sorted")


def _still_pending(approval: wire.ApprovalView) -> HarnessError:
    return HarnessError(
        f"Not done yet: it needs a person's consent. {approval.reason} They can answer at {approval.admin_url} "
        f"or with: {approval.command}\nThen repeat this call with the same arguments.",
        code="approval_pending",
        approval_id=approval.id,
    )
