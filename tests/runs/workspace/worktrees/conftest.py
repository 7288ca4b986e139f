import pytest

from tests.support.model_server import call, say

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
