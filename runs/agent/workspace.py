"""Make the workspace ready for a run, and hand over its work when it ends."""

from pathlib import Path

from harness_site.db import db
from harness_site.errors import Invalid
from runs.agent.session import RunSession
from runs.services.lifecycle import Ending, StopReason
from runs.toolkit.tool import Call
from runs.workspace.changes import capture, worktrees
from runs.workspace.workspaces import workspace_obtain


async def workspace_prepare(session: RunSession) -> None:
    run = session.run
    if not run.caller.workspace_granted:
        await workspace_obtain(Call(run.caller, session, "workspace"))
        run.caller = run.caller.replace(workspace_granted=True)
        session.journal.changed("caller")
    # Another run may have put a link in its place since it was checked.
    if not (folder := Path(run.workspace)).is_dir() or folder.resolve() != folder:
        raise Invalid(f"The workspace {folder} is no longer a folder.")
    if run.request.workspace_type == "worktree" and not run.caller.origin:
        run.caller = await worktrees.clone_enter(run)
        session.journal.changed("caller")
        await session.journal.commit()
    await capture.recover(run.caller)


async def workspace_leave(session: RunSession, ending: Ending) -> Ending:
    """Once the run's shells have ended: record what is outstanding, and hand over a clone's work."""
    run = session.run
    await capture.recover(run.caller)
    if not (run.caller.origin and (keeper := await db(worktrees.deliverer_for, run))):
        return ending
    problem = await worktrees.deliver(keeper, run.prompt)
    run.branch = keeper.branch
    session.journal.changed("branch")
    return Ending(StopReason.ERROR, ending.output, f"{ending.error} {problem}".strip()) if problem else ending
