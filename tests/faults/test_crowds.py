"""Readers that never read, and processes that arrive together."""

import asyncio
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support import servers
from tests.support.model_server import call, say
from tests.support.needs import only_scaled_out
from tests.support.servers import EMBEDDED

MIB = 1024 * 1024


@pytest.mark.parametrize("server", ["daphne", pytest.param("uvicorn", marks=only_scaled_out)])
def test_readers_that_never_read_use_little_memory_and_delay_nobody(new_daemon, model, server):
    daemon = new_daemon().start(server)
    run_id = daemon.run("Hello.")["run_id"]
    # 40 MB of log, as a long run leaves it.
    daemon.sql("DELETE FROM runs_event WHERE run_id = %s", run_id)
    daemon.sql(
        "WITH RECURSIVE numbers (n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM numbers WHERE n < 799) "
        "INSERT INTO runs_event (run_id, seq, type, data) SELECT %s, n, 'tool.call.completed', %s FROM numbers",
        *(run_id, json.dumps({"output": "x" * 50_000})),
    )
    process, url = psutil.Process(daemon.process.pid), urlsplit(daemon.url)
    request = f"GET /v1/runs/{run_id}/events HTTP/1.1\r\nHost: {url.netloc}\r\nAuthorization: Bearer {daemon.token}"
    before = process.memory_info().rss

    with ExitStack() as readers:
        for _ in range(10):
            reader = readers.enter_context(socket.create_connection((url.hostname, url.port)))
            reader.sendall(f"{request}\r\n\r\n".encode())
            assert reader.recv(12) == b"HTTP/1.1 200"
        assert len(daemon.events(run_id)) == 800
        assert daemon.run("Hello.")["output"] == "Done."
        assert process.memory_info().rss - before < 100 * MIB
        assert daemon.stop() == 0


@only_scaled_out
def test_sigterm_with_streams_and_shells_exits_cleanly_and_the_runs_continue(new_daemon, model, mode):
    daemon = new_daemon(HARNESS_LEASE_SECONDS=600, **mode).start()
    folder = daemon.folder()
    stubborn = call("bash", command="trap '' TERM; echo $$ >> pids; echo go; while :; do sleep 1; done")
    runs = [daemon.start_run(model.script(stubborn, say("Done.")), workspace=folder) for _ in range(8)]
    with ExitStack() as streams:
        for run_id in runs:
            daemon.wait_for_event(run_id, "tool.output.delta")
            streams.enter_context(daemon.http.stream("GET", f"/v1/runs/{run_id}/events"))
        daemon.process.terminate()
        assert daemon.process.wait(10) == 0

    daemon.start()
    assert [daemon.wait(run_id)["output"] for run_id in runs] == ["Done."] * 8
    pids = (folder / "pids").read_text().split()
    assert (len(pids), any(psutil.pid_exists(int(pid)) for pid in pids)) == (8, False)
    assert "Traceback" not in daemon.log


@only_scaled_out
@pytest.mark.parametrize("is_scaled_out", [False, True])
def test_first_starts_at_once_make_one_database_and_one_set_of_secrets(new_daemon, is_scaled_out):
    first = new_daemon(**servers.scale_out(is_empty=True) if is_scaled_out else EMBEDDED)
    second = first.twin()
    with ThreadPoolExecutor(3) as threads:
        key = threads.submit(first.key, "admin")
        starts = {server: threads.submit(server.start) for server in (first, second)}
    serving = [server for server, start in starts.items() if not start.exception()]

    assert len(serving) == (2 if is_scaled_out else 1)
    assert is_scaled_out or "already running" in first.log + second.log
    assert "Traceback" not in first.log + second.log
    for server in serving:
        assert server.run("Hello.")["output"] == "Done."
        assert server.client(key.result()).get("/v1/runs").is_success


@only_scaled_out
@pytest.mark.anyio
async def test_the_daemon_and_several_stdio_servers_share_one_sqlite_file(new_daemon, model):
    from mcp import Client, StdioServerParameters

    daemon = new_daemon(**EMBEDDED)
    program = StdioServerParameters(command=str(daemon.script("harnessd")), args=["--mcp"], env=daemon.env)

    def script(name):
        return model.script(call("write", path="log", content=f"{name}\n", append=True), say(name))

    async def host(name):
        async with Client(program) as client:
            for number in range(10):
                result = await client.call_tool("spawn_agent", {"prompt": script(f"{name}{number}").prompt})
                assert result.content[0].text.startswith(f"{name}{number}\n"), result

    def rest():
        daemon.start()
        assert all(daemon.run(script(f"d{number}"))["output"] == f"d{number}" for number in range(10))

    await asyncio.gather(host("a"), host("b"), host("c"), asyncio.to_thread(rest))

    lines = (daemon.workspace / "log").read_text().split()
    assert sorted(lines) == [f"{name}{number}" for name in "abcd" for number in range(10)]
    assert daemon.sql("SELECT COUNT(*), COUNT(DISTINCT owner), MAX(epoch) FROM runs_run") == [(40, 4, 1)]
