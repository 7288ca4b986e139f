"""Wake the tasks that wait for a change. A wake-up only says to read the database again.

with bus.listen(topic) as listener:      # Listen before reading, so that no change is missed.
    while not await db(is_done):
        await listener.wait(seconds_left)

No waiter polls. When a process may have missed a wake-up, it wakes every waiter that has a timeout.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from django.db import DatabaseError
from django.db.transaction import on_commit
from django.utils import timezone

from harness_site import home
from harness_site.config import config
from harness_site.db import IS_SQLITE, OUTAGE, db, insert_rows, query, transaction
from harness_site.models import Wakeup
from harness_site.text import new_id

if TYPE_CHECKING:
    from harness_site.db.redis_relay import RedisRelay

logger = logging.getLogger(__name__)

PROCESS_ID = new_id("proc")
WATCH_SECONDS = 0.05
WATCH_BESIDE_REDIS_SECONDS = 1
KEPT_WAKEUPS = 10_000
DELETE_EVERY = 500
MAX_AWAITED_IDS = 200
RECHECK_TOPIC = "recheck"

_listeners: dict[str, set["Listener"]] = {}
_last_stored_at = 0.0
_callbacks: dict[str, list[Callable[[], None]]] = {}


class Listener:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self._payloads: deque[Any] = deque(maxlen=64)
        self._has_timeout = self._may_have_missed = False

    def wake(self, payload: Any = None) -> None:
        self._payloads.append(payload)
        self._woken.set()

    def recheck(self) -> None:
        self._may_have_missed = True  # Kept: the waiter may have read the database and not yet begun to wait.
        if self._has_timeout:
            self.wake()

    async def wait(self, seconds: float | None = None) -> list[Any]:
        """The latest payloads since the last call, or `[]` once `seconds` have passed.

        A wake-up from another process has the payload `None`. If `seconds` is given (it may be infinite), this also
        returns when a wake-up may have been lost.
        """
        if seconds is not None and not self._has_timeout and self._may_have_missed:
            self.wake()
        self._has_timeout = seconds is not None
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

    async def wait_until(self, moment: datetime) -> None:
        """Wait for a wake-up or until `moment`. A minute at a time, since the loop's clock stops in system sleep."""
        while (left := (moment - timezone.now()).total_seconds()) > 0 and not await self.wait(min(left, 60)):
            pass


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
    # A lost message is detected only if its sender keeps sending, so a short command also stores its wake-up.
    if not (config.is_scaled_out and _redis().is_watching):
        _store(*topics)
    on_commit(partial(_wake, topics, payload))


def wait_for_daemon_to_read() -> None:
    """Wait until the daemon has read this command's wake-ups, so that the user's next call gets no cached value."""
    if _last_stored_at and home.daemon_running():
        time.sleep(max(0, _last_stored_at + 2 * WATCH_SECONDS - time.monotonic()))


def _store(*topics: str) -> None:
    global _last_stored_at
    _last_stored_at = time.monotonic()
    insert_rows(Wakeup, ("origin", "topics"), [(PROCESS_ID, "\n".join(topics))])


def _wake(topics: tuple[str, ...], payload: Any = None) -> None:
    for topic in topics:
        for callback in _callbacks.get(topic, ()):
            callback()
        for listener in (*_listeners.get(topic, ()), *_listeners.get(topic.partition(":")[0] + ":*", ())):
            listener.loop.call_soon_threadsafe(listener.wake, payload)


def _recheck_all() -> None:
    """Make waiters read the database again, because a wake-up may have been lost."""
    for listener in set().union(*_listeners.values()):
        listener.loop.call_soon_threadsafe(listener.recheck)


on(RECHECK_TOPIC, _recheck_all)


@cache
def _redis() -> "RedisRelay":
    from harness_site.db.redis_relay import RedisRelay

    return RedisRelay(PROCESS_ID, wake=_wake, recheck=_recheck_all)


class _RowReader:
    """Wakes this process's listeners for the rows that other processes have stored."""

    def __init__(self, after: int) -> None:
        self._last = after
        self._wait_seconds = 0 if IS_SQLITE else config.lease_seconds
        maybe_uncommitted = range(0) if IS_SQLITE else range(1, after)[-MAX_AWAITED_IDS // 4 :]
        self._awaited = dict.fromkeys(maybe_uncommitted, time.monotonic() + self._wait_seconds)
        """Skipped ids, and until when to look for each. On PostgreSQL a lower id can be committed later."""

    def read(self) -> None:
        late = f" OR id IN ({', '.join(map(str, self._awaited))})" if self._awaited else ""
        statement = f"SELECT id, origin, topics FROM {Wakeup._meta.db_table} WHERE id > %s{late} ORDER BY id"
        before, moment = self._last, time.monotonic()
        for row_id, origin, topics in query(statement, before):
            self._awaited.pop(row_id, None)
            skipped = range(self._last + 1, row_id)[-MAX_AWAITED_IDS - 1 :]
            self._awaited |= dict.fromkeys(skipped, moment + self._wait_seconds)
            self._last = max(self._last, row_id)
            if origin != PROCESS_ID:
                _wake(tuple(topics.split("\n")))
        # An expired id was rolled back, or this process was paused for so long that the row has been deleted.
        unexpired = [item for item in self._awaited.items() if item[1] > moment][-MAX_AWAITED_IDS:]
        if len(unexpired) < len(self._awaited):
            self._awaited = dict(unexpired)
            _recheck_all()
        if self._last // DELETE_EVERY > before // DELETE_EVERY:
            with transaction():
                Wakeup.objects.filter(id__lt=self._last - KEPT_WAKEUPS).delete()


def latest() -> int:
    return Wakeup.objects.order_by("-id").values_list("id", flat=True).first() or 0


async def watch(after: int) -> None:
    """Deliver other processes' wake-ups. This runs once in each process that has waiters."""
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_watch_rows(after))
        if config.is_scaled_out:
            tasks.create_task(_redis().watch())


async def _watch_rows(after: int) -> None:
    rows = _RowReader(after)
    while True:
        await asyncio.sleep(WATCH_BESIDE_REDIS_SECONDS if config.is_scaled_out else WATCH_SECONDS)
        try:
            if config.is_scaled_out and _redis().is_down:  # Other processes may still reach Redis, and see no failure.
                await db(transaction()(_store), RECHECK_TOPIC)
            await db(rows.read)
        except (DatabaseError, *OUTAGE) as error:
            logger.warning("Cannot read wake-ups: %s", error)
            await asyncio.sleep(1)
