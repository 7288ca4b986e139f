"""Make the network ready for a run that starts or resumes."""

from harness_site.db import db
from runs.agent.calls import calls_open
from runs.agent.session import RunSession
from runs.models import Run
from runs.toolkit.tool import Call
from runs.workspace.sandbox.network.asking import network_obtain, questions_drop


async def network_prepare(session: RunSession) -> None:
    run, wanted = session.run, session.run.request.permissions
    if session.lease.epoch > 1:
        repeated = {call.id for call in calls_open(session.history)} - run.progress.begun
        await db(questions_drop, run.id, repeated_calls=repeated)
    # A run started by another run is limited to that run's network access, and stays limited.
    if wanted and len(run.caller.lineage) == 1 and wanted.has_more_network_than(run.caller.permissions.network):
        run.caller = await network_obtain(Call(run.caller, session, "network"), wanted)
        session.journal.changed("caller")


async def is_started_by_person(run: Run) -> bool:
    """Whether a person started the run. A model could write a `setup`, then start a run so that it reaches any host."""
    *above, _ = run.caller.lineage
    if len(above) != 1:
        return not above
    starter = await db(Run.objects.filter(id=above[0]).only("request").first)
    return bool(starter and starter.request.attempts > 1)
