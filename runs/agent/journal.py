"""Collects a run's writes, and commits them in batches under its lease."""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any, TypeVar, overload

from django.utils import timezone

from conversations.history import history_append
from conversations.messages import Turn
from harness_site.db import OUTAGE, db, lock_rows, transaction
from runs.models import Run
from runs.notify.events import Entry, event_next, events_store
from runs.services.lifecycle import run_fail_after_bug
from runs.worker.leases import Lease, LeaseLost
from runs.worker.supervisor import failure_log, spawn

T = TypeVar("T")

FLUSH_SECONDS = 0.1
"""Each run that streams commits this often, and all runs share the database's threads."""


class Journal:
    """Writes added between two awaits are committed together, at the next `commit` or within `FLUSH_SECONDS`."""

    def __init__(self, run: Run, lease: Lease) -> None:
        self._run = run
        self._lease = lease
        self._events: list[Entry] = []
        self._turns: list[Turn] = []
        self._fields: set[str] = set()
        self._writes: list[Callable[[], object]] = []
        self._delta: tuple[str, dict[str, Any], list[str]] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._lock = asyncio.Lock()

    def emit(self, type: str, **payload: Any) -> None:
        self._close_delta()
        self._events.append(event_next(self._run, type, **payload))
        self._commit_soon()

    def emit_delta(self, type: str, content: str, **payload: Any) -> None:
        """Deltas that follow each other become one event."""
        if self._delta and self._delta[0] == type and self._delta[1] == payload:
            self._delta[2].append(content)
        else:
            self._close_delta()
            self._delta = (type, payload, [content])
            self._commit_soon()

    def add(self, turn: Turn) -> None:
        self._turns.append(turn)
        self._commit_soon()

    def changed(self, *fields: str) -> None:
        """Mark these fields of the run as changed."""
        self._fields.update(fields)
        self._commit_soon()

    def write(self, function: Callable[[], object]) -> None:
        """Add ORM code to run in the next commit."""
        self._writes.append(function)
        self._commit_soon()

    @overload
    async def commit(self) -> None: ...
    @overload
    async def commit(self, then: Callable[[], T]) -> T: ...
    async def commit(self, then: Callable[[], Any] | None = None) -> Any:
        """Commit all pending writes, with `then` in the same transaction. A cancel does not interrupt it."""
        task = asyncio.create_task(self._commit(then or (lambda: None)), name="A commit")
        # A failure cancels the task that waits here, and asyncio would then log the exception as never retrieved.
        task.add_done_callback(failure_log)
        return await asyncio.shield(task)

    async def fail_run(self) -> None:
        try:
            await db(run_fail_after_bug, self._run.id, self._lease.epoch)
        finally:
            self._lease.abandon()

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _close_delta(self) -> None:
        if self._delta:
            (type, payload, parts), self._delta = self._delta, None
            self._events.append(event_next(self._run, type, content="".join(parts), **payload))

    def _commit_soon(self) -> None:
        if not self._timer:
            self._timer = asyncio.get_running_loop().call_later(FLUSH_SECONDS, lambda: spawn(self.commit()))

    async def _commit(self, then: Callable[[], T]) -> T:
        async with self._lock:
            self.close()
            self._close_delta()
            run, events, turns, writes = self._run, self._events, self._turns, self._writes
            # A copy, since the run continues while another thread stores these. `deepcopy` is several times slower.
            changes = pickle.loads(pickle.dumps({name: getattr(run, name) for name in sorted(self._fields)}))
            if events:
                changes |= {"event_count": run.event_count, "updated_at": timezone.now()}
            self._events, self._turns, self._writes, self._fields, self._timer = [], [], [], set(), None

            def store() -> T:
                with transaction():
                    lock_rows(Run, run.caller.lineage[:-1])  # The lock order starts at the outermost run.
                    self._lease.write(**changes)
                    events_store(events)
                    history_append(run.conversation_id, run.id, turns)
                    for write in writes:
                        write()
                    return then()

            try:
                return await db(store)
            except (LeaseLost, *OUTAGE):
                self._lease.abandon()  # A later commit would leave a gap in the log.
                raise
            except Exception:
                await self.fail_run()
                raise
