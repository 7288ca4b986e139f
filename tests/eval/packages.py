"""The published packages that tasks are made from, and the programs that test them."""

import functools
import shutil
import subprocess
import sys
import tarfile
import tempfile
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

CACHE = Path(__file__).parents[2] / ".venv-eval"
TOOLS, MINI = CACHE / "tools", CACHE / "mini"
PYTEST = "pytest==8.3.5"
MINI_SWE_AGENT = "mini-swe-agent==2.4.6"
NODE_TOOLS = ("tape@5.9.0", "es-value-fixtures@1.4.2", "iconv-lite@0.4.24", "safer-buffer@2.1.2", "jsonify@0.0.1")

# A bundle is a second copy of the source, and an index of tests would name the hidden ones.
_LEFT_OUT = ("dist/*", "test/index.js", "*.egg-info/*", "PKG-INFO", ".*")


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    suffix: str
    sources: tuple
    """Patterns of the files that may be mutated."""
    tests: str
    """The folder of its tests."""
    kinds: str
    """One word for each of its tasks."""

    @property
    def is_python(self):
        return self.suffix == ".py"

    @property
    def test_command(self):
        return "pytest -q" if self.is_python else f"node_modules/.bin/tape '{self.tests}/*.js'"

    @property
    def task_names(self):
        kinds = self.kinds.split()
        return [f"{self.name}/{kind}-{kinds[: place + 1].count(kind)}" for place, kind in enumerate(kinds)]

    def is_test(self, path):
        return path.startswith(f"{self.tests}/") or Path(path).name == "conftest.py"

    def is_code(self, path):
        return path.endswith(self.suffix) and not self.is_test(path)

    def is_source(self, path):
        return self.is_code(path) and any(fnmatch(path, pattern) for pattern in self.sources)


# None of these is a dependency of the test tools, which an agent can read.
PACKAGES = {
    package.name: package
    for package in (
        Package("isodate", "0.7.2", ".py", ("src/*",), "tests", "bug bug function pair rename"),
        Package("parse", "1.20.2", ".py", ("parse.py",), "tests", "bug bug function"),
        Package("semver", "3.0.4", ".py", ("src/*",), "tests", "bug function function pair rename"),
        Package("toolz", "1.0.0", ".py", ("toolz/*",), "toolz/tests", "bug function pair rename"),
        Package("json-stable-stringify", "1.0.2", ".js", ("index.js",), "test", "bug bug"),
        Package("qs", "6.5.3", ".js", ("lib/*",), "test", "bug bug function pair rename"),
        Package("shell-quote", "1.8.1", ".js", ("index.js", "parse.js", "quote.js"), "test", "bug function rename"),
        Package("traverse", "0.6.8", ".js", ("index.js",), "test", "bug bug bug function function"),
    )
}


def _run(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=1800)
    if done.returncode:
        raise SystemExit(f"{' '.join(done.args)} failed:\n{done.stderr[-2000:]}")


def _install(folder, requirement, node_packages=()):
    stamp, wanted = folder / "installed", " ".join((requirement, *node_packages))
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing {wanted}", file=sys.stderr)
    _run(sys.executable, "-m", "venv", folder)
    _run(folder / "bin/python", "-m", "pip", "install", requirement)
    if node_packages:
        _run("npm", "install", "--ignore-scripts", "--no-audit", "--prefix", folder / "lib", *node_packages)
    stamp.write_text(wanted)


def install(packages, *, mini):
    """Fetch whatever the cache lacks, with the user's own settings for pip and npm."""
    if not (shutil.which("node") and shutil.which("npm")):
        raise SystemExit("The evaluation needs node and npm on PATH.")
    _install(TOOLS, PYTEST, NODE_TOOLS)
    if mini:
        _install(MINI, MINI_SWE_AGENT)
    for package in packages:
        if _archive(package).exists():
            continue
        print(f"Fetching {package.name} {package.version}", file=sys.stderr)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            if package.is_python:  # Only the source distribution has the tests.
                options = ("--no-deps", "--no-binary", package.name, "--dest", folder)
                _run(TOOLS / "bin/python", "-m", "pip", "download", *options, f"{package.name}=={package.version}")
            else:
                _run("npm", "pack", "--pack-destination", folder, f"{package.name}@{package.version}")
            [fetched] = Path(folder).iterdir()
            fetched.rename(_archive(package))


def _archive(package):
    return CACHE / f"{package.name}-{package.version}.tar.gz"


@functools.cache
def files_of(package):
    """Each path's bytes, with settings that let the tests run where the package is not installed."""
    with tarfile.open(_archive(package)) as archive:
        files = {each.name.partition("/")[2]: archive.extractfile(each).read() for each in archive if each.isfile()}
    files = {path: data for path, data in files.items() if not any(fnmatch(path, each) for each in _LEFT_OUT)}
    files[".gitignore"] = b"__pycache__/\n.pytest_cache/\n"
    if package.is_python:
        files["pytest.ini"] = f"[pytest]\npythonpath = . src\ntestpaths = {package.tests}\n".encode()
    return files


def write_tree(folder, package, files):
    for path, data in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(data)
    if not package.is_python:
        (folder / "node_modules").symlink_to(TOOLS / "lib/node_modules")
