"""Start runs and recipes at set times. Each time fires once; those missed while Harness was down fire once in total."""

import asyncio
from datetime import UTC, datetime
from typing import Annotated, Any, Self
from zoneinfo import ZoneInfo

import msgspec
from django.utils import timezone
from msgspec import Meta

from harness_site.auth.caller import Caller, Scope
from harness_site.auth.rights import RightsMissing, rights_check
from harness_site.config import config
from harness_site.db import db, lock_name, lock_rows, transaction
from harness_site.db.paging import newest_first
from harness_site.errors import Busy, Conflict, Forbidden, HarnessError, Invalid, NotFound
from harness_site.text import gist, new_id, shorten
from recipes.jobs import execution_prepare, job_start
from recipes.models import Job, Recipe
from recipes.plans import Plan
from recipes.services import recipe_get, recipe_plan, schedules_of
from runs.models import Run, Schedule
from runs.policy import budget
from runs.services.runs import attempts_check, request_check, run_start
from runs.shapes import RunRequest
from runs.toolkit.tool import Args
from runs.workspace.project import project_read
from runs.workspace.workspaces import workspace_resolve

CRON_FIELDS = 5
NICKNAMES = {"@hourly": "0 * * * *", "@daily": "0 0 * * *", "@weekly": "0 0 * * SUN", "@monthly": "0 0 1 * *"}


class ScheduleTerms(Args):
    """What an agent may choose. Its schedule has its own workspace and settings."""

    cron: Annotated[str, Meta(max_length=200, description="Five fields: minute, hour, day, month, weekday.")]
    prompt: Annotated[str, Meta(description="The whole task of the run to start.")] = ""
    recipe: Annotated[str, Meta(max_length=64, description="Or the recipe to run.")] = ""
    params: dict[str, Any] = {}
    timezone: Annotated[str, Meta(max_length=64, description="Such as Europe/Paris.")] = "UTC"
    name: Annotated[str, Meta(max_length=200)] = ""


class ScheduleRequest(ScheduleTerms):
    run: RunRequest | None = None
    workspace: Annotated[str, Meta(max_length=4096, description="Where the run or the recipe works.")] = ""


class ScheduleView(msgspec.Struct):
    id: str
    name: str
    cron: str
    timezone: str
    run: RunRequest | None
    recipe: str | None
    enabled: bool
    next_at: datetime | None
    last_at: datetime | None
    last_id: str | None
    note: str | None

    @classmethod
    def of(cls, row: Schedule) -> Self:
        return cls(
            id=row.id,
            name=row.name,
            cron=row.cron,
            timezone=row.timezone,
            run=row.request,
            recipe=row.recipe or None,
            enabled=row.next_at is not None,
            next_at=row.next_at,
            last_at=row.last_at,
            last_id=row.last_id or None,
            note=row.note or None,
        )


def next_time(cron: str, zone: str, after: datetime) -> datetime:
    from cronsim import CronSim, CronSimError

    try:
        local = after.astimezone(ZoneInfo(zone))
    except (KeyError, ValueError, OSError):
        raise Invalid(
            f"{zone!r} is not a time zone. Use a name such as UTC or Europe/Paris.", field="timezone"
        ) from None
    try:
        times = (time.astimezone(UTC) for time in CronSim(NICKNAMES.get(cron, cron), local))
        # In the hour that repeats when the clocks go back, the next local time may already be past.
        return next(time for time in times if time > after)
    except (CronSimError, StopIteration) as error:
        raise Invalid(
            f"{cron!r} is not a usable cron expression ({str(error) or 'it never fires'}). "
            "Write minute, hour, day, month and weekday, like '0 9 * * MON-FRI'.",
            field="cron",
        ) from None


def _plan(schedule: Schedule) -> Plan:
    definition = recipe_get(caller=schedule.caller, name=schedule.recipe).definition
    workspace = schedule.caller.workspace if definition.workspace else ""
    return recipe_plan(definition=definition, params=schedule.params, workspace=workspace)


