"""Make the workspace ready for a run, and hand over its work when it ends."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from harness_site.db import db
from harness_site.errors import Invalid
from runs.agent.session import RunSession
from runs.models import Run
from runs.services.lifecycle import Ending, StopReason
from runs.toolkit.tool import Call
from runs.workspace import worktrees
from runs.workspace.changes import capture
from runs.workspace.workspaces import workspace_obtain
from runs.workspace.worktrees import commits
from runs.workspace.worktrees.clones import Clone
from runs.workspace.worktrees.making import clone_enter
from runs.workspace.worktrees.messages import commit_message


async def workspace_prepare(session: RunSession) -> None:
    run = session.run
    if not run.caller.workspace_granted:
        await workspace_obtain(Call(run.caller, session, "workspace"))
        run.caller = run.caller.replace(workspace_granted=True)
        session.journal.changed("caller")
    # Another run may have put a link in its place since it was checked.
    if not (folder := Path(run.workspace)).is_dir() or folder.resolve() != folder:
        raise Invalid(f"The workspace {folder} is no longer a folder.")
    if run.request.workspace_type == "worktree" and run.request.attempts == 1 and not run.caller.origin:
        run.caller = await clone_enter(run)
        session.journal.changed("caller")
        await session.journal.commit()
    if worktrees.has_clone(run):
        await commits.check_clean_up(run)
    await capture.recover(run.caller)


async def workspace_commit(session: RunSession, answer: str) -> str:
    """Commit what is left in the run's own clone, if it has one, and return the commit."""
    run = session.run
    return await commits.commit_rest(run, _message(run, answer)) if worktrees.has_clone(run) else ""


@asynccontextmanager
async def workspace_checking(session: RunSession) -> AsyncIterator[list[str]]:
    """Surrounds a check of `workspace_commit`'s commit, and then puts the clone back there.

    The list then holds the tracked files that the check changed. If the check is interrupted, `workspace_prepare`
    or `workspace_leave` puts the clone back.
    """
    run, changed = session.run, list[str]()
    if has_clone := worktrees.has_clone(run):
        commits.check_begin(run)
    yield changed
    if has_clone:
        changed += await commits.check_clean_up(run)


async def workspace_leave(session: RunSession, ending: Ending) -> Ending:
    """Once the run's shells have ended: record what is outstanding, and hand over a clone's work."""
    run = session.run
    await capture.recover(run.caller)
    if not (run.caller.origin and (keeper := await db(worktrees.deliverer_for, run))):
        return ending
    await commits.check_clean_up(keeper)
    has_passed = keeper is run and ending.reason == StopReason.FINISHED and run.checked and run.checked.passed
    checked = Clone.of(run).state.commit if has_passed else ""
    problem = await worktrees.deliver(keeper, _message(run, ending.output), commit=checked)
    run.branch = keeper.branch
    session.journal.changed("branch")
    return Ending(StopReason.ERROR, ending.output, f"{ending.error} {problem}".strip()) if problem else ending


async def workspace_publish(session: RunSession, ending: Ending) -> Ending:
    """After `workspace_leave`: push the branch and open its pull request, if that was asked for. Safe to repeat."""
    if session.run.request.deliver and ending.reason == StopReason.FINISHED:
        return Ending(StopReason.ERROR, ending.output, f"Harness cannot push yet. The work is on {session.run.branch}.")
    return ending


def _message(run: Run, answer: str) -> str:
    return commit_message(task=run.prompt, answer=answer, run_id=run.id)
