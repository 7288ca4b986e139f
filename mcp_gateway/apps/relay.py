"""An app in another process: its connections, opened on first use and reopened when they are lost."""

import asyncio
import functools
import importlib
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from harness_site.errors import HarnessError
from harness_site.text import json_text, shorten
from mcp_gateway.apps.app import IS_HARNESS, App, AppError, Failure, Roots, Status
from mcp_gateway.models import ListedTool
from runs.toolkit.queues import Limit
from runs.toolkit.truncate import decode
from runs.worker import supervisor

if TYPE_CHECKING:
    from mcp_gateway.apps.link import Link

T = TypeVar("T")
Ready = asyncio.Future["Link | HarnessError"]
"""The result of an attempt to connect."""

MAX_START_SECONDS = 30
MAX_LINKS = 8
"""The limit for a server that asks for roots, and so needs one link for each workspace."""
MAX_DESCRIPTION_CHARACTERS = 2000
MAX_STDERR_BYTES = 4000
MAX_REASON_CHARACTERS = 4000
MIN_SECRET_CHARACTERS = 6
RELIST_PAUSE_SECONDS = 0.2


@functools.cache
def _import_sdk() -> None:
    for name in ("jsonschema", "mcp_gateway.apps.link", "mcp_gateway.apps.oauth"):
        importlib.import_module(name)


async def sdk_loaded() -> None:
    """The import takes over a second, which must not stall the loop."""
    await asyncio.to_thread(_import_sdk)


