"""Bring a clone's commits into the user's repository, as a branch."""

import secrets

from harness_site.db import db
from harness_site.errors import HarnessError, Unavailable
from runs.models import Run
from runs.workspace.worktrees.clones import Clone, latest_branch
from runs.workspace.worktrees.commits import commit_rest
from runs.workspace.worktrees.git import Git


async def deliver(run: Run, message: str, *, commit: str = "") -> str:
    """Make that commit, or else one of all that is left, the user's `run.branch`. Returns what went wrong."""
    clone = Clone.of(run).path
    inside, origin = Git.at(run, clone, origin=run.workspace), Git.at(run, run.workspace)
    branch, run.branch = await db(latest_branch, run) or f"harness/{run.id}", ""

    async def fetch(source: str, name: str) -> str:
        quietly = ("--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules")
        await origin("fetch", *quietly, str(clone), f"{source}:refs/heads/{name}", read_paths=[clone])
        return name

    try:
        commit = commit or await commit_rest(run, message)
        try:
            run.branch = await fetch(commit, branch)
        except Unavailable:
            # The user has it checked out or has added to it, or the agent rewrote it. Nothing is ever forced.
            # Without the slash, since a branch named `harness` rules out all that have one.
            run.branch = await fetch(commit, f"harness-{run.id}-{secrets.token_hex(2)}")
        left_aside = await inside("branch", "--no-merged=HEAD", "--format=%(objectname) %(refname:lstrip=2)")
        for tip, _, name in (line.partition(" ") for line in left_aside.split("\n") if line):
            if not (await origin.attempt("branch", "--all", f"--contains={tip}")).stdout:
                await fetch(f"refs/heads/{name}", f"harness-{run.id}/{name}")
    except HarnessError as error:
        return f"The work is in {clone}, and could not be fetched into {run.workspace}: {error.message}"
    return ""


async def branch_size(run: Run) -> int:
    """The lines that an ended run's branch adds or removes. A binary file counts as one."""
    start = Clone.of(run).state.start or "HEAD"
    rows = await Git.at(run, run.workspace)("diff-tree", "-r", "-M", "--numstat", start, f"refs/heads/{run.branch}")
    counts = (row.split("\t")[:2] for row in rows.split("\n") if row)
    return sum(1 if added == "-" else int(added) + int(removed) for added, removed in counts)
