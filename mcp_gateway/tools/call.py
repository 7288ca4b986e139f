from harness_site.db import db
from harness_site.errors import HarnessError, Invalid
from harness_site.text import Json
from mcp_gateway import envelopes
from mcp_gateway.calling import plan_call
from recipes.plans import Consent, Plan, Step
from recipes.services import recipe_get, recipe_plan
from runs.toolkit import registry
from runs.toolkit.tool import Args, Call, Result, Tier


class CallArgs(Args, rename="camel"):
    tool: str = ""
    args: Json = {}
    steps: list[Step] = []
    recipe: str = ""
    params: Json = {}
    consent: Consent | None = None
    sync: bool = True
    workspace: str = ""
    idempotency_key: str = ""


# Safe in itself: the gate decides on each tool that it reaches.
@registry.tool(tier=Tier.SAFE, catalog=False, tags=("gateway",))
async def wh_call(call: Call, args: CallArgs) -> Result:
    """Call an app's capability: tool ("canary.sql.query") with args; or steps, in order, where "$key" or "${key.field}"
    is an earlier resultKey; or a recipe with params. Consent auto waits for the user, prompt returns a jobId, deny
    never asks. Given a jobId and no value, use wh_cortex job.wait."""
    try:
        plan = await _plan(call, args)
    except HarnessError as error:
        return envelopes.refusal(error)
    consent = args.consent or "auto"
    return await plan_call(call, plan, consent=consent, sync=args.sync, idempotency_key=args.idempotency_key)


async def _plan(call: Call, args: CallArgs) -> Plan:
    if bool(args.tool) + bool(args.steps) + bool(args.recipe) != 1 or (args.params if args.tool else args.args):
        raise Invalid("Give one of: tool with args, steps, or recipe with params.", code="invalid_arguments")
    if args.tool:
        return Plan.of_call(args.tool, args.args, args.workspace)
    if args.steps:
        return Plan(steps=args.steps, params=args.params, workspace=args.workspace)
    recipe = await db(recipe_get, caller=call.caller, name=args.recipe)
    return recipe_plan(definition=recipe.definition, params=args.params, workspace=args.workspace)
