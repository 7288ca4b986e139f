import pytest

from tests.support.model_server import ModelServer


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def model():
    with ModelServer() as server:
        yield server
