"""Without Procrastinate: claim due work from its table, renew the leases, and run the periodic tasks."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection

from django.db.models import Count, Min, Q
from django.utils.module_loading import import_string

from harness_site.config import config
from harness_site.db import bus, db, now, transaction
from runs.models import Leased
from runs.worker import leases
from runs.worker.slots import Slots, failure_logged, next_caller, renew_all

SECONDS = {"second": 1, "hour": 3600}
RETRY_SECONDS = 5


def _claim(kind: type[Leased], busy: Counter[str], held: Collection[str]) -> tuple[list[Leased], bool]:
    """Claim the work that may start now, and return whether more is waiting."""
    is_due = Q(due_at__lte=now())
    if leases.reserve_new_work:
        is_due = Q(owner=bus.PROCESS_ID, due_at__isnull=False) & (is_due | Q(epoch=0))
    due = kind._default_manager.filter(is_due)
    by_caller = due.values_list("caller_name").annotate(Count("due_at"), since=Min("due_at")).order_by("since")
    waiting = {caller: count for caller, count, _ in by_caller}
    chosen = Counter[str]()
    while (
        caller := next_caller(kind.slots(), busy + chosen, [n for n in waiting if waiting[n] > chosen[n]])
    ) is not None:
        chosen[caller] += 1
    claimed = []
    if chosen:
        with transaction():
            until = leases.held_until()
            for caller, count in chosen.items():
                # After system sleep, the work that this process holds is overdue too.
                rows = leases.unlocked(due.filter(caller_name=caller).exclude(id__in=held)).order_by("due_at")
                claimed += [leases.take(work, until=until) for work in rows[:count]]
    return claimed, sum(waiting.values()) > len(claimed)


async def claim_forever(slots: Slots) -> None:
    if not leases.reserve_new_work:
        with failure_logged("Taking over from a cluster"):
            await db(leases.requeue, slots.kind, Q(due_at=leases.NEVER))
    with bus.listen(leases.topic(slots.kind)) as listener:
        is_more_waiting = True
        slots.on_free = lambda: listener.wake() if is_more_waiting else None
        while True:
            with failure_logged("Taking work"):
                is_more_waiting = True  # A slot can become free during the query.
                claimed, is_more_waiting = await db(_claim, slots.kind, slots.busy(), list(slots.held))
                for work in claimed:
                    slots.start(work)
            await listener.wait(min(1, config.lease_seconds / 4))


async def renew_forever(all_slots: Collection[Slots]) -> None:
    while True:
        await asyncio.sleep(config.lease_seconds / 4)
        await renew_all(all_slots, time.monotonic())


async def repeat_forever(path: str, interval: str) -> None:
    task = import_string(path)
    while True:
        seconds = RETRY_SECONDS
        with failure_logged(task.__name__):
            await task()
            seconds = SECONDS[interval]
        await asyncio.sleep(seconds)
