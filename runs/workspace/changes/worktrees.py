"""A conversation's own clone of the user's repository, whose work goes back as a branch.

A real `git worktree` would have to write the user's `.git`. A clone only reads its objects.
"""

import asyncio
import os
import secrets
import shutil
from pathlib import Path
from typing import Unpack

from harness_site.auth.caller import Caller
from harness_site.auth.keys import digest
from harness_site.db import db
from harness_site.errors import HarnessError, Invalid, Unavailable
from harness_site.text import shorten
from runs.models import Run
from runs.workspace import sandbox
from runs.workspace.changes import storage
from runs.workspace.changes.shadow import DEPENDENCY_FOLDERS, confined, is_dependency, ways_into
from runs.workspace.sandbox.programs import Options
from runs.workspace.sandbox.repository import repository_of


def _clone_of(run: Run) -> Path:
    return storage.path_of(run.conversation_id) / f"clone-{digest(run.workspace)[:8]}"


def has_clone(run: Run) -> bool:
    """A subagent works in its parent's, and does not count."""
    return _works_in_clone_of(run, run)


def clone_keeper(run: Run) -> Run | None:
    """The run whose conversation's clone this one works in: itself, or one that started it. ORM code."""
    lineage = Run.objects.filter(id__in=run.caller.lineage)
    return next((each for each in lineage if _works_in_clone_of(run, each)), None)


def deliverer_for(run: Run) -> Run | None:
    """In whose name an ending run hands over its clone's work. None if another run is still to do that. ORM code."""
    if has_clone(run):
        return run
    keeper = clone_keeper(run)
    active = Run.objects.filter(status__in=Run.UNFINISHED)
    return keeper if keeper and not active.filter(conversation_id=keeper.conversation_id).exists() else None


def _works_in_clone_of(run: Run, keeper: Run) -> bool:
    return bool(run.caller.origin) and Path(run.caller.workspace).is_relative_to(_clone_of(keeper))


async def _git(caller: Caller, *arguments: str, **options: Unpack[Options]) -> str:
    options["timeout_seconds"] = 600
    done = await sandbox.git(confined(caller), "-c", "gc.auto=0", "-c", "maintenance.auto=false", *arguments, **options)
    if not done.ok:
        raise Unavailable(f"git {arguments[0]} failed: {done.error}")
    return done.text.strip()


def _branch_for(run: Run) -> str:
    earlier = Run.objects.filter(conversation_id=run.conversation_id, workspace=run.workspace).exclude(branch="")
    return earlier.order_by("id").values_list("branch", flat=True).last() or f"harness/{run.id}"


async def clone_enter(run: Run) -> Caller:
    """The run's caller, moved into the clone, which is made if this is the first time."""
    origin, clone = run.caller, _clone_of(run)
    repository = await asyncio.to_thread(repository_of, run.workspace)
    if not repository or not await _git(origin, "rev-parse", "--revs-only", "HEAD"):
        raise Invalid(
            f"workspace_type worktree needs a git repository with a commit, and {run.workspace} is not in one. "
            "Commit there first, or leave workspace_type out.",
            code="not_a_repository",
        )
    inside = Path(run.workspace).relative_to(repository.top)
    if not clone.exists():
        # Made under another name, so that a crash leaves no half of a clone.
        draft = await asyncio.to_thread(storage.folder_of, run.conversation_id) / "draft"
        await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
        draft.mkdir()
        branch = await db(_branch_for, run)
        delivered = await _git(origin, "for-each-ref", "--format=%(objectname)", f"refs/heads/{branch}")
        there: Options = {"write_paths": [draft], "folder": draft}
        await _git(origin, "clone", "--quiet", "--shared", "--no-checkout", "--template=", repository.top, ".", **there)
        await _git(origin, "checkout", "--quiet", "--force", "-B", branch, delivered or "HEAD", **there)
        draft.rename(clone)
    if (workspace := clone / inside) != workspace.resolve():
        raise Invalid(f"{inside} is a link in the repository's commit. Start the run at {repository.top}.")
    workspace.mkdir(parents=True, exist_ok=True)
    return origin.replace(workspace=str(workspace), origin=run.workspace)


async def _stage(inside: Caller) -> None:
    wanted = (".", *(f":(exclude,glob)**/{name}/**" for name in DEPENDENCY_FOLDERS))
    # Of a repository that the agent made in the clone, git would deliver a bare link and none of the files.
    entered: set[bytes] = set()
    while True:
        new = await sandbox.git(
            confined(inside), "ls-files", "-z", "--full-name", "--others", "--exclude-standard", *wanted
        )
        if not (nested := {path for path in new.stdout.split(b"\0") if path.endswith(b"/")} - entered):
            break
        entered |= nested
        await _git(inside, "update-index", "--replace", "-z", "--index-info", stdin=ways_into(nested))
    await _git(inside, "add", "--all", *wanted)
    await _git(inside, "add", "--update", ".")
    # Git lists what is inside a folder only if it tracks something there, and then that is source, whatever its name.
    rest = await sandbox.git(confined(inside), "ls-files", "-z", "--others", "--exclude-standard", "--directory")
    if source := [
        path
        for path in rest.stdout.split(b"\0")
        if not is_dependency(path) and any(map(is_dependency, path.split(b"/")))
    ]:
        await _git(inside, "--literal-pathspecs", "add", "--", *map(os.fsdecode, source))


async def deliver(run: Run, message: str) -> str:
    """Commit what is left, and fetch it into the user's repository as `run.branch`. Returns what went wrong."""
    clone, inside = _clone_of(run), run.caller
    origin = inside.replace(workspace=run.workspace, origin="")
    branch, run.branch = await db(_branch_for, run), ""

    async def fetch(source: str, name: str) -> str:
        quietly = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
        await _git(origin, "fetch", *quietly, os.fspath(clone), f"{source}:refs/heads/{name}", read_paths=[clone])
        return name

    try:
        await _stage(inside)
        if await _git(inside, "diff", "--cached", "--name-only"):
            subject = shorten(message.strip().partition("\n")[0], 72)
            await _git(inside, "commit", "--quiet", "--no-gpg-sign", "--message", subject)
        try:
            run.branch = await fetch("HEAD", branch)
        except Unavailable:
            # The user has it checked out or has added to it, or the agent rewrote it. Nothing is ever forced.
            # Without the slash, since a branch named `harness` rules out all that have one.
            run.branch = await fetch("HEAD", f"harness-{run.id}-{secrets.token_hex(2)}")
        left_aside = await _git(inside, "branch", "--no-merged=HEAD", "--format=%(objectname) %(refname:lstrip=2)")
        for commit, _, name in (line.partition(" ") for line in left_aside.split("\n") if line):
            if not (await sandbox.git(confined(origin), "branch", "--all", f"--contains={commit}")).stdout:
                await fetch(f"refs/heads/{name}", f"harness-{run.id}/{name}")
    except HarnessError as error:
        return f"The work is in {clone}, and could not be fetched into {run.workspace}: {error.message}"
    return ""
