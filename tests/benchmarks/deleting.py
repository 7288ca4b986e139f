"""How long another tenant's writes take while a cleanup deletes 50 conversations of 20,000 events each."""

import asyncio
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.benchmarks import rig
from tests.support import servers
from tests.support.history import history_lengthen
from tests.support.model_server import ModelServer

CONVERSATIONS = int(os.environ.get("BENCH_CONVERSATIONS", 50))
EVENTS = 20_000
MESSAGES = 200
PAUSE_SECONDS = 0.1


def measure(where, target, **settings):
    with ModelServer() as model, rig.harness(model, **settings) as server, ThreadPoolExecutor(1) as background:
        other = server.client(server.key("runs:read", "runs:write", tenant="other"))
        for _ in range(CONVERSATIONS):
            history_lengthen(server, server.run("Hello.")["run_id"], events=EVENTS, messages=MESSAGES)

        started, delays = time.perf_counter(), []
        cleanup = background.submit(
            server.http.post, "/v1/conversations/cleanup", json={"max_age_days": 1e-9}, timeout=600
        )
        while not cleanup.done():
            sent = time.perf_counter()
            run = other.post("/v1/runs", json={"prompt": "Hello."}).raise_for_status().json()
            delays.append(1000 * (time.perf_counter() - sent))
            status = other.get(f"/v1/runs/{run['run_id']}/status", params={"wait_seconds": 25}).json()
            assert status["status"] == "completed", status
            time.sleep(PAUSE_SECONDS)
        assert cleanup.result().json()["deleted"] == CONVERSATIONS
        seconds = time.perf_counter() - started

    work = f"Starting a run while {CONVERSATIONS * EVENTS:,} events are deleted, {where}, p95"
    ours = f"{len(delays)} requests, the slowest {max(delays):.0f} ms; the delete took {seconds:.0f} s"
    return rig.Row(work, ours, "", rig.p95(delays), target, is_ceiling=True, unit=" ms")


async def deleting():
    yield await asyncio.to_thread(measure, "on SQLite", None, **servers.EMBEDDED)
    if not (shutil.which("redis-server") and shutil.which("pg_dump")):
        pytest.skip("needs PostgreSQL and Redis")
    with servers.both() as (postgres, redis):
        yield await asyncio.to_thread(measure, "scaled out", 100, **servers.scale_out(postgres.url, redis.url))
