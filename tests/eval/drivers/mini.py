"""Runs mini-swe-agent, with its own settings, on each task that stdin gives. The parent runs its commands."""

import json
import subprocess
import sys
from pathlib import Path

parent, sys.stdout = sys.stdout, sys.stderr  # The imports print.

from minisweagent.agents.default import DefaultAgent  # noqa: E402
from minisweagent.config import get_config_from_spec  # noqa: E402
from minisweagent.environments import local  # noqa: E402
from minisweagent.models import get_model  # noqa: E402
from minisweagent.utils.serialize import recursive_merge  # noqa: E402


def tell(**message):
    print(json.dumps(message), file=parent, flush=True)


def run_in_parent(command, cwd, env, timeout):
    tell(command=command, seconds=timeout)
    done = json.loads(sys.stdin.readline())
    if done["timed_out"]:
        raise subprocess.TimeoutExpired(command, timeout, output=done["output"])
    return subprocess.CompletedProcess(command, done["exit_code"], stdout=done["output"])


assert local._run, "This version would run its commands with no sandbox."
local._run = run_in_parent
config = get_config_from_spec("mini.yaml")
while line := sys.stdin.readline():
    task = json.loads(line)
    agent = DefaultAgent(
        get_model(config=recursive_merge(config["model"], task["model"], {"cost_tracking": "ignore_errors"})),
        local.LocalEnvironment(cwd=task["folder"], **config["environment"]),
        **config["agent"] | {"cost_limit": 0, "output_path": Path(task["log"])},
    )
    try:
        tell(ended=agent.run(task["prompt"])["exit_status"])
    except Exception as error:
        tell(ended=f"{type(error).__name__}: {error}")
