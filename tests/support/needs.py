import os
import shutil
from pathlib import Path

import pytest

from tests.support.servers import IS_SCALED_OUT

only_embedded = pytest.mark.skipif(IS_SCALED_OUT, reason="is about embedded mode")
only_scaled_out = pytest.mark.skipif(not IS_SCALED_OUT, reason="needs PostgreSQL and Redis: make test-cluster")


def need(condition, what):
    """Skip on a laptop that lacks something; CI must have it."""
    if not condition:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_program(name):
    need(shutil.which(name), name)
    return shutil.which(name)


def shared(name):
    """A data file that is kept beside the checkout, not in it."""
    path = Path(__file__).resolve().parents[3] / "shared" / name
    if not path.exists():
        pytest.skip(f"needs {name} in a folder named shared beside the checkout")
    return path
