"""The resources of configured MCP servers."""

import asyncio
from typing import Annotated, Any

from msgspec import Meta

from harness_site.errors import HarnessError, NotFound
from harness_site.text import clean, shorten
from mcp_gateway.apps.configured import ServerApp
from mcp_gateway.apps.services import apps_known
from runs.agent.blocks import for_session
from runs.toolkit import registry, truncate
from runs.toolkit.tool import Args, Ask, Call, Result, Tier

Offset = Annotated[int, Meta(ge=0, description="Characters to skip, to continue an earlier result.")]


class ListArgs(Args):
    server: Annotated[str, Meta(description="Default: every server.")] = ""
    offset: Offset = 0


class ReadArgs(Args):
    server: str
    uri: str
    offset: Offset = 0


async def _servers(call: Call, name: str | None) -> list[ServerApp]:
    apps = (await apps_known(call.caller)).values()
    servers = {app.bundle_id: app for app in apps if isinstance(app, ServerApp) and app.server.enabled}
    if name is not None and name not in servers:
        message = f"There is no MCP server {shorten(name, 80)!r}. The servers are: {', '.join(servers) or 'none'}."
        raise NotFound(message, code="unknown_app", available=list(servers))
    return list(servers.values()) if name is None else [servers[name]]


def _page(text: str, offset: int) -> str:
    kept = truncate.head(clean(text)[offset:])
    if not kept.omitted_bytes:
        return kept.text
    return f"{kept.text}\n[There is more. Continue with offset={offset + len(kept.text)}.]"


def _line(app: ServerApp, resource: dict[str, Any]) -> str:
    uri, about = resource.get("uri") or resource["uriTemplate"], resource.get("description", resource["name"])
    return f"{app.bundle_id} {uri} - {shorten(about, 200)}"


@registry.tool(tier=Tier.SAFE, read_only=True, deferred=True, tags=("mcp", "resources"))
async def list_mcp_resources(call: Call, args: ListArgs) -> str:
    """List the documents and data that the connected MCP servers offer: server, URI or URI template, description."""

    async def listing(app: ServerApp) -> list[str]:
        try:
            return [_line(app, each) for each in await app.use_with_timeout(lambda link: link.list_resources())]
        except HarnessError as error:
            if args.server:
                raise
            return [f"[{error.message}]"]

    listings = await asyncio.gather(*map(listing, await _servers(call, args.server or None)))
    return _page("\n".join(line for lines in listings for line in lines), args.offset) or "There are no resources."


async def _must_ask(call: Call, args: ReadArgs) -> Ask | None:
    (app,) = await _servers(call, args.server)
    if app.server.tier in (Tier.SENSITIVE, Tier.DANGEROUS):
        return Ask(f"The owner has marked all of {app.bundle_id} as {app.server.tier}.")
    return None


@registry.tool(tier=Tier.SAFE, read_only=True, deferred=True, must_ask=_must_ask, tags=("mcp", "resources"))
async def read_mcp_resource(call: Call, args: ReadArgs) -> Result:
    """Read a resource of an MCP server, by a URI from list_mcp_resources."""
    (app,) = await _servers(call, args.server)
    pending = await app.pending(call, "resources/read")
    with app.limit:
        parts = await app.use(lambda link: link.read_resource(pending, args.uri), pending.roots)
    text = "\n".join(part["text"] for part in parts if "text" in part)
    blocks = tuple({"type": "resource", "resource": part} for part in parts if "text" not in part and not args.offset)
    return await for_session(call, Result(_page(text, args.offset), blocks))
