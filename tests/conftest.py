import signal
from pathlib import Path

import pytest

from harness_site.config import config
from harness_site.db import query
from tests.support.daemon import Daemon
from tests.support.model_server import ModelServer
from tests.support.servers import IS_SCALED_OUT
from tests.support.web_server import web_server

# A suite that was started in the background ignores Ctrl-C, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = set(Path(__file__).with_name("slow.txt").read_text().split())
    for item in items:
        if item.nodeid.partition("::")[0] in slow:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def django_db_setup(django_db_setup, django_db_blocker):
    yield
    if IS_SCALED_OUT:
        # The database threads keep their connections, and PostgreSQL drops no database that has one.
        with django_db_blocker.unblock():
            query(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                "WHERE datname = current_database() AND pid != pg_backend_pid()"
            )


@pytest.fixture(scope="session")
def model():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="session")
def daemon(model, tmp_path_factory):
    """Shared by most tests. Work in `daemon.folder()`, and assume nothing of what others have left."""
    with Daemon(
        tmp_path_factory.mktemp("daemon"), model, HARNESS_ALLOWED_PRIVATE_HOSTS="127.0.0.1"
    ).serving() as shared:
        yield shared


@pytest.fixture(scope="session")
def approver(daemon):
    """An HTTP client of the shared daemon whose key can approve."""
    return daemon.client(daemon.key("approve", "runs:read"))


@pytest.fixture(scope="session")
def admin(daemon):
    return daemon.client(daemon.key("admin"))


@pytest.fixture(scope="session")
def outsider(daemon):
    """Another tenant, with every scope but `admin`."""
    return daemon.client(daemon.key("runs:read", "runs:write", "tools:call", "approve", tenant="other"))


@pytest.fixture
def website(monkeypatch):
    """A web server that this process's outbound requests may reach."""
    with web_server() as server:
        monkeypatch.setattr(config, "allowed_private_hosts", server.address)
        yield server


@pytest.fixture
def new_daemon(model, tmp_path):
    """Makes daemons for one test, which it starts itself: `new_daemon(HARNESS_MAX_STEPS=2).start()`."""
    made = []

    def make(**variables):
        made.append(Daemon(tmp_path / f"daemon{len(made)}", model, **variables))
        return made[-1]

    yield make
    for daemon in made:
        daemon.stop_all()
