"""Offer, take and give up work. Runs, jobs and deliveries share this; the database settles every race.

Work that Procrastinate has handed out has a lease with no end, which only stops a former owner from writing. Other
leases end unless they are renewed: all those on one machine, and those of work that stays in the process that began it.
"""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

from django.db import connection
from django.db.models import Q, QuerySet

from harness_site.auth.caller import Caller
from harness_site.config import config
from harness_site.db import bus, now, query, transaction
from harness_site.db.durability import commits_sync
from harness_site.errors import Busy, Conflict
from runs.models import Leased, Run
from runs.worker import folders

reserve_new_work = False
"""Set in a process that executes only what it starts."""
leave_marks_to_servers = False
"""Set in `harness worker`, which may have another folder at the same path."""

NEVER = datetime(3000, 1, 1, tzinfo=UTC)
UNMARKED_TOPIC = "unmarked"
UNKNOWN_OUTCOME = (
    "Harness stopped while this call ran, so its outcome is unknown: it may have had all, some or none of its effect. "
    "Check before you repeat it."
)
"""The error that the next owner reports for an unrepeatable call that had started."""


class LeaseLost(Conflict):
    code = "lease_lost"


def topic(kind: type[Leased]) -> str:
    return f"due:{kind._meta.label}"


def caller_name(caller: Caller) -> str:
    """The key or admin user. Work started by their runs and schedules counts as theirs too."""
    return f"{caller.tenant}/{caller.key}/{caller.user_id or ''}"


def limit_check(kind: type[Leased], caller: Caller) -> None:
    """Refuse a caller with too much unfinished work. Concurrent requests can exceed the limit slightly."""
    unfinished = kind._default_manager.filter(caller_name=caller_name(caller), due_at__isnull=False)
    if (count := unfinished.count()) >= config.max_queued_runs:
        raise _too_many(f"{count} unfinished {kind._meta.verbose_name_plural}")


def run_limit_check(caller: Caller) -> None:
    """Like `limit_check`, for runs. Running runs are limited by the slots instead."""
    by_status = (
        f"SELECT status, COUNT(*) FROM {Run._meta.db_table} WHERE caller_name = %s AND ended_at IS NULL GROUP BY 1"
    )
    counts = dict(query(by_status, caller_name(caller)))
    if (queued := counts.get(Run.Status.QUEUED, 0)) >= config.max_queued_runs:
        raise _too_many(f"{queued} queued runs")
    if (waiting := sum(counts.get(status, 0) for status in Run.WAITING)) > config.max_queued_runs:
        raise _too_many(f"{waiting} runs that wait for a person")


def _too_many(what: str) -> Busy:
    return Busy(f"You have {what} (HARNESS_MAX_QUEUED_RUNS). Try again when some have ended.")


def held_until() -> datetime:
    return now() + timedelta(seconds=config.lease_seconds)


def unlocked(rows: QuerySet[Leased]) -> QuerySet[Leased]:
    """Locks the rows as they are read, and skips those that are locked: waiting while holding one could deadlock."""
    return rows.select_for_update(no_key=True, skip_locked=True)


def offer(work: Leased) -> None:
    """Make new work due. Call it before `save`, in the same transaction."""
    defer(work)
    work.due_at = held_until() if reserve_new_work else now()
    _announce(work, is_reserved=reserve_new_work)


def defer(work: Leased) -> None:
    """Like `offer`, for work that waits for `make_due`."""
    work.owner, work.due_at = bus.PROCESS_ID if reserve_new_work else "", None
    # A subagent starts where its parent's folder has been checked.
    _describe(work, can_mark=not leave_marks_to_servers or (isinstance(work, Run) and bool(work.parent_id)))


@transaction()
def hold(work: Leased) -> None:
    """Save new work as this process's own, since it has already begun here."""
    work.owner, work.epoch, work.due_at = bus.PROCESS_ID, 1, held_until()
    _describe(work, can_mark=True)
    work.save(force_insert=True)


def _describe(work: Any, *, can_mark: bool) -> None:
    work.caller_name = caller_name(work.caller)
    work.folder_mark = folders.mark_of(work.folder) if can_mark or not work.folder else None


def make_due(kind: type[Leased], **which: Any) -> bool:
    """For work that was held back. False if no row matches. Call it in a transaction."""
    if not (work := _lease_rows(kind).select_for_update(no_key=True).filter(**which).first()):
        return False
    work.due_at = now()
    _announce(work, is_reserved=bool(work.owner))
    work.save(update_fields=["due_at", "queue_entry"])
    return True


def _announce(work: Leased, *, is_reserved: bool = False) -> None:
    work.queue_entry = None
    if is_reserved or not config.is_scaled_out:
        bus.publish(topic(type(work)))
    elif work.folder_mark is None:
        bus.publish(UNMARKED_TOPIC)
    else:
        from runs.worker.queue import entry_add

        work.queue_entry = entry_add(work)


