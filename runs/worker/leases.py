"""Take, keep and give up work. Runs, jobs and deliveries share this; the database settles every race."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from typing import Any

from django.db import connection
from django.db.models import F, Q

from harness_site.config import config
from harness_site.db import bus, now, query, transaction
from harness_site.errors import Conflict
from runs.models import Leased

reserve_new_work = False
"""Set in a process that executes only what it starts."""

UNKNOWN_OUTCOME = (
    "Harness stopped while this call ran, so its outcome is unknown: it may have had all, some or none of its effect. "
    "Check before you repeat it."
)
"""The next owner's error for an unrepeatable call that had begun."""


class LeaseLost(Conflict):
    code = "lease_lost"


def topic(kind: type[Leased]) -> str:
    return f"due:{kind._meta.label}"


def _held_until() -> datetime:
    return now() + timedelta(seconds=config.lease_seconds)


def offer(work: Leased) -> None:
    """Make new work due. Call it before `save`, in the same transaction."""
    work.owner, work.due_at = (bus.PROCESS_ID, _held_until()) if reserve_new_work else ("", now())
    announce(type(work))


def hold_back(work: Leased) -> None:
    """The same for work that something else will make due, which must not cost this process its reservation."""
    work.owner, work.due_at = bus.PROCESS_ID if reserve_new_work else "", None


def announce(kind: type[Leased], count: int = 1) -> None:
    """Say that so much has become due, in the transaction that makes it so."""
    bus.publish(topic(kind))
    if config.is_scaled_out:
        from runs.worker.tickets import tickets_issue

        tickets_issue(kind, count)


@transaction()
def hold(work: Leased) -> None:
    """Save new work as this process's own, since it has already begun here."""
    work.owner, work.epoch, work.due_at = bus.PROCESS_ID, 1, _held_until()
    work.save(force_insert=True)


def claim(kind: type[Leased], *, limit: int, held: Collection[str]) -> list[Leased]:
    """Take up to `limit` of what is due, oldest first."""
    due = Q(due_at__lte=now())
    if reserve_new_work:
        due = Q(owner=bus.PROCESS_ID, due_at__isnull=False) & (due | Q(epoch=0))
    oldest = kind._default_manager.filter(due).order_by("due_at")[: limit + len(held)]
    # After a laptop's sleep, what this process holds is overdue too.
    candidates = [work for work in oldest if work.id not in held][:limit]
    if not candidates:
        return []
    with transaction():
        return [work for work in candidates if _take(work)]


def _take(work: Leased) -> bool:
    # The owner may have renewed, or written more, since the row was read.
    unchanged = type(work)._default_manager.filter(id=work.id, epoch=work.epoch, due_at=work.due_at)
    work.owner_died = work.owner not in ("", bus.PROCESS_ID)
    work.owner, work.epoch, work.due_at = bus.PROCESS_ID, work.epoch + 1, _held_until()
    if not unchanged.update(owner=work.owner, epoch=work.epoch, due_at=work.due_at):
        return False
    if work.epoch > 1:
        work.refresh_from_db()
    return True


@transaction()
def renew(kind: type[Leased], held: Collection[str]) -> set[str]:
    """Put off the expiry of what this process holds or has reserved. Returns the ids that it still owns."""
    owned = kind._default_manager.filter(Q(id__in=held) | Q(epoch=0), owner=bus.PROCESS_ID)
    owned.filter(due_at__isnull=False).update(due_at=_held_until())
    return set(owned.filter(id__in=held).values_list("id", flat=True))


@transaction()
def release(kind: type[Leased]) -> None:
    """Let the next process take this one's work at once."""
    owned = kind._default_manager.filter(owner=bus.PROCESS_ID, due_at__isnull=False)
    if count := owned.update(owner="", epoch=F("epoch") + 1, due_at=now()):
        announce(kind, count)


@functools.cache
def _update_statement(kind: type[Leased], names: tuple[str, ...]) -> str:
    columns = ", ".join(f'"{name}" = %s' for name in names)
    return f"UPDATE {kind._meta.db_table} SET {columns} WHERE id = %s AND epoch = %s RETURNING 1"


class Lease:
    """This process's hold on one piece of work."""

    def __init__(self, work: Leased, on_idle: Callable[[], None]) -> None:
        self.kind, self.id, self.epoch = type(work), work.id, work.epoch
        self.task: asyncio.Task[None]
        self.waits = 0
        self.renewed_at = time.monotonic()
        self._on_idle = on_idle

    def write(self, **changes: Any) -> None:
        """Change the work's row, or raise `LeaseLost`. Begin each transaction that writes for the work with this.

        To try again later, write a later `due_at` and `owner=""`.
        """
        changes = changes or {"epoch": self.epoch}
        field: Any = self.kind._meta.get_field
        values = [field(name).get_db_prep_save(value, connection) for name, value in changes.items()]
        if not query(_update_statement(self.kind, tuple(changes)), *values, self.id, self.epoch):
            self.abandon()
            raise LeaseLost(f"{self.id} has been cancelled, or taken over by another process.")

    def is_sure(self) -> bool:
        """Whether no other process can take the work within the next half of a lease."""
        return self.epoch > 0 and time.monotonic() - self.renewed_at < config.lease_seconds / 2

    async def before_effect(self, commit: Callable[[], Awaitable[object]]) -> None:
        """Commit that an unrepeatable call begins. This process may be frozen afterwards, so check the lease again."""
        await commit()
        if not self.is_sure():
            await commit()

    def abandon(self) -> None:
        """Stop working on it. If it is unfinished, it is taken up again from what was committed."""
        self.epoch = -1
        self.task.get_loop().call_soon_threadsafe(self.task.cancel)

    @contextmanager
    def idle(self) -> Iterator[None]:
        """Hold no slot while waiting for a person or for other work."""
        self.waits += 1
        self._on_idle()
        try:
            yield
        finally:
            self.waits -= 1
