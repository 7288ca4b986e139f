"""What is true of every surface and transport."""

import asyncio
import json
import re
from importlib.metadata import version

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness_site.auth.caller import HOME_CALLER
from mcp_gateway.server import rpc, surfaces
from mcp_gateway.server.connection import Channel, Client, Connection
from mcp_gateway.server.protocol import CAPABILITIES_KEY, CLIENT_KEY, VERSION_KEY, Server
from runs.toolkit.tool import Session
from tests.support.hosts import WAYS
from tests.support.mcp_schemas import STATELESS

pytestmark = pytest.mark.anyio

TEN = {
    *("start_run", "get_run_status", "list_runs", "steer_run", "submit_user_input", "subscribe_run"),
    *("list_conversations", "get_conversation", "search_conversations", "compact_conversation"),
}
FOUR = {"wh_discover", "wh_call", "wh_do", "wh_cortex"}
MORE = {"wait_for_run", "continue_run", "cancel_run", "get_run_diff", "undo_run", "apply_run", "fork_conversation"}
EXPECTED = {
    "/mcp": ("go-agent-harness", "1.0", TEN),
    **dict.fromkeys(("/mcp/gateway", "gateway bridge"), ("webharness-mcp", "1.0.0", FOUR)),
    **dict.fromkeys(("/mcp/all", "all bridge"), ("harness", version("django-agent-harness"), TEN | FOUR | MORE)),
    "proxy": ("harness-mcp", "1.0.0", {"start_run", "get_run_status", "wait_for_run", "continue_run", "list_runs"}),
}


def schemas_in(schema):
    yield schema
    for child in (*schema.get("properties", {}).values(), schema.get("items"), schema.get("additionalProperties")):
        if isinstance(child, dict):
            yield from schemas_in(child)


def assert_fits_every_host(tool):
    assert re.fullmatch(r"[a-z][a-z0-9_]{0,39}|AskUserQuestion", tool["name"])
    assert 0 < len(tool["description"].encode()) < 2000
    assert re.fullmatch("[A-Z][a-z0-9 ]+", tool["title"])
    assert tool["title"].count(" ") >= len(re.findall("[a-z][A-Z]", tool["name"]))
    assert "readOnlyHint" in tool["annotations"]
    assert tool["inputSchema"]["type"] == "object"
    assert "properties" in tool["inputSchema"]
    assert len(json.dumps(tool["inputSchema"])) < 4000
    for schema in schemas_in(tool["inputSchema"]):
        assert not schema.keys() & {"$ref", "anyOf", "oneOf", "allOf", "if"}, tool["name"]
        assert schema.get("type") != "array" or "items" in schema
        assert schema.get("type") != "object" or "properties" in schema or schema["additionalProperties"]


@pytest.mark.parametrize("way", WAYS)
async def test_a_surface_agrees_on_a_version(connect, way):
    async with connect(way, greet=False) as host:
        # A newer client asks this first, with or without its `_meta`.
        assert STATELESS in (await host.result("server/discover"))["supportedVersions"]
        for asked, agreed in {
            "2024-11-05": "2024-11-05",
            "2025-06-18": "2025-06-18",
            "2099-01-01": "2025-11-25",
        }.items():
            hello = await host.result("initialize", {"protocolVersion": asked, "capabilities": {}})
            assert hello["protocolVersion"] == agreed


@pytest.mark.parametrize("way", WAYS)
async def test_a_surface_describes_itself_and_its_tools_in_a_form_that_fits_every_host(connect, way):
    async with connect(way) as host:
        hello = host.greeting
        assert hello["serverInfo"]["title"] == "Harness"
        assert 0 < len(hello["instructions"].encode()) < 2000

        tools = (await host.result("tools/list"))["tools"]
        for tool in tools:
            assert_fits_every_host(tool)
        if way == "catalog":
            assert all(re.search(r" \[tier:(core|deferred) tags:[\w,-]+\]$", tool["description"]) for tool in tools)
        else:
            info = hello["serverInfo"]
            assert (info["name"], info["version"], {tool["name"] for tool in tools}) == EXPECTED[way]
            assert len(json.dumps({"tools": tools})) < 12_000


