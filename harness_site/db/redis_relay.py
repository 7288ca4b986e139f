"""Send wake-ups between machines, through channels-redis.

Redis stores nothing and may drop anything. So each process numbers what it sends, and sends at least once a second:
a gap or a silence tells the others that they may have missed a wake-up.
"""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager, suppress

from asgiref.sync import async_to_sync
from channels_redis.pubsub import RedisPubSubChannelLayer
from django.db import connection
from redis import RedisError

from harness_site.config import config

logger = logging.getLogger(__name__)

GROUP = "wakeups"
HEARTBEAT_SECONDS = 1
SILENCE_SECONDS = 2


@asynccontextmanager
async def _connected() -> AsyncIterator[RedisPubSubChannelLayer]:
    # Redis's channels ignore its database number.
    layer = RedisPubSubChannelLayer(hosts=[config.redis_url], prefix=f"harness:{connection.settings_dict['NAME']}:")
    try:
        yield layer
    finally:
        with suppress(RedisError, OSError):
            await layer.flush()


@asynccontextmanager
async def _redis_call() -> AsyncIterator[None]:
    """redis-py uses `asyncio.wait_for`, which in Python 3.11 drops a cancellation that comes just as it ends."""
    task = asyncio.current_task()
    assert task
    cancellations = task.cancelling()
    async with asyncio.timeout(SILENCE_SECONDS):
        yield
    if task.cancelling() > cancellations:
        raise asyncio.CancelledError


class RedisRelay:
    def __init__(self, origin: str, *, wake: Callable[[tuple[str, ...]], None], recheck: Callable[[], None]) -> None:
        self._origin, self._wake, self._recheck = origin, wake, recheck
        self._loop: asyncio.AbstractEventLoop | None = None
        self._numbers = itertools.count()
        self._outbox: set[str] = set()
        self._senders: dict[str, tuple[int, float]] = {}
        """Each process's latest number, and when it came."""
        self.is_down = False

    @property
    def is_watching(self) -> bool:
        return self._loop is not None

    def send(self, topics: Iterable[str]) -> None:
        """Call it from any thread except the event loop's. It never raises, since the change is already committed."""
        if loop := self._loop:
            loop.call_soon_threadsafe(self._enqueue, topics)
        else:
            async_to_sync(self._send_once)(topics)

    async def watch(self) -> None:
        self._has_queued, self._loop = asyncio.Event(), asyncio.get_running_loop()
        try:
            while True:
                try:
                    async with _connected() as layer, asyncio.TaskGroup() as tasks:
                        tasks.create_task(self._receive(layer))
                        tasks.create_task(self._keep_sending(layer))
                except* (RedisError, OSError) as errors:
                    self._report(errors.exceptions[0])
                self._outbox.clear()
                next(self._numbers)
                self._recheck()
                await asyncio.sleep(HEARTBEAT_SECONDS)
        finally:
            self._loop = None
            if self._outbox:
                await self._send_once(self._outbox)

    def _enqueue(self, topics: Iterable[str]) -> None:
        self._outbox.update(topics)
        self._has_queued.set()

    async def _send(self, layer: RedisPubSubChannelLayer, topics: Iterable[str]) -> None:
        async with _redis_call():
            await layer.group_send(GROUP, {"from": self._origin, "number": next(self._numbers), "topics": list(topics)})

    async def _send_once(self, topics: Iterable[str]) -> None:
        try:
            async with _connected() as layer:
                await self._send(layer, topics)
        except (RedisError, OSError) as error:
            self._report(error)

    async def _keep_sending(self, layer: RedisPubSubChannelLayer) -> None:
        while True:
            self._has_queued.clear()
            topics, self._outbox = self._outbox, set()
            try:
                await self._send(layer, topics)
            except asyncio.CancelledError:
                self._outbox |= topics  # `watch` sends them as it ends.
                raise
            silent = [origin for origin, (_, at) in self._senders.items() if time.monotonic() - at > SILENCE_SECONDS]
            for origin in silent:
                del self._senders[origin]  # That process may have died between a commit and its wake-up.
                self._recheck()
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._has_queued.wait()

    async def _receive(self, layer: RedisPubSubChannelLayer) -> None:
        async with _redis_call():
            await layer.group_add(GROUP, channel := await layer.new_channel())
        while True:
            # This process's own messages come back, so silence means that the subscription is gone.
            async with asyncio.timeout(2 * SILENCE_SECONDS):
                message = await layer.receive(channel)
            origin, number = message["from"], message["number"]
            if origin not in self._senders or self._senders[origin][0] != number - 1:
                self._recheck()
            self._senders[origin], self.is_down = (number, time.monotonic()), False
            if origin != self._origin:
                self._wake(tuple(message["topics"]))

    def _report(self, error: BaseException) -> None:
        if not self.is_down:
            logger.warning("Cannot reach Redis (REDIS_URL), so changes are noticed later until it is back: %r", error)
        self.is_down = True
