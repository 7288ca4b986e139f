"""A short-lived cache for frequent reads."""

import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from harness_site.db import bus, db

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

# How old a value can get if a wake-up is lost.
MEMO_SECONDS = 3
MAX_ENTRIES = 1024


class Memo(Generic[K, V]):
    """Caches an ORM function's results until `topic` is published. `None` is never cached."""

    def __init__(self, load: Callable[[K], V], *, topic: str, keep: Callable[[V], bool] = lambda _: True) -> None:
        self._load = load
        self._keep = keep
        self.forget()
        bus.on(topic, self.forget)

    def forget(self) -> None:
        # A new dict, so that a load that began before the change stores its stale result in the old dict.
        self._known: dict[K, V] = {}
        self._forget_at = time.monotonic() + MEMO_SECONDS

    def _peek(self, key: K) -> V | None:
        if time.monotonic() > self._forget_at or len(self._known) > MAX_ENTRIES:
            self.forget()
        return self._known.get(key)

    def get(self, key: K) -> V:
        if (value := self._peek(key)) is not None:
            return value
        known = self._known
        if self._keep(loaded := self._load(key)):
            known[key] = loaded
        return loaded

    async def aget(self, key: K) -> V:
        value = self._peek(key)
        return await db(self.get, key) if value is None else value
