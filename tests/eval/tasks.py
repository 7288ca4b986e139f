"""Builds each task from its package and a seed, and verifies it."""

import functools
import hashlib
import subprocess
from pathlib import Path
from random import Random

import msgspec

from tests.eval import judge
from tests.eval.mutations import KINDS
from tests.eval.packages import CACHE, Package, files_of, write_tree

_MAX_EXAMPLE_CHARACTERS = 1500
_MAX_ERROR_CHARACTERS = 500


class Task(msgspec.Struct):
    name: str
    package: Package
    prompt: str
    changed: dict[str, bytes]
    hidden: set[str]
    """The test files that fail, which the workspace lacks."""
    must_pass: set[str]
    old_name: str

    @property
    def files(self):
        """What the agent starts with."""
        files = files_of(self.package) | self.changed
        return {path: data for path, data in files.items() if path not in self.hidden}

    @property
    def fix(self):
        return {path: files_of(self.package)[path] for path in self.changed}

    def write_workspace(self, folder):
        """A repository with one commit, which already has the fault."""
        write_tree(folder, self.package, self.files)
        git = ("git", "-c", "user.name=Harness", "-c", "user.email=harness@localhost")
        for arguments in ("init --initial-branch=main", "add --all", "commit --message=Start"):
            subprocess.run([*git, *arguments.split()], cwd=folder, check=True, capture_output=True)


def task_get(package, name, seed):
    """From the cache, if this seed and this code have built it before."""
    here = Path(__file__).parent
    code = [here / f"{each}.py" for each in ("packages", "mutations", "judge", "tasks")] + [*here.glob("drivers/run_*")]
    version = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(code))).hexdigest()[:12]
    file = CACHE / "tasks" / f"{version}-{seed}" / f"{name}.json"
    if not file.exists():
        built = msgspec.json.encode(task_build(package, name, seed))
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(built)
    return msgspec.json.decode(file.read_bytes(), type=Task)


@functools.cache
def _baseline(package):
    """The tests that pass as published. A few are skipped, or need what is not installed."""
    if not (passed := judge.passed(judge.run_tests(package, files_of(package)))):
        raise SystemExit(f"No test of {package.name} {package.version} passes here.")
    return passed


def task_build(package, name, seed):
    kind, number = name.rpartition("/")[2].split("-")
    mutations = list(KINDS[kind](package, files_of(package), Random(f"{seed} {package.name} {kind}")))
    # Tasks of one kind draw from different candidates, so that no two are the same.
    for mutation in mutations[int(number) - 1 :: package.kinds.split().count(kind)]:
        if task := _verified(package, name, mutation):
            return task
    raise SystemExit(f"No mutation makes a fair task of {name}. Try another seed.")


def _verified(package, name, mutation):
    """The task, if the tests fail before the true fix and pass after it, and the workspace does not hold that fix."""
    original, must_pass = files_of(package), _baseline(package)
    code = {path: data for path, data in mutation.changed.items() if not package.is_test(path)}
    failing, failures = _failing(package, code)
    hidden, examples = set(), []
    if mutation.old_name:  # The package must work under the old name.
        is_fair = failing and len(judge.passed(judge.run_tests(package, original | mutation.changed))) >= len(must_pass)
    elif is_fair := 0 < len(failing) <= len(must_pass) * 0.75:
        hidden = {each["file"] for each in failures}
        # Each file's part of the fix must have failing tests of its own, and an example.
        parts = [_failing(package, {path: data})[1] for path, data in code.items()] if len(code) > 1 else [failures]
        chosen = [_examples(each, mutation.examples // len(parts)) for each in parts]
        examples = list({each["source"]: each for part in chosen for each in part}.values())
        is_fair = all(chosen)
    if not is_fair:
        return None
    prompt = _prompt(package, mutation.request, examples)
    task = Task(name, package, prompt, mutation.changed, hidden, must_pass, mutation.old_name)
    if any(removed in data for removed in mutation.removed for data in (*task.files.values(), prompt.encode())):
        return None
    return task if judge.is_solved(task, task.files | task.fix) else None


def _failing(package, code):
    """The ids of the tests that this code breaks, and the results of those of them that got to run."""
    results = judge.run_tests(package, files_of(package) | code)
    failing = _baseline(package) - judge.passed(results)
    return failing, [results[each] for each in sorted(failing) if each in results]


def _examples(failures, count):
    """The shortest failing tests, but never all of them: code that is fitted to the examples must not pass."""
    by_source = {each["source"]: each for each in failures if 0 < len(each["source"]) <= _MAX_EXAMPLE_CHARACTERS}
    return sorted(by_source.values(), key=lambda each: len(each["source"]))[: min(count, len(failures) // 2)]


def _prompt(package, request, examples):
    parts = [f"This is the {'Python' if package.is_python else 'JavaScript'} package {package.name}. {request}"]
    for each in examples:
        error = each["error"][:_MAX_ERROR_CHARACTERS]
        parts.append(f"This test fails:\n```\n{each['source'].strip()}\n```\nIts error: {error}")
    if "src/*" in package.sources:
        parts.append("Outside of pytest, importing it takes PYTHONPATH=src.")
    parts.append(
        f"`{package.test_command}` runs the tests that are here. Your work is judged by those and by others that you "
        "cannot see. There is no network, and nothing needs installing."
    )
    return "\n\n".join(parts)
