"""`grep`, `glob`, `read` and `bash` on a tree of 50,000 files, as a host and as a run get them."""

import json
import shutil
import statistics
import subprocess
import time
from itertools import pairwise

from tests.benchmarks import rig
from tests.benchmarks.rig import Row
from tests.support.daemon import BIN
from tests.support.model_server import ModelServer, call, say
from tests.support.needs import need
from tests.support.trees import sh

ROUNDS = 9
LAST_FILE = "package19/module999/file49.py"
CASES = [
    ("`grep`, 25 matches", "grep", {"pattern": r"needle_\w+"}, ["rg", "-n", r"needle_\w+"]),
    ("`glob`, 1,000 matches", "glob", {"pattern": "file7.py"}, ["rg", "--files", "-g", "file7.py"]),
    ("`read`", "read", {"path": LAST_FILE}, ["rg", "-n", "", LAST_FILE]),
    ("`bash true`", "bash", {"command": "true"}, ["bash", "-c", "true"]),
]


def make_tree(folder):
    body = "".join(f"def function_{number}(value):\n    return value + {number}\n" for number in range(40))
    for number in range(50_000):
        path = folder / f"package{number // 2500}/module{number // 50}/file{number % 50}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(body + "needle_here = 1\n" * (number % 2000 == 0))
    sh(folder, "git init -q && git add . && git -c gc.auto=0 commit -qm First")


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
    script = model.script(
        *(lambda _, turn=turn: asked.append(time.perf_counter()) or turn for turn in (*turns, say(".")))
    )
    run = daemon.run(script)
    assert run["stop_reason"] == "finished", run
    assert not any(payload["error"] for payload in daemon.events(run["run_id"], "tool.call.completed"))
    return [(after - before) * 1000 for before, after in pairwise(asked)]


def row(work, ours, peer, theirs):
    cells = work, f"{ours:.3g} ms", f"`{peer[0]}`: {theirs:.3g} ms"
    return (
        Row(*cells, ours - theirs, 30, True, " ms more") if peer[0] == "bash" else Row(*cells, ours / theirs, 2, True)
    )


async def files():
    need(shutil.which("rg"), "ripgrep: apt install ripgrep")
    with (
        ModelServer() as model,
        rig.harness(model, prepare=lambda daemon: make_tree(daemon.workspace)) as daemon,
        rig.Stdio([BIN / "harnessd", "--mcp"], daemon.env) as host,
    ):
        daemon.run("Warm up.")
        [first] = steps_ms(daemon, model, call("bash", command="true"))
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
        for work, turns in {
            "`write`": [call("write", path=LAST_FILE, content=str(number)) for number in range(ROUNDS)],
            "`bash` that changes a file": [call("bash", command=f"echo {n} >> {LAST_FILE}") for n in range(ROUNDS)],
        }.items():
            yield Row(f"{work}, a run's whole step", f"{statistics.median(steps_ms(daemon, model, *turns)):.3g} ms")
        yield Row("The first `bash` in that tree, which copies it for undo", f"{first:,.0f} ms")
