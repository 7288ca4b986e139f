"""How steers and cancels, which are rows, reach the process that works on a run."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any

from conversations.history import history_load
from conversations.messages import Turn
from harness_site.db import bus, db, query
from runs.agent.session import RunSession
from runs.models import Run, Steer
from runs.services.lifecycle import Ending, StopReason, inbox_topic

# One query finds a steer or cancel that was stored before this process listened. A shorter run needs none.
FIRST_QUERY_SECONDS = 1.0

Work = Coroutine[Any, Any, Ending]


def has_steers(run: Run) -> bool:
    return bool(query(f"SELECT 1 FROM {Steer._meta.db_table} WHERE conversation_id = %s LIMIT 1", run.conversation_id))


def _cancel_and_steers(run: Run) -> tuple[bool, bool]:
    cancelled = query(f"SELECT 1 FROM {Run._meta.db_table} WHERE id = %s AND cancel_requested", run.id)
    return bool(cancelled), has_steers(run)


@contextmanager
def watching(session: RunSession) -> Iterator[Callable[[Work], Awaitable[Ending]]]:
    """Yields a function that awaits the run's work, and interrupts it if the run is cancelled."""
    run = session.run

    async def unless_cancelled(work: Work) -> Ending:
        task = asyncio.create_task(work)
        task.add_done_callback(listener.wake)
        seconds = FIRST_QUERY_SECONDS
        try:
            while not run.cancel_requested:
                await listener.wait(seconds)
                seconds = math.inf
                if task.done():
                    return task.result()
                run.cancel_requested, is_steered = await db(_cancel_and_steers, run)
                session.has_steers |= is_steered
            return Ending(StopReason.CANCELLED)
        finally:
            if task.cancel():
                await asyncio.wait([task])

    with bus.listen(inbox_topic(run.id)) as listener:
        yield unless_cancelled


async def collect(session: RunSession) -> None:
    """Move the waiting steers into the history."""
    run, session.has_steers = session.run, False
    if await steers_take(session, run__lte=run.id):
        await session.commit_step()
        session.history = await db(history_load, run.conversation_id)


async def steers_take(session: RunSession, **of_runs: str) -> bool:
    """Add the conversation's matching steers to the journal. Returns False if there are none."""
    run = session.run
    waiting = Steer.objects.filter(conversation_id=run.conversation_id, **of_runs)
    if not (steers := await db(lambda: list(waiting.order_by("id")))):
        return False
    for steer in steers:
        if steer.text:
            if run.progress.unfinished and session.history[-1].role == "assistant":
                # The previous answer is complete, and the next reply starts a new one.
                run.progress.unfinished.clear()
                session.journal.changed("progress")
            session.add(Turn(role="user", content=steer.text, step=run.steps))
            session.journal.emit("steering.received", message=steer.text)
    session.journal.write(Steer.objects.filter(id__in=[steer.id for steer in steers]).delete)
    return True
