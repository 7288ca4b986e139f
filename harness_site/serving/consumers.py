"""The base of every route that is served on the event loop, round Django's middleware."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import msgspec
from channels.generic.http import AsyncHttpConsumer

from harness_site.auth.caller import Caller
from harness_site.auth.keys import callers
from harness_site.config import config
from harness_site.db import explained
from harness_site.errors import Busy, Forbidden, HarnessError, Unavailable, internal_error
from harness_site.serving import guard
from harness_site.serving.admission import ANONYMOUS_BYTES, body_too_large, sender_check
from harness_site.serving.health import storage_problem

logger = logging.getLogger(__name__)

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
Headers = Iterable[tuple[bytes, bytes]]

PING = b": ping\n\n"
# Most requests end sooner than this, and so never pay for a task that watches for the client leaving.
WATCH_AFTER_SECONDS = 0.05

_streams: set["LeanConsumer"] = set()


class LeanConsumer(AsyncHttpConsumer):  # type: ignore[misc]
    """Checks Host, Origin and the body's size, then calls `handle(body)`, which is cancelled if the client leaves.

    The stock consumer cannot see a disconnect while `handle` runs, and its dispatch costs a quarter of the throughput.
    """

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        self.scope = scope
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.send = send
        self.has_answered = False
        self._watcher: asyncio.Task[None] | None = None
        try:
            if reason := guard.refusal(self.headers.get(b"host", b""), self.headers.get(b"origin")):
                raise Forbidden(reason, code="foreign_origin")
            if (body := await self._read(receive)) is not None:
                await self._handle_until_disconnect(body, receive)
        except HarnessError as error:
            await self._fail(error)
        except Exception as error:
            if not (outage := explained(error)):
                logger.exception("%s %s failed", scope["method"], scope["path"])
            await self._fail(outage or internal_error())

    async def _read(self, receive: Receive) -> bytes | None:
        parts, size = [], 0
        while max(size, int(self.headers.get(b"content-length", 0))) <= config.max_body_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            parts.append(message.get("body", b""))
            if size <= ANONYMOUS_BYTES < size + len(parts[-1]):
                await sender_check(self.headers)
            size += len(parts[-1])
            if not message.get("more_body") and size <= config.max_body_bytes:
                return b"".join(parts)
        raise body_too_large()

    async def _handle_until_disconnect(self, body: bytes, receive: Receive) -> None:
        task = asyncio.current_task()
        assert task

        async def watch() -> None:
            await receive()
            task.cancel()

        def start_watching() -> None:
            self._watcher = asyncio.create_task(watch())
            self.is_slow()

        timer = task.get_loop().call_later(WATCH_AFTER_SECONDS, start_watching)
        try:
            await self.handle(body)
        except asyncio.CancelledError:
            if not (self._watcher and self._watcher.done()):
                raise
        finally:
            timer.cancel()
            if self._watcher:
                self._watcher.cancel()

    def is_slow(self) -> None:
        """Called if `handle` has not ended at once: the place to set up what only a long request needs."""

    async def _fail(self, error: HarnessError) -> None:
        if self.has_answered:
            await self.send_body(b"")
        else:
            await self.send_error(error)

    async def send_error(self, error: HarnessError) -> None:
        headers = [(name.encode(), value.encode()) for name, value in error.headers.items()]
        await self.send_json(error.as_json(), error.status, headers)

    async def authenticate(self) -> Caller:
        return await callers.aget(self.headers.get(b"authorization", b"").decode("latin-1"))

    async def send_whole(self, status: int, body: bytes, headers: Headers = ()) -> None:
        self.has_answered = True
        await self.send(
            {
                "type": "http.response.start",
                "status": status,
                "headers": [*headers, (b"content-length", b"%d" % len(body))],
            }
        )
        await self.send({"type": "http.response.body", "body": body})

    async def send_json(self, value: Any, status: int = 200, headers: Headers = ()) -> None:
        await self.send_whole(status, msgspec.json.encode(value), [(b"content-type", b"application/json"), *headers])

    @contextmanager
    def counted_as_stream(self) -> Iterator[None]:
        if len(_streams) >= config.max_open_streams:
            raise Busy(f"{config.max_open_streams} streams are open (HARNESS_MAX_OPEN_STREAMS). Try again later.")
        _streams.add(self)
        try:
            yield
        finally:
            _streams.discard(self)

    async def start_events(self, headers: Headers = (), first: bytes = PING) -> None:
        """Begin an SSE answer. Headers leave only with the first bytes of the body, so some are sent at once."""
        self.has_answered = True
        sse = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]
        await self.send_headers(headers=[*sse, *headers])
        await self.send_body(first, more_body=True)


def open_streams() -> int:
    return len(_streams)


class HealthConsumer(LeanConsumer):
    async def handle(self, body: bytes) -> None:
        if problem := await storage_problem():
            raise Unavailable(problem, code="storage_unavailable")
        await self.send_json({"status": "ok"})