@pytest.mark.parametrize("way", WAYS)
async def test_a_surface_answers_bad_input_with_its_error_code_and_keeps_working(connect, way):
    async with connect(way) as host:
        for method, params, code in [
            ("no/such", {}, rpc.METHOD_NOT_FOUND),
            ("subscriptions/listen", {"notifications": {}}, rpc.METHOD_NOT_FOUND),
            ("tools/call", {}, rpc.INVALID_PARAMS),
            ("tools/call", {"name": "no_such_tool"}, rpc.INVALID_PARAMS),
            ("tools/list", {"cursor": "nonsense"}, rpc.INVALID_PARAMS),
            ("resources/read", {"uri": "harness://runs/none"}, rpc.RESOURCE_NOT_FOUND),
            ("resources/read", {"uri": "other://thing"}, rpc.RESOURCE_NOT_FOUND),
        ]:
            assert (await host.request(method, params))["error"]["code"] == code, method
        for malformed in (
            [],
            7,
            {"jsonrpc": "1.0", "method": "ping"},
            {"jsonrpc": "2.0", "id": None, "method": "ping"},
        ):
            await host.send_raw(json.dumps(malformed).encode())
            assert (await host.response(None))["error"]["code"] == rpc.INVALID_REQUEST
        for garbage in (b"{nope", b'"\xff"'):
            await host.send_raw(garbage)
            assert (await host.response(None))["error"]["code"] == rpc.PARSE_ERROR
        await host.send_raw(b"[" * 5000 + b"]" * 5000)
        assert "HARNESS_MAX_JSON_DEPTH" in (await host.response(None))["error"]["message"]
        await host.notify("notifications/cancelled", {"requestId": 999})
        await host.notify("notifications/unheard_of")
        assert await host.result("ping") == {}


@pytest.mark.parametrize("way", ["/mcp", "all bridge"])
async def test_a_stateless_request_carries_all_that_it_needs(connect, way):
    async with connect(way, era=STATELESS, greet=False) as host:
        listed = await host.result("tools/list")
        assert (listed["resultType"], listed["cacheScope"]) == ("complete", "private")
        assert listed["ttlMs"] > 0
        assert listed["_meta"]["io.modelcontextprotocol/serverInfo"]["title"] == "Harness"
        assert (await host.request("ping"))["error"]["code"] == rpc.METHOD_NOT_FOUND
        missing = await host.request("resources/read", {"uri": "harness://runs/none"})
        assert missing["error"]["code"] == rpc.INVALID_PARAMS
        lacking = await host.request("tools/list", {"_meta": {CAPABILITIES_KEY: None}})
        assert lacking["error"]["code"] == rpc.INVALID_PARAMS
        future = (await host.request("tools/list", {"_meta": {VERSION_KEY: "2099-01-01"}}))["error"]
        assert (future["code"], future["data"]["requested"]) == (rpc.UNSUPPORTED_VERSION, "2099-01-01")


async def test_a_batch_is_answered_only_in_the_versions_that_have_batches(connect):
    batch = [{"jsonrpc": "2.0", "id": id, "method": "ping"} for id in "ab"] + [{"jsonrpc": "2.0", "method": "x"}]
    async with connect("/mcp", era="2025-03-26") as host:
        await host.send_raw(json.dumps(batch).encode())
        assert [response["id"] for response in host.received[-1]] == ["a", "b"]
    async with connect("/mcp") as host:
        await host.send_raw(json.dumps(batch).encode())
        assert host.received[-1]["error"]["code"] == rpc.INVALID_REQUEST


KEYS = ["protocolVersion", "capabilities", "clientInfo", "name", "elicitation", "extensions", "requestId", "_meta"]
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=3) | st.sampled_from([STATELESS, "\u2028\x85\n"]),
    lambda values: (
        st.lists(values, max_size=2)
        | st.dictionaries(st.sampled_from([*KEYS, VERSION_KEY, CAPABILITIES_KEY, CLIENT_KEY]), values, max_size=3)
    ),
    max_leaves=6,
)
METHODS = st.sampled_from(["initialize", "server/discover", "ping", "notifications/cancelled"]) | JSON


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.fixed_dictionaries({"jsonrpc": st.just("2.0"), "method": METHODS, "params": JSON}, optional={"id": JSON}))
def test_no_message_causes_an_internal_error_or_a_broken_line(message):
    channel = Channel(Connection(Session()), HOME_CALLER, None)
    response = asyncio.run(Server(surfaces.RUNS, {}).handle(message, channel))
    assert (response or {}).get("error", {}).get("code") != rpc.INTERNAL_ERROR
    (line,) = rpc.encode(message).decode().splitlines()
    assert json.loads(line) == message
    if client := channel.connection.client:
        assert Client.of_session_id(client.new_session_id()) == client
