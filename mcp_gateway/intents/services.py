"""Ask each provider in turn for a plan. The first plan is used."""

import re

from harness_site.auth.caller import Caller, Scope
from harness_site.config import config
from harness_site.db import db
from harness_site.errors import HarnessError, Invalid, NotFound, TooLarge, Unavailable
from harness_site.text import shorten
from mcp_gateway.apps.services import app_get, app_list
from mcp_gateway.intents import compiler, cortex, keywords
from mcp_gateway.intents.base import Intent, Proposal
from recipes.plans import Definition
from recipes.services import recipe_matching, recipe_plan
from recipes.steps import INTENT
from runs.toolkit.names import tool_resolve
from runs.toolkit.search import tool_search

MAX_CANDIDATES = 5
_ASKS_FOR_DEFINITION = re.compile(r"what(?: is|'s) an? ", re.IGNORECASE)


async def intent_plan(*, caller: Caller, text: str, app: str, max_seconds: float) -> Proposal:
    """Raises `intent_too_long`, `app_unreachable`, `llm_unavailable` or `no_match`."""
    caller.require(Scope.TOOLS_CALL)
    if (size := len(text.encode())) > config.max_intent_bytes:
        raise TooLarge(
            f"This intent has {size:,} bytes, and may have {config.max_intent_bytes:,} (HARNESS_MAX_INTENT_BYTES). "
            "Pass long text with wh_call.",
            code="intent_too_long",
        )
    if not text.strip():
        raise Invalid("The intent is empty. Say what to do.", code="no_match", candidates=[])
    try:
        apps = [await app_get(caller, app)] if app else await app_list(caller)
    except HarnessError as error:
        raise Unavailable(error.message, code="app_unreachable", **{"bundleId": app, **error.details}) from None
    if app and apps[0].is_gone:
        raise Unavailable(f"{app} is not running. Start it.", code="app_unreachable", bundleId=apps[0].bundle_id)
    tools = [tool for each in apps if not each.is_gone for tool in each.tools.values() if tool.enabled]
    intent = Intent(text, caller, apps[0].bundle_id if app else "", tools, max_seconds)

    problem = "No recipe or tool clearly fits, and there is no model to ask."
    try:
        guessers = () if _ASKS_FOR_DEFINITION.match(intent.request) else (keywords.propose, cortex.propose)
        for propose in (_by_recipe, *guessers, compiler.propose):
            if proposal := await propose(intent):
                return proposal
    except NotFound as error:
        problem = error.message
    candidates = [
        {"tool": tool.full_name, "description": shorten(tool.description, 200), "score": round(score, 2)}
        for tool, score in await tool_search(text, tools, MAX_CANDIDATES)
    ]
    raise NotFound(f"{problem.rstrip('.')}. If a candidate fits, use wh_call.", code="no_match", candidates=candidates)


async def _by_recipe(intent: Intent) -> Proposal | None:
    if not (recipe := await db(recipe_matching, caller=intent.caller, intent=intent.text)):
        return None
    if intent.app and not await _uses_only_app(intent, recipe.definition):
        return None
    return Proposal(recipe_plan(definition=recipe.definition, params={INTENT: intent.text}), "recipe", 1)


async def _uses_only_app(intent: Intent, definition: Definition) -> bool:
    try:
        return {(await tool_resolve(intent.caller, step.tool)).app for step in definition.steps} == {intent.app}
    except HarnessError:
        return False
