"""Hot reads, kept in memory for a moment."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

from cachetools import TTLCache

from harness_site import bus
from harness_site.db import db

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

# The bound on staleness if a wake-up is lost.
MEMO_SECONDS = 3


class Memo(Generic[K, V]):
    """Remembers what an ORM function returned, until `topic` is published. `None` is never remembered."""

    def __init__(self, load: Callable[[K], V], *, topic: str, keep: Callable[[V], bool] = lambda _: True) -> None:
        self._load = load
        self._keep = keep
        self._lock = threading.Lock()
        self.forget()
        bus.on(topic, self.forget)

    def forget(self) -> None:
        # A new cache, so that a load that began before the change stores its answer in the old one.
        self._cache: TTLCache[K, V] = TTLCache(1024, MEMO_SECONDS)

    def _peek(self, key: K) -> V | None:
        with self._lock:
            return self._cache.get(key)

    def get(self, key: K) -> V:
        cache = self._cache
        if (known := self._peek(key)) is not None:
            return known
        if self._keep(value := self._load(key)):
            with self._lock:
                cache[key] = value
        return value

    async def aget(self, key: K) -> V:
        value = self._peek(key)
        return await db(self.get, key) if value is None else value