def _cron_check(cron: str) -> None:
    """The parser would read a sixth field as seconds, at the front. A stored schedule that has one still fires."""
    if (count := len(cron.split())) > CRON_FIELDS:
        raise Invalid(f"{cron!r} has {count} fields. Write five: minute, hour, day, month and weekday.", field="cron")


def schedules_calling(app: str) -> list[Schedule]:
    """The schedules whose recipe calls one of that app's tools."""
    recipes = [
        each for each in Recipe.objects.all() if any(s.tool.startswith(f"{app}.") for s in each.definition.steps)
    ]
    return [schedule for recipe in recipes for schedule in schedules_of(recipe)]


def _permissions_for(schedule: Schedule) -> list[str]:
    """The permissions that a colleague needs to create the schedule, and for it to fire."""
    return ["runs.add_schedule", "runs.add_run", *(["recipes.add_job"] if schedule.recipe else [])]


async def schedule_create(*, caller: Caller, request: ScheduleRequest) -> Schedule:
    caller.require(Scope.RUNS_WRITE)
    caller = caller.untraced()  # Each start is a trace of its own.
    if sum(map(bool, (request.prompt, request.run, request.recipe))) != 1:
        raise Invalid("Give exactly one of prompt, run (a whole run request) and recipe.")
    _cron_check(request.cron)
    if caller.origin:
        caller, request = _with_own_worktree(caller, request)
    schedule = Schedule(
        id=new_id("sched"),
        tenant=caller.tenant,
        name=request.name or request.recipe,
        cron=request.cron,
        timezone=request.timezone,
        caller=caller,
        recipe=request.recipe,
        params=request.params,
        next_at=next_time(request.cron, request.timezone, timezone.now()),
    )
    await rights_check(caller, *_permissions_for(schedule))
    if request.recipe:
        if request.workspace:
            folder, is_known = await db(workspace_resolve, caller=caller, wanted=request.workspace)
            granted = caller.workspace_granted and is_known
            schedule.caller = caller.replace(workspace=str(folder), workspace_granted=granted)
        await execution_prepare(caller=schedule.caller, plan=await db(_plan, schedule))
    else:
        run = request.run or RunRequest(prompt=request.prompt)
        await db(request_check, caller, run)
        folder, _ = await db(workspace_resolve, caller=caller, wanted=run.workspace or request.workspace)
        if run.attempts > 1 and not run.conversation_id:  # A conversation may have a check of its own.
            attempts_check(Run(request=run, project=await asyncio.to_thread(project_read, str(folder))))
        schedule.request = msgspec.structs.replace(run, workspace=str(folder))
        schedule.name = request.name or gist(run.prompt, 60)
    await db(_store, schedule)
    return schedule


def _with_own_worktree(caller: Caller, request: ScheduleRequest) -> tuple[Caller, ScheduleRequest]:
    """Use a new worktree: the caller's clone is deleted later, and other runs cannot deliver from it."""
    if request.recipe:
        raise Invalid("A run in a worktree cannot schedule a recipe, which would work in its clone. Ask the user to.")
    run = msgspec.structs.replace(request.run or RunRequest(prompt=request.prompt), workspace_type="worktree")
    return caller.replace(workspace=caller.origin, origin=""), msgspec.structs.replace(request, run=run)


@transaction()
def _store(schedule: Schedule) -> None:
    lock_name("schedules", schedule.tenant)
    if Schedule.objects.filter(tenant=schedule.tenant).count() >= config.max_schedules:
        raise Busy(f"There are {config.max_schedules} schedules (HARNESS_MAX_SCHEDULES). Delete one first.")
    schedule.save(force_insert=True)


def schedule_get(*, caller: Caller, schedule_id: str, scope: Scope = Scope.RUNS_READ) -> Schedule:
    caller.require(scope)
    if not (schedule := Schedule.objects.filter(id=schedule_id, tenant=caller.tenant).first()):
        raise NotFound(f"There is no schedule {shorten(schedule_id, 80)!r}. List the schedules to find its id.")
    return schedule