class RelayedApp(App):
    timeout_seconds: float
    fixed_roots: Roots = ()
    """The roots for every caller, if the owner has named the server's folders."""

    def __init__(self, bundle_id: str, name: str) -> None:
        super().__init__(bundle_id, name)
        self.failures = 0
        """Failed starts and lost connections since it last answered a call."""
        self.failed_at = 0.0
        self.started_at = 0.0
        self._links: list[Link] = []
        """The one used last is at the end."""
        self.limit = Limit(bundle_id)
        self._asks_for_roots = False
        self._starting: Ready | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._stderr = b""
        self._why_ended = ""

    def transport(self, ended: Callable[[str], None]) -> AbstractAsyncContextManager[Any]:
        """`ended` is called with the reason if the server's process exits."""
        raise NotImplementedError

    async def on_tools_listed(self, tools: list[ListedTool]) -> None:
        """Called with each tool list that the server sends."""
        raise NotImplementedError

    def advice(self, failure: Failure) -> str:
        """What the user can do about it."""
        raise NotImplementedError

    def secrets(self) -> Iterable[str]:
        raise NotImplementedError

    def check_can_connect(self) -> None:
        """Raise if no connection may be started now."""
        raise NotImplementedError

    async def on_failure(self, failure: Failure, error: AppError) -> None:
        self.status, self.error = Status.DOWN, error.message

    @property
    def is_shared(self) -> bool:
        """A shared server's log may cover other tenants' calls, so it is quoted only in start-up errors."""
        raise NotImplementedError

    @property
    def is_connected(self) -> bool:
        return any(not link.is_retired for link in self._links)

    @property
    def stderr_tail(self) -> str:
        return self._redacted(decode(self._stderr))[-MAX_STDERR_BYTES:].strip()

    def log(self, data: bytes) -> None:
        # More than is shown, so that the cut cannot leave part of a secret unmasked.
        self._stderr = (self._stderr + data)[-4 * MAX_STDERR_BYTES :]

    def _link_for(self, roots: Roots) -> "Link | None":
        for link in self._links:
            self._asks_for_roots |= link.is_bound
        self._links = [link for link in self._links if not link.is_retired]
        return next((link for link in self._links if not link.is_bound or link.roots == roots), None)

    def _start(self, roots: Roots) -> Ready:
        """Start a connection, unless one is being made."""
        if not self._starting:
            self.check_can_connect()
            self._starting, self.started_at = asyncio.get_running_loop().create_future(), time.monotonic()
            task = supervisor.spawn(self._run_link(self._starting, roots), f"the link to {self.bundle_id}")
            self._tasks.add(task)
            task.add_done_callback(functools.partial(self._task_ended, self._starting))
        return self._starting

    async def connect_within(self, seconds: float) -> None:
        """Wait for a connection until `seconds` after the attempt began. The attempt continues after that."""
        if not self.is_connected:
            with suppress(HarnessError):
                ready = self._start(self.fixed_roots)
                if (left := self.started_at + seconds - time.monotonic()) > 0:
                    await asyncio.wait([ready], timeout=left)

    async def connect(self, roots: Roots | None = None) -> "Link":
        """With no `roots`, any link is accepted."""
        if roots is None:
            roots = self._links[-1].roots if self._links else self.fixed_roots
        while not (link := self._link_for(roots)):
            outcome = await asyncio.shield(self._start(roots))
            if isinstance(outcome, HarnessError):
                raise type(outcome)(outcome.message, code=outcome.code, **outcome.details)
            if outcome.roots == roots:
                return outcome
        if link is not self._links[-1]:
            self._links.append(self._links.pop(self._links.index(link)))
        return link

    def retire(self) -> None:
        """Close after the calls in progress have ended."""
        for link in self._links:
            link.retire()
        if not self._links:
            self.close()

    def close(self) -> None:
        self._links, self._starting, self._asks_for_roots = [], None, False
        for task in self._tasks:
            if not task.cancelling():
                task.cancel()

    async def close_and_wait(self) -> None:
        self.close()
        if self._tasks:
            await asyncio.wait(self._tasks)

    async def use(
        self, request: Callable[["Link"], Awaitable[T]], roots: Roots | None = None, *, may_repeat: bool = True
    ) -> T:
        """Make a request, which has its own timeout. It is sent again only if it certainly did not arrive."""
        link, began = await self.connect(roots), time.monotonic()
        link.calls += 1
        try:
            answer = await request(link)
        except Exception as error:
            from mcp_gateway.apps.failures import failure_of

            failure = failure_of(error)
        else:
            self.failures = 0
            return answer
        finally:
            link.calls -= 1
            if link.is_retired:
                link.changed.set()
        if failure.undelivered and may_repeat:
            link.retire()
            return await self.use(request, roots, may_repeat=False)
        app_error = self._error_for(failure, began, may_have_acted=not failure.undelivered)
        app_error.blocks = failure.blocks
        if failure.code in ("app_unreachable", "unauthorized") and not link.is_retired:
            link.retire()
            await self.on_failure(failure, app_error)
        raise app_error

    def relist(self) -> None:
        """Read the tool list again in the background, unless the server reports its changes."""
        if self._links and not self._links[-1].reports_changes:
            self._links[-1].relist()

    async def use_with_timeout(self, request: Callable[["Link"], Awaitable[T]]) -> T:
        """`use`, within the app's timeout."""
        return await self.use(lambda link: asyncio.wait_for(request(link), self.timeout_seconds))

    async def _run_link(self, ready: Ready, roots: Roots) -> None:
        """The one task that owns a connection, from its start to its end."""
        await sdk_loaded()
        from mcp_gateway.apps.failures import failure_of
        from mcp_gateway.apps.link import linked

        began, link, has_exited = time.monotonic(), None, False
        self._stderr, self._why_ended = b"", ""

        def ended(reason: str) -> None:
            nonlocal has_exited
            self._why_ended, has_exited = reason, True
            if link:
                link.retire()

        try:
            async with (
                asyncio.timeout(min(self.timeout_seconds, MAX_START_SECONDS)) as deadline,
                linked(self.transport(ended), roots, is_bound=self._asks_for_roots) as link,
            ):
                if link.may_be_this_harness:
                    raise Failure("is_harness", IS_HARNESS)
                tools = await link.list_tools()
                deadline.reschedule(None)
                await self.on_tools_listed(tools)
                self._links.append(link)
                for unused in self._links[:-MAX_LINKS]:
                    unused.retire()
                self.status, self.error = Status.RUNNING, ""
                self._set_outcome(ready, link)
                await self._keep_tools_current(link)
                if has_exited:
                    raise Failure("app_unreachable")
        except Exception as error:
            failure = failure_of(error)
            app_error = self._error_for(failure, began, is_starting=not ready.done())
            self.failures, self.failed_at = self.failures + 1, time.monotonic()
            if link:
                link.retire()
            if self._starting in (ready, None) and not self.is_connected:
                await self.on_failure(failure, app_error)
            self._set_outcome(ready, app_error)

    def _task_ended(self, ready: Ready, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._set_outcome(ready, self.error_of("app_unreachable", "was stopped while it started. Try again."))

    def _set_outcome(self, ready: Ready, outcome: "Link | HarnessError") -> None:
        if self._starting is ready:
            self._starting = None
        if not ready.done():
            ready.set_result(outcome)

    async def _keep_tools_current(self, link: "Link") -> None:
        while not (link.is_retired and not link.calls):
            await link.changed.wait()
            link.changed.clear()
            if link.tools_changed and not link.is_retired:
                link.tools_changed = False
                with suppress(Exception):  # Keep the old list. The next call reports what is wrong.
                    await self.on_tools_listed(await asyncio.wait_for(link.list_tools(), MAX_START_SECONDS))
                await asyncio.sleep(RELIST_PAUSE_SECONDS)

    def _redacted(self, text: str) -> str:
        for secret in sorted(self.secrets(), key=len, reverse=True):
            if len(secret) >= MIN_SECRET_CHARACTERS:
                text = text.replace(secret, "[hidden]")
        return text

    def error_of(self, code: str, problem: str, **details: Any) -> AppError:
        return AppError(f"{self.bundle_id} {problem}".strip(), code=code, bundleId=self.bundle_id, **details)

    def _error_for(
        self, failure: Failure, began: float, *, may_have_acted: bool = False, is_starting: bool = False
    ) -> AppError:
        code, advice = failure.code, self.advice(failure)
        whole = failure.reason if failure.data is None else f"{failure.reason}\n{json_text(failure.data)}".strip()
        reason = shorten(whole := self._redacted(whole), MAX_REASON_CHARACTERS)
        if code == "server_error":
            problem = f"reported an error: {reason or 'It gave no reason.'}"
            return self.error_of(code, problem, status=failure.status, body=whole)
        if code == "invalid_response":
            return self.error_of(code, f"sent an answer that Harness cannot read: {reason}.", reason=reason)
        if code == "unauthorized":
            return self.error_of(code, f"refused access: {reason}. {advice}")
        if code not in ("timeout", "app_unreachable"):
            return self.error_of(code, reason)
        details: dict[str, Any] = {"outcomeUnknown": True} if may_have_acted else {}
        if may_have_acted:
            advice = "The outcome is unknown: the call may have taken effect, so check before you repeat it."
        if (is_starting or not self.is_shared) and (tail := self.stderr_tail[-500:]):
            advice += f"\nIts last output: {tail}"
        if code == "timeout":
            seconds = time.monotonic() - began
            return self.error_of(
                code, f"did not answer in {seconds:.0f} s. {advice}", elapsedMs=round(seconds * 1000), **details
            )
        return self.error_of(code, f"cannot be reached: {self._why_ended or reason}. {advice}", **details)
