"""Commands that a host or a plan calls itself."""

import re

import pytest

from tests.runs.workspace.sandbox.network.conftest import new_host
from tests.support.gateway import Gateway, step
from tests.support.hosts import STATELESS, connect_to, stdio_host

pytestmark = pytest.mark.anyio


async def test_a_host_of_mcp_stdio_is_told_that_its_command_or_fetch_waits(world, daemon, approver):
    variables = daemon.env | {
        "PATH": world.variables["PATH"],
        "HARNESS_WORKSPACE": str(daemon.folder()),
        "HARNESS_MAX_WAIT_SECONDS": "0.3",
    }
    options = {"era": STATELESS, "capabilities": {"elicitation": {"form": {}}}}
    async with stdio_host([daemon.script("harnessd"), "--mcp"], variables, **options) as host:
        wh, name = Gateway(host, approver), new_host()
        shell_id = re.search(r"sh_\w+", await host.call("bash", command=f"curl -sS http://{name}/"))[0]
        approval = await wh.asked()
        assert f"connection to {name} waits" in await host.call("job_output", shell_id=shell_id)
        wh.answer(approval["id"])
        while "Still running" in (output := await host.call("job_output", shell_id=shell_id, offset=0, wait_seconds=1)):
            pass
        assert f"hello from {name}" in output

        fetch = {"name": "fetch", "arguments": {"url": f"http://{name}/"}}
        [approval_id] = (await host.result("tools/call", fetch))["inputRequests"]
        wh.answer(approval_id)
        reply = {"inputResponses": {approval_id: {"action": "accept", "content": {}}}}
        assert f"hello from {name}" in (await host.result("tools/call", fetch | reply))["content"][0]["text"]


async def test_a_plan_becomes_a_job_that_waits_for_its_commands_host(daemon, approver):
    key = daemon.key("tools:call", "runs:read")
    [(name,)] = daemon.sql("SELECT name FROM harness_site_apikey ORDER BY created_at DESC LIMIT 1")
    daemon.harness("grant", "harness.bash", "--key", name)
    async with connect_to(daemon, "/mcp/gateway", key=key) as host:
        wh, curl = Gateway(host, approver), step("harness.bash", command=f"curl -sS http://{new_host()}/")
        assert "nobody is there to ask" in (await wh.call(**curl, consent="deny"))["value"]
        asked = await wh.call(**curl, consent="prompt")
        assert asked["requires"]["capability"] == "network"
        wh.answer(asked["jobId"])
        assert "hello" in (await wh.cortex("job.wait", id=asked["jobId"]))["result"]
