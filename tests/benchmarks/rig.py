"""What the benchmarks share: the two cores, the peers, a quick HTTP client, and the table's rows."""

import asyncio
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import httptools
import psutil

from tests.support.daemon import Daemon, eventually
from tests.support.settings import ROOT

HERE = Path(__file__).parent
PEERS = Path(os.environ.get("BENCH_PEERS", Path(sys.prefix) / "peers"))
CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, LOAD_CORE = CORES[0], CORES[-1]
SECONDS = float(os.environ.get("BENCH_SECONDS", 3))


@dataclass
class Row:
    work: str
    ours: str
    peer: str = ""
    figure: float = 0
    target: float | None = None
    is_ceiling: bool = False
    unit: str = "x"

    @property
    def cells(self):
        if self.target is None:
            return self.work, self.ours, self.peer, f"{self.figure:.3g}{self.unit}" * bool(self.figure), "", ""
        is_met = self.figure <= self.target if self.is_ceiling else self.figure >= self.target
        target = f"{'≤' if self.is_ceiling else '≥'} {self.target:g}{self.unit}"
        return self.work, self.ours, self.peer, f"{self.figure:.3g}{self.unit}", target, "yes" if is_met else "**no**"


def peers_python():
    """The peers have an environment of their own."""
    wanted, installed = (HERE / "peers/requirements.txt").read_text(), PEERS / "installed.txt"
    if not installed.exists() or installed.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", PEERS], check=True)
        subprocess.run(
            [PEERS / "bin/python", "-m", "pip", "install", "-q", "-r", HERE / "peers/requirements.txt"], check=True
        )
        installed.write_text(wanted)
    return PEERS / "bin/python"


@contextmanager
def on_cores(*cores):
    """Processes that start inside this stay on those cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def new_folder():
    return Path(tempfile.mkdtemp(dir=ROOT))


@contextmanager
def program(python, script, *arguments, core=SERVER_CORE):
    """A script that serves on the port given as its first argument."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with on_cores(core):
        process = subprocess.Popen([python, "-P", HERE / script, str(port), *map(str, arguments)], stdout=sys.stderr)

    def is_listening():
        assert process.poll() is None, f"{script} ended"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        eventually(is_listening, 60)
        yield SimpleNamespace(process=process, url=f"http://127.0.0.1:{port}", token=None)
    finally:
        process.kill()
        process.wait()


@contextmanager
def scripted_model():
    with program(sys.executable, "model.py", core=LOAD_CORE) as model:
        yield SimpleNamespace(url=f"{model.url}/v1")


def write_sources(folder):
    for number in range(4):
        (folder / f"file{number}.py").write_text("".join(f"value_{line} = {line} * {number}\n" for line in range(100)))


@contextmanager
def harness(model=None, server="daphne", prepare=None, **variables):
    daemon = Daemon(new_folder(), model, HARNESS_MAX_COST_PER_DAY_USD=1e6, **variables)
    write_sources(daemon.workspace)
    if prepare:
        prepare(daemon)
    try:
        with on_cores(SERVER_CORE):
            daemon.start(server)
        yield daemon
    finally:
        daemon.stop()


def megabytes(server):
    return psutil.Process(server.process.pid).memory_info().rss / 2**20


def p95(values):
    return statistics.quantiles(values, n=20)[-1]


class Stdio(subprocess.Popen):
    """An MCP server on the server's core, with its handshake done."""

    def __init__(self, command, env):
        with on_cores(SERVER_CORE):
            super().__init__(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "bench", "version": "1"}}
        self.request("initialize", **hello)
        self.send(method="notifications/initialized")

    def send(self, **message):
        self.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        self.stdin.flush()

    def request(self, method, **params):
        self.send(id=1, method=method, params=params)
        while "id" not in (answer := json.loads(self.stdout.readline())):
            pass
        return answer["result"]

    def call(self, name, /, **arguments):
        result = self.request("tools/call", name=name, arguments=arguments)
        assert not result.get("isError"), result
        return result


class Connection(asyncio.Protocol):
    """A keep-alive HTTP client, quick enough that the server is what is measured."""

    @classmethod
    async def to(cls, server):
        host, _, port = server.url.removeprefix("http://").partition(":")
        transport, self = await asyncio.get_running_loop().create_connection(cls, host, int(port))
        self.transport, self.parser = transport, httptools.HttpResponseParser(self)
        self.headers = {"host": f"{host}:{port}", "accept": "application/json, text/event-stream"}
        self.headers |= {"authorization": f"Bearer {server.token}"} if server.token else {}
        return self

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_header(self, name, value):
        self.answered_headers[name.lower()] = value

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self.done.set_result(bytes(self.body))

    def connection_lost(self, error):
        if hasattr(self, "done") and not self.done.done():
            self.done.set_exception(error or ConnectionError())

    async def request(self, method, path, body=b"", content_type="application/json"):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = self.headers | {"content-type": content_type, "content-length": len(body)}
        head = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.done, self.body, self.answered_headers = asyncio.get_running_loop().create_future(), bytearray(), {}
        self.transport.write(f"{method} {path} HTTP/1.1\r\n{head}\r\n".encode() + body)
        answer = await self.done
        assert self.parser.get_status_code() < 300, answer
        return answer


async def rate(server, work, *, prepare=None, connections=16, seconds=SECONDS):
    """How many times a second `work(connection)` completes."""
    done, deadline = 0, time.perf_counter() + seconds

    async def repeat(connection):
        nonlocal done
        while time.perf_counter() < deadline:
            await work(connection)
            done += 1

    opened = [await Connection.to(server) for _ in range(connections)]
    for connection in opened if prepare else ():
        await prepare(connection)
    started, cpu = time.perf_counter(), psutil.Process(server.process.pid).cpu_times()
    deadline = started + seconds
    await asyncio.gather(*map(repeat, opened))
    elapsed = time.perf_counter() - started
    if os.environ.get("BENCH_BY_CPU"):  # For work on a busy machine: count the server's own time only.
        elapsed = sum(psutil.Process(server.process.pid).cpu_times()[:2]) - sum(cpu[:2])
    for connection in opened:
        connection.transport.close()
    return done / elapsed


async def rates(*contestants, rounds=3):
    """The median rate of each `(server, work, prepare)`, in turns, after a round to warm up."""
    results = [
        [await rate(server, work, prepare=prepare) for server, work, prepare in contestants] for _ in range(rounds + 1)
    ]
    return [statistics.median(column) for column in zip(*results[1:], strict=True)]
