"""Scaled out: runs a second as workers are added, and what they cost. In both modes: a run behind another caller's."""

import shutil
import statistics
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.benchmarks import rig
from tests.benchmarks.throughput import harness_run
from tests.support import servers
from tests.support.daemon import Daemon, eventually

SLOTS = 4
MODEL_SECONDS = 10
AHEAD = 130


@contextmanager
def cluster(model, **variables):
    """A server that executes nothing, with PostgreSQL and Redis."""
    with servers.both() as (postgres, redis):
        variables |= servers.scale_out(postgres.url, redis.url)
        server = Daemon(rig.new_folder(), model, HARNESS_MAX_COST_PER_DAY_USD=1e6, **variables)
        rig.write_sources(server.workspace)
        try:
            yield server.start(None, "--web-only"), postgres, redis
        finally:
            server.stop_all()


def cpu_seconds(programs):
    """With their child processes, which are PostgreSQL's connections."""
    total = 0
    for program in programs:
        for process in (top := psutil.Process(program.process.pid), *top.children()):
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
    return total


async def instant_model(model):
    """Each run is five model turns and four reads."""
    with cluster(model) as (server, postgres, redis):
        parts = {"workers": [], "server": [server], "PostgreSQL": [postgres], "Redis": [redis]}
        ended = "SELECT COUNT(*) FROM runs_run WHERE status = 'completed'"
        for count in (1, 2, 3):
            parts["workers"].append(server.twin().work())
            await rig.rate(server, harness_run, connections=32)  # So that the new worker has loaded all that it needs.
            before, [(ended_before,)] = {name: cpu_seconds(each) for name, each in parts.items()}, server.sql(ended)
            started = time.monotonic()
            await rig.rate(server, harness_run, connections=32, seconds=2 * rig.SECONDS)
            seconds = time.monotonic() - started
            used = {name: cpu_seconds(each) - before[name] for name, each in parts.items()}
            runs = server.sql(ended)[0][0] - ended_before
            costs = ", ".join(f"{name} {1000 * each / runs:.1f}" for name, each in used.items())
            load = f"{sum(used.values()) / seconds:.1f} of {len(rig.CORES)} cores busy. CPU ms a run: {costs}"
            yield rig.Row(f"Runs a second, instant model, workers: {count}", f"{runs / seconds:.0f}", load)


def slow_model(model):
    rates = []
    with cluster(model, HARNESS_MAX_CONCURRENT_RUNS=SLOTS) as (server, _, _):
        for _ in range(2):
            server.twin().work()
            for prompt, count in (("wait 0.2", 2 * SLOTS), (f"wait {MODEL_SECONDS}", 4 * SLOTS)):  # A warm-up first.
                started = time.monotonic()
                for run_id in [server.start_run(prompt) for _ in range(count)]:
                    assert server.wait(run_id)["status"] == "completed"
            rates.append(count / (time.monotonic() - started))
    work = f"Runs a second, {SLOTS} slots a worker, {MODEL_SECONDS} s of waiting for the model"
    return rig.Row(work, f"Two workers: {rates[1]:.2f}", f"One worker: {rates[0]:.2f}", rates[1] / rates[0], 1.8)


def behind_another_caller(server, mode):
    """From the request to its `run.started`, while the other's runs fill the 64 slots and never end."""
    for _ in range(AHEAD):
        server.start_run("wait 3600")
    eventually(lambda: server.sql("SELECT COUNT(*) FROM runs_run WHERE status = 'running'") == [(64,)])
    other, waits = server.client(server.key("runs:write", "runs:read")), []
    for _ in range(10):
        started = time.monotonic()
        run_id = other.post("/v1/runs", json={"prompt": "wait 0"}).json()["run_id"]
        server.wait_for_event(run_id, "run.started")
        waits.append(time.monotonic() - started)
        server.wait(run_id)
    ours = f"Median {1000 * statistics.median(waits):.0f} ms; the figure is the slowest of 10"
    return rig.Row(f"A run starts behind another caller's {AHEAD}, {mode}", ours, "", max(waits), 1, True, " s")


async def workers():
    with rig.scripted_model() as model, rig.on_cores(*rig.CORES):
        with rig.harness(model) as daemon:
            yield behind_another_caller(daemon, "one daemon")
        if not (shutil.which("redis-server") and shutil.which("pg_dump")):
            pytest.skip("needs PostgreSQL and Redis")
        with cluster(model) as (server, _, _):
            server.twin().work()
            yield behind_another_caller(server, "scaled out")
        yield slow_model(model)
        async for row in instant_model(model):
            yield row
