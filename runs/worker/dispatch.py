"""Scaled out: which queues a worker fetches from, and how the work of a lost entry is recovered. ORM code."""

from collections.abc import Collection, Sequence
from datetime import timedelta
from threading import Lock

from cachetools import TTLCache, cached
from django.db.models import Q
from django.db.models.functions import Now

from harness_site.config import config
from harness_site.db import query, transaction
from runs.models import Leased
from runs.worker import folders, leases
from runs.worker.queue import queue_name

REFUSED_LEASES = 3
"""After work has been refused for this many leases, any worker takes it, and ends it with `folder_check`'s error."""

_is_here = cached(TTLCache(4096, ttl=1), lock=Lock())(folders.is_here)


def queues_waiting(kinds: Sequence[type[Leased]]) -> dict[type[Leased], dict[str, list[str]]]:
    """The queues with due work that this machine may take, by caller. The longest-waiting caller comes first."""
    each_kind = (
        f"SELECT {number}, caller_name, folder_mark, MIN(due_at) AS since, MIN(refused_at) < now() - %s "
        f"FROM {kind._meta.db_table} WHERE due_at <= now() AND queue_entry IS NOT NULL GROUP BY 2, 3"
        for number, kind in enumerate(kinds)
    )
    refusal_limits = [timedelta(seconds=REFUSED_LEASES * config.lease_seconds)] * len(kinds)
    found: dict[type[Leased], dict[str, list[str]]] = {kind: {} for kind in kinds}
    for number, caller, mark, _, is_refused_too_long in query(
        " UNION ALL ".join(each_kind) + " ORDER BY since", *refusal_limits
    ):
        if is_refused_too_long or _is_here(mark):
            found[kinds[number]].setdefault(caller, []).append(queue_name(kinds[number], caller, mark))
    return found


def refusals_update(kind: type[Leased]) -> None:
    """Refuse waiting work whose folder is not here, and withdraw others' refusals of work whose folder is."""
    waiting = kind._default_manager.filter(due_at__lt=Now() - timedelta(seconds=config.lease_seconds))
    for mark, refused_at in waiting.values_list("folder_mark", "refused_at").distinct():
        if (is_here := _is_here(mark)) == bool(refused_at):
            with transaction():
                ids = leases.unlocked(waiting.filter(folder_mark=mark, refused_at=refused_at)).values_list("id")
                waiting.filter(id__in=[id for (id,) in ids]).update(refused_at=None if is_here else Now())


@transaction()
def take(kind: type[Leased], work_id: str, entry: int) -> Leased | None:
    """None if the work has ended, or has a newer entry."""
    rows = kind._default_manager.select_for_update(no_key=True).filter(id=work_id, queue_entry=entry)
    work = next(iter(rows.filter(due_at__isnull=False)), None)
    return work and leases.take(work, until=leases.NEVER, queue_entry=entry)


def unqueued_requeue(kind: type[Leased]) -> None:
    """For work that was never in a queue, and whose process has gone: a terminal command, or an earlier release."""
    leases.requeue(kind, Q(due_at__lte=Now(), queue_entry=None, folder_mark__isnull=False))


def entries_in_use(kinds: Collection[type[Leased]]) -> set[int]:
    rows = (kind._default_manager.filter(due_at__isnull=False, queue_entry__isnull=False) for kind in kinds)
    return {entry for each in rows for entry in each.values_list("queue_entry", flat=True) if entry}
