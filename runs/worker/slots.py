"""What this process is working on, and whose work it starts next."""

import asyncio
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from django.utils.module_loading import import_string

from harness_site import logs
from harness_site.db import OUTAGE, db
from runs.models import Leased
from runs.worker import leases
from runs.worker.leases import Lease

logger = logging.getLogger(__name__)

Executor = Callable[[Any, Lease], Awaitable[None]]


def retry_log(what: str, error: BaseException) -> None:
    logger.error("%s failed, and will be tried again: %s", what, error, exc_info=not isinstance(error, OUTAGE))


@contextmanager
def failure_logged(what: str) -> Iterator[None]:
    """Log a failure in one iteration of a loop that must keep running."""
    try:
        yield
    except Exception as error:
        retry_log(what, error)


def next_caller(slots: int, busy: Counter[str], waiting: Sequence[str]) -> str | None:
    """The waiting caller who uses the fewest slots; in a tie, the one who has waited longest. None if all must wait.

    Runs can take hours and are never interrupted. So when every slot is in use, a caller who has less than an equal
    share gets an extra one. The others then start nothing until the total is below `slots` again.
    """
    if not waiting:
        return None
    caller = min(waiting, key=lambda name: busy[name])
    share = max(1, slots // len({*busy, *waiting}))
    return caller if busy.total() < slots or busy[caller] < share else None


class Slots:
    """This process's share of one kind of work."""

    def __init__(self, kind: type[Leased], spawn: Callable[..., asyncio.Task[None]]) -> None:
        self.kind = kind
        self.held: dict[str, Lease] = {}
        self.on_free: Callable[[], None] = lambda: None
        self._spawn = spawn

    def busy(self) -> Counter[str]:
        """The slots in use, by caller."""
        return Counter(lease.caller_name for lease in self.held.values() if not lease.waits)

    def start(self, work: Leased, executor: Executor | None = None) -> Lease:
        def free(_: object) -> None:
            del self.held[work.id]
            self.on_free()

        self.held[work.id] = lease = Lease(work, lambda: self.on_free())
        lease.task = self._spawn(_execute(executor or import_string(self.kind.EXECUTOR), work, lease), work.id)
        lease.task.add_done_callback(free)
        return lease

    async def renew(self, asked_at: float) -> None:
        """Renew the leases, and stop the work that another process has taken."""
        if (held := dict(self.held)) or leases.reserve_new_work:
            epochs = await db(leases.renew, self.kind, list(held))
            for work_id, lease in held.items():
                if epochs.get(work_id) == lease.epoch:
                    lease.renewed_at = asked_at
                else:
                    lease.abandon()


async def renew_all(all_slots: Iterable[Slots], asked_at: float) -> None:
    for slots in all_slots:
        with failure_logged("Renewing leases"):
            await slots.renew(asked_at)


async def _execute(executor: Executor, work: Leased, lease: Lease) -> None:
    logs.work_id.set(work.id)
    await executor(work, lease)
