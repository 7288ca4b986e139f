"""Delete old events, logs and caches, in small pieces. A conversation stays until someone deletes it."""

import asyncio
import os
from contextlib import suppress
from datetime import datetime, timedelta

from django.contrib.sessions.models import Session
from django.db.models import Exists, OuterRef
from django.utils import timezone

from harness_site.config import config
from harness_site.db import db_batch
from harness_site.db.deleting import rows_delete
from runs.models import Approval, AuditEntry, Delivery, Event, Run
from runs.services.deletion import deletions_finish, events_delete
from runs.workspace.changes.storage import changes_prune
from runs.workspace.sandbox.keeper.temporary import tree_remove


def days_ago(days: float) -> datetime:
    return timezone.now() - timedelta(days=min(days, 36_500))


async def _events_prune() -> None:
    has_first = Exists(Event.objects.filter(run=OuterRef("id"), seq=0))
    old = Run.objects.filter(has_first, ended_at__lt=days_ago(config.keep_events_days))
    for run_id, event_count in await db_batch(lambda: list(old.values_list("id", "event_count"))):
        await events_delete(run_id, event_count)


def _caches_prune() -> None:
    """A sandbox's home is touched whenever it is used."""
    for folder in config.home.glob("cache/" + "[0-9a-f]" * 16):
        with suppress(FileNotFoundError):
            if folder.stat().st_mtime < days_ago(config.keep_cache_days).timestamp():
                # Rename first, so that a command that starts now gets an empty cache and not a half-deleted one.
                folder.rename(folder.with_name(f"{folder.name}.{os.urandom(4).hex()}.old"))
    for folder in config.home.glob("cache/*.old"):
        tree_remove(folder)


async def prune() -> None:
    await deletions_finish()
    await changes_prune()
    await _events_prune()
    audited = days_ago(config.keep_audit_days)
    answered = Approval.objects.exclude(status=Approval.Status.PENDING)
    unfinished = Run.objects.filter(status__in=Run.UNFINISHED).values("id")
    for rows in (
        AuditEntry.objects.filter(created_at__lt=audited),
        answered.filter(expires_at__lt=audited).exclude(asked_by__in=unfinished),
        Delivery.objects.filter(due_at=None, created_at__lt=days_ago(config.keep_events_days)),
        Session.objects.filter(expire_date__lt=timezone.now()),
    ):
        await rows_delete(rows)
    await asyncio.to_thread(_caches_prune)
