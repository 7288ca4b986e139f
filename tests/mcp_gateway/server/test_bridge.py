"""How the proxy and the bridge reach a daemon that may be down, restarted, or not theirs."""

import asyncio
import json
import socket
import threading
from contextlib import AsyncExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import psutil
import pytest

from tests.support.hosts import COMMANDS, connect_to, stdio_host, value
from tests.support.mcp_schemas import STATELESS
from tests.support.model_server import Hold, say
from tests.support.needs import only_embedded

pytestmark = pytest.mark.anyio

RELAYS = ("proxy", "all bridge")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def other_server():
    """A server that is not Harness, and the headers of each request that it got."""
    seen = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(dict(self.headers))
            self.send_error(502)

        do_POST = do_DELETE = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", seen
        server.shutdown()


async def test_hosts_stay_connected_while_the_daemon_is_down_comes_up_and_restarts(new_daemon, model):
    daemon = new_daemon(HARNESS_ADDR=free_address())
    hold = Hold()
    async with AsyncExitStack() as stack:
        proxy, bridge = [await stack.enter_async_context(connect_to(daemon, way)) for way in RELAYS]
        listener = await stack.enter_async_context(connect_to(daemon, "all bridge", era=STATELESS))
        await listener.begin("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
        await listener.next("notifications/subscriptions/acknowledged")
        listed = [await host.result("tools/list") for host in (proxy, bridge)]
        for host in (proxy, bridge):
            assert await host.result("prompts/list") == {"prompts": []}
            down = await host.failure("list_runs")
            assert down["code"] == "daemon_unreachable"
            assert down["message"].endswith(" start")

        await asyncio.to_thread(daemon.start)
        for host in (bridge, listener):
            await host.next("notifications/tools/list_changed")
        assert [await host.result("tools/list") for host in (proxy, bridge)] == listed
        direct = await stack.enter_async_context(connect_to(daemon, "/mcp", capabilities={"elicitation": {}}))
        run_id = (await bridge.call("start_run", prompt=model.script(say("Survived.", hold=hold)).prompt))["run_id"]
        await bridge.call("subscribe_run", run_id=run_id)
        params = {"name": "wait_for_run", "arguments": {"run_id": run_id}}
        waiting = await proxy.begin("tools/call", params)
        broken = await bridge.begin("tools/call", params | {"_meta": {"progressToken": 1}})
        await bridge.next("notifications/progress")
        await proxy.call("get_run_status", run_id=run_id)

        await asyncio.to_thread(daemon.stop)
        assert value((await bridge.response(broken))["result"])["error"]["code"] == "outcome_unknown"
        hold.release()
        await asyncio.to_thread(daemon.start)
        assert value((await proxy.response(waiting))["result"])["output"] == "Survived."
        assert (await bridge.next("run/completed"))["params"]["status"] == "completed"
        for host in (bridge, direct):
            assert (await host.call("get_run_status", run_id=run_id))["output"] == "Survived."
    assert "Traceback" not in daemon.log


@pytest.mark.parametrize("way", RELAYS)
async def test_loopback_is_reached_directly_whatever_the_http_proxy(connect, daemon, other_server, way):
    address, seen = other_server
    variables = dict.fromkeys(("HTTP_PROXY", "http_proxy", "ALL_PROXY"), f"http://{address}")
    variables |= {"NO_PROXY": "", "no_proxy": "", "HARNESS_ADDR": daemon.url.replace("127.0.0.1", "localhost")}
    async with connect(way, variables=variables) as host:
        assert "runs" in await host.call("list_runs")
    assert not seen


@pytest.mark.parametrize("way", RELAYS)
async def test_the_homes_token_goes_to_no_other_server(connect, daemon, other_server, way):
    address, seen = other_server
    async with connect(way, variables={"HARNESS_ADDR": address}) as host:
        assert "HARNESS_ADDR" in (await host.failure("list_runs"))["message"]
    assert seen
    assert daemon.token not in json.dumps(seen)


async def test_another_home_needs_a_key(connect, daemon, tmp_path):
    elsewhere = {"HARNESS_HOME": str(tmp_path)}
    async with connect("proxy", variables=elsewhere) as host:
        assert "HARNESS_API_KEY" in (await host.failure("list_runs"))["message"]
    async with connect("proxy", variables=elsewhere, key=daemon.token) as host:
        assert "runs" in await host.call("list_runs")


async def test_the_folder_of_the_launch_is_the_default_workspace_if_it_may_be_one(connect, daemon, tmp_path):
    inside = daemon.folder() / "naïve project"
    inside.mkdir()
    for launched_in, workspace, status in [
        (inside, inside, "completed"),
        (daemon.user_home, daemon.workspace, "completed"),
        (tmp_path, tmp_path, "waiting_for_approval"),
    ]:
        async with connect("all bridge", cwd=launched_in) as host:
            started = await host.call("start_run", prompt="Hello.")
        assert (started["workspace"], daemon.wait(started["run_id"])["status"]) == (str(workspace), status)
    daemon.post(f"/v1/runs/{started['run_id']}/cancel")


@only_embedded
async def test_hosts_that_launch_at_once_start_one_daemon_that_is_not_their_child(new_daemon, model):
    place = new_daemon(HARNESS_ADDR=free_address(), OF_THE_HOST="secret", OPENAI_BASE_URL=None, OPENAI_API_KEY=None)
    place.env["WAYLAND_DISPLAY"] = str(place.root / "screen")
    place.home.mkdir()
    saved = f"OPENAI_BASE_URL={model.url}\nPATH=/saved/bin:/usr/bin:/bin\nHARNESS_DESKTOP_NOTIFICATIONS=false\n"
    (place.home / ".env").write_text(saved)

    async def use(way):
        async with stdio_host([*COMMANDS[way], "--start"], place.env, cwd=place.workspace) as host:
            started = await host.call(
                "start_run", prompt="Hello.", workspace=str(place.user_home / "harness-workspace")
            )
            assert (await host.call("wait_for_run", run_id=started["run_id"]))["output"] == "Done."
            assert not psutil.Process(host.process.pid).children()

    try:
        await asyncio.gather(use("proxy"), use("all bridge"), use("all bridge"))
        daemon = psutil.Process(json.loads((place.home / "daemon.lock").read_text())["pid"])
        assert daemon.cwd() == "/"
        assert "OF_THE_HOST" not in daemon.environ()
        assert daemon.environ()["WAYLAND_DISPLAY"] == place.env["WAYLAND_DISPLAY"]
        assert daemon.environ()["PATH"].startswith("/saved/bin:")
        log = (place.home / "daemon.log").read_text()
        assert (log.count("is serving at"), "already running" in log, "/admin/login/" in log) == (1, False, False)
    finally:
        place.harness("stop")
    assert not daemon.is_running() or daemon.status() == psutil.STATUS_ZOMBIE


async def test_a_daemon_that_cannot_start_says_why_through_the_host(connect, daemon, other_server, tmp_path):
    address, seen = other_server
    env = daemon.env | {"HARNESS_ADDR": address, "HARNESS_HOME": str(tmp_path)}
    async with stdio_host([*COMMANDS["proxy"], "--start"], env) as host:
        assert "already in use" in (await host.failure("start_run", prompt="Private."))["message"]
    assert not seen
