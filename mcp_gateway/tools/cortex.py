"""`wh_cortex`: the gateway's own operations."""

import time
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from harness_site.config import config
from harness_site.db import db
from harness_site.errors import HarnessError
from harness_site.schemas import parser_for, schema_of
from harness_site.text import Json, shorten
from mcp_gateway import envelopes
from mcp_gateway.apps.services import app_list, app_restart
from recipes import jobs, services, variables
from recipes.checks import definition_problems
from recipes.models import Job
from recipes.plans import Definition
from recipes.shapes import job_view
from runs import shapes
from runs.models import Approval
from runs.toolkit import registry
from runs.toolkit.tool import Args, Call, Result, Tier, progress_followed

_STARTED = time.monotonic()


class NoArgs(msgspec.Struct):
    """Ignores any arguments, such as a `bundleId`."""


class PageArgs(Args):
    offset: shapes.Natural = 0


class AppArgs(Args, rename="camel"):
    bundle_id: str


class JobArgs(Args):
    id: shapes.Id


class WaitArgs(JobArgs, rename="camel"):
    timeout_ms: Annotated[float, Meta(ge=0, le=shapes.MAX_WAIT_SECONDS * 1000)] = 30_000
    part: str = ""
    offset: shapes.Natural = 0
    max_bytes: Annotated[int, Meta(ge=shapes.MAX_RESULT_BYTES)] = shapes.MAX_RESULT_BYTES


class AddArgs(Args):
    recipe: Definition


class NameArgs(Args):
    name: str


async def _health(call: Call, args: NoArgs) -> Json:
    counts = await db(jobs.job_counts, caller=call.caller)
    return {"ok": True, "uptime": round(time.monotonic() - _STARTED), "jobs": counts}


async def _restart(call: Call, args: AppArgs) -> Json:
    app = await app_restart(call.caller, args.bundle_id)
    return {"ok": True, "bundleId": app.bundle_id, "restarted": True}


def _page(name: str, items: list[Json], offset: int, max_bytes: int = shapes.MAX_RESULT_BYTES - 200) -> Json:
    end = offset + len(envelopes.entries_that_fit(items[offset:], max_bytes))
    more = {"next": f"{len(items) - end} more: repeat with args.offset {end}."} if end < len(items) else {}
    return {name: items[offset:end], **more}


async def _graph(call: Call, args: PageArgs) -> Json:
    apps = [
        {"bundleId": app.bundle_id, "name": app.name, "capabilities": [n for n, t in app.tools.items() if t.enabled]}
        for app in await app_list(call.caller)
        if not app.is_gone
    ]
    return _page("apps", apps, args.offset)


async def _job_wait(call: Call, args: WaitArgs) -> Result:
    seconds = min(args.timeout_ms / 1000, call.max_wait_seconds or shapes.MAX_WAIT_SECONDS)
    job = await db(jobs.job_get, caller=call.caller, job_id=args.id)
    is_own = jobs.job_is_own(caller=call.caller, job=job)
    with progress_followed(job.id, call) if is_own else nullcontext():
        job, approval = await jobs.job_wait(caller=call.caller, job_id=args.id, seconds=seconds)
    blocks = job.progress.blocks if is_own else ()
    whole, max_bytes = _job(call, job, approval), min(args.max_bytes, config.max_body_bytes) - 100
    if not (args.part or args.offset):
        return Result(
            envelopes.fit(whole, value_name="result", job_id=job.id, max_bytes=max_bytes),
            envelopes.blocks_after(blocks),
        )
    value, max_bytes = variables.lookup(args.part or "result", whole), max_bytes - envelopes.NOTE_BYTES
    shown = {"result": value}
    if args.offset or shapes.size(value) > max_bytes:
        shown = envelopes.page(
            value, value_name="result", job_id=job.id, max_bytes=max_bytes, part=args.part, offset=args.offset
        )
    return Result({"id": job.id, "status": job.status, **shown})


def _job(call: Call, job: Job, approval: Approval | None = None) -> Json:
    view: Json = msgspec.to_builtins(job_view(job, approval, caller=call.caller))
    names = ("id", "status", "result", "results", "text", "error", "requires")
    return {name: view[name] for name in names if name in view}


async def _job_cancel(call: Call, args: JobArgs) -> Json:
    job = await db(jobs.job_cancel, caller=call.caller, job_id=args.id)
    return envelopes.fit(_job(call, job), value_name="result", job_id=job.id)


async def _warm_up(call: Call, args: NoArgs) -> Json:
    """Perception needs no warm-up, so this always reports ready."""
    return {"ok": True, "ready": True, "status": "ready"}


async def _recipe_list(call: Call, args: PageArgs) -> Json:
    entries = [
        {
            "name": recipe.name,
            "description": shorten(recipe.description, 300),
            "triggers": recipe.triggers,
            "params": list(services.recipe_params(recipe.definition)),
        }
        for recipe in await db(services.recipe_list, caller=call.caller)
    ]
    problems = [shorten(problem, 400) for problem in await db(services.recipe_problems, caller=call.caller)][:5]
    page = _page("recipes", entries, args.offset, shapes.MAX_RESULT_BYTES - 200 - shapes.size(problems))
    return page | {"problems": problems} if problems else page


async def _recipe_add(call: Call, args: AddArgs) -> Json:
    recipe = await db(services.recipe_save, caller=call.caller, definition=args.recipe)
    takes = services.recipe_params(args.recipe)
    problems = await definition_problems(
        caller=call.caller, definition=msgspec.structs.replace(args.recipe, params=takes)
    )
    warnings = [shorten(message, 600) for message in problems.get("steps", [])[:5]]
    return {"ok": True, "name": recipe.name, "params": list(takes)} | ({"warnings": warnings} if warnings else {})


async def _recipe_delete(call: Call, args: NameArgs) -> Json:
    await db(services.recipe_delete, caller=call.caller, name=args.name)
    return {"ok": True, "name": args.name, "deleted": True}


OPS: dict[str, tuple[Any, Callable[[Call, Any], Awaitable[Json | Result]]]] = {
    "health": (NoArgs, _health),
    "restart": (AppArgs, _restart),
    "graph": (PageArgs, _graph),
    "job.wait": (WaitArgs, _job_wait),
    "job.cancel": (JobArgs, _job_cancel),
    "perception.warmup": (NoArgs, _warm_up),
    "recipe.list": (PageArgs, _recipe_list),
    "recipe.add": (AddArgs, _recipe_add),
    "recipe.delete": (NameArgs, _recipe_delete),
}


class CortexArgs(Args):
    op: Literal[tuple(OPS)]  # type: ignore[valid-type]
    args: Json = {}


@registry.tool(tier=Tier.SAFE, catalog=False, tags=("gateway",))
async def wh_cortex(call: Call, args: CortexArgs) -> Result:
    """The gateway's operations, and their args: job.wait {id, timeoutMs} gives a job's result, job.cancel {id},
    restart {bundleId}, recipe.add {recipe: {name, description, triggers, params, steps}}, recipe.delete {name}.
    The others take none."""
    kind, operation = OPS[args.op]
    try:
        result = Result.of(await operation(call, parser_for(kind)(args.args)))
    except HarnessError as error:
        if error.code == "invalid_arguments":
            error.details["schema"] = schema_of(kind)
        return Result({"op": args.op, **envelopes.refusal(error).value}, failed=True)
    return Result({"op": args.op, "data": result.value}, result.blocks)
