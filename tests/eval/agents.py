"""The two agents. Each is a context that gives `work(task, folder, log)`, which returns how the run ended."""

import json
import os
import subprocess
from contextlib import contextmanager

from conversations.providers import MessagesWire, ResponsesWire
from tests.eval.judge import DRIVERS
from tests.eval.packages import MINI
from tests.eval.sandbox import confined
from tests.support.daemon import Daemon


@contextmanager
def harness(root, model, meter, options):
    endpoint = model.endpoint
    # At another address, `openai` would mean Chat Completions.
    provider = "openai-responses" if endpoint.wire is ResponsesWire else endpoint.name
    variables = {name: None for name in os.environ if name.endswith(("_API_KEY", "_BASE_URL"))} | {
        endpoint.url_variable: meter.url,
        endpoint.key_variable: meter.key,
        "HARNESS_MODEL": f"{provider}/{model.remote_name}",
        "HARNESS_CONTEXT_WINDOW": meter.pricing.context_window,
        "HARNESS_MODEL_IDLE_SECONDS": 1800,
        # The meter's limits must be the only ones.
        "HARNESS_MAX_STEPS": meter.max_steps + 1,
        "HARNESS_MAX_COST_PER_RUN_USD": 1e9,
        "HARNESS_MAX_COST_PER_DAY_USD": 1e9,
    }
    daemon = Daemon(root, **variables)

    def work(task, folder, log):
        has_tests = any(map(task.package.is_test, task.files))
        run_id = daemon.start_run(
            task.prompt,
            workspace=folder,
            permissions={"network": "deny"},
            unattended=True,
            workspace_type="worktree" if options.worktree else None,
            check=task.package.test_command if options.check and has_tests else None,
        )
        while (status := daemon.get(f"/v1/runs/{run_id}/status", wait_seconds=25))["timed_out"]:
            pass
        log.write_text(json.dumps({"status": status, "events": daemon.events(run_id)}, indent=2))
        if branch := status.get("branch"):
            confined(folder, "git", "checkout", branch, seconds=60)
        return status["error"] or status["stop_reason"]

    try:
        daemon.start()
        yield work
    finally:
        daemon.stop()


@contextmanager
def mini(root, model, meter, options):
    wire = model.endpoint.wire
    settings = {
        "model_name": f"{'anthropic' if wire is MessagesWire else 'openai'}/{model.remote_name}",
        "model_class": "litellm_response" if wire is ResponsesWire else "litellm",
        "model_kwargs": {"api_base": meter.url, "api_key": meter.key},
    }
    # LiteLLM would fetch its price list.
    env = {"HOME": os.environ["HOME"], "PATH": os.environ["PATH"], "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    command, errors = [MINI / "bin/python", "-I", DRIVERS / "mini.py"], root / "mini.log"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def exchange(**message):
        print(json.dumps(message), file=process.stdin, flush=True)
        if not (line := process.stdout.readline()):
            raise SystemExit(f"mini-swe-agent ended:\n{errors.read_text()[-2000:]}")
        return json.loads(line)

    def work(task, folder, log):
        asked = exchange(prompt=task.prompt, folder=str(folder), model=settings, log=str(log))
        while "command" in asked:
            script = "exec 2>&1\n" + asked["command"].replace("\0", "")
            done = confined(folder, "bash", "-c", script, seconds=asked["seconds"])
            asked = exchange(output=done.text, exit_code=done.exit_code, timed_out=done.timed_out)
        return asked["ended"]

    with errors.open("w") as stderr, subprocess.Popen(command, env=env, cwd=root, stderr=stderr, **pipes) as process:
        try:
            yield work
        finally:
            process.kill()


AGENTS = {"harness": harness, "mini": mini}
