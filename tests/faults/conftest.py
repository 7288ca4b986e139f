import pytest

from tests.support import servers
from tests.support.needs import only_scaled_out


@pytest.fixture(params=["embedded", pytest.param("scaled-out", marks=only_scaled_out)])
def mode(request):
    """The settings of each mode. The pass that has PostgreSQL and Redis tries both."""
    return servers.EMBEDDED if request.param == "embedded" else servers.scale_out()
