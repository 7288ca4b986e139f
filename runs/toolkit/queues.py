"""Bounds on work that waits, so that one kind of slow work cannot block the others."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

from harness_site.errors import Busy

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

MAX_UNFINISHED = 1000


class Limit:
    """`with limit:` counts a piece of work, or raises `Busy` if there are too many."""

    def __init__(self, name: str, most: int = MAX_UNFINISHED) -> None:
        self._name, self._most, self._count = name, most, 0

    def __enter__(self) -> None:
        if self._count >= self._most:
            raise Busy(f"{self._most} calls to {self._name} are unfinished. Try again when some have ended.")
        self._count += 1

    def __exit__(self, *_: object) -> None:
        self._count -= 1


class OwnThreads:
    """For blocking work that would otherwise fill the default pool, which every file tool needs."""

    def __init__(self, name: str, count: int = 1) -> None:
        self._limit, self._threads = Limit(name), ThreadPoolExecutor(count, thread_name_prefix=name)

    async def run(self, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
        with self._limit:
            return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)


def in_daemon_thread(function: Callable[[], T], name: str) -> Future[T]:
    """For a call that may hang. The process does not wait for this thread when it exits, as it would for a pool's."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()  # So that a cancelled waiter does not cancel it for the others.

    def call() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call, name=name, daemon=True).start()
    return future
