"""Delete conversations with their runs. One transaction hides a conversation; its rows are then deleted in batches."""

import asyncio
from collections.abc import Sequence
from datetime import timedelta

from django.db.models import QuerySet
from django.utils import timezone

from conversations.models import Conversation, Message
from conversations.services import conversation_get
from harness_site.auth.caller import Caller, Scope
from harness_site.db import bus, db, db_batch, lock_rows, now, retried_transaction, transaction
from harness_site.db.deleting import rows_delete
from harness_site.errors import Conflict, Invalid
from runs.models import Event, FileChange, Run
from runs.notify.events import ENDED_RUNS_TOPIC
from runs.worker.supervisor import spawn
from runs.workspace.changes import storage

CONVERSATIONS_AT_ONCE = 50
RUNS_AT_ONCE = 10
EVENTS_AT_ONCE = 2000
MESSAGES_AT_ONCE = 50  # Each is also taken out of the search indexes.


async def conversation_delete(*, caller: Caller, conversation_id: str) -> None:
    caller.require(Scope.RUNS_WRITE)
    conversation = await db(conversation_get, caller=caller, conversation_id=conversation_id)
    if not await _delete_idle(Conversation.objects.all(), [conversation.id]):
        await db(conversation_get, caller=caller, conversation_id=conversation_id)  # It may just have been deleted.
        raise Conflict(f"Conversation {conversation.name} has an active run. Cancel it first.", code="run_active")


async def conversation_cleanup(*, caller: Caller, max_age_days: float) -> int:
    """Delete the tenant's conversations that have not been used for that long. Returns how many."""
    caller.require(Scope.RUNS_WRITE)
    if not 0 < max_age_days <= 36_500:
        raise Invalid("max_age_days must be more than 0, and at most 36500.")
    before = timezone.now() - timedelta(days=max_age_days)
    old, deleted = Conversation.objects.filter(tenant=caller.tenant, updated_at__lt=before), 0
    while ids := await db_batch(_some_ids, _idle(old)):
        deleted += await _delete_idle(old, ids)
    return deleted


async def deletions_finish() -> None:
    """Delete the hidden conversations that a process left behind when it stopped."""
    while ids := await db_batch(lambda: _some_ids(_due())):
        await _purge(ids)


async def events_delete(run_id: str, event_count: int) -> None:
    """Delete all events but the last, which says how the run ended and ends any stream. The first is deleted last."""
    for start in reversed(range(0, event_count - 1, EVENTS_AT_ONCE)):
        await db_batch(transaction()(Event.objects.filter(run=run_id, seq__gte=start, seq__lt=event_count - 1).delete))


def _some_ids(conversations: QuerySet[Conversation]) -> list[str]:
    return list(conversations.values_list("id", flat=True)[:CONVERSATIONS_AT_ONCE])


def _idle(conversations: QuerySet[Conversation]) -> QuerySet[Conversation]:
    return conversations.exclude(id__in=Run.objects.filter(status__in=Run.UNFINISHED).values("conversation_id"))


def _due() -> QuerySet[Conversation]:
    return Conversation.with_hidden.filter(delete_at__lte=now())


async def _delete_idle(conversations: QuerySet[Conversation], ids: Sequence[str]) -> int:
    async def work() -> None:
        hidden.extend(await db(conversations_hide, conversations, ids))
        await _purge(hidden)

    hidden: list[str] = []
    await asyncio.shield(spawn(work(), "A deletion"))  # It continues if the client disconnects.
    return len(hidden)


@retried_transaction
def conversations_hide(conversations: QuerySet[Conversation], ids: Sequence[str]) -> list[str]:
    """Hide those of `ids` that are still among `conversations` and have no active run. Returns their ids."""
    lock_rows(Conversation, ids)
    idle = _some_ids(_idle(conversations.filter(id__in=ids)))
    Conversation.objects.filter(id__in=idle).update(delete_at=now())
    return idle


async def _purge(ids: Sequence[str]) -> None:
    # Another process may finish the same deletion, after which a new conversation can have one of these ids.
    hidden = (await db(_due)).filter(id__in=ids)
    await rows_delete(Message.objects.filter(conversation__in=hidden), at_once=MESSAGES_AT_ONCE)
    runs = Run.objects.filter(conversation__in=hidden)
    long = runs.filter(event_count__gt=EVENTS_AT_ONCE // RUNS_AT_ONCE).values_list("id", "event_count")
    for run_id, event_count in await db_batch(lambda: list(long)):
        await events_delete(run_id, event_count)
    await rows_delete(FileChange.objects.filter(run__in=runs))
    await rows_delete(runs, at_once=RUNS_AT_ONCE)
    await db(transaction()(bus.publish), ENDED_RUNS_TOPIC)
    await db_batch(lambda: storage.conversations_forget(_some_ids(hidden)))
    await db_batch(transaction()(hidden.delete))