def _lease_rows(kind: type[Leased]) -> QuerySet[Leased]:
    return kind._default_manager.only(*(field.name for field in Leased._meta.fields))


@transaction()
def marks_add(kind: type[Leased]) -> None:
    """Mark the folders of what workers have started, and queue that work."""
    for work in unlocked(kind._default_manager.filter(due_at__isnull=False, folder_mark=None))[:100]:
        work.folder_mark = folders.mark_of(work.folder)
        _announce(work)
        work.save(update_fields=["folder_mark", "queue_entry"])


def take(work: Leased, *, until: datetime, queue_entry: int | None = None) -> Leased:
    """Become the owner of a row that this transaction has locked."""
    work.owner_died = work.owner not in ("", bus.PROCESS_ID)
    work.owner, work.epoch, work.due_at, work.queue_entry = bus.PROCESS_ID, work.epoch + 1, until, queue_entry
    _update(
        type(work), work.id, work.epoch - 1, owner=work.owner, epoch=work.epoch, due_at=until, queue_entry=queue_entry
    )
    return work


def renew(kind: type[Leased], held: Collection[str]) -> dict[str, int]:
    """Extend the leases of what this process holds or has reserved. Returns the epoch of each that it still holds."""
    owned = kind._default_manager.filter(Q(id__in=held) | Q(epoch=0, due_at__isnull=False), owner=bus.PROCESS_ID)
    ending = owned.filter(due_at__isnull=False, queue_entry=None)
    if ids := set(ending.values_list("id", flat=True)):
        with transaction():
            free = set(unlocked(ending).values_list("id", flat=True))
            ending.filter(id__in=free).update(due_at=held_until())
        for work_id in ids - free:
            transaction()(ending.filter(id=work_id).update)(due_at=held_until())
    return dict(owned.filter(id__in=held).values_list("id", "epoch"))


def requeue(kind: type[Leased], which: Q, *, delay_seconds: float = 0) -> None:
    """Take unfinished work from its owner, who can then write nothing more, and let any process have it."""
    rows = _lease_rows(kind).filter(which, due_at__isnull=False)
    for work_id in list(rows.order_by("due_at").values_list("id", flat=True)):
        with transaction():
            if not (work := rows.select_for_update(no_key=True).filter(id=work_id).first()):
                continue
            if work.owner:  # Otherwise keep its due time, which may be that of a retry.
                work.due_at, work.epoch = now() + timedelta(seconds=delay_seconds), work.epoch + 1
            if work.owner == bus.PROCESS_ID:  # Another owner's name is kept, so the next owner knows that it died.
                work.owner = ""
            _announce(work)
            work.save(update_fields=["owner", "epoch", "due_at", "queue_entry"])


def _update(kind: type[Leased], work_id: str, at_epoch: int, /, **changes: Any) -> bool:
    field: Any = kind._meta.get_field
    values = [field(name).get_db_prep_save(value, connection) for name, value in changes.items()]
    return bool(query(_update_statement(kind, tuple(changes)), *values, work_id, at_epoch))


@functools.cache
def _update_statement(kind: type[Leased], names: tuple[str, ...]) -> str:
    columns = ", ".join(f'"{name}" = %s' for name in names)
    return f"UPDATE {kind._meta.db_table} SET {columns} WHERE id = %s AND epoch = %s RETURNING 1"


class Lease:
    """This process's hold on one piece of work."""

    def __init__(self, work: Leased, on_idle: Callable[[], None]) -> None:
        self.kind, self.id, self.epoch = type(work), work.id, work.epoch
        self.caller_name = work.caller_name
        self.task: asyncio.Task[None]
        self.waits = 0
        self.renewed_at = time.monotonic()
        self._on_idle = on_idle

    def write(self, **changes: Any) -> None:
        """Change the work's row, or raise `LeaseLost`. Begin each transaction that writes for the work with this.

        To try again later, write a later `due_at` and `owner=""`.
        """
        if not _update(self.kind, self.id, self.epoch, **changes or {"epoch": self.epoch}):
            self.abandon()
            raise LeaseLost(f"{self.id} has been cancelled, or taken over by another process.")

    def is_safely_held(self) -> bool:
        """Whether the lease is safe from other processes for at least half a lease period."""
        return self.epoch > 0 and time.monotonic() - self.renewed_at < config.lease_seconds / 2

    async def before_effect(self, commit: Callable[[], Awaitable[object]]) -> None:
        """Commit that an unrepeatable call begins. This process may be frozen afterwards, so check the lease again."""
        await commit()
        await commits_sync()
        if not self.is_safely_held():
            await commit()

    def abandon(self) -> None:
        """Stop working on it. If it is unfinished, it is resumed from what was committed."""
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
