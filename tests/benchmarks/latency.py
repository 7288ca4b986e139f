"""How soon a host gets its tool list, and a waiter its answer."""

import asyncio
import json
import statistics
import time
from datetime import datetime

import psutil

from tests.benchmarks import rig
from tests.benchmarks.rig import Row
from tests.benchmarks.throughput import harness_run
from tests.support.daemon import BIN, Daemon


def start_ms(command, env):
    started = time.perf_counter()
    with rig.Stdio(command, env) as server:
        assert server.request("tools/list")["tools"]
        return (time.perf_counter() - started) * 1000


async def start():
    commands = [
        [BIN / "harness-mcp"],
        [BIN / "harnessd", "--mcp"],
        [rig.peers_python(), "-P", rig.HERE / "peers/sdk_server.py"],
    ]
    with rig.harness() as daemon:
        rounds = [[start_ms(command, daemon.env) for command in commands] for _ in range(10)]
    *ours, theirs = (statistics.median(column) for column in zip(*rounds[1:], strict=True))
    for name, ms, target in zip(("harness-mcp", "harnessd --mcp"), ours, (5, 2), strict=True):
        yield Row(f"Start to `tools/list`, `{name}`", f"{ms:.0f} ms", f"MCP SDK: {theirs:.0f} ms", theirs / ms, target)
    on_empty = statistics.median(start_ms(commands[1], Daemon(rig.new_folder()).env) for _ in range(5))
    yield Row("The same on an empty home, which it sets up", f"{on_empty:.0f} ms")


async def tool(connection, name, **arguments):
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
    answer = await connection.request("POST", "/mcp/all", message)
    return json.loads(answer.rpartition(b"data: ")[2])["result"]["structuredContent"]


def ms_since(timestamp, now):
    return (now - datetime.fromisoformat(timestamp).timestamp()) * 1000


async def waking():
    with rig.scripted_model() as model, rig.harness(model) as daemon:
        connection, runs, jobs = await rig.Connection.to(daemon), [], []
        await harness_run(connection)
        for _ in range(60):
            run_id = (await tool(connection, "start_run", prompt="Please wait 0.03"))["run_id"]
            assert (await tool(connection, "wait_for_run", run_id=run_id))["status"] == "completed"
            answered = time.time()
            runs.append(ms_since(daemon.events(run_id)[-1]["timestamp"], answered))

            steps = [
                {"tool": "harness.start_run", "args": {"prompt": "Please wait 0.03"}, "resultKey": "run"},
                {"tool": "harness.wait_for_run", "args": {"run_id": "$run.run_id"}},
            ]
            job_id = (await tool(connection, "wh_call", steps=steps, sync=False))["jobId"]
            assert (await tool(connection, "wh_cortex", op="job.wait", args={"id": job_id}))["data"][
                "status"
            ] == "completed"
            answered = time.time()
            jobs.append(ms_since(daemon.get(f"/v1/jobs/{job_id}")["ended_at"], answered))
    for name, values in (("run", runs), ("job", jobs)):
        yield Row(f"From a {name}'s end to its waiter's answer, p95", "", "", rig.p95(values), 20, True, " ms")


async def breadth():
    """200 live runs, each followed on five streams."""
    with rig.scripted_model() as model, rig.harness(model, HARNESS_MAX_CONCURRENT_RUNS=200) as daemon:
        probe, waits = await rig.Connection.to(daemon), []
        await harness_run(probe)

        async def follow(run_id):
            connection = await rig.Connection.to(daemon)
            return await connection.request("GET", f"/v1/runs/{run_id}/events")

        async def run(number):
            await asyncio.sleep(number / 100)
            connection = await rig.Connection.to(daemon)
            run_id = json.loads(await connection.request("POST", "/v1/runs", {"prompt": "Please wait 4"}))["run_id"]
            return run_id, await asyncio.gather(*(follow(run_id) for _ in range(5)))

        everything = asyncio.gather(*map(run, range(200)))
        while not everything.done():
            started = time.perf_counter()
            await probe.request("GET", "/healthz")
            waits.append((time.perf_counter() - started) * 1000)
            await asyncio.sleep(0.01)
        for run_id, streams in everything.result():
            stored = daemon.events(run_id)
            for stream in streams:
                assert [json.loads(line[6:]) for line in stream.splitlines() if line.startswith(b"data: ")] == stored
    work = "`/healthz` p95, with 1,000 streams on 200 live runs"
    yield Row(work, "no event lost", "", rig.p95(waits), 50, True, " ms")


async def idling():
    """200 runs whose model is silent, each with three waiters and two streams."""
    with rig.scripted_model() as model, rig.harness(model, HARNESS_MAX_CONCURRENT_RUNS=200) as daemon:

        async def get(path):
            await (await rig.Connection.to(daemon)).request("GET", path)

        daemon.run("Please wait 0")
        runs, waiters = [daemon.start_run("Please wait 600") for _ in range(200)], []
        for run_id in runs:
            views = ["status?wait_seconds=600"] * 3 + ["events"] * 2
            waiters += [asyncio.create_task(get(f"/v1/runs/{run_id}/{view}")) for view in views]
            await asyncio.sleep(0.01)
        await asyncio.sleep(5)
        process = psutil.Process(daemon.process.pid)
        process.cpu_percent()
        await asyncio.sleep(15)
        percent = process.cpu_percent()
        assert all(waiter.cancel() for waiter in waiters)
    yield Row("An idle daemon with 1,000 waiters on 200 live runs", f"{percent:.1f}% of a core")
