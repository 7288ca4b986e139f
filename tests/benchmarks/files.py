"""The file tools, `bash` and the record of changes, in a repository of 60,000 different files."""

import asyncio
import json
import random
import shutil
import statistics
import subprocess
import time
from itertools import pairwise

from tests.benchmarks import rig
from tests.benchmarks.rig import Row
from tests.runs.workspace.changes.helpers import SCANNING
from tests.support.daemon import BIN
from tests.support.model_server import ModelServer, call, say
from tests.support.needs import need
from tests.support.trees import sh

ROUNDS = 9
FILES = 60_000
LAST_FILE = "package23/module1199/file49.py"
CASES = [
    ("`grep`, 30 matches", "grep", {"pattern": r"needle_\w+"}, ["rg", "-n", r"needle_\w+"]),
    ("`glob`, 1,200 matches", "glob", {"pattern": "file7.py"}, ["rg", "--files", "-g", "file7.py"]),
    ("`read`", "read", {"path": LAST_FILE}, ["rg", "-n", "", LAST_FILE]),
    ("`bash true`", "bash", {"command": "true"}, ["bash", "-c", "true"]),
]
LARGE_WRITE = "mkdir -p large; for n in $(seq 100); do head -c 4000000 /dev/urandom > large/$n; done"


def make_tree(folder):
    """No two files are alike. Half have under 2 KB, and a few have over 50 KB."""
    chance = random.Random(1)
    words = ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=chance.randint(3, 10))) for _ in range(5000)]
    lines = ["def {}_{}({}):\n    return {}({})\n".format(*chance.choices(words, k=5)) for _ in range(50_000)]
    for number in range(FILES):
        path = folder / f"package{number // 2500}/module{number // 50}/file{number % 50}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        body = "".join(chance.choices(lines, k=1 + int(chance.lognormvariate(3.5, 1.1))))
        path.write_text(f"# {number}\n{body}" + "needle_here = 1\n" * (number % 2000 == 0))
    (folder / ".gitignore").write_text("".join(f"*.{word}\n/{word}/\n" for word in words[:75]))
    sh(folder, "git init -q && git -c core.bigFileThreshold=1 add . && git -c gc.auto=0 commit -qm First")
    time.sleep(1)  # Git reads again each file that is as new as its index.
    sh(folder, "git status --porcelain; sync")


def program_ms(command, folder):
    started = time.perf_counter()
    with rig.on_cores(rig.SERVER_CORE):
        subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=True)
    return (time.perf_counter() - started) * 1000


def host_ms(host, name, arguments):
    started = time.perf_counter()
    host.call(name, **arguments)
    return (time.perf_counter() - started) * 1000


def steps_ms(daemon, model, *turns):
    """Each turn's whole step, from the model's answer to the next request: the call, its record and its commits."""
    asked = []

    def timed(turn):
        return lambda _: asked.append(time.perf_counter()) or (turn() if callable(turn) else turn)

    script = model.script(*map(timed, (*turns, say("."))))
    run = daemon.run(script)
    assert run["stop_reason"] == "finished", run
    assert not any(payload["error"] for payload in daemon.events(run["run_id"], "tool.call.completed"))
    return [(after - before) * 1000 for before, after in pairwise(asked)]


def row(work, ours, peer, theirs):
    cells = work, f"{ours:.3g} ms", f"`{peer[0]}`: {theirs:.3g} ms"
    return (
        Row(*cells, ours - theirs, 30, True, " ms more") if peer[0] == "bash" else Row(*cells, ours / theirs, 2, True)
    )


def megabytes_in(folder):
    return int(sh(folder, "du -sk .").split()[0]) / 1024


