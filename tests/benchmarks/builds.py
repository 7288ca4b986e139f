"""Installs and a compile as a run's `bash` step under default settings, beside the same command in a plain shell."""

import json
import random
import shutil
import statistics
import subprocess
import sys
import time

from tests.benchmarks import rig
from tests.benchmarks.rig import Row
from tests.support.daemon import Daemon
from tests.support.model_server import ModelServer, call, say
from tests.support.needs import need_program
from tests.support.trees import sh

ROUNDS = 3
NODE_PACKAGES = {"eslint": "9", "express": "4", "jest": "29", "lodash": "4", "typescript": "5"}
PYTHON_PACKAGES = "django requests pytest sqlalchemy rich"
MAKEFILE = "program: $(patsubst %.c,%.o,$(wildcard *.c))\n\t$(CC) -shared -o $@ $^\nCFLAGS = -O2 -fPIC -MMD\n"
# Nothing is cached, so each round downloads everything.
CASES = {
    "`npm ci` of jest, eslint, TypeScript and Express": "npm ci --cache .cache --no-audit --no-fund",
    "`pip install` of Django, pytest and SQLAlchemy in a new virtualenv": (
        f"{sys._base_executable} -m venv .venv && .venv/bin/pip install -q --no-cache-dir {PYTHON_PACKAGES}"
    ),
    "`make -j2` of 150 C files": "make -s -j2",
}


def make_project(folder, environment):
    choices = random.Random(1)
    for number in range(150):
        functions = (
            f"long f{number}_{each}(const char *text) {{ long sum = {choices.randrange(999)};"
            f" for (size_t i = 0; i < strlen(text); i++) sum = sum * {choices.randrange(99)} + text[i];"
            f' printf("%ld", sum); return sum; }}\n'
            for each in range(choices.randrange(3, 30))
        )
        (folder / f"part{number}.c").write_text("#include <stdio.h>\n#include <string.h>\n" + "".join(functions))
    (folder / "Makefile").write_text(MAKEFILE)
    (folder / ".gitignore").write_text("node_modules\n.venv\n.cache\n*.o\n*.d\nprogram\n")
    (folder / "package.json").write_text(json.dumps({"name": "project", "dependencies": NODE_PACKAGES}))
    subprocess.run(["npm", "install", "--package-lock-only", "--silent"], cwd=folder, env=environment, check=True)
    sh(folder, "git init -q && git add . && git commit -qm First")


def step_seconds(daemon, model, command):
    asked = []
    turns = (call("bash", command=command, timeout_seconds=600), say("."))
    script = model.script(*(lambda _, turn=turn: asked.append(time.perf_counter()) or turn for turn in turns))
    [completed] = daemon.events(daemon.start_run(script), "tool.call.completed")
    assert not completed["error"], completed
    return asked[1] - asked[0]


def plain_seconds(daemon, command):
    started = time.perf_counter()
    subprocess.run(["bash", "-c", command], cwd=daemon.workspace, env=daemon.env, capture_output=True, check=True)
    return time.perf_counter() - started


async def builds():
    for program in ("npm", "make", "cc"):
        need_program(program)
    with ModelServer() as model, rig.on_cores(*rig.CORES):
        # Not `rig.harness`, whose daemon and so whose commands have one core.
        daemon = Daemon(rig.new_folder(), model)
        make_project(daemon.workspace, daemon.env)
        daemon.start()
        try:
            for work, command in CASES.items():
                inside, outside = [], []
                for _ in range(ROUNDS):
                    sh(daemon.workspace, "git clean -qfdx")
                    inside.append(step_seconds(daemon, model, command))
                    sh(daemon.workspace, "git clean -qfdx")
                    outside.append(plain_seconds(daemon, command))
                ours, theirs = statistics.median(inside), statistics.median(outside)
                yield Row(work, f"{ours:.3g} s", f"A plain shell: {theirs:.3g} s", ours / theirs, 1.25, True)
        finally:
            daemon.stop()
            shutil.rmtree(daemon.workspace)
