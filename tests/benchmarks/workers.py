"""Runs a second with one worker and with two, when the model's latency is the limit."""

import asyncio
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from tests.benchmarks import rig
from tests.support import servers
from tests.support.daemon import Daemon
from tests.support.model_server import ModelServer, call, say

SLOTS = 4
ROUNDS = 2
MODEL_SECONDS = 5


def slow(answer):
    def turn(_):
        time.sleep(MODEL_SECONDS)
        return answer

    return turn


def runs_a_second(server, model, count):
    """From the first request to the last run's end. Each run is two model turns and a tool call."""
    scripts = [model.script(slow(call("ls")), slow(say("Done."))) for _ in range(count)]
    started = time.monotonic()
    for run_id in [server.start_run(script) for script in scripts]:
        assert server.wait(run_id)["output"] == "Done."
    return count / (time.monotonic() - started)


def measure():
    """Runs a second by the number of workers, for the same batch of runs."""
    figures = {}
    with servers.both() as (postgres, redis), ModelServer() as model, tempfile.TemporaryDirectory() as root:
        settings = servers.scale_out(postgres.url, redis.url)
        server = Daemon(Path(root).resolve(), model, HARNESS_MAX_CONCURRENT_RUNS=SLOTS, **settings)
        try:
            server.start(None, "--web-only")
            for count in (1, 2):
                server.twin().work()
                for run_id in [server.start_run("Hello.") for _ in range(2 * SLOTS)]:
                    server.wait(run_id)  # So that the new worker has loaded all that a run needs.
                figures[count] = runs_a_second(server, model, 2 * SLOTS * ROUNDS)
        finally:
            server.stop_all()
    return figures


async def workers():
    if not (shutil.which("redis-server") and shutil.which("pg_dump")):
        pytest.skip("needs PostgreSQL and Redis")
    with rig.on_cores(*rig.CORES):
        one, two = (await asyncio.to_thread(measure)).values()
    work = f"Runs a second, {SLOTS} slots a worker, {MODEL_SECONDS} s a model turn"
    yield rig.Row(work, f"Two workers: {two:.2f}", f"One worker: {one:.2f}", two / one, 1.8)
