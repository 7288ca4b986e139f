"""Make the workspace ready for a run, and deliver its work when it ends."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from harness_site.db import db
from harness_site.errors import Invalid
from runs.agent.commands import command_run, how_it_ended
from runs.agent.network import is_started_by_person
from runs.agent.publishing import publish, publishing_forecast
from runs.agent.session import RunSession
from runs.models import Run
from runs.services.lifecycle import Ending, StopReason
from runs.services.publishing import push_refusal
from runs.toolkit.tool import Call
from runs.worker import folders
from runs.workspace import worktrees
from runs.workspace.changes import capture, work
from runs.workspace.sandbox.layout import setup_cache
from runs.workspace.sandbox.programs import Setup
from runs.workspace.secrets import masked
from runs.workspace.workspaces import Extras, workspace_extras, workspace_obtain
from runs.workspace.worktrees import commits, making
from runs.workspace.worktrees.clones import Clone, task_of
from runs.workspace.worktrees.messages import commit_message
from runs.workspace.worktrees.parts import Part
from runs.workspace.worktrees.setup import clone_set_up

SETUP_CALL = "setup"


async def workspace_prepare(session: RunSession) -> None:
    run = session.run
    folders.folder_check(run)
    if not run.caller.workspace_granted:
        await workspace_obtain(Call(run.caller, session, "workspace"))
        run.caller = run.caller.replace(workspace_granted=True)
        session.journal.changed("caller")
    # Another run may have put a link in its place since it was checked.
    if not (folder := Path(run.workspace)).is_dir() or folder.resolve() != folder:
        raise Invalid(f"The workspace {folder} is no longer a folder.")
    if run.delivers and not run.steps:
        await publishing_forecast(session)
    if run.request.workspace_type == "worktree" and run.request.attempts == 1 and not run.caller.origin:
        session.doing("making the worktree")
        run.caller = await making.clone_enter(run)
        session.journal.changed("caller")
        await session.journal.commit()
    if worktrees.has_clone(run):
        await _clone_prepare(session, Clone.of(run))
    await capture.recover(run.caller)


async def _clone_prepare(session: RunSession, clone: Clone) -> None:
    """Also called after a restart."""
    await making.clone_upgrade(clone)
    await commits.check_clean_up(clone)
    if clone.state.needs_setup and (project := session.run.project):
        session.emit_once("setup.started", call_id=SETUP_CALL, command=project.setup)
        is_reused = await clone_set_up(clone, partial(_setup_run, session, clone, project.setup))
        session.run.progress.logged.pop(SETUP_CALL, None)
        session.journal.emit("setup.completed", call_id=SETUP_CALL, reused=is_reused)


async def _setup_run(session: RunSession, clone: Clone, command: str) -> None:
    # Husky would install hooks, which the sandbox then disables and reports.
    extras: Setup = {"variables": (no_hooks := {"HUSKY": "0"})}
    if clone.state.is_users_start and await is_started_by_person(session.run):
        cache, variables = await asyncio.to_thread(setup_cache, session.run.workspace)
        # An install script could send whatever it can read to any host.
        has_private_data = bool(clone.state.copied) or await workspace_extras(session.run.caller) != Extras()
        extras = {"write_paths": [cache], "variables": variables | no_hooks, "public_hosts": not has_private_data}
    outcome = await command_run(session, "setup", command, call_id=SETUP_CALL, at_top=True, extras=extras)
    if not outcome.ok:
        is_slow = outcome.stopped_because.startswith("timed out")
        fix = "Correct it in .harness.toml" + (", or raise HARNESS_MAX_CHECK_SECONDS," if is_slow else "")
        problem = f"The setup `{command}` {how_it_ended(outcome)}. {fix} and continue the run."
        lines = [problem, outcome.output.rstrip(), *outcome.notes]
        raise Invalid("\n".join(filter(None, lines)), code="setup_failed")


async def workspace_commit(session: RunSession, answer: str) -> str:
    """Commit what is left in the run's own clone, if it has one, and return the commit."""
    run = session.run
    if not worktrees.has_clone(run):
        return ""
    return await commits.commit_rest(await Part.top_of(Clone.of(run)), await _message(run, answer))


@asynccontextmanager
async def workspace_checking(session: RunSession) -> AsyncIterator[list[str]]:
    """Wraps a check of `workspace_commit`'s commit, and then resets the clone to that commit.

    The list then holds the tracked files that the check changed. If the check is interrupted, `workspace_prepare` or
    `workspace_leave` resets the clone.
    """
    run, changed = session.run, list[str]()
    if has_clone := worktrees.has_clone(run):
        commits.check_begin(Clone.of(run))
    yield changed
    if has_clone:
        changed += await commits.check_clean_up(Clone.of(run))


async def workspace_leave(session: RunSession, ending: Ending) -> Ending:
    """Call it after the run's shells have ended. Records the remaining changes, and delivers a clone's work."""
    run = session.run
    if not folders.is_here(run.folder_mark):
        return ending
    await capture.recover(run.caller)
    if run.checked and run.checked.passed and not run.attempts and run.progress.checked_step != run.steps:
        run.checked = None  # A steer made the model continue after the check passed, and the later work is unchecked.
        session.journal.changed("checked")
    if not (run.caller.origin and (keeper := await db(worktrees.deliverer_for, run))):
        return ending
    has_passed = keeper is run and ending.reason == StopReason.FINISHED and bool(run.checked and run.checked.passed)
    told = worktrees.branch_of(keeper)
    problem = await worktrees.deliver(keeper, await _message(run, ending.output), as_checked=has_passed)
    run.branch = keeper.branch
    session.journal.changed("branch")
    output = ending.output.replace(told, run.branch) if told and run.branch else ending.output
    if not problem:
        if run.branch and (binaries := await db(work.new_binaries, run)):  # Compiled files stay off the branch.
            await db(work.changes_forget, run, await worktrees.branch_lacks(run, binaries))
        return Ending(ending.reason, output, ending.error)
    # The commit for a check may have failed for the same reason.
    return Ending(StopReason.ERROR, output, problem if ending.error in problem else f"{ending.error} {problem}")


async def workspace_publish(session: RunSession, ending: Ending) -> Ending:
    """After `workspace_leave`: push the branch and open its pull request, if that was asked for. Safe to repeat."""
    run = session.run
    is_due = run.delivers and not push_refusal(run, ending.reason)
    return await publish(session, ending) if is_due else ending


async def _message(run: Run, answer: str) -> str:
    task, answer = await masked(run.caller, await db(task_of, run)), await masked(run.caller, answer)
    return commit_message(task=task, answer=answer, run_id=run.id)
