"""Merge a worktree run's branch into the user's checkout."""

import asyncio
from typing import Literal

from msgspec import Struct

from harness_site.auth.caller import Caller
from harness_site.db import db
from harness_site.errors import Conflict, Forbidden
from runs.models import Run
from runs.services.review import UNCHECKED, delivery_record, ended_check, is_changed_since_check
from runs.services.runs import run_get_to_direct
from runs.workspace.worktrees.checkout import Checkout
from runs.workspace.worktrees.git import some
from runs.workspace.worktrees.merging import branch_merge


class Applied(Struct, omit_defaults=True):
    result: Literal["merged", "uncommitted", "already_applied"]
    """`uncommitted`: the run began with changes that are still uncommitted, and its own were added to them."""
    branch: str
    commit: str
    """What the checkout is on now."""
    files: list[str]
    next: str = ""


async def run_apply(*, caller: Caller, run_id: str) -> Applied:
    """Raises `Conflict`, having changed nothing, if the branch does not merge."""
    run = await db(_applicable, caller, run_id)
    users = await Checkout.of(run)
    before, tip = await users.git.commit_of("HEAD"), await users.git.commit_of(f"refs/heads/{run.branch}")
    # A client disconnect must not interrupt the merge.
    plan = await asyncio.shield(branch_merge(users, run.branch))
    await db(delivery_record, caller, run, verdict=Run.Verdict.APPLIED)
    commit = await users.git.commit_of("HEAD")
    warnings = await db(_warnings, run, users, tip, plan.files)
    applied = Applied("merged", run.branch, commit, sorted(plan.files), " ".join(warnings))
    if commit == before:
        applied.result = "uncommitted" if plan.files else "already_applied"
    return applied


def _applicable(caller: Caller, run_id: str) -> Run:
    run = run_get_to_direct(caller=caller, run_id=run_id)
    if caller.lineage:
        raise Forbidden("A run cannot apply a branch to the user's checkout. Ask the user to do this step.")
    ended_check(run)
    if run.branch:
        return run
    if not (run.request.workspace_type or run.caller.origin):
        raise Conflict(
            f"Run {run.id} had no worktree, so its changes are already in {run.workspace}.", code="no_branch"
        )
    raise Conflict(f"Run {run.id} delivered no branch. {run.error}".strip(), code="no_branch")


def _warnings(run: Run, users: Checkout, tip: str, files: list[str]) -> list[str]:
    warnings = []
    if files and run.stop_reason != Run.StopReason.FINISHED:
        warnings.append(f"The run did not finish ({run.stop_reason}), so this work may be incomplete.")
    elif files and is_changed_since_check(run, tip):
        warnings.append(UNCHECKED)
    hooks = users.settings.get("core.hookspath", "").removeprefix("./").removesuffix("/").removesuffix("/_")
    commands = " ".join(users.filters.values()).replace("./", "").split()
    if programs := [path for path in files if path in commands or (hooks and path.startswith(f"{hooks}/"))]:
        warnings.append(f"Read {some(programs)} before your next git command, which may run it as a hook or filter.")
    return warnings
