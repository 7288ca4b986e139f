import asyncio
from typing import Annotated

from msgspec import Meta

from harness_site.db import db
from harness_site.errors import Forbidden
from harness_site.text import Json, shorten
from recipes.jobs import job_abandon, job_follow, job_get, job_is_for_call_of, job_start
from recipes.models import Job
from recipes.services import recipe_get, recipe_list, recipe_params, recipe_plan
from recipes.steps import masked
from runs.agent.blocks import for_session
from runs.agent.session import RunSession
from runs.toolkit import registry, truncate
from runs.toolkit.tool import Args, Call, Result, Tier


class RunRecipeArgs(Args):
    name: Annotated[str, Meta(description="Leave out to list the recipes and their parameters.")] = ""
    params: Json = {}
    job_id: Annotated[str, Meta(description="Instead of name: wait again for a recipe that had not ended.")] = ""


@registry.tool(tier=Tier.CAUTION, tags=("recipe", "automation", "workflow"), resumable=True, deferred=True)
async def run_recipe(call: Call, args: RunRecipeArgs) -> Result:
    """Run one of the user's recipes, a saved sequence of calls to their apps and tools, and get its last step's
    result. A step may wait for the user's consent."""
    caller, session = call.caller, call.session
    if not (args.name or args.job_id):
        recipes = [recipe.definition for recipe in await db(recipe_list, caller=caller)]
        lines = [f"{r.name}({', '.join(recipe_params(r))}) {shorten(r.description, 200)}" for r in recipes]
        return Result("\n".join(lines) or "There are no recipes.")
    job = await _job(call, args)
    try:
        job, approval = await job_follow(call, job.id)
    except asyncio.CancelledError:
        # A run is also interrupted when its process stops, and collects the result after it resumes.
        if not isinstance(session, RunSession) or session.run.cancel_requested:
            await job_abandon(caller=caller, job_id=job.id)
        raise
    if not job.has_ended:
        state = f"waits for a person's consent, at {approval.admin_url}" if approval else "is still running"
        return Result(f"The recipe {state}\nDo not start it again: call run_recipe with job_id {job.id}.")
    progress, error = job.progress, job.progress.error
    value = f"{error['message']}\n{error.get('body', '')}" if error else progress.value
    # An earlier step's text may quote a vault value.
    blocks = tuple(each if "data" in each else masked(each, progress.secrets) for each in progress.blocks)
    result = await for_session(call, Result(value, blocks))
    kept = truncate.head(result.text)
    note = f"\n[{kept.omitted_bytes} more bytes are at {job.admin_url}]" if kept.omitted_bytes else ""
    return Result(kept.text + note, result.blocks, failed=bool(error))


async def _job(call: Call, args: RunRecipeArgs) -> Job:
    if args.job_id:
        # A run uses the key of whoever started it, and that key's other jobs may have read the vault.
        job = await db(job_get, caller=call.caller, job_id=args.job_id)
        if not job_is_for_call_of(job, call.session.id):
            raise Forbidden(f"{job.id} was not started by run_recipe in this session.")
        return job
    recipe = await db(recipe_get, caller=call.caller, name=args.name)
    plan = recipe_plan(definition=recipe.definition, params=args.params)
    # After a crash, the repeated call finds the job that it started.
    return await job_start(caller=call.caller, plan=plan, idempotency_key=f"{call.session.id}:{call.id}")
