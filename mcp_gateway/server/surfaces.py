"""What each MCP endpoint offers, and how its tools and their results look to a host."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass

import msgspec

from harness_site.config import config
from harness_site.errors import HarnessError
from harness_site.text import Json, shorten
from harness_site.upgrades import VERSION
from mcp_gateway.server.connection import Request
from mcp_gateway.server.rpc import INVALID_PARAMS, RpcError
from runs.toolkit.tool import HARNESS_APP, Result, Tool

SESSION_HEADER = "mcp-session-id"
MAX_WAIT_HEADER = "harness-max-wait-seconds"
FOLDER_HEADER = "harness-launch-folder"
BAD_CURSOR = "That cursor is not from this list. Start again without it."


@dataclass(frozen=True, kw_only=True, eq=False)
class Surface:
    name: str
    version: str
    instructions: str
    path: str = ""
    """Where the daemon serves it."""
    tools: tuple[str, ...] = ()
    """Empty for the catalog, whose tools can change."""

    @property
    def has_runs(self) -> bool:
        return "start_run" in self.tools


_START = (
    "Harness does long coding tasks in the background, in a sandbox. Give start_run the whole task, since the agent "
    "sees nothing of this chat, and the repository's absolute path as workspace. "
)
_WAIT = "Then call wait_for_run, and call it again for as long as it says timed_out. "
_APPROVAL = "At waiting_for_approval only the user can decide: show them the approval's link, then wait again. "
_GATEWAY = (
    "The wh_ tools reach the user's local apps and MCP servers. wh_discover finds a capability, wh_call calls it, and "
    "wh_do plans from plain words. If a call answers requires_consent, show the user how to approve it, then collect "
    "the result with wh_cortex job.wait; do not repeat the call."
)

RUNS = Surface(
    name="go-agent-harness",
    version="1.0",
    path="/mcp",
    instructions=_START + "Follow it with get_run_status, or with subscribe_run if you can receive notifications. "
    "At waiting_for_user, answer with submit_user_input. " + _APPROVAL + "steer_run corrects a run that is working. "
    "To follow up on one that has ended, start another with its conversation_id.",
    tools=(
        *("start_run", "get_run_status", "list_runs", "steer_run", "submit_user_input", "subscribe_run"),
        *("list_conversations", "get_conversation", "search_conversations", "compact_conversation"),
    ),
)
GATEWAY = Surface(
    name="webharness-mcp",
    version="1.0.0",
    path="/mcp/gateway",
    instructions=_GATEWAY,
    tools=("wh_discover", "wh_call", "wh_do", "wh_cortex"),
)
ALL = Surface(
    name="harness",
    version=VERSION,
    path="/mcp/all",
    instructions=_START + _WAIT + "At waiting_for_user, answer with submit_user_input and wait again. " + _APPROVAL
    + "steer_run corrects a run that is working, and cancel_run stops it. When it has ended, report its output and "
    "cost_usd, and review its changes with get_run_diff. continue_run follows up in the same conversation, undo_run "
    "reverts the changes, and fork_conversation tries another approach.\n\n" + _GATEWAY,
    tools=(
        *RUNS.tools,
        *("wait_for_run", "continue_run", "cancel_run", "get_run_diff", "undo_run", "apply_run", "fork_conversation"),
        *GATEWAY.tools,
    ),
)  # fmt: skip
PROXY = Surface(
    name="harness-mcp",
    version="1.0.0",
    path=ALL.path,  # For what REST does not have: resources, prompts and tasks.
    instructions=_START + _WAIT + "At waiting_for_user, answer with continue_run and wait again. " + _APPROVAL
    + "When it has ended, report its output and cost_usd. continue_run then follows up in the same conversation.",
    tools=("start_run", "get_run_status", "wait_for_run", "continue_run", "list_runs"),
)  # fmt: skip
CATALOG = Surface(
    name="go-agent-harness",
    version="1.0",
    instructions="Harness's coding tools, on one workspace. Paths are relative to it, and bash runs in a sandbox that "
    "can write nowhere else. Search with grep and glob, and read a file before you edit it.",
)
SERVED = {surface.path: surface for surface in (RUNS, GATEWAY, ALL)}

# These take as long as a run does, so a client may run them as tasks.
TASK_TOOLS = ("start_run", "continue_run", "wait_for_run")


@functools.lru_cache(maxsize=4096)
def describe(tool: Tool, surface: Surface) -> Json:
    name = tool.catalog_name if surface is CATALOG else tool.name
    entry: Json = {
        "name": name,
        "title": re.sub(r"_|(?<=[a-z])(?=[A-Z])", " ", name.removeprefix("wh_")).capitalize(),
        "description": tool.description,
        "inputSchema": _without_bounds(tool.schema) if tool.app == HARNESS_APP else tool.schema,
        "annotations": {"readOnlyHint": tool.read_only},
    }
    if surface is CATALOG:
        entry["description"] += f" [tier:{'deferred' if tool.deferred else 'core'} tags:{','.join(tool.tags)}]"
    if surface.has_runs and name in TASK_TOOLS:
        entry["execution"] = {"taskSupport": "optional"}
    if tool.output_schema and surface is not CATALOG:
        # A failure is structured too, and some clients validate it against this schema.
        fields = {name: field for name, field in tool.output_schema["properties"].items() if name != "error"}
        if surface is not ALL:
            entry["outputSchema"] = {"type": "object", "properties": _without_bounds(fields)}
        elif name in (*TASK_TOOLS, "get_run_status"):  # All tools share 12 KB, so only an outline of these fits.
            required = tool.output_schema["required"]
            outline = {
                name: field for name, field in fields.items() if name in required and field == {"type": "string"}
            }
            entry["outputSchema"] = {"type": "object", "properties": outline}
    return entry


def _without_bounds(schema: Json) -> Json:
    """Leave out the limits that only reject extreme values. They cost the model's context, and the server checks."""
    return {
        key: _without_bounds(value) if isinstance(value, dict) else value
        for key, value in schema.items()
        if key not in ("minLength", "maxLength", "exclusiveMinimum") and (key, value) != ("maximum", 2**31 - 1)
    }


