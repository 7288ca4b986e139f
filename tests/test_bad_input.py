"""Input past each limit, through each way in, to a daemon whose memory is capped."""

import json
import resource
import select
import socket
import sys
from contextlib import suppress
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.daemon import Daemon
from tests.support.gateway import step
from tests.support.hosts import connect_to
from tests.support.mcp_schemas import schemas
from tests.support.model_server import call, say

MIB = 2**20
SPARE_MEMORY = 300 * MIB
LONG = "x" * (MIB + 1)
MANY_STEPS = [step("harness.list_runs")] * 101
CHUNK = b"10000\r\n" + b" " * 0x10000 + b"\r\n"

pytestmark = pytest.mark.timeout(30, func_only=True)


@pytest.fixture(scope="module", autouse=True)
def schemas_fetched():
    """In a new checkout this installs from npm, which must not count against a test's time."""
    schemas()


@pytest.fixture(scope="module")
def daemons(model, tmp_path_factory):
    started = {}
    for server in ("daphne", "uvicorn"):
        started[server] = daemon = Daemon(tmp_path_factory.mktemp(server), model, HF_HUB_OFFLINE=1).start(server)
        asking = model.script(call("AskUserQuestion", questions=[{"question": "On?"}]), say("Done."))
        daemon.ids = {"ended": daemon.run("Hello.")["run_id"], "asking": daemon.run(asking)["run_id"]}
        if sys.platform == "linux":
            process = psutil.Process(daemon.process.pid)
            process.rlimit(resource.RLIMIT_DATA, [process.memory_info().data + SPARE_MEMORY] * 2)
    yield started
    for daemon in started.values():
        assert daemon.stop() == 0
        assert "Traceback" not in daemon.log, daemon.log


@pytest.fixture(params=["daphne", "uvicorn"])
def capped(daemons, request):
    return daemons[request.param]


def answer_to_endless(daemon, head, piece):
    """Send `piece` until an answer comes. Returns that, and how much it took."""
    sent, answer = 0, b""
    with socket.socket() as connection:
        connection.settimeout(10)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 0x10000)
        connection.connect(("127.0.0.1", urlsplit(daemon.url).port))
        connection.sendall(head.replace("\n", "\r\n").encode())
        with suppress(ConnectionError):
            while piece and not select.select([connection], [], [], 0)[0]:
                connection.sendall(piece)
                sent += len(piece)
                assert sent < 64 * MIB
        with suppress(ConnectionError):
            while not answer.endswith(b"}}") and (more := connection.recv(0x10000)):
                answer += more
    return answer.decode(), sent


@pytest.mark.parametrize("path", ["/v1/runs", "/mcp", "/admin/login/", "/healthz"])
def test_a_body_is_refused_while_it_arrives(capped, path):
    head, key = f"POST {path} HTTP/1.1\nHost: localhost\n", f"Authorization: Bearer {capped.token}\n"
    chunked = "Transfer-Encoding: chunked\n\n"

    for rest, piece in ((f"Content-Length: {2**40}\nExpect: 100-continue\n\n", b""), (chunked, CHUNK)):
        answer, _ = answer_to_endless(capped, head + key + rest, piece)
        assert answer.startswith("HTTP/1.1 413")
        assert "HARNESS_MAX_BODY_BYTES" in answer
    for stranger in ("", "Authorization: Bearer wrong\n", "Cookie: harness_session=0123456789abcdef\n"):
        answer, sent = answer_to_endless(capped, head + stranger + chunked, CHUNK)
        assert answer.startswith("HTTP/1.1 401")
        assert sent < 8 * MIB


@pytest.mark.parametrize("head", ["GET /", "GET / HTTP/1.1\nHost: localhost\nCookie: "])
def test_an_endless_request_line_or_header_is_cut_off(capped, head):
    answer, sent = answer_to_endless(capped, head, b"x" * 0x10000)

    assert answer[:12] in ("HTTP/1.1 400", "")
    assert sent < 8 * MIB


def test_a_large_body_is_taken_from_a_key_and_from_a_session(capped):
    padded = b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}'.ljust(8 * MIB)
    browser = capped.client()
    browser.get(capped.harness("login").stdout.strip())

    for content in (padded, iter([padded])):
        assert capped.http.post("/mcp", content=content).json()["result"] == {}
    assert browser.post("/healthz", content=padded).status_code == 200


