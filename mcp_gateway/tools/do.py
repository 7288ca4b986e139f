import time
from typing import Annotated

import msgspec
from msgspec import Meta

from harness_site.errors import HarnessError
from harness_site.text import Json
from mcp_gateway import envelopes
from mcp_gateway.calling import plan_call
from mcp_gateway.intents.base import Proposal
from mcp_gateway.intents.services import intent_plan
from recipes.checks import plan_bind, plan_check
from runs.toolkit import registry
from runs.toolkit.tool import Args, Call, Result, Tier

DEFAULT_LATENCY_SECONDS = 30


class DoArgs(Args, rename="camel"):
    intent: str
    app: str = ""
    dry: bool = False
    max_latency_ms: Annotated[float, Meta(gt=0)] | None = None


# Safe in itself: the gate decides on each tool that it reaches.
@registry.tool(tier=Tier.SAFE, catalog=False, tags=("gateway",))
async def wh_do(call: Call, args: DoArgs) -> Result:
    """Do what an intent in plain words asks, when you do not know the tool: by a recipe's trigger, keywords, meaning
    or a model. app limits it to one app. With dry, only get the plan, which wh_call takes as steps. no_match lists
    candidates."""
    seconds = args.max_latency_ms / 1000 if args.max_latency_ms else DEFAULT_LATENCY_SECONDS
    seconds, started = min(seconds, call.max_wait_seconds or seconds), time.monotonic()
    try:
        proposal = await intent_plan(caller=call.caller, text=args.intent, app=args.app, max_seconds=seconds)
    except HarnessError as error:
        return envelopes.refusal(error)
    about = _about(proposal)
    if args.dry:
        try:
            await plan_check(caller=call.caller, plan=proposal.plan)
        except HarnessError as error:
            return _failed(envelopes.refusal(error), about)
        return Result({"ok": True, **about})
    result = await plan_call(call.since(started, at_least_seconds=1), proposal.plan, extra=about)
    return _failed(result, about) if "error" in result.value else Result(result.value | about, result.blocks)


def _about(proposal: Proposal) -> Json:
    try:
        steps = plan_bind(proposal.plan)
    except HarnessError:  # The plan's check reports the error.
        steps = proposal.plan.steps
    plan = [{"tool": step.tool, "args": step.args} | msgspec.to_builtins(step) for step in steps]
    return {"plan": plan, "provider": proposal.provider, "confidence": proposal.confidence, "cached": proposal.cached}


def _failed(result: Result, about: Json) -> Result:
    cause = result.value["error"]
    error = {"code": "call_failed", "message": cause["message"], "callError": cause}
    if cause["code"] == "app_unreachable":
        error |= {"code": "app_unreachable", "bundleId": cause.get("bundleId")}
    return Result(result.value | {"error": error} | about, result.blocks, failed=True)
