"""Stop a run that kills each process that works on it, without blaming the runs beside it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from harness_site.db import db
from runs.agent.session import RunSession
from runs.models import Run
from runs.services.lifecycle import run_give_up

SUSPECT_AT = 2
FAIL_AT = 5
SAFE_AFTER_SECONDS = 30
PROBLEM = (
    f"Harness's process died {FAIL_AT} times in a row at the same step of this run, perhaps for lack of memory, "
    "so the run was not resumed again. Its changes so far stay. Continue it to try once more."
)

_one_suspect = asyncio.Lock()


@asynccontextmanager
async def counting(session: RunSession) -> AsyncIterator[None]:
    """Surrounds an owner's work. The count goes back to 0 once the run ends a step, waits, or has lived a while."""
    run = session.run
    if not run.owner_died or run.status in Run.WAITING or run.status == Run.Status.QUEUED:
        yield
        return
    is_counted = asyncio.Event()
    watch = asyncio.create_task(_count(session, is_counted))
    try:
        with session.lease.idle():
            await is_counted.wait()
        await session.journal.commit()
        if run.progress.crashes > FAIL_AT + 1:  # Even ending it in order kills the process.
            await db(run_give_up, run.id, session.lease.epoch)
            session.lease.abandon()
        yield
    finally:
        watch.cancel()


async def _count(session: RunSession, is_counted: asyncio.Event) -> None:
    run = session.run
    # Suspects go on one at a time, so that the next death is counted against only one of them.
    async with _one_suspect if run.progress.crashes >= SUSPECT_AT else asyncio.Lock():
        run.progress.crashes += 1
        session.journal.changed("progress")
        if run.progress.crashes >= FAIL_AT:
            run.error = PROBLEM
            session.journal.changed("error")
        session.has_survived.clear()
        is_counted.set()
        timer = asyncio.get_running_loop().call_later(SAFE_AFTER_SECONDS, session.survived)
        try:
            await session.has_survived.wait()
        finally:
            timer.cancel()
