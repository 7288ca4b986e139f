"""Before this process makes a run's next step: log the start, and load the history."""

from django.utils import timezone

from conversations.history import history_load
from conversations.messages import Turn
from harness_site.db import bus
from runs.agent import inbox
from runs.agent.session import RunSession
from runs.models import Run
from runs.notify.events import status_topic
from runs.policy import budget


async def run_open(session: RunSession) -> None:
    """Start or resume the run."""
    run, journal = session.run, session.journal
    if is_new := session.is_first_owner:
        run.status, run.started_at = Run.Status.RUNNING, timezone.now()
        journal.changed("status", "started_at")
        journal.emit("run.started", prompt=run.prompt, model=run.model, workspace=run.workspace)
        if run.progress.follows:
            journal.emit("conversation.continued", previous_run_id=run.progress.follows)
            # Steers that an earlier run left unread were sent before this prompt.
            await inbox.steers_take(session, run__lt=run.id)
        session.add(Turn(role="user", content=run.prompt))
    else:
        journal.emit("run.resumed", reason="restart")

    def load() -> None:
        if is_new:
            bus.publish(status_topic(run.id))
        if not (is_new and run.conversation_id == run.id):  # Otherwise the history is only the prompt.
            session.history = history_load(run.conversation_id)
        session.has_steers = inbox.has_steers(run)
        session.cap_reached = budget.limit_reached(run.caller.lineage)

    await journal.commit(load)
