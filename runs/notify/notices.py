"""Warnings about a run, for the user. They are part of its status."""

from harness_site.auth.caller import Caller
from harness_site.db import bus, db, lock_rows, transaction
from harness_site.text import clean, shorten
from runs.models import Notice, Run
from runs.notify.events import ENDED_RUNS_TOPIC, status_topic

MAX_NOTICES = 50
MAX_NOTICE_CHARACTERS = 600


@transaction()
def notice_store(caller: Caller, text: str) -> None:
    """For the caller's run and the unfinished runs that started it. A run gets the same sentence only once.

    A run with attempts is left out, since it later takes its winner's notices and not the others'.
    """
    text = shorten(clean(text), MAX_NOTICE_CHARACTERS)
    lock_rows(Run, caller.lineage)
    for run in Run.objects.filter(id__in=caller.lineage).only("ended_at", "attempts"):
        if (run.id == caller.run_id or not (run.ended_at or run.attempts)) and run.notices.count() < MAX_NOTICES:
            run.notices.get_or_create(text=text)
            bus.publish(ENDED_RUNS_TOPIC if run.ended_at else status_topic(run.id))


async def notice_add(caller: Caller, text: str) -> None:
    """Does nothing for a caller that is not a run."""
    if caller.lineage:
        await db(notice_store, caller, text)


def notices_of(run_id: str) -> list[str]:
    return list(Notice.objects.filter(run_id=run_id).order_by("id").values_list("text", flat=True))
