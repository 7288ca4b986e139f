"""Decides whether a task is solved, by the package's own tests."""

import json
import re
import tempfile
from pathlib import Path

from tests.eval.packages import files_of, write_tree
from tests.eval.sandbox import confined

DRIVERS = Path(__file__).parent / "drivers"
SECONDS = 60


def run_tests(package, files):
    """Each test's `file`, `source` and `error`, by its id. There are none if the tests hang or cannot start."""
    with tempfile.TemporaryDirectory(prefix="harness-eval-") as name:
        folder = Path(name).resolve()
        write_tree(folder, package, files)
        driver = ("python", "-I", DRIVERS / "run_pytest.py") if package.is_python else ("node", DRIVERS / "run_tape.js")
        confined(folder, *driver, package.tests, "results.json", seconds=SECONDS, read_paths=[DRIVERS])
        results = folder / "results.json"
        return json.loads(results.read_text().replace(f"{folder}/", "")) if results.exists() else {}


def passed(results):
    return {name for name, result in results.items() if not result["error"]}


def is_solved(task, files):
    """Only the agent's code is taken from `files`. The tests and all settings are those that were published."""
    package = task.package
    code = {path: data for path, data in files.items() if package.is_code(path)}
    if task.old_name and any(re.search(rb"\b%s\b" % task.old_name.encode(), data) for data in code.values()):
        return False
    rest = {path: data for path, data in files_of(package).items() if not package.is_code(path)}
    return passed(run_tests(package, rest | code)) >= task.must_pass


def read_tree(folder):
    """Links are not followed: one could lead to the answer."""
    found = (path for path in folder.rglob("*") if path.is_file() and path.resolve() == path)
    return {str(path.relative_to(folder)): path.read_bytes() for path in found if ".git" not in path.parts}
