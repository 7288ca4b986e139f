"""The stdio transport and the catalog."""

import json
import subprocess
import sys

import psutil
import pytest

from harness_site.config import CHECKOUT
from tests.support import upstream
from tests.support.daemon import eventually
from tests.support.hosts import COMMANDS, script, stdio_host, value
from tests.support.mcp_schemas import STATELESS

pytestmark = pytest.mark.anyio

LIST = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/list"})


@pytest.mark.parametrize(
    "command",
    [
        [script("harness-mcp")],
        [script("harness-mcp"), "--all"],
        [script("webharness-mcp")],
        [script("harnessd"), "--mcp", "--proxy"],
        [str(CHECKOUT / "manage.py"), "mcp_stdio", "--proxy"],
        ["-m", "harness_site", "mcp_stdio", "--gateway"],
    ],
)
def test_no_alias_of_the_proxy_or_bridge_loads_django_and_each_answers_a_closed_pipe(daemon, command):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *command], input=LIST, env=daemon.env, capture_output=True, text=True
    )
    assert "tools" in json.loads(done.stdout)["result"]
    assert done.returncode == 0
    assert "mcp_gateway" in done.stderr
    assert "django" not in done.stderr


def test_the_catalog_is_listed_without_loading_a_slow_library(daemon):
    command = [sys.executable, "-X", "importtime", script("harnessd"), "--mcp"]
    done = subprocess.run(command, input=LIST, env=daemon.env, cwd=daemon.workspace, capture_output=True, text=True)
    assert "tools" in json.loads(done.stdout)["result"]
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "django.db.models" in loaded
    slow = "openai anthropic mcp httpx2 jsonschema numpy rich rest_framework.views daphne tomlkit yaml PIL unfold.sites"
    assert not loaded & set(slow.split())


