"""An app in another process: its one connection, made on first use and made again when it is lost."""

import asyncio
import functools
import importlib
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING, Any, TypeVar

from harness_site.errors import HarnessError
from harness_site.text import shorten
from mcp_gateway.apps.app import IS_HARNESS, App, AppError, Failure, Status
from mcp_gateway.models import ListedTool
from runs.toolkit.truncate import decode
from runs.worker import supervisor

if TYPE_CHECKING:
    from mcp_gateway.apps.link import Link

T = TypeVar("T")
Ready = asyncio.Future["Link | HarnessError"]
"""How an attempt to connect turns out."""

MAX_START_SECONDS = 30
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

    def __init__(self, bundle_id: str, name: str) -> None:
        super().__init__(bundle_id, name)
        self.failures = 0
        """Failed starts and lost connections since it last answered a call."""
        self.failed_at = 0.0
        self.started_at = 0.0
        self._link: Link | None = None
        self._ready: Ready | None = None
        self._keepers: set[asyncio.Task[None]] = set()
        self._stderr = b""
        self._why_ended = ""

    def transport(self) -> AbstractAsyncContextManager[Any]:
        raise NotImplementedError

    async def listed(self, tools: list[ListedTool]) -> None:
        """It has answered with its tools."""
        raise NotImplementedError

    def advice(self, failure: Failure) -> str:
        """What the user can do about it."""
        raise NotImplementedError

    def secrets(self) -> Iterable[str]:
        raise NotImplementedError

    def check(self) -> None:
        """Raise if no connection may be begun now."""
        raise NotImplementedError

    async def failed(self, failure: Failure, error: AppError) -> None:
        self.status, self.error = Status.DOWN, error.message

    @property
    def is_connected(self) -> bool:
        return self._link is not None

    @property
    def stderr_tail(self) -> str:
        return self._redacted(decode(self._stderr))[-MAX_STDERR_BYTES:].strip()

    def log(self, data: bytes) -> None:
        # More than is shown, so that no cut leaves half a secret in sight.
        self._stderr = (self._stderr + data)[-4 * MAX_STDERR_BYTES :]

    def ended(self, reason: str) -> None:
        """Its process has ended."""
        self._why_ended = reason
        if self._link:
            self._retire(self._link)

    def start(self) -> Ready:
        """Begin to connect, unless that is done or under way."""
        if self._link and self._link.is_retired:
            self._retire(self._link)
        if not self._ready:
            self.check()
            self._ready, self.started_at = asyncio.get_running_loop().create_future(), time.monotonic()
            self._keepers.add(keeper := supervisor.spawn(self._keep(self._ready), f"the link to {self.bundle_id}"))
            keeper.add_done_callback(functools.partial(self._keeper_ended, self._ready))
        return self._ready

    async def start_briefly(self, seconds: float) -> None:
        """Wait for the connection until `seconds` after it was begun. It goes on being made after that."""
        with suppress(HarnessError):
            if not (ready := self.start()).done() and (left := self.started_at + seconds - time.monotonic()) > 0:
                await asyncio.wait([ready], timeout=left)

    async def connect(self) -> "Link":
        outcome = await asyncio.shield(self.start())
        if isinstance(outcome, HarnessError):
            raise type(outcome)(outcome.message, code=outcome.code, **outcome.details)
        return outcome

    def retire(self) -> None:
        """Close, once the calls under way have ended."""
        if self._link:
            self._retire(self._link)
        else:
            self.close()

    def close(self) -> None:
        self._link = self._ready = None
        for keeper in self._keepers:
            if not keeper.cancelling():
                keeper.cancel()

    async def closed(self) -> None:
        self.close()
        if self._keepers:
            await asyncio.wait(self._keepers)

    async def use(self, request: Callable[["Link"], Awaitable[T]], *, may_repeat: bool = True) -> T:
        """Make a request, which bounds its own time. It is sent again only if it certainly did not arrive."""
        link, began = await self.connect(), time.monotonic()
        link.calls += 1
        try:
            answer = await request(link)
        except Exception as error:
            from mcp_gateway.apps.link import failure_of

            failure = failure_of(error)
        else:
            self.failures = 0
            return answer
        finally:
            link.calls -= 1
            if link.is_retired:
                link.woken.set()
        if failure.undelivered and may_repeat:
            self._retire(link)
            return await self.use(request, may_repeat=False)
        worded = self._worded(failure, began, may_have_acted=not failure.undelivered)
        worded.blocks = failure.blocks
        if failure.code in ("app_unreachable", "unauthorized") and link is self._link:
            self._retire(link)
            await self.failed(failure, worded)
        raise worded

    async def ask(self, request: Callable[["Link"], Awaitable[T]]) -> T:
        """`use`, within the app's timeout."""
        return await self.use(lambda link: asyncio.wait_for(request(link), self.timeout_seconds))

    def _retire(self, link: "Link") -> None:
        if link is self._link:
            self._link = self._ready = None
        link.retire()

    async def _keep(self, ready: Ready) -> None:
        """The one task that owns a connection, from its start to its end."""
        await sdk_loaded()
        from mcp_gateway.apps.link import failure_of, linked

        began, link = time.monotonic(), None
        self._stderr, self._why_ended = b"", ""
        try:
            async with (
                asyncio.timeout(min(self.timeout_seconds, MAX_START_SECONDS)) as deadline,
                linked(self.transport()) as link,
            ):
                if link.may_be_ourselves:
                    raise Failure("is_harness", IS_HARNESS)
                tools = await link.list_tools()
                deadline.reschedule(None)
                await self.listed(tools)
                self._link, self.status, self.error = link, Status.RUNNING, ""
                ready.set_result(link)
                await self._follow(link)
                if self._why_ended:
                    raise Failure("app_unreachable")
        except Exception as error:
            failure = failure_of(error)
            worded = self._worded(failure, began)
            self.failures, self.failed_at = self.failures + 1, time.monotonic()
            if link:
                self._retire(link)
            if self._ready in (ready, None):
                await self.failed(failure, worded)
            self._give_up(ready, worded)

    def _keeper_ended(self, ready: Ready, keeper: asyncio.Task[None]) -> None:
        self._keepers.discard(keeper)
        self._give_up(ready, self.error_of("app_unreachable", "was stopped while it started. Try again."))

    def _give_up(self, ready: Ready, error: HarnessError) -> None:
        if self._ready is ready:
            self._link = self._ready = None
        if not ready.done():
            ready.set_result(error)

    async def _follow(self, link: "Link") -> None:
        while not (link.is_retired and not link.calls):
            await link.woken.wait()
            link.woken.clear()
            if link.tools_changed and not link.is_retired:
                link.tools_changed = False
                with suppress(Exception):  # The old list stands, and the next call finds out what is wrong.
                    await self.listed(await asyncio.wait_for(link.list_tools(), MAX_START_SECONDS))
                await asyncio.sleep(RELIST_PAUSE_SECONDS)

    def _redacted(self, text: str) -> str:
        for secret in sorted(self.secrets(), key=len, reverse=True):
            if len(secret) >= MIN_SECRET_CHARACTERS:
                text = text.replace(secret, "[hidden]")
        return text

    def error_of(self, code: str, predicate: str, **details: Any) -> AppError:
        return AppError(f"{self.bundle_id} {predicate}".strip(), code=code, bundleId=self.bundle_id, **details)

    def _worded(self, failure: Failure, began: float, *, may_have_acted: bool = False) -> AppError:
        code, advice = failure.code, self.advice(failure)
        reason = shorten(self._redacted(failure.reason), MAX_REASON_CHARACTERS)
        if code == "server_error":
            return self.error_of(code, f"reported an error: {reason}", status=failure.status, body=reason)
        if code == "invalid_response":
            return self.error_of(code, f"sent an answer that Harness cannot read: {reason}.", reason=reason)
        if code == "unauthorized":
            return self.error_of(code, f"did not let Harness in: {reason}. {advice}")
        if code not in ("timeout", "app_unreachable"):
            return self.error_of(code, reason)
        details: dict[str, Any] = {"outcomeUnknown": True} if may_have_acted else {}
        if may_have_acted:
            advice = "The outcome is unknown: the call may have taken effect, so check before you repeat it."
        if tail := self.stderr_tail[-500:]:
            advice += f"\nIts last output: {tail}"
        if code == "timeout":
            seconds = time.monotonic() - began
            return self.error_of(
                code, f"did not answer in {seconds:.0f} s. {advice}", elapsedMs=round(seconds * 1000), **details
            )
        return self.error_of(code, f"cannot be reached: {self._why_ended or reason}. {advice}", **details)
