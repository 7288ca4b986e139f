import json
import shlex

import pytest

from tests.support.model_server import call, say
from tests.support.trees import sh

DONE = say("Done.")
REPOSITORY = "git init -qb main; git add -A; git commit -qm first"


def bash(command, **options):
    return call("bash", command=command, **options)


@pytest.fixture
def folder(daemon):
    return daemon.folder()


@pytest.fixture
def run(daemon, model, folder):
    """A worktree run's status, once it has ended as expected."""

    def to_the_end(*turns, ends="completed", **request):
        status = daemon.run(
            model.script(*turns, DONE), **{"workspace": folder, "workspace_type": "worktree", **request}
        )
        assert status["status"] == ends, status
        return status

    return to_the_end


def continued(daemon, model, status, *turns):
    script = model.script(*turns, DONE)
    return daemon.wait(daemon.post(f"/v1/runs/{status['run_id']}/continue", prompt=script.prompt)["run_id"])


def files_on(folder, branch):
    return sh(folder, f"git ls-tree -r --name-only {branch}").split("\n")


def apply(daemon, status):
    return daemon.http.post(f"/v1/runs/{status['run_id']}/apply")


def project(**values):
    """A command that writes `.harness.toml`."""
    text = "\n".join(f"{key} = {json.dumps(value)}" for key, value in values.items())
    return f"printf %s {shlex.quote(text)} > .harness.toml"
