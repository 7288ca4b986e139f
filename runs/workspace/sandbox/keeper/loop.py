"""A keeper's event loop. Importing asyncio would make every fork slower, and every notification too."""

import heapq
import itertools
import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")
Callback = Callable[[], object]


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._watchers: dict[int, Callable[[int], object]] = {}
        self._timers: list[tuple[float, int, Callback]] = []
        self._order = itertools.count()
        self._ready: deque[Callback] = deque()
        self._wakeups, self._wake = os.pipe()
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        self.watch(self._wakeups, self._run_ready)

    def watch(self, descriptor: int, callback: Callable[[int], object], events: int = select.POLLIN) -> None:
        """The callback gets the events that `poll` reports, until `unwatch`."""
        self._watchers[descriptor] = callback
        self._poll.register(descriptor, events)

    def unwatch(self, descriptor: int) -> None:
        if self._watchers.pop(descriptor, None):
            self._poll.unregister(descriptor)

    def later(self, seconds: float, callback: Callback) -> None:
        heapq.heappush(self._timers, (time.monotonic() + seconds, next(self._order), callback))

    def on_signal(self, number: int, callback: Callback) -> None:
        signal.signal(number, lambda *_: self._ready.append(callback))

    def in_thread(self, work: Callable[[], T], then: Callable[[T | OSError], object]) -> None:
        """For work that may block. `then` is called in the loop, with the result or the error."""

        def run() -> None:
            outcome: T | OSError
            try:
                outcome = work()
            except OSError as error:
                outcome = error
            self._ready.append(lambda: then(outcome))
            with suppress(BlockingIOError):
                os.write(self._wake, b"\0")

        threading.Thread(target=run, daemon=True).start()

    def run_once(self) -> None:
        timers = self._timers
        for descriptor, events in self._poll.poll(max(timers[0][0] - time.monotonic(), 0) * 1000 if timers else None):
            if callback := self._watchers.get(descriptor):
                callback(events)
        if timers and timers[0][0] <= time.monotonic():
            heapq.heappop(timers)[2]()

    def _run_ready(self, _events: int) -> None:
        os.read(self._wakeups, 4096)
        while self._ready:
            self._ready.popleft()()
