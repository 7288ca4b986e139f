"""Scaled out, Procrastinate hands the work to the processes, notices dead ones and keeps time.

Its jobs are tickets: each lets one process claim one piece of due work, and is finished as soon as that has begun.
The lease stays the truth, so a spare ticket does nothing, and a lost one is issued again at the next tick.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

import psycopg
from procrastinate import App, PsycopgConnector
from procrastinate.contrib.django.utils import connector_params
from procrastinate.exceptions import ConnectorException

from harness_site.config import config
from harness_site.db import db, now, query, transaction
from runs.models import Leased
from runs.worker import leases
from runs.worker.crew import Crew, setback_log
from runs.worker.tickets import defer, queue_of, tickets_issue

logger = logging.getLogger(__name__)

CLOCK = "clock"
DUTIES = "duties"
TICKETS_AT_ONCE = 200
# Procrastinate's own heartbeats decide only who has the duties, so they need not be as quick as a short lease.
STALLED_SECONDS = max(config.lease_seconds, 5)


@transaction()
def _tidy(kinds: Sequence[type[Leased]]) -> None:
    """Drop dead processes and their jobs, and hand out again the duties and whatever is due."""
    query("SELECT procrastinate_prune_stalled_workers_v1(%s)", STALLED_SECONDS)
    query("DELETE FROM procrastinate_jobs WHERE status = 'doing' AND worker_id IS NULL RETURNING 1")
    open_jobs = "SELECT task_name, COUNT(*) FROM procrastinate_jobs WHERE status = 'todo' OR task_name = %s GROUP BY 1"
    issued = dict(query(open_jobs, DUTIES))
    if DUTIES not in issued:
        defer(DUTIES, CLOCK)
    for kind in kinds:
        due = kind._default_manager.filter(due_at__lte=now())[:TICKETS_AT_ONCE].count()
        tickets_issue(kind, due - issued.get(queue_of(kind), 0))


async def _redeem(crew: Crew) -> None:
    await crew.room()
    # Chosen inside the transaction, or two processes would both choose the oldest.
    await crew.take(partial(transaction()(leases.claim), limit=1))
    await crew.room()  # Until then this process fetches no other ticket.


async def _autocommit(connection: psycopg.AsyncConnection) -> None:
    """Else a process could freeze with its rows locked, and `_tidy` would wait for it with everyone behind."""
    await connection.set_autocommit(True)


async def work(crews: Sequence[Crew], duties: Callable[[], Awaitable[None]]) -> None:
    """Take a share of the work, for ever."""
    # Procrastinate leaves it to asyncio to log that it could not finish a job. `_tidy` sees to such a job.
    logging.getLogger("asyncio").addFilter(lambda line: not line.exc_info or line.exc_info[0] is not ConnectorException)
    while True:
        connector = PsycopgConnector(
            kwargs=connector_params("default"), configure=_autocommit, min_size=1, max_size=4, timeout=5
        )
        tickets, clock = App(connector=connector), App(connector=connector)
        for crew in crews:
            _register(tickets, queue_of(crew.kind), queue_of(crew.kind), partial(_redeem, crew))
        _register(clock, DUTIES, CLOCK, duties)
        tick = _register(clock, "tick", CLOCK, partial(db, _tidy, [crew.kind for crew in crews]), queueing_lock="tick")
        clock.periodic(cron="* * * * * *")(tick)
        workers = []
        try:
            await connector.open_async()
            workers.append(asyncio.create_task(_serve(clock, CLOCK, concurrency=2)))
            workers += [asyncio.create_task(_serve(tickets, queue_of(crew.kind), concurrency=1)) for crew in crews]
            await asyncio.wait(workers, return_when=asyncio.FIRST_COMPLETED)
        except (ConnectorException, psycopg.Error) as error:
            logger.warning("Cannot reach the queue: %s", error)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
            await connector.close_async()
        # The database restarted, or this process was frozen and given up for dead. That touches none of its leases.
        logger.warning("This process has lost its place in the queue, and joins it again.")
        await asyncio.sleep(1)


def _register(app: App, name: str, queue: str, function: Callable[[], Awaitable[None]], **options: Any) -> Any:
    @app.task(name=name, queue=queue, **options)
    async def task(timestamp: int = 0) -> None:
        try:
            await function()
        except Exception as error:
            setback_log(name, error)

    return task


async def _serve(app: App, queue: str, *, concurrency: int) -> None:
    await app.run_worker_async(
        queues=[queue],
        concurrency=concurrency,
        delete_jobs="always",
        install_signal_handlers=False,
        shutdown_graceful_timeout=0,
        fetch_job_polling_interval=1,
        update_heartbeat_interval=STALLED_SECONDS / 4,
        stalled_worker_timeout=STALLED_SECONDS,
    )
