"""Runs, tool calls and relayed calls a second, each beside its peer."""

import itertools
import json
from contextlib import ExitStack

import psutil

from tests.benchmarks import rig
from tests.benchmarks.rig import Row
from tests.support.daemon import eventually

OLD, NEW = "2025-11-25", "2026-07-28"
CLIENT = {"name": "bench", "version": "1"}
PROMPT = "Read the four files and say what they do."

_ids = itertools.count(1)


async def harness_run(connection):
    run_id = json.loads(await connection.request("POST", "/v1/runs", {"prompt": PROMPT}))["run_id"]
    events = await connection.request("GET", f"/v1/runs/{run_id}/events")
    assert b'"stop_reason":"finished"' in events, events[-1000:]
    assert events.count(b"value_99 =") == 4


async def agno_run(connection):
    form = f"message={PROMPT.replace(' ', '+')}&stream=true".encode()
    events = await connection.request("POST", "/agents/coder/runs", form, "application/x-www-form-urlencoded")
    assert b"event: RunCompleted" in events, events[-1000:]
    assert events.count(b"event: ToolCallCompleted") == 4


async def runs():
    folder = rig.new_folder()
    rig.write_sources(folder)
    with (
        rig.scripted_model() as model,
        rig.harness(model) as daemon,
        rig.program(rig.peers_python(), "peers/agno_app.py", model.url, folder) as agno,
    ):
        ours, theirs = await rig.rates((daemon, harness_run, None), (agno, agno_run, None))
        yield Row("Runs a second, Daphne", f"{ours:.0f}", f"Agno: {theirs:.1f}", ours / theirs, 3)
        ours, theirs = rig.megabytes(daemon), rig.megabytes(agno)
        yield Row("Memory after those runs", f"{ours:.0f} MB", f"Agno: {theirs:.0f} MB", ours / theirs, 1, True)


def calling(server, path, version, name, arguments, expected):
    """A contestant that calls one tool."""
    meta = {"protocolVersion": version, "clientInfo": CLIENT, "clientCapabilities": {}}
    params = {"name": name, "arguments": arguments}
    params |= (
        {"_meta": {f"io.modelcontextprotocol/{key}": value for key, value in meta.items()}} if version == NEW else {}
    )

    async def prepare(connection):
        if version == NEW:
            connection.headers |= {"mcp-method": "tools/call", "mcp-name": name}
        else:
            hello = {"protocolVersion": version, "capabilities": {}, "clientInfo": CLIENT}
            await connection.request("POST", path, {"jsonrpc": "2.0", "id": 0, "method": "initialize", "params": hello})
            connection.headers["mcp-session-id"] = connection.answered_headers[b"mcp-session-id"].decode()
            await connection.request("POST", path, {"jsonrpc": "2.0", "method": "notifications/initialized"})
        connection.headers["mcp-protocol-version"] = version

    async def work(connection):
        message = {"jsonrpc": "2.0", "id": next(_ids), "method": "tools/call", "params": params}
        answer = await connection.request("POST", path, message)
        assert expected in answer, answer
        assert b'"isError":true' not in answer, answer

    return server, work, prepare


async def calls():
    with (
        rig.scripted_model() as model,
        rig.harness(model, "uvicorn") as uvicorn,
        rig.harness(model, "daphne") as daphne,
        rig.program(rig.peers_python(), "peers/sdk_server.py") as sdk,
    ):
        # Runs that store two steps a second while they are asked about, and have a full list of messages.
        live = [(daemon, daemon.start_run("step 0.5", max_cost_usd=1000)) for daemon in (uvicorn, daphne)]

        def fewest_steps():
            return min(daemon.get(f"/v1/runs/{run_id}/status")["progress"]["steps"] for daemon, run_id in live)

        eventually(lambda: fewest_steps() > 8)
        for version in (OLD, NEW):
            before = fewest_steps()
            *ours, theirs = await rig.rates(
                *(
                    calling(daemon, "/mcp", version, "get_run_status", {"run_id": run_id}, b'"status":"running"')
                    for daemon, run_id in live
                ),
                calling(sdk, "/mcp", version, "echo", {"message": "hello"}, b"hello"),
            )
            assert fewest_steps() - before > 12 * rig.SECONDS, "The runs did not keep stepping."
            for server, rate, target in zip(("uvicorn", "Daphne"), ours, (2, 1), strict=True):
                work = f"`get_run_status` of a live run, calls a second, {version}, {server}"
                yield Row(work, f"{rate:,.0f}", f"MCP SDK: {theirs:,.0f}", rate / theirs, target)


async def relays():
    # The SDK's server fills the load's core before a quick relay fills its own, so a bare one is measured too.
    for name, script in (("the SDK's server", "peers/sdk_server.py"), ("a bare server", "echo_server.py")):
        *ours, theirs = await relay_rates([str(rig.peers_python()), "-P", str(rig.HERE / script)])
        for server, rate, target in zip(("uvicorn", "Daphne"), ours, (2, 1.5), strict=True):
            work = f"`wh_call` a second to {name}, {server}"
            yield Row(work, f"{rate:,.0f}", f"FastMCP: {theirs:,.0f}", rate / theirs, target)


async def relay_rates(upstream):
    servers = json.dumps([{"name": "up", "command": upstream[0], "args": upstream[1:]}])
    hello = {"message": "hello"}
    with ExitStack() as stack:
        contestants = []
        for server in ("uvicorn", "daphne"):
            daemon = stack.enter_context(rig.harness(None, server, HARNESS_MCP_SERVERS=servers))
            daemon.harness("grant", "up.echo")
            contestants.append(
                calling(daemon, "/mcp/gateway", OLD, "wh_call", {"tool": "up.echo", "args": hello}, b"hello")
            )
        proxy = stack.enter_context(rig.program(upstream[0], "peers/fastmcp_proxy.py", *upstream))
        contestants.append(calling(proxy, "/mcp", OLD, "echo", hello, b"hello"))
        for server, work, prepare in contestants:
            await rig.rate(server, work, prepare=prepare, seconds=0.5)
            # The upstream is not under test, so it moves to the other core.
            for child in psutil.Process(server.process.pid).children(recursive=True):
                for thread in child.threads():
                    psutil.Process(thread.id).cpu_affinity([rig.LOAD_CORE])
        return await rig.rates(*contestants)
