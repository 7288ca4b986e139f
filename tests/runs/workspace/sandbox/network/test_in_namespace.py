"""The other tests here run in a network namespace that has only loopback, where each host is a stand-in."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from runs.workspace import sandbox
from tests.support.needs import need, need_program
from tests.support.servers import IS_SCALED_OUT


@pytest.mark.timeout(900)
def test_the_network_rules_hold_against_stand_ins():
    """To choose among them, set NETWORK_TESTS to an expression for `-k`."""
    need(sandbox.enforcement().copies_descriptors, "a seccomp listener")
    need_program("ip")
    unshare = [need_program("unshare"), "--net", "--mount", *(["--map-root-user"] if os.getuid() else [])]
    need(subprocess.run([*unshare, "true"], capture_output=True).returncode == 0, "network namespaces")
    # The suite's PostgreSQL and Redis are outside the namespace, and PostgreSQL does not start as a mapped root.
    servers = ["-m", "tests.support.servers", sys.executable] if IS_SCALED_OUT and not os.getuid() else []
    variables = {
        name: value for name, value in os.environ.items() if not name.startswith(("TEST_POST", "TEST_RED", "PYTEST_"))
    }
    command = [sys.executable, *servers, "-m", "pytest", "-q", "-p", "no:cacheprovider", Path(__file__).parent]
    done = subprocess.run(
        [
            *unshare,
            "sh",
            "-c",
            'ip link set lo up && exec "$@"',
            "sh",
            *command,
            "-k",
            os.environ.get("NETWORK_TESTS", ""),
        ],
        env=variables | {"TESTS_ARE_ISOLATED": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
