"""Claim due work for this process, and renew its leases."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from django.utils.module_loading import import_string

from harness_site import logs
from harness_site.config import config
from harness_site.db import OUTAGE, bus, db
from runs.models import Leased
from runs.worker import leases
from runs.worker.leases import Lease

logger = logging.getLogger(__name__)

Executor = Callable[[Any, Lease], Awaitable[None]]

TICK_SECONDS = 1


def setback_log(what: str, error: BaseException) -> None:
    logger.error("%s failed, and will be tried again: %s", what, error, exc_info=not isinstance(error, OUTAGE))


class Crew:
    """This process's share of one kind of work."""

    def __init__(self, kind: type[Leased], spawn: Callable[..., asyncio.Task[None]]) -> None:
        self.kind = kind
        self._spawn = spawn
        self.held: dict[str, Lease] = {}
        self._slot_freed = asyncio.Event()

    async def keep(self) -> None:
        """Renew the leases, for ever."""
        while True:
            await asyncio.sleep(config.lease_seconds / 4)
            if (held := dict(self.held)) or leases.reserve_new_work:
                asked_at = time.monotonic()
                try:
                    kept = await db(leases.renew, self.kind, list(held))
                except Exception as error:
                    setback_log("Keeping leases", error)
                    continue
                for work_id, lease in held.items():
                    if work_id in kept:
                        lease.renewed_at = asked_at
                    else:
                        lease.abandon()

    async def seek(self) -> None:
        """Take whatever is due, for ever."""
        with bus.listen(leases.topic(self.kind)) as listener:
            while True:
                free = await self.room()
                try:
                    if await self.take(partial(leases.claim, limit=free)) == free:
                        continue
                except Exception as error:
                    setback_log("Taking work", error)
                await listener.wait(min(TICK_SECONDS, config.lease_seconds / 4))

    async def room(self) -> int:
        """The number of free slots, once there is one."""
        while (free := self.kind.slots() - sum(not lease.waits for lease in self.held.values())) <= 0:
            self._slot_freed.clear()
            await self._slot_freed.wait()
        return free

    async def take(self, claim: Callable[..., list[Leased]]) -> int:
        claimed = await db(claim, self.kind, held=set(self.held))
        for work in claimed:
            self.start(work, import_string(self.kind.EXECUTOR))
        return len(claimed)

    def start(self, work: Leased, executor: Executor) -> Lease:
        self.held[work.id] = lease = Lease(work, self._slot_freed.set)
        lease.task = self._spawn(self._execute(executor, work, lease), work.id)
        return lease

    async def _execute(self, executor: Executor, work: Leased, lease: Lease) -> None:
        logs.work_id.set(work.id)
        try:
            await executor(work, lease)
        finally:
            del self.held[work.id]
            self._slot_freed.set()