def test_a_batch_has_a_limit_too(capped):
    hello = {"protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": {"name": "tests", "version": "1"}}
    greeting = capped.http.post("/mcp", json={"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello})
    session = {"Mcp-Session-Id": greeting.headers["Mcp-Session-Id"]}

    response = capped.http.post("/mcp", content=b"[" + b"0," * MIB + b"0]", headers=session)
    assert "HARNESS_MAX_PAGE_SIZE" in response.json()["error"]["message"]


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


REST = [
    ("PROMPT_BYTES", "/v1/runs", {"prompt": LONG}),
    ("PROMPT_BYTES", "/v1/runs", {"prompt": "a", "system_prompt": LONG}),
    ("PROMPT_BYTES", "/v1/runs/{ended}/continue", {"prompt": LONG}),
    ("PROMPT_BYTES", "/v1/runs/{ended}/steer", {"prompt": LONG}),
    ("PROMPT_BYTES", "/v1/runs/{asking}/input", {"answers": {"On?": LONG}}),
    ("PROMPT_BYTES", "/v1/conversations/{ended}/compact", {"summary": LONG}),
    ("PROMPT_BYTES", "/v1/schedules", {"cron": "0 0 1 1 *", "prompt": LONG}),
    ("PLAN_STEPS", "/v1/recipes", {"name": "long", "steps": MANY_STEPS}),
    ("JSON_DEPTH", "/v1/recipes", {"name": "deep", "steps": [step("harness.list_runs", a=nested(64))]}),
    *(
        ("PAGE_SIZE", f"/v1/{path}limit=201", None)
        for path in (
            *("runs?", "jobs?", "approvals?", "grants?", "schedules?", "conversations?", "conversations/search?q=a&"),
            *("conversations/{ended}/messages?", "conversations/{ended}/runs?"),
        )
    ),
]
MCP = [
    ("PROMPT_BYTES", "start_run", {"prompt": LONG}),
    ("PROMPT_BYTES", "continue_run", {"run_id": "{ended}", "prompt": LONG}),
    ("PROMPT_BYTES", "steer_run", {"run_id": "{ended}", "message": LONG}),
    ("PROMPT_BYTES", "submit_user_input", {"run_id": "{asking}", "input": LONG}),
    ("PROMPT_BYTES", "wh_call", {"tool": "harness.start_run", "args": {"prompt": LONG}}),
    ("PROMPT_BYTES", "spawn_agent", {"prompt": LONG}),
    ("PAGE_SIZE", "list_runs", {"limit": 201}),
    ("PAGE_SIZE", "list_conversations", {"limit": 201}),
    ("PAGE_SIZE", "search_conversations", {"query": "a", "limit": 201}),
    ("INTENT_BYTES", "wh_do", {"intent": "é" * 2049}),
    ("PLAN_STEPS", "wh_call", {"steps": MANY_STEPS}),
    ("PLAN_STEPS", "wh_cortex", {"op": "recipe.add", "args": {"recipe": {"name": "long", "steps": MANY_STEPS}}}),
]


@pytest.mark.parametrize(("limit", "path", "body"), REST, ids=[f"{path} {limit}" for limit, path, _ in REST])
def test_rest_names_the_limit(daemons, limit, path, body):
    daemon = daemons["daphne"]
    response = daemon.http.request("POST" if body else "GET", path.format(**daemon.ids), json=body)

    assert response.status_code in (400, 413)
    assert f"HARNESS_MAX_{limit}" in response.json()["error"]["message"]


@pytest.mark.anyio
@pytest.mark.parametrize("way", ["/mcp/all", "all bridge", "proxy", "catalog"])
async def test_mcp_names_the_limit_and_continues(daemons, way):
    daemon = daemons["daphne"]
    async with connect_to(daemon, way) as host:
        offered = {tool["name"] for tool in (await host.result("tools/list"))["tools"]}
        unnamed = []
        for limit, tool, arguments in MCP:
            if tool in offered:
                arguments = arguments | {
                    name: arguments[name].format(**daemon.ids) for name in arguments.keys() & {"run_id"}
                }
                said = json.dumps(await host.request("tools/call", {"name": tool, "arguments": arguments}))
                unnamed += [(tool, said[:300])] * (f"HARNESS_MAX_{limit}" not in said or len(said) > 8192)
        assert not unnamed
        lines = {"JSON_DEPTH": b"[" * (8 * MIB - 1)} | ({} if "/" in way else {"BODY_BYTES": b" " * (8 * MIB) + b"{}"})
        for limit, line in lines.items():
            await host.send_raw(line)
            assert f"HARNESS_MAX_{limit}" in (await host.response(None))["error"]["message"]
        assert await host.result("ping") == {}