def schedule_list(*, caller: Caller, limit: int, cursor: str = "") -> tuple[list[Schedule], str | None]:
    caller.require(Scope.RUNS_READ)
    return newest_first(Schedule.objects.filter(tenant=caller.tenant), limit=limit, cursor=cursor)


@transaction()
def schedule_update(
    *, caller: Caller, schedule_id: str, enabled: bool | None = None, cron: str = "", zone: str = "", name: str = ""
) -> Schedule:
    """Pause, resume or rename it, or change its times. What it starts cannot be changed."""
    lock_rows(Schedule, [schedule_id])
    schedule = schedule_get(caller=caller, schedule_id=schedule_id, scope=Scope.RUNS_WRITE)
    if (enabled or cron or zone) and not caller.can(Scope.ADMIN) and caller.key != schedule.caller.key:
        raise Forbidden(
            f"It runs as the key {schedule.caller.key!r}, so only that key or an admin can resume or change it."
        )
    if cron != schedule.cron:
        _cron_check(cron)
    times = cron or schedule.cron, zone or schedule.timezone
    next_at, is_paused = next_time(*times, timezone.now()), schedule.next_at is None
    if enabled is False:
        schedule.next_at = None
    elif enabled and is_paused:
        schedule.next_at, schedule.note = next_at, ""
    elif not is_paused and times != (schedule.cron, schedule.timezone):  # Otherwise a time that is due still fires.
        schedule.next_at = next_at
    schedule.name, (schedule.cron, schedule.timezone) = name or schedule.name, times
    schedule.save()
    return schedule


@transaction()
def schedule_delete(*, caller: Caller, schedule_id: str) -> None:
    schedule_get(caller=caller, schedule_id=schedule_id, scope=Scope.RUNS_WRITE).delete()


async def schedules_fire() -> None:
    for schedule in await db(lambda: list(Schedule.objects.filter(next_at__lte=timezone.now()))):
        unchanged = Schedule.objects.filter(id=schedule.id, next_at=schedule.next_at)
        await db(transaction()(unchanged.update), **await _fire(schedule))


async def _fire(schedule: Schedule) -> dict[str, Any]:
    """Start the work, and return the schedule's new fields."""
    try:
        await rights_check(schedule.caller, *_permissions_for(schedule))
    except RightsMissing as error:
        return {"next_at": None, "note": f"Paused. {error.message}"}
    if await db(Run.objects.filter(id__in=schedule.caller.lineage).count) < len(schedule.caller.lineage):
        return {"next_at": None, "note": "Paused: the run that made it, whose budget it spends, has been deleted."}
    now = timezone.now()
    # If this time fires again, after a crash or in another process, the key keeps it from starting more work.
    key = f"{schedule.id}:{schedule.next_at:%Y%m%d%H%M%S}"
    try:
        started = await (_start_job(schedule, key) if schedule.recipe else db(_start_run, schedule, key))
        outcome = {"last_id": started, "last_at": now, "note": ""}
    except HarnessError as error:
        outcome = {"note": f"Skipped at {now:%Y-%m-%d %H:%M} UTC. {error.message}"}
    return {"next_at": next_time(schedule.cron, schedule.timezone, now), **outcome}


async def _start_job(schedule: Schedule, key: str) -> str:
    if await db(Job.objects.filter(id=schedule.last_id).exclude(status__in=Job.ENDED).exists):
        raise Conflict(f"Its last job, {schedule.last_id}, has not ended.")
    return (await job_start(caller=schedule.caller, plan=await db(_plan, schedule), idempotency_key=key)).id


def _start_run(schedule: Schedule, key: str) -> str:
    assert schedule.request
    if Run.objects.filter(id=schedule.last_id, status__in=Run.UNFINISHED).exists():
        raise Conflict(f"Its last run, {schedule.last_id}, has not ended.")
    if limit := budget.limit_reached(schedule.caller.lineage):
        raise Conflict(limit)
    request = msgspec.structs.replace(schedule.request, idempotency_key=key)
    return run_start(caller=schedule.caller, request=request).id
