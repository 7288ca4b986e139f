"""Measure Harness beside its peers, and print one table. `make bench ROWS="runs start"` measures a part. Linux only."""

import platform
import resource
import sys
from importlib import import_module

import pytest
import uvloop

from tests.benchmarks import rig

PARTS = {
    "runs": "throughput",
    "edits": "editing",
    "calls": "throughput",
    "relays": "throughput",
    "start": "latency",
    "waking": "latency",
    "breadth": "latency",
    "idling": "latency",
    "finding": "tool_search",
    "files": "files",
    "builds": "builds",
    "tokens": "tokens",
    "workers": "workers",
    "growth": "growth",
    "history": "growth",
    "memory": "growth",
    "commands": "terminal",
    "worktrees": "worktrees",
    "deleting": "deleting",
    "survey": "survey",
}
BY_NAME_ONLY = {"survey"}


def show(row):
    print("|", " | ".join(row.cells), "|", flush=True)


async def measure(name):
    try:
        async for row in getattr(import_module(f"tests.benchmarks.{PARTS[name]}"), name)():
            show(row)
    except pytest.skip.Exception as reason:
        show(rig.Row(f"`{name}`", f"skipped: {reason}"))


if unknown := set(sys.argv[1:]) - set(PARTS):
    sys.exit(f"There is no part {unknown.pop()!r}. The parts are: {' '.join(PARTS)}")
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
print(f"{platform.machine()}, {len(rig.CORES)} cores, Python {platform.python_version()}\n")
print("| Work | Harness | Peer | Figure | Target | Met |\n|---|---|---|---|---|---|")
with rig.on_cores(rig.LOAD_CORE):
    for part in sys.argv[1:] or [part for part in PARTS if part not in BY_NAME_ONLY]:
        uvloop.run(measure(part))
