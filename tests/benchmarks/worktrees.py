"""How soon a worktree is ready to test, for a project that installs real packages from the user's index."""

import json
import sys
import time

from tests.benchmarks import rig
from tests.benchmarks.rig import Row
from tests.support.model_server import ModelServer, call, say
from tests.support.needs import need_program
from tests.support.trees import sh

NPM_PACKAGES = {"express": "4.21.2", "eslint": "9.17.0", "typescript": "5.7.2", "vitest": "2.1.8"}
PYTHON_PACKAGES = ("django==5.1.4", "pytest==8.3.4", "requests==2.32.3", "numpy==2.2.1")


def npm_project(folder):
    need_program("npm")
    (folder / "package.json").write_text(json.dumps({"name": "app", "dependencies": NPM_PACKAGES}))
    sh(folder, "npm install --package-lock-only --no-audit --silent; echo node_modules > .gitignore")
    return "npm ci --no-audit", "npx vitest --version && node -e 'require(\"express\")'"


def python_project(folder):
    (folder / "requirements.txt").write_text("\n".join(PYTHON_PACKAGES))
    (folder / ".gitignore").write_text(".venv")
    setup = f"{sys._base_executable} -m venv .venv && .venv/bin/pip install -r requirements.txt"
    return setup, ".venv/bin/pytest --version && .venv/bin/python -c 'import django, numpy'"


def seconds_until_ready(daemon, model, folder, test, **request):
    """From the request to the first model turn. The packages must then work."""
    asked = []
    script = model.script(lambda _: asked.append(time.perf_counter()) or call("bash", command=test), say("."))
    started = time.perf_counter()
    run_id = daemon.start_run(script, workspace=folder, workspace_type="worktree", **request)
    status = daemon.http.get(f"/v1/runs/{run_id}/status", params={"wait_seconds": 900}, timeout=None).json()
    assert status["status"] == "completed", status
    assert not daemon.events(run_id, "tool.call.completed")[0]["error"], daemon.outputs(run_id)
    return asked[0] - started


async def worktrees():
    with ModelServer() as model, rig.harness(model) as daemon:
        for kind, make in (("an npm", npm_project), ("a Python", python_project)):
            setup, test = make(folder := daemon.folder())
            (folder / ".harness.toml").write_text(f"setup = {json.dumps(setup)}")
            sh(folder, "mkdir src; touch src/app.js src/app.py; git init -q; git add .; git commit -qm First")
            first = seconds_until_ready(daemon, model, folder, test)
            # With the network off, it can download nothing.
            second = seconds_until_ready(daemon, model, folder, test, permissions={"network": "deny"})
            peer = f"The first: {first:.1f} s"
            yield Row(f"A second worktree of {kind} project, ready to test", f"{second:.1f} s", peer, first / second, 3)
            sh(folder, "echo 1 | tee src/app.js src/app.py src/new.js src/new.py; git add .; git commit -qm Later")
            later = seconds_until_ready(daemon, model, folder, test, permissions={"network": "deny"})
            yield Row("The same after a commit that edits and adds sources", f"{later:.1f} s", peer, first / later, 3)
            sh(folder, "echo | tee -a package.json requirements.txt; git add .; git commit -qm Packages")
            anew = seconds_until_ready(daemon, model, folder, test)
            yield Row("The same after a commit to its list of packages", f"{anew:.1f} s", peer, first / anew)
