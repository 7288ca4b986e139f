"""A command's time limit, which is paused while the command waits for a person."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_LOOK_SECONDS = 0.5


class Clock:
    def __init__(self) -> None:
        self._stops = 0
        self._stopped_at = self._stopped_seconds = 0.0

    @contextmanager
    def stopped(self) -> Iterator[None]:
        if not self._stops:
            self._stopped_at = time.monotonic()
        self._stops += 1
        try:
            yield
        finally:
            self._stops -= 1
            if not self._stops:
                self._stopped_seconds += time.monotonic() - self._stopped_at

    async def wait(self, event: asyncio.Event, seconds: float | None) -> bool:
        """Whether the event was set within `seconds`, as this clock counts them."""
        if seconds is None:
            return await event.wait()
        deadline = self._now() + seconds
        while not event.is_set() and (left := deadline - self._now()) > 0:
            with suppress(TimeoutError):
                async with asyncio.timeout(max(left, _LOOK_SECONDS) if self._stops else left):
                    await event.wait()
        return event.is_set()

    def _now(self) -> float:
        return (self._stopped_at if self._stops else time.monotonic()) - self._stopped_seconds
