"""`wh_discover`: list and search the apps, capabilities and recipes."""

import re
from typing import Annotated, Literal

from msgspec import Meta

from harness_site.auth.caller import Caller
from harness_site.db import db
from harness_site.db.paging import limit_check
from harness_site.text import Json, json_text, shorten
from mcp_gateway.apps.app import App
from mcp_gateway.apps.foreign_schemas import signature
from mcp_gateway.apps.services import app_list, app_problems
from mcp_gateway.envelopes import entries_that_fit
from recipes.models import Recipe
from recipes.services import recipe_list, recipe_params, recipe_problems
from runs import shapes
from runs.models import AuditEntry
from runs.toolkit import names, registry
from runs.toolkit.search import tool_search
from runs.toolkit.tool import HARNESS_APP, Args, Call, Tier, Tool

DEFAULT_BYTES = 7_900
"""For the default mode, with no `limit`."""
PAGE_BYTES = 40_000
HINT_BYTES = 260
QUERY_LIMIT = 20
MAX_PROBLEMS = 5
AUDIT_WINDOW = 2_000
RECENT_CALLS = 3


class DiscoverArgs(Args):
    query: Annotated[str, Meta(max_length=4096, description="A name, or what you want done.")] = ""
    scope: Literal["apps", "capabilities", "recipes", "all"] = "all"
    app: str = ""
    mode: Literal["code", "raw", "method", "evidence", "full"] = "method"
    limit: int | None = None
    offset: Annotated[int, Meta(ge=0)] = 0

    @property
    def words(self) -> str:
        return self.query.strip().casefold()

    def shows(self, scope: str) -> bool:
        return self.scope in (scope, "all")

    def has(self, mode: str) -> bool:
        return self.mode in (mode, "full")


