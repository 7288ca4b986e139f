"""The npm packages that `tests/package.json` pins, installed on first use."""

import fcntl
import functools
import os
import subprocess
import sys
from pathlib import Path

from tests.support.needs import need, need_program

TESTS = Path(__file__).resolve().parent.parent


@functools.cache
def node_modules():
    """The folder of installed packages. Their programs are in its `.bin`."""
    need_program("npm")
    wanted, folder = (TESTS / "package.json").read_text(), TESTS / "node_modules"
    installed = folder / ".installed"
    with (TESTS / "package.json").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not installed.exists() or installed.read_text() != wanted:
            done = subprocess.run(
                ["npm", "install", "--no-package-lock", "--no-audit", "--no-fund", "--ignore-scripts"],
                cwd=TESTS,
                # npm's settings and cache are in the real home.
                env=os.environ | {"HOME": os.environ["TESTS_REAL_HOME"]},
                capture_output=True,
                text=True,
            )
            need(done.returncode == 0, f"the npm packages, but npm said: {done.stderr[-500:]}")
            installed.write_text(wanted)
    return folder


@functools.cache
def node(at_least=20):
    """A `node` of that major version or later. `.ci/run` puts one in the virtual environment."""
    own = Path(sys.prefix, "node/bin/node")
    program = str(own) if own.exists() else need_program("node")
    version = subprocess.check_output([program, "--version"], text=True)
    need(int(version.removeprefix("v").partition(".")[0]) >= at_least, f"Node {at_least}")
    return program
