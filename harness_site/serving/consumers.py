"""The base of every route. It runs on the event loop, before Django's middleware."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, MutableMapping
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cached_property
from typing import Any

import msgspec
from channels.generic.http import AsyncHttpConsumer

from harness_site.auth.caller import Caller
from harness_site.auth.keys import KEYS_TOPIC, callers
from harness_site.config import config
from harness_site.db import OUTAGE, bus, outage_error
from harness_site.errors import Forbidden, HarnessError, Unauthorized, Unavailable, internal_error
from harness_site.serving import admission, guard
from harness_site.serving.health import storage_problem

logger = logging.getLogger(__name__)

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = Iterable[tuple[bytes, bytes]]

PING = b": ping\n\n"
PART_BYTES = 256 * 1024
# Most requests end before the next check, and so need no tasks that watch the client and its key.
WATCH_AFTER_SECONDS = 0.05

_unwatched: set["RequestConsumer"] = set()
_timer: asyncio.TimerHandle | None = None
"""One timer for all requests. A timer for each would add about 5% to the cost of a short request."""


def _watch_unfinished() -> None:
    global _timer
    _timer = None
    while _unwatched:
        _unwatched.pop().start_watching()


class RequestConsumer(AsyncHttpConsumer):  # type: ignore[misc]
    """Checks Host, Origin and the body's size, then calls `handle(body)`.

    `handle` is cancelled if the client leaves, or if the key that `authenticate` accepted is revoked. The stock
    consumer cannot see a disconnect while `handle` runs, and its dispatch costs a quarter of the throughput.
    """

    has_answered = _has_key = _is_interrupted = False
    _revoked: Unauthorized | None = None
    _watchers: tuple[asyncio.Task[None], ...] = ()

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.send = send
        try:
            if reason := guard.refusal(self.headers.get(b"host", b""), self.headers.get(b"origin")):
                raise Forbidden(reason, code="foreign_origin")
            with ExitStack() as limits:
                if (body := await self._read(receive, limits)) is not None:
                    await self._handle_watched(body, receive)
        except HarnessError as error:
            await self._fail(error)
        except Exception as error:
            if not (outage := outage_error(error)):
                logger.exception("%s %s failed", scope["method"], scope["path"])
            await self._fail(outage or internal_error())

    async def _read(self, receive: Receive, limits: ExitStack) -> bytes | None:
        parts, size, declared = [], 0, int(self.headers.get(b"content-length", 0))
        while max(size, declared) <= config.max_body_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            parts.append(message.get("body", b""))
            if size <= admission.ANONYMOUS_BYTES < size + len(parts[-1]):
                sender = await admission.uploader(self.headers)
                limits.enter_context(admission.upload_bytes.held_by(sender, declared or config.max_body_bytes))
            size += len(parts[-1])
            if not message.get("more_body") and size <= config.max_body_bytes:
                return b"".join(parts)
        raise admission.body_too_large()

    async def _handle_watched(self, body: bytes, receive: Receive) -> None:
        global _timer
        task = asyncio.current_task()
        assert task
        self._task, self._receive = task, receive
        _unwatched.add(self)
        _timer = _timer or task.get_loop().call_later(WATCH_AFTER_SECONDS, _watch_unfinished)
        try:
            await self.handle(body)
        except asyncio.CancelledError:
            if not self._is_interrupted:
                raise
            if self._revoked:
                raise self._revoked from None
        finally:
            _unwatched.discard(self)
            for watcher in self._watchers:
                watcher.cancel()

    def start_watching(self) -> None:
        self._watchers = asyncio.create_task(self._watch_client()), asyncio.create_task(self._watch_key())
        self.on_slow()

    async def _watch_client(self) -> None:
        await self._receive()
        self._is_interrupted = True
        self._task.cancel()

    async def _watch_key(self) -> None:
        with bus.listen(KEYS_TOPIC) as listener:
            try:
                while True:
                    with suppress(*OUTAGE):
                        await self._check_key_again()
                    await listener.wait()
            except Unauthorized as error:
                self._is_interrupted, self._revoked = True, error
                self.on_revoked()
                self._task.cancel()

    async def _check_key_again(self) -> None:
        if self._has_key and self._watchers:
            await self.authenticate()

    def on_slow(self) -> None:
        """Called if `handle` has not finished immediately. Set up here what only a long request needs."""

    def on_revoked(self) -> None:
        """Called before `handle` is cancelled because its key was revoked."""

    async def _fail(self, error: HarnessError) -> None:
        self._has_key = False
        if self.has_answered:
            await self.send_body(b"")
        else:
            await self.send_error(error)

    async def send_error(self, error: HarnessError) -> None:
        headers = [(name.encode(), value.encode()) for name, value in error.headers.items()]
        await self.send_json(error.as_json(), error.status, headers)

    async def authenticate(self) -> Caller:
        caller = await callers.aget(self.headers.get(b"authorization", b"").decode("latin-1"))
        self._has_key = True
        return caller

    @cached_property
    def sender(self) -> str:
        """The sender whose limits this request counts against. Not verified, so that no database query is needed."""
        path: str = self.scope["path"]
        if not path.startswith("/admin/"):
            return self.headers.get(b"authorization", b"").decode("latin-1").strip().partition(" ")[2].strip()
        # Checking a password is slow and needs no session, so all sign-ins count as one sender's.
        return "sign-in" if path.startswith("/admin/login/") else admission.session_cookie(self.headers)

    async def send_whole(self, status: int, body: bytes, headers: Headers = ()) -> None:
        await self._check_key_again()  # The wake-up for a revoked key may have been lost.
        self.has_answered = True
        headers = [*headers, (b"content-length", b"%d" % len(body))]
        await self.send({"type": "http.response.start", "status": status, "headers": headers})
        # In parts, so that this waits for a client that reads slowly.
        for start in range(0, len(body) or 1, PART_BYTES):
            end = start + PART_BYTES
            await self.send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)})

    async def send_json(self, value: Any, status: int = 200, headers: Headers = ()) -> None:
        await self.send_whole(status, msgspec.json.encode(value), [(b"content-type", b"application/json"), *headers])

    def counted_as_stream(self) -> AbstractContextManager[None]:
        return admission.streams.held_by(self.sender)

    async def start_events(self, headers: Headers = (), first: bytes = PING) -> None:
        """Begin an SSE response. Headers are sent only with the first bytes of the body, so send some immediately."""
        await self._check_key_again()
        self.has_answered = True
        sse = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        await self.send_headers(headers=[*sse, *headers])
        await self.send_body(first, more_body=True)

    async def send_events(self, frames: bytes) -> None:
        await self._check_key_again()
        await self.send_body(frames, more_body=True)


class HealthConsumer(RequestConsumer):
    async def handle(self, body: bytes) -> None:
        if problem := await storage_problem():
            raise Unavailable(problem, code="storage_unavailable")
        await self.send_json({"status": "ok"})