@registry.tool(tier=Tier.SAFE, read_only=True, catalog=False, tags=("gateway",))
async def wh_discover(call: Call, args: DiscoverArgs) -> Json:
    """List or search the user's apps, MCP servers, capabilities and recipes. Start here. For a capability's
    arguments use mode code (signatures) or raw (JSON Schemas); evidence shows health and recent calls."""
    caller, query = call.caller, args.words
    default_limit = QUERY_LIMIT if query else None
    limit = default_limit if args.limit is None else limit_check(args.limit)
    apps = sorted(await app_list(caller), key=lambda app: app.bundle_id == HARNESS_APP)
    problems = [app.error for app in apps if app.is_gone] + await app_problems(caller)
    if args.app:
        only = await names.app_resolve(caller, args.app)
        apps = [app for app in apps if app.bundle_id == only]
    tools = [tool for app in apps for tool in app.tools.values() if tool.enabled and registry.is_allowed(caller, tool)]
    found = await _matching(tools, query, args.offset + (limit or 0) + 1) if query else tools
    groups = _grouped(found, args)
    page = groups[args.offset :][:limit]

    result: Json = {"apps": [], "capabilities": [], "recipes": []}
    if args.shows("apps"):
        result["apps"] = _apps(apps, tools, [tool for group in page for tool in group], args)
    if args.shows("recipes"):
        problems += await db(recipe_problems, caller=caller)
    if problems:
        result["problems"] = _limited(problems)

    is_brief = args.mode == "method" and args.limit is None
    max_bytes = (DEFAULT_BYTES if is_brief else PAGE_BYTES) - HINT_BYTES
    hints = []
    if args.shows("recipes"):
        recipes = [each for each in await db(recipe_list, caller=caller) if query in _recipe_text(each)]
        free_bytes = max_bytes - shapes.size(result)
        skipped, free_bytes = (args.offset, free_bytes) if args.scope == "recipes" else (0, free_bytes // 3)
        result["recipes"] = entries_that_fit([_recipe(each, args) for each in recipes[skipped:][:limit]], free_bytes)
        if (end := skipped + len(result["recipes"])) < len(recipes):
            hints.append(f"More recipes: scope recipes, offset {end}.")
    if args.shows("capabilities"):
        calls = await db(_recent_calls, caller) if args.has("evidence") else {}
        entries = [_capability(group, args, calls) for group in page]
        entries = result["capabilities"] = entries_that_fit(entries, max_bytes - shapes.size(result))
        descriptions = [group[0].description for group in page]
        if args.mode == "method" and not _describe(entries, descriptions, max_bytes - shapes.size(result)):
            hints.append("Descriptions were cut to fit: ask with query or app.")
        if (end := args.offset + len(entries)) < len(groups):
            hints.append(f"More capabilities: offset {end}.")
    if not any(result[scope] for scope in ("apps", "capabilities", "recipes")):
        hints.append("Nothing matches. Try other words, or no query." if query else "There is nothing of that kind.")
    elif args.mode == "method":
        hints.append("Call one with wh_call({tool: 'app.capability', args}); mode code shows the args.")
    return result | {"hint": " ".join(hints)} if hints else result


def _limited(problems: list[str]) -> list[str]:
    more = [f"And {len(problems) - MAX_PROBLEMS} more."] if len(problems) > MAX_PROBLEMS else []
    return [shorten(problem, 300) for problem in problems[:MAX_PROBLEMS]] + more


def _describe(entries: list[Json], descriptions: list[str], max_bytes: int) -> bool:
    """Add the descriptions, and return whether they fit whole. If not, add first sentences while those fit."""
    parts = [{"description": text} for text in descriptions[: len(entries)]]
    if not (fit_whole := shapes.size(parts) <= max_bytes):
        parts = [{"description": shorten(re.split(r"(?<=\.)\s|\n", text, maxsplit=1)[0], 80)} for text in descriptions]
    for entry, part in zip(entries, entries_that_fit(parts, max_bytes), strict=False):
        entry |= part
    return fit_whole


async def _matching(tools: list[Tool], query: str, wanted: int) -> list[Tool]:
    """The tools with the query in their name, then in their description, then the nearest in meaning."""
    ranks = {tool: rank for rank, (tool, _) in enumerate(await tool_search(query, tools, len(tools)))}
    by_rank = sorted(tools, key=lambda tool: (tool.name.casefold() != query, ranks.get(tool, len(tools))))
    named = [tool for tool in by_rank if query in f"{tool.full_name}\n{tool.catalog_name}".casefold()]
    described = [tool for tool in by_rank if query in tool.description.casefold()]
    return list(dict.fromkeys([*named, *described, *list(ranks)[:wanted]]))


def _grouped(tools: list[Tool], args: DiscoverArgs) -> list[list[Tool]]:
    """Apps share one entry if their entries would be identical."""
    groups: dict[object, list[Tool]] = {}
    for tool in tools:
        schema = json_text(tool.schema) if args.has("code") or args.has("raw") else ""
        groups.setdefault((tool.name, tool.tier, tool.description, schema), []).append(tool)
    return list(groups.values())


def _apps(apps: list[App], tools: list[Tool], found: list[Tool], args: DiscoverArgs) -> list[Json]:
    """An app whose name has the query comes with all its tools, and any other with those that were found."""
    entries = []
    for app in apps:
        is_named = args.words in f"{app.bundle_id}\n{app.name}".casefold()
        offered = [tool.name for tool in (tools if is_named else found) if tool.app == app.bundle_id]
        if not app.is_gone and (is_named or offered):
            entries.append(_app(app, offered, args))
    return entries


def _app(app: App, capabilities: list[str], args: DiscoverArgs) -> Json:
    entry: Json = {"bundleId": app.bundle_id, "name": app.name, "port": app.port, "status": app.status}
    if app.error:
        entry["error"] = shorten(app.error, 2000 if args.has("evidence") else 300)
    if args.has("evidence"):
        entry["kind"] = app.kind
    return entry | {"capabilities": capabilities}


def _capability(group: list[Tool], args: DiscoverArgs, calls: dict[str, list[Json]]) -> Json:
    tool = group[0]
    entry: Json = {"name": tool.name, "tier": tool.tier, "apps": [each.app for each in group]}
    if args.has("code"):
        entry["signature"] = f"{tool.name}({{{signature(tool.schema)}}})"
    if args.has("raw"):
        entry["inputSchema"] = tool.schema
    if args.has("evidence"):
        entry["recentCalls"] = [recent for each in group for recent in calls.get(each.full_name, ())]
    if args.mode == "full":
        entry |= {"description": tool.description, "readOnly": tool.read_only}
    return entry


def _recent_calls(caller: Caller) -> dict[str, list[Json]]:
    """By tool, from the end of the audit log, which leaves out `safe` calls."""
    newest = AuditEntry.objects.order_by("-id")
    start = (newest.values_list("id", flat=True).first() or 0) - AUDIT_WINDOW
    calls: dict[str, list[Json]] = {}
    rows = newest.filter(id__gt=start, tenant=caller.tenant).values_list("tool", "created_at", "decision")
    for tool, at, decision in rows:
        if len(recent := calls.setdefault(tool, [])) < RECENT_CALLS:
            recent.append({"tool": tool, "at": at.isoformat(timespec="seconds"), "decision": decision})
    return calls


def _recipe_text(recipe: Recipe) -> str:
    return "\n".join([recipe.name, recipe.description, *recipe.triggers]).casefold()


def _recipe(recipe: Recipe, args: DiscoverArgs) -> Json:
    description = shorten(recipe.description, 2000 if args.mode == "full" else 200)
    entry = {"name": recipe.name, "description": description, "triggers": recipe.triggers}
    if params := recipe_params(recipe.definition):
        entry["params"] = params
    return entry | {"steps": recipe.steps} if args.has("raw") or args.has("code") else entry
