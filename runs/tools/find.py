"""`find_tool`: how a model reaches the tools that are left out of its prompt."""

from typing import Annotated

from msgspec import Meta

from harness_site.text import shorten
from runs.agent.calls import Found
from runs.agent.session import RunSession
from runs.toolkit import registry
from runs.toolkit.search import is_about, tool_search
from runs.toolkit.tool import Args, Call, Tier

MAX_FOUND = 5


class FindArgs(Args):
    query: Annotated[str, Meta(min_length=1, description="A few words, or a tool's name.")]


@registry.tool(tier=Tier.SAFE, tags=("tools", "search"), read_only=True, workspace=True)
async def find_tool(call: Call, args: FindArgs) -> str:
    """Load more tools: subagents, git status, diff and history, earlier conversations, schedules, recipes, your
    context, and the user's MCP servers (issue trackers, browsers, databases)."""
    session, catalog = call.session, await registry.catalog(call.caller)
    # A run already has the core tools. A host may have hidden any of them from its model.
    tools = [tool for tool in catalog.values() if tool.deferred or not isinstance(session, RunSession)]
    if named := catalog.get(args.query.strip()):
        found = [named]
    else:
        ranked = await tool_search(args.query, tools, MAX_FOUND)
        # Each tool that is found stays in the prompt, so those that score far below the best are left out.
        close = {tool: score for tool, score in ranked if score >= ranked[0][1] * 0.8}
        found = [tool for tool, score in close.items() if await is_about(args.query, tool, score)]
    if not found:
        names = shorten(", ".join(dict.fromkeys(tool.catalog_name for tool in (*close, *tools))), 1000)
        return f"There is no such tool, and none was loaded. Work without it, or ask for one of these by name: {names}"
    if isinstance(session, RunSession):
        session.state(Found)[call.id] = tuple(tool.catalog_name for tool in found if tool.deferred)
        activated = session.run.progress.activated
        for tool in found:
            if tool.deferred and tool.catalog_name not in activated:
                activated.append(tool.catalog_name)
                session.journal.changed("progress")
                session.journal.emit("tool.activated", tool=tool.catalog_name, call_id=call.id)
    lines = (f"{tool.catalog_name}: {shorten(' '.join(tool.description.split()), 300)}" for tool in found)
    return "\n".join(["These are the closest, and you can call them now:", *lines])
