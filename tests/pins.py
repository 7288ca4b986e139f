"""`python -m tests.pins` checks that Harness installs from wheels alone on machines that CI does not have.

With `write`, it makes constraints.txt from what is installed.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

from packaging.requirements import Requirement

ROOT = Path(__file__).resolve().parent.parent
CONSTRAINTS = ROOT / "constraints.txt"
PYTHONS = ("3.11", "3.14")
MACOS_13 = {"sys_platform": "darwin", "platform_system": "Darwin", "platform_release": "22.6.0"}
LINUX = {"sys_platform": "linux", "platform_system": "Linux", "platform_release": "5.15.0"}
MACHINES = {
    "x86_64-apple-darwin": MACOS_13 | {"platform_machine": "x86_64"},
    "aarch64-apple-darwin": MACOS_13 | {"platform_machine": "arm64"},
    "aarch64-manylinux_2_28": LINUX | {"platform_machine": "aarch64"},
}

# No one release of these has wheels for every Python that Harness runs on.
UNPINNED = ("autobahn", "numpy", "soupsieve")
# The current releases of these have no wheel for some Macs, which take the last one that has.
NOT_INTEL_MAC = "sys_platform != 'darwin' or platform_machine != 'x86_64'"
PINNED_ONLY = {"cryptography": NOT_INTEL_MAC, "pyOpenSSL": NOT_INTEL_MAC, "onnxruntime": "sys_platform != 'darwin'"}


def write():
    freeze = [sys.executable, "-m", "pip", "freeze", "--exclude-editable", *(f"--exclude={name}" for name in UNPINNED)]
    pins = subprocess.run(freeze, check=True, capture_output=True, text=True).stdout.split()
    markers = (PINNED_ONLY.get(pin.partition("==")[0]) for pin in pins)
    CONSTRAINTS.write_text(
        "".join(f"{pin}; {on}\n" if on else f"{pin}\n" for pin, on in zip(pins, markers, strict=True))
    )


def applying(lines, environment):
    """uv does not know the release of another machine's kernel, so the markers are decided here."""
    wanted = [each for each in map(Requirement, lines) if not each.marker or each.marker.evaluate(environment)]
    return "\n".join(str(each).partition(";")[0] for each in wanted)


def problem(machine, python):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    environment = MACHINES[machine] | {"python_version": python, "python_full_version": f"{python}.0"}
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(applying(CONSTRAINTS.read_text().splitlines(), environment), file=constraints, flush=True)
        options = [f"--python-platform={machine}", f"--python-version={python}", f"--constraint={constraints.name}"]
        done = subprocess.run(
            [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--only-binary=:all:", *options],
            input=applying([*project["dependencies"], *extras["uvicorn"], *extras["cluster"]], environment),
            env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": "13.0", "UV_PYTHON_DOWNLOADS": "never"},
            capture_output=True,
            text=True,
        )
    return f"{machine}, Python {python}: {done.stderr}" if done.returncode else ""


def check():
    with ThreadPoolExecutor() as threads:
        if problems := "\n".join(filter(None, threads.map(lambda each: problem(*each), product(MACHINES, PYTHONS)))):
            sys.exit(problems)
    print(f"The pins have wheels for {', '.join(MACHINES)}, on Python {' and '.join(PYTHONS)}.")


if __name__ == "__main__":
    write() if sys.argv[1:] == ["write"] else check()
