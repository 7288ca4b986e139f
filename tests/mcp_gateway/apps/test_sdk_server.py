"""A server on the official SDK, over both HTTP transports."""

import asyncio
import socket
import subprocess
import sys

import pytest
from mcp.types import ElicitResult

from tests.support import upstream_sdk
from tests.support.daemon import eventually
from tests.support.hosts import connect_to
from tests.support.mcp_schemas import HANDSHAKE


@pytest.fixture(scope="module")
def sdk_url():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        command = [sys.executable, "-P", upstream_sdk.__file__, str(listening.fileno())]
        with subprocess.Popen(command, pass_fds=[listening.fileno()]) as server:
            yield f"http://127.0.0.1:{listening.getsockname()[1]}/mcp"
            server.kill()


@pytest.mark.anyio
async def test_two_questions_at_once_over_http_each_reach_their_own_host(gateway, sdk_url):
    async def greet(who):
        async def show(context, params):
            return ElicitResult(action="accept", content={"name": f"{who}, asked {params.message!r}"})

        options = {"official": True, "era": HANDSHAKE, "elicitation_callback": show}
        async with connect_to(gateway.daemon, "/mcp/gateway", **options) as client:
            result = await client.call_tool("wh_call", {"tool": "sdk.greet_together", "args": {"who": who}})
        return result.structured_content["value"]["result"]

    gateway.add({"name": "sdk", "url": sdk_url})
    assert await asyncio.gather(greet("A"), greet("B")) == [f"{n} is {n}, asked 'sdk asks: Who is {n}?'" for n in "AB"]


def test_over_the_older_sse_transport_a_reply_over_the_limit_leaves_the_stream_usable(gateway, sdk_url):
    gateway.add({"name": "sdk", "url": sdk_url.replace("/mcp", "/sse"), "sse": True})
    assert "HARNESS_MAX_BODY_BYTES" in gateway.error("sdk.repeat", text="x", times=2_000_000)["message"]
    assert gateway.value("sdk.repeat", text="é", times=2) == {"result": "éé"}


def test_a_change_that_the_sdk_reports_only_in_the_newer_protocol_version_is_found(gateway, sdk_url):
    gateway.add({"name": "sdk", "url": sdk_url})
    assert gateway.call("sdk.grow") == {"ok": True, "value": {"result": ["one", "two"]}}
    eventually(lambda: "grown" in [tool["name"] for tool in gateway.server("sdk")["tools"]])
