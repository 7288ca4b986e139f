"""A run's event log: numbered, stored, and only then sent."""

import math
from collections.abc import AsyncGenerator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from conversations.models import conversation_name
from harness_site.db import bus, db, insert_rows, query
from harness_site.text import json_text
from runs.models import Event, Run

TERMINAL = frozenset({"run.completed", "run.failed", "run.cancelled"})
ENDED_RUNS_TOPIC = "ended-runs"
"""Publish this after changing or deleting an ended run."""
PAGE = 32  # Small: a stalled reader holds one page in memory, and an event may take 100 KB.


class Entry(NamedTuple):
    run_id: str
    seq: int
    type: str
    data: str


def events_topic(run_id: str) -> str:
    return f"events:{run_id}"


def status_topic(run_id: str) -> str:
    """Published when a run's status changes."""
    return f"status:{run_id}"


def conversation_topic(conversation_id: str) -> str:
    """Published when one of a conversation's runs ends."""
    return f"conversation:{conversation_id}"


def event_next(run: Run, type: str, **payload: Any) -> Entry:
    """The run's next event. Store it in the transaction that stores `run.event_count`."""
    seq = run.event_count
    run.event_count += 1
    conversation_id = conversation_name(run.conversation_id)
    payload = {"schema_version": "1", "conversation_id": conversation_id, "step": run.steps, **payload}
    data = {"id": f"{run.id}:{seq}", "run_id": run.id, "type": type, "timestamp": datetime.now(UTC), "payload": payload}
    return Entry(run.id, seq, type, json_text(data))


def events_store(entries: Sequence[Entry]) -> None:
    if entries:
        insert_rows(Event, Entry._fields, entries)
        bus.publish(events_topic(entries[0].run_id), payload=entries)


def events_read(run_id: str, start: int) -> tuple[list[Entry], bool]:
    """A page of events, and whether the log is known to end with it."""
    # Read the run first: if it had ended by then, the page cannot miss its last events.
    ended = query(f"SELECT ended_at FROM {Run._meta.db_table} WHERE id = %s", run_id) != [(None,)]
    statement = f"SELECT run_id, seq, type, data FROM {Event._meta.db_table} WHERE run_id = %s AND seq >= %s"
    page = [Entry(*row) for row in query(f"{statement} ORDER BY seq LIMIT {PAGE}", run_id, start)]
    return page, ended and len(page) < PAGE


async def events_follow(
    run_id: str, start: int = 0, *, quiet_seconds: float = math.inf
) -> AsyncGenerator[list[Entry], None]:
    """Batches of events, from `start` to the terminal one. An empty batch says that `quiet_seconds` have passed."""
    with bus.listen(events_topic(run_id)) as listener:
        batch, has_ended = await db(events_read, run_id, start)
        while True:
            if batch:
                yield batch
                start = batch[-1].seq + 1
            if has_ended or (batch and batch[-1].type in TERMINAL):
                return
            while not (payloads := [None] if len(batch) >= PAGE else await listener.wait(quiet_seconds)):
                yield []
            # Wake-ups from this process include their events, which saves a query if none is missing.
            batch = [entry for payload in payloads if payload for entry in payload if entry.seq >= start]
            if not batch or None in payloads or batch[-1].seq != start + len(batch) - 1:
                batch, has_ended = await db(events_read, run_id, start)
