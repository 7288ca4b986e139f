"""Carry out leased work in this process, and keep up the duties that only one process of a home has."""

import asyncio
import contextvars
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db import DatabaseError
from django.utils.module_loading import import_string

from harness_site import bus, logs
from harness_site.config import config
from harness_site.db import db, main_loop
from runs import leases
from runs.leases import Lease, LeaseLost
from runs.models import Leased

logger = logging.getLogger(__name__)

Executor = Callable[[Any, Lease], Awaitable[None]]

TICK_SECONDS = 1
STOP_SECONDS = 6

exits = AsyncExitStack()
"""Closed when the process stops supervising. For what belongs to the process, such as an upstream server."""
_tasks: set[asyncio.Task[None]] = set()
_crews: dict[type[Leased], "_Crew"] = {}


def spawn(coroutine: Coroutine[Any, Any, None], name: str = "") -> asyncio.Task[None]:
    """Start a task that outlives the request that asked for it, and ends with the process."""

    def forget(task: asyncio.Task[None]) -> None:
        _tasks.discard(task)
        if not task.cancelled() and (error := task.exception()) and not isinstance(error, LeaseLost):
            logger.error("%s failed", task.get_name(), exc_info=error)

    task = asyncio.create_task(coroutine, name=name or repr(coroutine), context=contextvars.Context())
    _tasks.add(task)
    task.add_done_callback(forget)
    return task


class _Crew:
    """This process's share of one kind of work."""

    def __init__(self, kind: type[Leased]) -> None:
        self.kind = kind
        self.held: dict[str, Lease] = {}
        self._is_full = False

    async def work(self) -> None:
        renewed = time.monotonic()
        with bus.listen(leases.topic(self.kind)) as self._listener:
            while True:
                try:
                    if time.monotonic() - renewed >= config.lease_seconds / 4:
                        await self._renew()
                        renewed = time.monotonic()
                    await self._claim()
                except DatabaseError as error:
                    logger.warning("Cannot take or keep work: %s", error)
                await self._listener.wait(min(TICK_SECONDS, config.lease_seconds / 4))

    async def _renew(self) -> None:
        if (held := dict(self.held)) or leases.reserve_new_work:
            for lost in held.keys() - await db(leases.renew, self.kind, list(held)):
                held[lost].abandon()

    async def _claim(self) -> None:
        free = self.kind.slots() - sum(not lease.waits for lease in self.held.values())
        claimed = await db(leases.claim, self.kind, limit=free, held=set(self.held)) if free > 0 else []
        for work in claimed:
            self.start(work, import_string(self.kind.EXECUTOR))
        self._is_full = len(claimed) >= free
        if self._is_full and claimed:
            self._listener.wake()  # A slot may have come free meanwhile.

    def start(self, work: Leased, executor: Executor) -> Lease:
        self.held[work.id] = lease = Lease(work, self._slot_freed)
        lease.task = spawn(self._execute(executor, work, lease), work.id)
        return lease

    async def _execute(self, executor: Executor, work: Leased, lease: Lease) -> None:
        logs.work_id.set(work.id)
        try:
            await executor(work, lease)
        finally:
            del self.held[work.id]
            self._slot_freed()

    def _slot_freed(self) -> None:
        if self._is_full:
            self._listener.wake()


def take_on(work: Leased, executor: Executor) -> Lease:
    """Keep the lease of work that `leases.hold` has made this process's, until `executor` returns."""
    return _crews[type(work)].start(work, executor)


async def _keep_up(duty: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await duty()
        except Exception:
            logger.exception("%s failed, and will be tried again", duty.__name__)
            await asyncio.sleep(5 * TICK_SECONDS)
        await asyncio.sleep(TICK_SECONDS)


@asynccontextmanager
async def supervise(*, adopt: bool = False) -> AsyncIterator[None]:
    """Execute what this process starts. With `adopt`, also all other work, and `settings.HARNESS_DUTIES`."""
    leases.reserve_new_work = not adopt
    kinds = [model for model in apps.get_models() if issubclass(model, Leased)]
    with main_loop():
        spawn(bus.watch(after=await db(bus.latest)))
        for kind in kinds:
            _crews[kind] = _Crew(kind)
            spawn(_crews[kind].work())
        for duty in settings.HARNESS_DUTIES if adopt else ():
            spawn(_keep_up(import_string(duty)))
        try:
            yield
        finally:
            # Stopping is not cancelling: the work stays unfinished, and the next owner goes on with it.
            for task in _tasks:
                task.cancel()
            await asyncio.wait([*_tasks, asyncio.create_task(exits.aclose())], timeout=STOP_SECONDS)
            for kind in kinds:
                await db(leases.release, kind)
            leases.reserve_new_work = False