def first_command(daemon, model, *, is_target):
    """In a folder that this daemon has not seen. Disk is measured while the run is live, when it takes the most."""
    warm = daemon.run(model.script(call("bash", command="true"), say(".")), workspace=daemon.workspace / "package0")
    assert warm["status"] == "completed", warm
    status_ms = statistics.median(program_ms(["git", "status"], daemon.workspace) for _ in range(5))
    before, taken = megabytes_in(daemon.home), []
    first, _ = steps_ms(
        daemon,
        model,
        call("bash", command=f"echo first >> {LAST_FILE}"),
        lambda: taken.append(megabytes_in(daemon.home) - before) or call("ls"),
    )
    cells = f"{first:,.0f} ms", f"`git status`: {status_ms:.3g} ms", first / status_ms
    if not is_target:
        return [Row("The first command, without a listener", *cells)]
    disk = Row("The disk that it takes", f"{taken[0]:.2g} MB", "", taken[0], 15, True, " MB")
    return [Row("The first command", *cells, 5, True), disk]


def later_command(daemon, model, *, is_target):
    commands = [f"echo {number} >> {LAST_FILE}" for number in range(ROUNDS + 1)]
    ours = statistics.median(steps_ms(daemon, model, *(call("bash", command=each) for each in commands))[1:])
    bare = statistics.median(program_ms(["bash", "-c", each], daemon.workspace) for each in commands)
    work = "A later command that changes one file" + ("" if is_target else ", without a listener")
    return Row(
        work, f"{ours:.3g} ms", f"`bash`: {bare:.3g} ms", ours - bare, 30 if is_target else None, True, " ms more"
    )


async def large_write(daemon, model):
    """New files, then the same files written over, with the diff and the undo of each, while another caller asks."""

    def work():
        run_ids = [daemon.run(model.script(call("bash", command=LARGE_WRITE), say(".")))["run_id"] for _ in range(2)]
        for run_id in reversed(run_ids):
            assert daemon.get(f"/v1/runs/{run_id}/diff")["total_files"] == 100
            assert len(daemon.post(f"/v1/runs/{run_id}/undo")["restored"]) == 100

    probe, waits = await rig.Connection.to(daemon), []
    working = asyncio.ensure_future(asyncio.to_thread(work))
    while not working.done():
        started = time.perf_counter()
        await probe.request("GET", "/v1/runs?limit=1")
        waits.append((time.perf_counter() - started) * 1000)
        await asyncio.sleep(0.01)
    await working
    peak = int(sh("/", f"grep VmHWM /proc/{daemon.process.pid}/status").split()[1]) / 1024
    yield Row("A command that writes 400 MB: the daemon's peak memory", f"{peak:.0f} MB", "", peak, 250, True, " MB")
    yield Row("Others' requests meanwhile, p95", f"at most {max(waits):.0f} ms", "", rig.p95(waits), 100, True, " ms")


async def files():
    need(shutil.which("rg"), "ripgrep: apt install ripgrep")
    with (
        ModelServer() as model,
        rig.harness(model, prepare=lambda daemon: make_tree(daemon.workspace)) as daemon,
        rig.Stdio([BIN / "harnessd", "--mcp"], daemon.env) as host,
    ):
        for each in first_command(daemon, model, is_target=True):
            yield each
        yield later_command(daemon, model, is_target=True)
        async for each in large_write(daemon, model):
            yield each
        for work, name, arguments, peer in CASES:
            rounds = [
                (
                    host_ms(host, name, arguments),
                    steps_ms(daemon, model, call(name, json.dumps(arguments)))[0],
                    program_ms(peer, daemon.workspace),
                )
                for _ in range(ROUNDS)
            ]
            over_stdio, in_a_run, theirs = map(statistics.median, zip(*rounds, strict=True))
            yield row(f"{work}, over stdio", over_stdio, peer, theirs)
            yield row(f"{work}, a run's whole step", in_a_run, peer, theirs)
        writes = [call("write", path=LAST_FILE, content=str(number)) for number in range(ROUNDS)]
        yield Row("`write`, a run's whole step", f"{statistics.median(steps_ms(daemon, model, *writes)):.3g} ms")

        with rig.harness(model, **SCANNING, HARNESS_WORKSPACE=daemon.workspace) as scanning:
            scanning.workspace = daemon.workspace
            for each in first_command(scanning, model, is_target=False):
                yield each
            yield later_command(scanning, model, is_target=False)