def page(request: Request, name: str, entries: list[Json]) -> Json:
    """The page of a list that the request's cursor names."""
    cursor = request.params.get("cursor") or "0"
    if not (isinstance(cursor, str) and cursor.isdecimal() and len(cursor) < 10):
        raise RpcError(INVALID_PARAMS, BAD_CURSOR)
    end = int(cursor) + config.max_page_size
    return {name: entries[int(cursor) : end]} | ({"nextCursor": str(end)} if end < len(entries) else {})


def tool_page(request: Request, surface: Surface, tools: Iterable[Tool]) -> Json:
    return page(request, "tools", [describe(tool, surface) for tool in tools])


def unknown_tool(name: str, names: Iterable[str]) -> RpcError:
    choices = shorten(", ".join(names), 1000)
    return RpcError(INVALID_PARAMS, f"Unknown tool {shorten(name, 80)!r}. The tools are: {choices}")


def content(result: Result) -> Json:
    """A tool's result. Hosts show their model the text or the structure, so each is whole."""
    text = result.text
    shaped: Json = {"content": [{"type": "text", "text": text}, *result.blocks], "isError": result.failed}
    # Beside structured content, some hosts would show none of the blocks.
    if not isinstance(result.value, str) and text.startswith("{") and all(b["type"] == "text" for b in result.blocks):
        shaped["structuredContent"] = msgspec.Raw(text)
    return shaped


def failure(error: HarnessError, tool_name: str) -> Json:
    envelope = {"ok": False} if tool_name in GATEWAY.tools else {}
    return content(Result(envelope | error.as_json(), error.blocks, failed=True))
