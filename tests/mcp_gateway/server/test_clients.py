"""The official clients on each surface and transport, and the official conformance suite."""

import json
import subprocess
from pathlib import Path

import pytest
from jsonschema import ValidationError

from tests.support.hosts import COMMANDS, ENDPOINTS, WAYS
from tests.support.mcp_schemas import ERAS, HANDSHAKE, STATELESS, check
from tests.support.node import node, node_modules

pytestmark = pytest.mark.anyio

# The suite's other scenarios call tools, prompts and resources that only its own example server has.
ANY_ERA = {"completion-complete", "tools-list", "resources-list", "prompts-list", "dns-rebinding-protection"}
SCENARIOS = {
    HANDSHAKE: ANY_ERA | {"server-initialize", "server-session-lifecycle", "logging-set-level", "ping"},
    STATELESS: ANY_ERA | {"server-stateless", "http-header-validation", "caching", "sep-2164-resource-not-found"},
}


@pytest.fixture(scope="module")
def calls_for(daemon):
    """For each way in: a call that succeeds, a text in its result, and a call that fails."""
    run_id = daemon.run("Hello.")["run_id"]
    (daemon.workspace / "greeting.txt").write_text("Hello from a file.")

    def calls(way):
        if way == "catalog":
            tool, good, text, bad = "read", {"path": "greeting.txt"}, "Hello from a file.", {"path": "none.txt"}
        elif "gateway" in way:
            tool, good, text, bad = "wh_cortex", {"op": "health"}, "uptime", {"op": "job.wait", "args": {"id": "none"}}
        else:
            tool, good, text, bad = "get_run_status", {"run_id": run_id}, "Done.", {"run_id": "none"}
        return {"name": tool, "arguments": good}, text, {"name": tool, "arguments": bad}

    return calls


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("way", WAYS)
async def test_the_python_client_works(connect, calls_for, way, era):
    good, text, bad = calls_for(way)
    async with connect(way, official=True, era=era) as client:
        assert good["name"] in [tool.name for tool in (await client.list_tools()).tools]
        assert text in (await client.call_tool(**good)).content[0].text
        assert (await client.call_tool(**bad)).is_error
        assert (await client.list_resource_templates()).resource_templates
        await client.list_resources()
        await client.list_prompts()


def test_the_typescript_clients_work(daemon, calls_for):
    node_modules()
    visits = [(way, era) for way in WAYS for era in ERAS]
    servers = [
        {"era": era, "calls": calls_for(way)[::2]}
        | ({"url": daemon.url + way, "key": daemon.token} if way in ENDPOINTS else {"command": COMMANDS[way]})
        for way, era in visits
    ]
    command = [node(), Path(__file__).with_name("typescript_client.js"), json.dumps(servers)]
    for (way, era), seen in zip(visits, json.loads(subprocess.check_output(command, env=daemon.env)), strict=True):
        good, text, _ = calls_for(way)
        assert good["name"] in seen["tools"]
        assert seen["templates"]
        assert text in seen["results"][0]["content"][0]["text"]
        assert seen["results"][1]["isError"]
        assert {"tools/list", "tools/call"} <= {method for _, method in seen["messages"]}
        for message, method in seen["messages"]:
            check(message, era, method)


def test_the_conformance_scenarios_for_any_server_pass(new_daemon, tmp_path):
    suite = [node(22), node_modules() / ".bin/conformance", "server", "--suite", "all"]
    daemon = new_daemon(HARNESS_AUTH_DISABLED="true").start()  # The suite cannot send a key.
    for era, scenarios in SCENARIOS.items():
        options = ["--url", f"{daemon.url}/mcp/all", "--spec-version", era, "--output-dir", tmp_path / era]
        subprocess.run([*suite, *options], capture_output=True, timeout=100)
        for scenario in scenarios:
            (report,) = (tmp_path / era).glob(f"server-{scenario}-2*/checks.json")
            checks = [item for item in json.loads(report.read_text()) if not item.get("details", {}).get("untestable")]
            assert "SUCCESS" in {item["status"] for item in checks}
            assert not [item for item in checks if item["status"] == "FAILURE"]
    assert "Traceback" not in daemon.log


@pytest.mark.parametrize("era", ERAS)
def test_a_message_that_breaks_the_official_schema_fails_a_test(era):
    node_modules()
    result = {"tools": [{"name": "a"}], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
    with pytest.raises(ValidationError, match="inputSchema"):
        check({"jsonrpc": "2.0", "id": 1, "result": result}, era, "tools/list")
