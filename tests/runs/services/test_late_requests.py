"""A request that was already in progress when its run, job or conversation was cancelled or deleted."""

import asyncio
from functools import partial

import pytest

from harness_site.db import db
from recipes.execution import Execution
from recipes.jobs import job_cancel
from recipes.plans import Progress
from runs.models import Run
from runs.services.runs import run_continue
from runs.shapes import RunRequest
from runs.toolkit.tool import Call
from runs.tools.runs import start_run
from runs.worker import leases
from runs.worker.leases import Lease, LeaseLost
from tests.runs.services.test_races import OWNER, ask_approval, cancel, end, hide, new_job, race, running, stored
from tests.support.needs import only_scaled_out

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.anyio
async def test_a_step_of_a_cancelled_job_starts_no_run():
    await db(leases.hold, job := new_job())
    execution = Execution(job.id, job.caller, job.plan, Progress(), never_asks=False)
    execution.lease = Lease(job, on_idle=lambda: None)
    execution.lease.task = asyncio.Future()
    await db(job_cancel, caller=OWNER, job_id=job.id)

    with pytest.raises(LeaseLost):
        await start_run(Call(OWNER, execution), RunRequest(prompt="Hello.", model="fake"))

    assert not await db(Run.objects.exists)


def test_a_cancelled_run_is_not_shown_as_waiting_for_an_approval():
    cancel(run := running())
    ask_approval(run)

    assert stored(run).status == "running"


@only_scaled_out
def test_a_run_is_not_continued_without_its_history_while_its_conversation_is_deleted():
    end(run := running(conversation_id="c"))

    _, refusal = race(partial(hide, run), partial(run_continue, caller=OWNER, run_id=run.id, prompt="More."))

    assert (refusal.code, Run.objects.count()) == ("not_found", 1)
