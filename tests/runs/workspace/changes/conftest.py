import json
import secrets

import pytest

from runs.workspace.sandbox import enforcement
from tests.runs.workspace.changes.helpers import DONE, SCANNING, bash
from tests.support import upstream
from tests.support.daemon import Daemon, eventually
from tests.support.needs import need


@pytest.fixture(scope="session")
def scanning_daemon(model, tmp_path_factory):
    """It also has a server, whose `count_and_die` adds to `served/count` in its workspace."""
    root = tmp_path_factory.mktemp("scanning")
    server = upstream.stdio("up", tools=["count_and_die"], counter=root / "workspace/served/count") | {
        "tier": "caution"
    }
    with Daemon(root, model, **SCANNING, HARNESS_MCP_SERVERS=json.dumps([server])).serving() as shared:
        yield shared


@pytest.fixture
def listens(request):
    """Parametrize it with `both` to test a daemon that has no listener too."""
    if is_wanted := getattr(request, "param", True):
        need(enforcement().listener, "a seccomp listener")
    return is_wanted


@pytest.fixture
def server(listens, request):
    return request.getfixturevalue("daemon" if listens else "scanning_daemon")


@pytest.fixture
def folder(server):
    return server.folder()


@pytest.fixture
def run(server, model, folder):
    def to_the_end(*turns, **request):
        status = server.run(model.script(*turns, DONE), **{"workspace": folder, **request})
        assert status["status"] == "completed", status
        return status["run_id"]

    return to_the_end


class Gate:
    """Where a command waits for the test. Its files lie in a cache folder, which is no part of a diff."""

    def __init__(self, folder):
        self._path = folder / "gates/__pycache__" / secrets.token_hex(4)
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self.command = f"touch {self._path}.reached; until [ -e {self._path} ]; do sleep 0.02; done"

    def wait(self):
        eventually(self._path.with_suffix(".reached").exists)

    def open(self):
        self._path.touch()


@pytest.fixture
def gate(folder):
    return lambda: Gate(folder)


@pytest.fixture
def paused_command(server, model, folder, gate):
    """Starts a run whose command does `first`, waits until `finish()`, and does `then`."""

    def start(first="true", then="true"):
        pause = gate()
        run_id = server.start_run(model.script(bash(f"{first}; {pause.command}; {then}"), DONE), workspace=folder)
        pause.wait()

        def finish():
            pause.open()
            return server.wait(run_id)["run_id"]

        return finish

    return start
