"""`network.connect` and `mcp.call`: how an app calls URLs and other apps."""

from typing import Any, Literal

from harness_site import outbound
from harness_site.config import MIB
from harness_site.errors import Invalid
from harness_site.text import clean
from mcp_gateway.capabilities.base import capability
from runs import gate
from runs.toolkit.names import tool_resolve
from runs.toolkit.tool import Args, Call, Result, Tier
from runs.workspace import textfile
from runs.workspace.sandbox.network.reach import router_for

MAX_BODY_BYTES = MIB


class ConnectArgs(Args):
    url: str
    method: Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"] = "GET"
    headers: dict[str, str] = {}
    body: str = ""


class McpArgs(Args):
    server: str
    tool: str
    args: dict[str, Any] = {}


@capability("network.connect", Tier.DANGEROUS, tags=("web", "api", "download"))
async def connect(call: Call, args: ConnectArgs, app: str) -> dict[str, Any]:
    """Send an HTTP request to a public URL. Returns status, contentType and body, whatever the status."""
    # For a run, a grant of this capability must not open every host.
    router = router_for(call, args.url) if call.caller.lineage or call.caller.permissions.network == "deny" else None
    for name, value in args.headers.items():
        # Checked here, since the client's own error would quote the value, which may be a secret.
        if not ((name + value).isascii() and (name + value).isprintable() and value == value.strip()):
            raise Invalid(f"The header {name!r} must be printable ASCII, with no space or line break around its value.")
    reply = await outbound.request(
        args.method,
        args.url,
        headers=args.headers,
        content=args.body.encode() or None,
        max_bytes=MAX_BODY_BYTES,
        router=router,
    )
    return {
        "url": clean(reply.url),
        "status": reply.status,
        "contentType": clean(reply.media_type),
        "body": None if textfile.is_binary(reply.body) else reply.text,
        "truncated": reply.cut,
    }


# Resumable: it has no effect of its own, and the gate marks the call as begun when it lets the target run.
@capability("mcp.call", Tier.CAUTION, resumable=True, tags=("forward", "relay"))
async def mcp_call(call: Call, args: McpArgs) -> Result:
    """Call a tool of an MCP server or another app. It needs whatever consent that tool needs."""
    return await gate.call(call, await tool_resolve(call.caller, args.tool, app=args.server), args.args)