def test_a_server_whose_stdin_is_closed_from_the_start_exits_quietly(daemon):
    done = subprocess.run(["sh", "-c", '"$0" <&-', script("harness-mcp")], env=daemon.env, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


async def test_the_catalog_works_on_an_empty_home_and_gives_no_child_its_pipes(new_daemon, tmp_path):
    workspace, noisy = tmp_path / "chosen", tmp_path / "noisy"
    workspace.mkdir()
    noisy.mkdir()
    (noisy / "sitecustomize.py").write_text(
        "import sys\nsys.addaudithook(lambda event, args: event == 'import' and args[0] == 'django' and print('noise'))"
    )
    env = new_daemon(PYTHONPATH=noisy, LC_ALL="C", PYTHONIOENCODING="cp1252", PYTHONCOERCECLOCALE=0).env
    async with stdio_host([*COMMANDS["catalog"], "--mcp-workspace", str(workspace)], env) as host:
        assert psutil.CONN_LISTEN not in [each.status for each in psutil.Process(host.process.pid).net_connections()]
        text = "Đ\u2028\x85" + "x" * 1_000_000
        await host.call("write", path="big.txt", content=text)
        assert (workspace / "big.txt").read_text(encoding="utf-8") == text
        assert "Đ\u2028" in await host.call("bash", command="cat; head -c 5 big.txt")
        assert (await host.call("bash", command="seq 20000 | tee numbers")).count("\n") > 1000
        for tool, arguments in {
            "read": {"path": "numbers"},
            "bash": {"command": "cat big.txt"},
            "grep": {"pattern": ".", "limit": 2000},
        }.items():
            assert 6000 < len((await host.call(tool, **arguments)).encode()) < 8000
        assert "2000\t2000" in await host.call("read", path="numbers", limit=2000)
        assert (await host.failure("read", path="../noisy/sitecustomize.py"))["message"]
        assert "[ ] Plan" in await host.call("todos", todos=[{"text": "Plan"}])
        assert (await host.failure("AskUserQuestion", questions=[{"question": "Why?"}]))["code"] == "needs_a_run"

        await host.send_raw(b'"' + b"x" * 9 * 2**20 + b'"')
        assert "HARNESS_MAX_BODY_BYTES" in (await host.response(None))["error"]["message"]

        async def begin_sleeping(seconds):
            arguments = {"command": f"echo begun; exec sleep {seconds}"}
            id = await host.begin("tools/call", {"name": "bash", "arguments": arguments, "_meta": {"progressToken": 1}})
            children = psutil.Process(host.process.pid).children
            return id, eventually(lambda: [child for child in children(True) if child.cmdline()[-1:] == [seconds]])[0]

        id, sleeper = await begin_sleeping("501")
        await host.next(where=lambda message: message.get("params", {}).get("message") == "begun")
        await host.cancel(id)
        assert await host.result("ping") == {}
        eventually(lambda: not sleeper.is_running())
        _, sleeper = await begin_sleeping("502")
    assert id not in [message.get("id") for message in host.received]
    eventually(lambda: not sleeper.is_running() or sleeper.status() == psutil.STATUS_ZOMBIE)


async def test_a_call_that_needs_consent_returns_in_time_and_its_approval_has_one_use(connect, daemon, approver):
    marker = daemon.folder() / "ran"
    asking = {"command": f"echo once >> {marker}", "unsandboxed": True}
    async with connect("catalog", variables={"HARNESS_MAX_WAIT_SECONDS": "0.3"}) as host:
        pending = await host.failure("bash", **asking)
        assert (pending["code"], marker.exists()) == ("approval_pending", False)
        assert approver.post(f"/v1/approvals/{pending['approval_id']}/approve").is_success
        await host.call("bash", **asking)
        again = await host.failure("bash", **asking)
    assert marker.read_text() == "once\n"
    assert daemon.get(f"/v1/approvals/{again['approval_id']}")["status"] == "withdrawn"


async def test_consent_to_a_call_is_asked_by_dialog_in_both_eras(connect, daemon, approver):
    params = {"name": "bash", "arguments": {"command": "echo outside", "unsandboxed": True}}
    async with connect("catalog", capabilities={"elicitation": {"url": {}}}) as host:
        calling = await host.begin("tools/call", params)
        dialog = await host.next("elicitation/create")
        await host.reply(dialog, action="decline")
        assert dialog["params"]["url"] in value((await host.response(calling))["result"])["error"]["message"]
        host.check_all()

        host.era, host.received = STATELESS, []
        needed = await host.result("tools/call", params)
        ((approval_id, asked),) = needed["inputRequests"].items()
        assert asked["params"]["url"] == dialog["params"]["url"]
        retry = params | {"inputResponses": {approval_id: {"action": "accept"}}}
        calling = await host.begin("tools/call", retry)
        assert approver.post(f"/v1/approvals/{approval_id}/approve").is_success
        assert "outside" in value((await host.response(calling))["result"])
        assert value(await host.result("tools/call", retry))["error"]["code"] == "outcome_unknown"


async def test_the_catalog_comes_in_pages_and_says_when_a_server_adds_to_it(new_daemon):
    place = new_daemon(HARNESS_MAX_PAGE_SIZE=7)

    async def names():
        pages = [await host.result("tools/list")]
        while "nextCursor" in pages[-1]:
            pages.append(await host.result("tools/list", {"cursor": pages[-1]["nextCursor"]}))
        assert len(pages[0]["tools"]) == 7
        return [tool["name"] for page in pages for tool in page["tools"]]

    async with stdio_host(COMMANDS["catalog"], place.env) as host:
        before = await names()
        assert {"read", "write", "edit", "bash", "ls", "glob", "grep"} <= set(before)
        place.harness("server", "add", "up", "--", sys.executable, upstream.__file__, json.dumps({"tools": ["echo"]}))
        await host.next("notifications/tools/list_changed")
        assert sorted(await names()) == sorted({*before, "mcp_up_echo"})


async def test_a_call_waits_for_a_server_that_starts_too_slowly_for_the_first_list(new_daemon):
    up, gate = upstream.stdio("up", tools=["echo"]), (place := new_daemon()).root / "may_start"
    script = f'until [ -e {gate} ]; do sleep 0.05; done; exec "$@"'
    slow = up | {"command": "sh", "args": ["-c", script, "sh", up["command"], *up["args"]], "tier": "caution"}
    async with stdio_host(COMMANDS["catalog"], place.env | {"HARNESS_MCP_SERVERS": json.dumps([slow])}) as host:
        assert "mcp_up_echo" not in [tool["name"] for tool in (await host.result("tools/list"))["tools"]]
        calling = await host.begin("tools/call", {"name": "mcp_up_echo", "arguments": {"text": "hi"}})
        gate.touch()
        assert value((await host.response(calling))["result"]) == {"text": "hi"}


async def test_a_servers_slow_call_returns_in_time_and_is_collected_by_repeating_it(new_daemon):
    servers = json.dumps([upstream.stdio("up", tools=["sleep"]) | {"tier": "caution"}])
    place = new_daemon(HARNESS_MCP_SERVERS=servers, HARNESS_MAX_WAIT_SECONDS=0.2)
    call = {"name": "mcp_up_sleep", "arguments": {"seconds": 0.5}}
    async with stdio_host(COMMANDS["catalog"], place.env) as host:
        answers = [await host.result("tools/call", call)]
        while answers[-1]["isError"] and len(answers) < 50:
            assert value(answers[-1])["error"]["code"] == "still_running"
            answers.append(await host.result("tools/call", call))
    # Started anew each time, it would never end within one wait.
    assert (len(answers) > 1, value(answers[-1])) == (True, "sleep was called")
