"""Stop a run that crashes every process that works on it, without failing other runs in those processes."""

import asyncio

from harness_site.db import db
from runs.agent.session import RunSession
from runs.models import Run
from runs.services.lifecycle import run_fail_after_bug

RESUME_ALONE_AT = 2
FAIL_AT = 5
SAFE_AFTER_SECONDS = 30
PROBLEM = (
    f"Harness's process died {FAIL_AT} times in a row at the same step of this run, perhaps for lack of memory, "
    "so the run was not resumed again. Its changes so far are kept. Continue it to try once more."
)

_resuming = asyncio.Lock()


async def crash_count(session: RunSession) -> None:
    """Count a crash if the run's last owner died. The count is reset once the run ends a step, waits, or runs 30 s."""
    run = session.run
    if not (run.owner_died and run.status == Run.Status.RUNNING):
        return
    if run.progress.crashes >= RESUME_ALONE_AT:  # One at a time, so that the next crash is counted for only one.
        with session.lease.idle():
            await _resuming.acquire()
        session.until_crashes_reset.callback(_resuming.release)
    run.progress.crashes += 1
    if run.progress.crashes >= FAIL_AT:
        run.error = PROBLEM
    session.journal.changed("progress", "error")
    await session.journal.commit()
    if run.progress.crashes > FAIL_AT + 1:  # Even ending the run kills the process.
        await db(run_fail_after_bug, run.id, session.lease.epoch)
        session.lease.abandon()
    session.until_crashes_reset.callback(
        asyncio.get_running_loop().call_later(SAFE_AFTER_SECONDS, session.crashes_reset).cancel
    )
