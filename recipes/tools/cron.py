"""Schedules, for an agent."""

import msgspec

from harness_site.auth.caller import Scope
from harness_site.db import db
from recipes import schedules
from runs import shapes
from runs.models import Schedule
from runs.toolkit import registry
from runs.toolkit.tool import Args, Call, Tier

TAGS = ("schedules",)


class ListArgs(Args):
    cursor: str = ""


class DeleteArgs(Args):
    schedule_id: shapes.Id


def _line(schedule: Schedule) -> str:
    when = f"next at {schedule.next_at:%Y-%m-%d %H:%M} UTC" if schedule.next_at else "paused"
    return (
        f"{schedule.id}: {schedule.name!r}, '{schedule.cron}' in {schedule.timezone}, {when}. {schedule.note}".strip()
    )


@registry.tool(tier=Tier.DANGEROUS, tags=TAGS, scope=Scope.RUNS_WRITE, deferred=True)
async def cron_create(call: Call, args: schedules.ScheduleTerms) -> str:
    """Schedule a recurring task: start a new agent run in this workspace, or a recipe, at set times.
    It has your permissions and spends your budget. The user is asked first."""
    request = schedules.ScheduleRequest(**msgspec.structs.asdict(args))
    return "Created " + _line(await schedules.schedule_create(caller=call.caller, request=request))


@registry.tool(tier=Tier.SAFE, tags=TAGS, scope=Scope.RUNS_READ, read_only=True, deferred=True)
async def cron_list(call: Call, args: ListArgs) -> str:
    """List the scheduled, recurring tasks, with the next time of each."""
    page, cursor = await db(schedules.schedule_list, caller=call.caller, limit=20, cursor=args.cursor)
    rest = [f"There are more: call again with cursor {cursor!r}."] if cursor else []
    return "\n".join([*map(_line, page), *rest]) or "There are no schedules."


@registry.tool(tier=Tier.CAUTION, tags=TAGS, scope=Scope.RUNS_WRITE, deferred=True)
async def cron_delete(call: Call, args: DeleteArgs) -> str:
    """Delete a scheduled, recurring task."""
    await call.session.write(lambda: schedules.schedule_delete(caller=call.caller, schedule_id=args.schedule_id))
    return f"Deleted {args.schedule_id}."
