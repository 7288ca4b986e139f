"""Wake whoever waits for a change. The database is the truth; a wake-up is only a hint to look.

with bus.listen(topic) as listener:      # Listen first, then look, so that no change falls between.
    while not await db(is_done):
        await listener.wait()
"""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from django.db import DatabaseError
from django.db.transaction import on_commit

from harness_site.config import config
from harness_site.db import db, insert_rows, query, transaction
from harness_site.models import Wakeup
from harness_site.text import new_id

if TYPE_CHECKING:
    from harness_site.redis_relay import RedisRelay

logger = logging.getLogger(__name__)

PROCESS_ID = new_id("proc")
WATCH_SECONDS = 0.05
KEPT_WAKEUPS = 10_000

_listeners: dict[str, set["Listener"]] = {}
_callbacks: dict[str, list[Callable[[], None]]] = {}


class Listener:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._payloads: deque[Any] = deque(maxlen=64)
        self.looks_again = False

    def wake(self, payload: Any = None) -> None:
        self._payloads.append(payload)
        self._woken.set()

    async def wait(self, seconds: float | None = None) -> list[Any]:
        """The latest payloads since the last call, or `[]` once `seconds` have passed.

        A wake-up from another process has the payload `None`. Whoever gives `seconds` may also be woken for nothing.
        """
        self.looks_again = seconds is not None
        if not self._woken.is_set():
            timer = self.loop.call_later(seconds, self._woken.set) if seconds is not None else None
            try:
                await self._woken.wait()
            finally:
                if timer:
                    timer.cancel()
        self._woken.clear()
        payloads = list(self._payloads)
        self._payloads.clear()
        return payloads


@contextmanager
def listen(*topics: str) -> Iterator[Listener]:
    """`kind:*` stands for every topic that starts with `kind:`."""
    listener = Listener()
    for topic in topics:
        _listeners.setdefault(topic, set()).add(listener)
    try:
        yield listener
    finally:
        for topic in set(topics):
            _listeners[topic].discard(listener)
            if not _listeners[topic]:
                del _listeners[topic]


def on(topic: str, callback: Callable[[], None]) -> None:
    """Call back, on any thread, each time that the topic is published."""
    _callbacks.setdefault(topic, []).append(callback)


def publish(*topics: str, payload: Any = None) -> None:
    """Wake the topics' listeners in every process, once the current transaction has committed. ORM code."""
    if config.is_scaled_out:
        on_commit(partial(_redis().send, topics))
    else:
        insert_rows(Wakeup, ("origin", "topics"), [(PROCESS_ID, "\n".join(topics))])
    on_commit(partial(_wake, topics, payload))


def _wake(topics: tuple[str, ...], payload: Any = None) -> None:
    for topic in topics:
        for callback in _callbacks.get(topic, ()):
            callback()
        for listener in (*_listeners.get(topic, ()), *_listeners.get(topic.partition(":")[0] + ":*", ())):
            listener.loop.call_soon_threadsafe(listener.wake, payload)


def _wake_in_doubt() -> None:
    """A wake-up may have been lost."""
    for listener in set().union(*_listeners.values()):
        if listener.looks_again:
            listener.wake()


@cache
def _redis() -> "RedisRelay":
    from harness_site.redis_relay import RedisRelay

    return RedisRelay(PROCESS_ID, wake=_wake, doubt=_wake_in_doubt)


def _relay(after: int) -> int:
    rows = query(f"SELECT id, origin, topics FROM {Wakeup._meta.db_table} WHERE id > %s ORDER BY id", after)
    for _, origin, topics in rows:
        if origin != PROCESS_ID:
            _wake(tuple(topics.split("\n")))
    last: int = rows[-1][0] if rows else after
    if last // KEPT_WAKEUPS > after // KEPT_WAKEUPS:
        with transaction():
            Wakeup.objects.filter(id__lt=last - KEPT_WAKEUPS).delete()
    return last


def latest() -> int:
    return Wakeup.objects.order_by("-id").values_list("id", flat=True).first() or 0


async def watch(after: int) -> None:
    """Pass on other processes' wake-ups. One of these runs in each process that waits for anything."""
    if config.is_scaled_out:
        await _redis().watch()
    while True:
        await asyncio.sleep(WATCH_SECONDS)
        try:
            after = await db(_relay, after)
        except DatabaseError as error:
            logger.warning("Cannot read wake-ups: %s", error)
            await asyncio.sleep(1)
