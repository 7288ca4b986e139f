"""A check is only as good as its tests, so the user is told when a run has changed them."""

import asyncio
import posixpath
import re

from harness_site.db import db
from harness_site.text import shorten
from runs.agent.session import RunSession
from runs.models import Run
from runs.notify.notices import notice_add
from runs.workspace.changes import patches
from runs.workspace.changes.work import ChangedPath, Work, changed_paths
from runs.workspace.worktrees import branch_lacks

SHOWN_NAMES = 8

_TEST = re.compile(
    r"(^|/)(tests?|specs?|__tests__|__snapshots__|testdata|e2e)/"
    r"|(^|[/._-])(tests?|spec)([._-][^/]*)?\.\w+$"
    r"|[a-z0-9](Tests?|Spec|IT)\.\w+$"
)
_SCRIPT = re.compile(r"(^|/)(\.ci/[^/]+|(scripts?|bin|tools)/[^/]*(test|check|ci|lint|verify)[^/]*)$")
# Adding one of these files changes which tests run, just as editing one does.
_RUNNER = re.compile(
    r"(GNUm|[Mm])akefile|[Jj]ustfile|Taskfile\.ya?ml|Rakefile|CMakeLists\.txt|pom\.xml|build\.gradle(\.kts)?|Cargo\.toml"
    r"|package\.json|(jest|vitest|playwright|ava)\.config\.\w+|\.mocharc\.\w+|\.rspec|phpunit\.xml(\.dist)?"
    r"|pyproject\.toml|setup\.cfg|\.?pytest\.(ini|toml)|tox\.ini|noxfile\.py|conftest\.py|sitecustomize\.py|\.harness\.toml"
)


async def check_files_note(session: RunSession) -> None:
    """When the run ends."""
    run = session.run
    is_subagent = run.parent_id and not run.request.workspace_type  # An attempt has a parent too, and a worktree.
    if is_subagent or run.attempts:  # A subagent's work is its parent's, and attempts have their own notices.
        return
    changed = await changed_paths(run) if session.may_have_changed_files else []
    named = {posixpath.normpath(word) for word in re.findall(r"[\w./+-]+", run.check_command)}
    tests = [each for each in changed if each.status != "added" and not each.is_ignored and _TEST.search(each.path)]
    runners = [
        each
        for each in changed
        if run.check_command and not each.is_ignored and each not in tests and _is_run_by_check(each, named)
    ]
    if tests:
        verb = "added lines to" if await _has_only_added_lines(run, tests) else "changed"
        await notice_add(run.caller, f"The run {verb} existing tests: {_listed(tests)}.")
    if runners:
        await notice_add(run.caller, f"The run changed what its check runs: {_listed(runners)}.")
    ignored = {each.path: each for each in changed if run.branch and each.is_ignored and _is_source(each)}
    if ignored and (lacking := [ignored[path] for path in await branch_lacks(run, list(ignored))]):
        await notice_add(run.caller, f"Git ignores these, so they are not on the branch: {_listed(lacking)}.")
    if tests or runners:
        run.progress.has_changed_tests = True
        session.journal.changed("progress")


async def _has_only_added_lines(run: Run, tests: list[ChangedPath]) -> bool:
    """As when a test is added to a file. An added line can still switch a test off, so the user is told either way."""

    def pairs() -> list[patches.Pair]:
        found = Work.of(run).stretches([each.path for each in tests])
        return [patches.pair_of(name, stretch) for name, stretches in found for stretch in stretches]

    def keeps_all_lines(pair: patches.Pair) -> bool:
        old, new = (side and side.load() for side in (pair.old, pair.new))
        remaining = iter((new or b"").splitlines())
        return bool(old and new) and all(line in remaining for line in (old or b"").splitlines())

    changes = await db(pairs) if len(tests) <= SHOWN_NAMES else []
    return len(changes) >= len(tests) and await asyncio.to_thread(all, map(keeps_all_lines, changes))


def _is_run_by_check(changed: ChangedPath, named: set[str]) -> bool:
    is_script = changed.status != "added" and _SCRIPT.search(changed.path)
    return bool(is_script or _RUNNER.fullmatch(posixpath.basename(changed.path)) or changed.path in named)


def _is_source(changed: ChangedPath) -> bool:
    """A whole ignored folder is installed packages or build output."""
    return changed.status != "deleted" and not changed.path.endswith("/")


def _listed(paths: list[ChangedPath]) -> str:
    names = [shorten(each.path, 60) + " (deleted)" * (each.status == "deleted") for each in paths[:SHOWN_NAMES]]
    return ", ".join(names) + (f" and {len(paths) - SHOWN_NAMES} more" if paths[SHOWN_NAMES:] else "")
