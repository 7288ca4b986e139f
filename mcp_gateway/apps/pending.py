"""The calls that a server is working on, and which of them a request from that server belongs to."""

import asyncio
import contextvars
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from harness_site.auth.caller import Caller
from harness_site.text import Json, clean, shorten
from mcp_gateway.apps.app import Roots
from mcp_gateway.apps.asking import person_ask
from runs.toolkit.tool import Call

MAX_CALL_SECONDS = 86_400
MAX_OPEN_QUESTIONS = 16
UNTHROTTLED_REPORTS = 100
REPORT_PAUSE_SECONDS = 0.1

_current: contextvars.ContextVar["PendingCall | None"] = contextvars.ContextVar("pending_call", default=None)
"""Over streamable HTTP, the SDK handles a server's request in the context of the call on whose stream it came."""


class UnknownCall(Exception):
    """Its text is sent to the server."""


class PendingCall:
    def __init__(self, call: Call, server: str, name: str, seconds: float, roots: Roots = ()) -> None:
        self.call, self.server, self.name, self.seconds, self.roots = call, server, name, seconds, roots
        self.caller = call.caller.untraced()
        self.ended: asyncio.Future[None]
        self.was_abandoned = False
        """It timed out or was cancelled, so the server may still be working on it."""
        self._context = contextvars.copy_context()
        self._latest_deadline = time.monotonic() + MAX_CALL_SECONDS
        self._timeout: asyncio.Timeout
        self._questions: set[asyncio.Task[Json]] = set()
        self._reports, self._reported_at = 0, 0.0

    @asynccontextmanager
    async def timed(self) -> AsyncIterator[None]:
        self.ended = asyncio.get_running_loop().create_future()
        token = _current.set(self)
        try:
            async with asyncio.timeout(self.seconds) as self._timeout:
                yield
        except (TimeoutError, asyncio.CancelledError):
            self.was_abandoned = True
            raise
        finally:
            _current.reset(token)
            self.ended.set_result(None)
            for question in self._questions:
                if not question.cancelling():
                    question.cancel()
            if self._questions:
                await asyncio.wait(self._questions)

    def _restart_timeout(self) -> None:
        """The timeout is paused while a person is being asked."""
        if not (self.ended.done() or self._timeout.expired()):
            seconds = min(self.seconds, self._latest_deadline - time.monotonic())
            self._timeout.reschedule(None if self._questions else asyncio.get_running_loop().time() + seconds)

    def progressed(self, done: float, total: float | None, message: str) -> None:
        self._restart_timeout()
        if self._reports < UNTHROTTLED_REPORTS or time.monotonic() - self._reported_at > REPORT_PAUSE_SECONDS:
            self._reports, self._reported_at = self._reports + 1, time.monotonic()
            self._context.run(self.call.session.progressed, self.call, shorten(clean(message), 1000), done, total)

    async def ask(self, form: Json) -> Json:
        if self.ended.done() or len(self._questions) >= MAX_OPEN_QUESTIONS:
            return {"action": "cancel"}
        question = asyncio.create_task(person_ask(self.call, self.server, form), context=self._context.copy())
        self._questions.add(question)
        question.add_done_callback(self._answered)
        self._restart_timeout()
        try:
            await asyncio.wait([question])
            return {"action": "cancel"} if question.cancelled() else question.result()
        finally:
            if not question.cancelling():
                question.cancel()

    def _answered(self, question: asyncio.Task[Json]) -> None:
        self._questions.discard(question)
        self._latest_deadline = time.monotonic() + MAX_CALL_SECONDS
        self._restart_timeout()


class PendingCalls:
    """One connection's calls. Before 2026-07-28, a request over stdio does not say which call it belongs to."""

    def __init__(self) -> None:
        self.by_token: dict[int, PendingCall] = {}
        self.serial_tools: set[str] = set()
        """Tools whose calls asked at the same time, and so now run one at a time."""
        self._abandoned: dict[Caller, float] = {}
        """Until when the server may still ask about a call that this caller abandoned."""
        self._unmatched: list[set[PendingCall]] = []

    def remove(self, token: int) -> None:
        if (pending := self.by_token.pop(token, None)) and pending.was_abandoned:
            self._abandoned = self._still_abandoned() | {pending.caller: time.monotonic() + pending.seconds}

    def _still_abandoned(self) -> dict[Caller, float]:
        return {caller: until for caller, until in self._abandoned.items() if until > time.monotonic()}

    async def asking_call(self) -> PendingCall:
        """The call that is asking. It cannot end before its answer, so among several, wait until only one is left."""
        if known := _current.get():
            return known
        candidates = set(self.by_token.values())
        if len(self._unmatched) >= MAX_OPEN_QUESTIONS:
            raise UnknownCall("Too many questions are open.")
        self._unmatched.append(candidates)
        try:
            while len(candidates) > 1:
                if sum(others <= candidates for others in self._unmatched) >= len(candidates):
                    self.serial_tools |= {pending.name for pending in candidates}
                    raise UnknownCall(
                        "Several calls asked at once, so it is unknown which one sent this question. Call again."
                    )
                await asyncio.wait([pending.ended for pending in candidates], return_when=asyncio.FIRST_COMPLETED)
                candidates -= {pending for pending in candidates if pending.ended.done()}
        finally:
            self._unmatched = [others for others in self._unmatched if others is not candidates]
        if not candidates:
            raise UnknownCall("No call is in progress, so there is nobody to ask.")
        (only,) = candidates
        # An abandoned call is removed only once its open questions have been closed.
        closing = {pending.caller for pending in self.by_token.values() if pending.was_abandoned}
        if (self._still_abandoned().keys() | closing) - {only.caller}:
            raise UnknownCall("This question may belong to a call that another caller abandoned. Call again later.")
        return only
