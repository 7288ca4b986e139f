import pytest

from tests.support.daemon import Daemon
from tests.support.gateway import Gateway
from tests.support.hosts import connect_to


@pytest.fixture(scope="package")
def own(model, tmp_path_factory):
    """A daemon for these tests alone: their recipes and grants would change what others see."""
    with Daemon(
        tmp_path_factory.mktemp("recipes"), model, HARNESS_ALLOWED_PRIVATE_HOSTS="127.0.0.1"
    ).serving() as daemon:
        daemon.approver_key = daemon.key("approve", "runs:read", "tools:call")
        yield daemon


@pytest.fixture
async def wh(own):
    async with connect_to(own, "/mcp/gateway") as host:
        yield Gateway(host, own.client(own.approver_key))
