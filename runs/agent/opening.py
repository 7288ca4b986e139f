"""What an owner does before a run's next step: load the history, and make the workspace ready."""

from pathlib import Path

from django.utils import timezone

from conversations.history import history_load
from conversations.messages import Turn
from harness_site.db import bus, db
from harness_site.errors import Invalid
from runs.agent import inbox
from runs.agent.session import RunSession
from runs.models import Run
from runs.notify.events import status_topic
from runs.policy import budget
from runs.services.lifecycle import Ending, StopReason
from runs.toolkit.tool import Call
from runs.workspace.changes import capture, worktrees
from runs.workspace.workspaces import workspace_obtain


async def run_open(session: RunSession) -> None:
    """Start or resume the run."""
    run, journal = session.run, session.journal
    if is_new := run.status == Run.Status.QUEUED:
        run.status, run.started_at = Run.Status.RUNNING, timezone.now()
        journal.changed("status", "started_at")
        journal.emit("run.started", prompt=run.prompt, model=run.model, workspace=run.workspace)
        if run.progress.follows:
            journal.emit("conversation.continued", previous_run_id=run.progress.follows)
        session.add(Turn(role="user", content=run.prompt))
    else:
        journal.emit("run.resumed", reason="restart")

    def load() -> None:
        if is_new:
            bus.publish(status_topic(run.id))
        if not (is_new and run.conversation_id == run.id):  # Otherwise the prompt is all that there is.
            session.history = history_load(run.conversation_id)
        session.has_mail = inbox.has_steers(run)
        session.cap_reached = budget.limit_reached(run.caller.lineage)

    await journal.commit(load, shared=True)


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
