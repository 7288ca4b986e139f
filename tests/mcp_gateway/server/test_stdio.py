"""The stdio transport and the catalog."""

import asyncio
import json
import subprocess
import sys

import psutil
import pytest

from harness_site.config import CHECKOUT
from tests.support import upstream
from tests.support.daemon import SECONDS, Daemon, eventually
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


@pytest.fixture(scope="module")
async def catalog(tmp_path_factory):
    """A host of the catalog, on an empty home, in an ASCII locale, and with a library that prints when imported."""
    place = Daemon(root := tmp_path_factory.mktemp("catalog"), LC_ALL="C", PYTHONIOENCODING="cp1252")
    (root / "sitecustomize.py").write_text(
        "import sys\nsys.addaudithook(lambda event, args: event == 'import' and args[0] == 'django' and print('noise'))"
    )
    (workspace := root / "chosen").mkdir()
    (workspace / "numbers").write_text("".join(f"{number}\n" for number in range(1, 20_001)))
    env = place.env | {"PYTHONPATH": str(root), "PYTHONCOERCECLOCALE": "0"}
    async with stdio_host([*COMMANDS["catalog"], "--mcp-workspace", str(workspace)], env) as host:
        host.workspace = workspace
        yield host


async def test_the_catalog_opens_no_port(catalog):
    assert psutil.CONN_LISTEN not in [each.status for each in psutil.Process(catalog.process.pid).net_connections()]


async def test_long_text_in_any_script_is_written_and_returned_unchanged(catalog):
    text = "Đ\u2028\x85" + "x" * 1_000_000
    await catalog.call("write", path="big.txt", content=text)

    assert (catalog.workspace / "big.txt").read_text(encoding="utf-8") == text
    assert "Đ\u2028" in await catalog.call("bash", command="head -c 5 big.txt")


async def test_a_command_cannot_read_the_hosts_messages(catalog):
    assert "stdin ended" in await catalog.call("bash", command="cat; echo stdin ended")


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        ("read", {"path": "numbers"}),
        ("bash", {"command": "cat numbers"}),
        ("bash", {"command": "tr -d '\\n' < numbers"}),
        ("grep", {"pattern": "1", "limit": 2000}),
    ],
)
async def test_a_long_result_is_cut_to_just_under_8_kb(catalog, tool, arguments):
    assert 6000 < len((await catalog.call(tool, **arguments)).encode()) < 8000


async def test_a_read_with_its_own_limit_may_be_longer(catalog):
    assert "2000\t2000" in await catalog.call("read", path="numbers", limit=2000)


async def test_a_file_outside_the_chosen_workspace_is_refused(catalog):
    assert "outside" in (await catalog.failure("read", path="../sitecustomize.py"))["message"]


async def test_todos_work_without_a_run(catalog):
    assert "[ ] Plan" in await catalog.call("todos", todos=[{"text": "Plan"}])


async def test_asking_the_user_needs_a_run(catalog):
    assert (await catalog.failure("AskUserQuestion", questions=[{"question": "Why?"}]))["code"] == "needs_a_run"


async def test_a_message_over_the_limit_is_refused(catalog):
    await catalog.send_raw(b'"' + b"x" * 9 * 2**20 + b'"')
    assert "HARNESS_MAX_BODY_BYTES" in (await catalog.response(None))["error"]["message"]


async def begin_sleeping(host):
    """The call's id, and its process."""
    arguments = {"command": "echo begun; exec sleep 501"}
    id = await host.begin("tools/call", {"name": "bash", "arguments": arguments, "_meta": {"progressToken": 1}})
    await host.next(where=lambda message: message.get("params", {}).get("message") == "begun")
    children = psutil.Process(host.process.pid).children
    return id, eventually(lambda: [child for child in children(True) if child.cmdline()[-1:] == ["501"]])[0]


async def test_cancelling_a_call_stops_its_command_and_sends_no_answer(catalog):
    id, sleeper = await begin_sleeping(catalog)
    await catalog.cancel(id)
    eventually(lambda: not sleeper.is_running())

    assert await catalog.result("ping") == {}
    assert id not in [message.get("id") for message in catalog.received]


async def test_closing_stdin_stops_the_running_command(connect):
    async with connect("catalog") as host:
        _, sleeper = await begin_sleeping(host)
    eventually(lambda: not sleeper.is_running() or sleeper.status() == psutil.STATUS_ZOMBIE)


async def test_a_call_that_needs_consent_returns_in_time_and_its_approval_has_one_use(connect, daemon, approver):
    marker = daemon.folder() / "ran"
    asking = {"command": f"echo once >> {marker}", "unsandboxed": True}
    async with connect("catalog", variables={"HARNESS_MAX_WAIT_SECONDS": "0.3"}) as host:
        pending = await host.failure("bash", **asking)
        assert (pending["code"], marker.exists()) == ("approval_pending", False)
        assert approver.post(f"/v1/approvals/{pending['approval_id']}/approve").is_success
        await host.call("bash", **asking)
        eventually(lambda: marker.exists() and marker.read_text())  # The call may return before its command ends.
        again = await host.failure("bash", **asking)
    assert marker.read_text() == "once\n"
    assert daemon.get(f"/v1/approvals/{again['approval_id']}")["status"] == "withdrawn"


async def test_consent_to_a_call_is_asked_by_dialog_with_and_without_a_handshake(connect, daemon, approver):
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
    async with stdio_host(COMMANDS["catalog"], place.env) as host, asyncio.timeout(SECONDS):
        answers = [await host.result("tools/call", call)]
        while answers[-1]["isError"]:
            assert value(answers[-1])["error"]["code"] == "still_running"
            answers.append(await host.result("tools/call", call))
    # If each call started it again, it would never end within one wait.
    assert (len(answers) > 1, value(answers[-1])) == (True, "sleep was called")
