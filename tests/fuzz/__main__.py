"""`make fuzz`: schemathesis against a daemon, and atheris against each parser. Linux only."""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import tomlkit

from tests.support.daemon import BIN, Daemon
from tests.support.gateway import step

PARSERS = ("json_rpc", "patch", "recipe_variables", "tool_name", "search_query")
CHECKOUT = Path(__file__).resolve().parents[2]


def objects(daemon):
    """Ids that exist, since a made-up one gets no further than the lookup."""
    run_id = daemon.run("Hello.")["run_id"]
    daemon.post("/v1/recipes", name="known", steps=[step("harness.list_runs", limit="$limit")], params={"limit": 1})
    return {
        "path.run_id": run_id,
        "path.conversation_id": run_id,
        "path.name": "known",
        "path.job_id": daemon.post("/v1/recipes/known/run")["id"],
        "path.schedule_id": daemon.post("/v1/schedules", cron="0 0 1 1 *", prompt="Hello.")["id"],
    }


def rest(folder, seconds, *, known):
    """With the token, which can neither approve nor add a server; the fake model; and no programs on PATH."""
    variables = {"HARNESS_PROVIDER": "fake", "HARNESS_ASK_USER_TIMEOUT_SECONDS": 1, "HF_HUB_OFFLINE": 1, "PATH": folder}
    daemon = Daemon(folder, **variables).start()
    try:
        (folder / "schema.json").write_text(json.dumps(daemon.get("/v1/schema")))
        (folder / "schemathesis.toml").write_text(tomlkit.dumps({"parameters": objects(daemon) if known else {}}))
        options = [f"--url={daemon.url}", f"--header=Authorization: Bearer {daemon.token}", f"--max-time={seconds}"]
        checks = ["--checks=not_a_server_error,response_schema_conformance", "--request-timeout=10", "--warnings=off"]
        command = [BIN / "schemathesis", "run", "schema.json", *options, *checks, "--seed=1", "--continue-on-failure"]
        keeping = ["--exclude-method=DELETE", "--exclude-path=/v1/conversations/cleanup"] if known else []
        done = subprocess.run([*command, *keeping], cwd=folder, env=daemon.env)
    finally:
        daemon.stop()
    print(daemon.log.partition("Traceback")[2][:10_000])
    return done.returncode == 0 and "Traceback" not in daemon.log


def parser(name, folder, seconds):
    options = [f"-max_total_time={seconds}", "-timeout=15", "-rss_limit_mb=1500", "-seed=1", "-print_final_stats=1"]
    command = [sys.executable, "-m", "tests.fuzz.parser", name, folder, *options, f"-artifact_prefix={folder}/"]
    done = subprocess.run(command, cwd=CHECKOUT, env=os.environ | {"TMPDIR": str(folder.parent)}, capture_output=True)
    said = (done.stdout + done.stderr).decode(errors="replace")
    print(said[-5000:] if done.returncode else f"{name}: {re.findall('executed_units: (.*)', said)[0]} inputs passed")
    return done.returncode == 0


def main():
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--seconds", type=int, default=60, help="For each target.")
    arguments.add_argument("targets", nargs="*", default=["rest", "rest_objects", *PARSERS])
    options = arguments.parse_args()
    if "FUZZ_IS_ISOLATED" not in os.environ:
        os.environ["FUZZ_IS_ISOLATED"] = "1"
        isolated = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
        os.execvp("unshare", [*isolated, sys.executable, "-u", "-m", "tests.fuzz", *sys.argv[1:]])
    addresses = subprocess.run(["ip", "-oneline", "address"], capture_output=True, text=True, check=True).stdout
    if {line.split()[1] for line in addresses.splitlines()} != {"lo"}:
        sys.exit("Fuzzing needs a network namespace with only loopback.")
    passed = []
    for name in options.targets:
        with tempfile.TemporaryDirectory() as scratch:
            (folder := Path(scratch, name)).mkdir()
            if name in PARSERS:
                passed.append(parser(name, folder, options.seconds))
            else:
                passed.append(rest(folder, options.seconds, known=name == "rest_objects"))
    sys.exit(not all(passed))


main()
