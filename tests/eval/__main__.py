"""Give the same tasks and model to Harness and to mini-swe-agent, and compare them. See docs/eval.md."""

import argparse
import os
import shutil
import signal
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import django
from django.core.management import call_command

from tests.eval import packages

_KEPT_SETTINGS = ("HARNESS_MODEL", "HARNESS_PROVIDER", "HARNESS_CONTEXT_WINDOW")


def parse():
    parser = argparse.ArgumentParser(prog="make eval EVAL=", description=__doc__)
    parser.add_argument("tasks", nargs="*", default=["*"], help="Patterns of names, such as 'qs/*' or '*/bug-1'.")
    parser.add_argument("--model", default="", help="name or provider/name. Default: as for a run.")
    parser.add_argument("--agent", dest="agents", action="append", choices=("harness", "mini"), help="Default: both.")
    parser.add_argument("--seed", type=int, default=1, help="Chooses the mutations.")
    parser.add_argument("--max-steps", type=int, default=50, help="For each task and agent. Default: 50.")
    parser.add_argument("--max-cost-usd", type=float, default=1, help="For each task and agent. Default: 1.")
    parser.add_argument("--check", action="store_true", help="Give Harness the visible tests as its check.")
    parser.add_argument("--worktree", action="store_true", help="Have Harness work in a worktree.")
    modes = parser.add_mutually_exclusive_group()
    modes.add_argument("--build", action="store_true", help="Only build, verify and list the tasks.")
    modes.add_argument("--prove", action="store_true", help="Test the scoring with scripted models. Needs no key.")
    options = parser.parse_args()
    if options.prove and options.check:
        parser.error("--prove takes no --check: its scripted models cannot answer one that fails.")
    options.agents = list(dict.fromkeys(options.agents or ("harness", "mini")))
    return options


def isolate(root):
    """Leave the user's home, and with it the caches of pip and npm, which hold the answers."""
    for name in list(os.environ):
        is_ours = name.startswith(("HARNESS_", "WEBHARNESS_", "XDG_")) or name in ("DATABASE_URL", "REDIS_URL")
        if is_ours and name not in _KEPT_SETTINGS:
            del os.environ[name]
    programs = (os.path.dirname(os.path.realpath(each)) for each in (sys.executable, shutil.which("node")))
    (home := root / "user").mkdir()
    os.environ.update(
        HOME=str(home),
        HARNESS_HOME=str(home / ".harnessd"),
        WEBHARNESS_HOME=str(home / ".webharness"),
        PATH=os.pathsep.join([str(packages.TOOLS / "bin"), *programs, os.defpath]),
        DJANGO_SETTINGS_MODULE="harness_site.settings",
    )
    django.setup()
    call_command("migrate", verbosity=0)


def evaluate(root, chosen, options):
    # These need Django.
    from harness_site.errors import HarnessError
    from tests.eval import proof, scoring
    from tests.eval.tasks import task_get

    def tasks():
        for name, package in chosen.items():
            yield task_get(package, name, options.seed)

    if options.build:
        for task in tasks():
            print(f"{task.name}: judged by {len(task.must_pass)} tests", flush=True)
        return None
    logs = Path(tempfile.mkdtemp(prefix="logs-", dir=packages.CACHE))
    print(f"Tasks: {len(chosen)}. Seed: {options.seed}. The results and conversations go to {logs}", flush=True)
    if options.prove:
        return "\n".join(proof.prove(root, list(tasks()), options, logs)) or print("\nEvery score is as it must be.")
    try:
        with scoring.agents_started(root, options) as attempt:
            scoring.score(attempt, list(tasks()), options.agents, logs)
    except HarnessError as error:
        if error.code == "model_not_configured":  # Its own advice names the temporary home.
            return "Set a model's variables in the environment (see docs/models.md), or pass --prove, which needs none."
        return str(error)
    return None


def main():
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    known = {name: package for package in packages.PACKAGES.values() for name in package.task_names}
    for pattern in options.tasks:
        if not any(fnmatch(name, pattern) for name in known):
            return f"No task matches {pattern!r}. They are: {' '.join(known)}"
    chosen = {name: package for name, package in known.items() if any(fnmatch(name, each) for each in options.tasks)}
    packages.install(chosen.values(), mini="mini" in options.agents and not options.build)
    with tempfile.TemporaryDirectory(prefix="harness-eval-") as name:
        isolate(root := Path(name).resolve())
        return evaluate(root, chosen, options)


sys.exit(main())
