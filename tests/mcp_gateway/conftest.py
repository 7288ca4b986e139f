import pytest

from tests.support.hosts import connect_to


@pytest.fixture
def connect(daemon):
    """`async with connect("/mcp", era=...) as host`, on the shared daemon."""
    return lambda way, **options: connect_to(daemon, way, **options)
