"""What a schedule needs of recipes."""

from harness_site.db import db
from harness_site.errors import Conflict
from recipes.jobs import execution_prepare, job_start
from recipes.models import Job
from recipes.plans import Plan
from recipes.services import recipe_get, recipe_plan
from runs.models import Schedule


def _plan(schedule: Schedule) -> Plan:
    definition = recipe_get(caller=schedule.caller, name=schedule.recipe).definition
    return recipe_plan(definition=definition, params=schedule.params)


async def check(schedule: Schedule) -> None:
    await execution_prepare(caller=schedule.caller, plan=await db(_plan, schedule))


async def start(schedule: Schedule, idempotency_key: str) -> str:
    if await db(Job.objects.filter(id=schedule.last_id).exclude(status__in=Job.ENDED).exists):
        raise Conflict(f"Its last job, {schedule.last_id}, has not ended.")
    job = await job_start(caller=schedule.caller, plan=await db(_plan, schedule), idempotency_key=idempotency_key)
    return job.id
