"""Scaled out, Procrastinate's worker runs all work and the periodic tasks, and its heartbeats show who is alive.

A run, job or delivery is one Procrastinate job (an entry), which its worker holds for as long as it has the work. The
next owner gets a new entry, not a retry: a worker that was only frozen would finish the old one when it wakes.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from django.conf import settings
from django.db import OperationalError
from django.db.models import Q
from django.utils.module_loading import import_string
from procrastinate import App, JobContext, PsycopgConnector
from procrastinate.contrib.django import connector_params
from procrastinate.exceptions import AlreadyEnqueued, ConnectorException
from procrastinate.jobs import Job as Entry
from procrastinate.jobs import Status
from procrastinate.manager import JobManager

from harness_site.config import config
from harness_site.db import OUTAGE, db
from runs.worker import dispatch, leases
from runs.worker.queue import task_name
from runs.worker.slots import Slots, failure_logged, next_caller, renew_all, retry_log

PERIODIC = "periodic"
CRON = {"second": "* * * * * *", "minute": "* * * * *", "hour": "0 * * * *"}
POLL_SECONDS = 1
STOP_SECONDS = 5
UNLIMITED = 1_000_000
PRUNE_SECONDS = 86_400
"""A worker's row is kept for this long, so that a worker that was only frozen can continue."""


@contextmanager
def _outage_logged(what: str) -> Iterator[None]:
    try:
        yield
    except ConnectorException as error:
        if not isinstance(error.__cause__, psycopg.OperationalError):
            raise
        retry_log(what, OperationalError(error.__cause__))
    except psycopg.OperationalError as error:  # From opening the pool.
        retry_log(what, OperationalError(error))
    except OUTAGE as error:
        retry_log(what, error)


class Manager(JobManager):
    """Procrastinate's worker reaches the queues through this. It differs from the standard one in two ways.

    It fetches by free slots and by caller, since the worker's own `concurrency` would count runs that only wait. It
    also survives a restart of PostgreSQL, which would otherwise stop the worker and interrupt every command.
    """

    def __init__(self, connector: PsycopgConnector, all_slots: Sequence[Slots]) -> None:
        super().__init__(connector)
        self.slots = {task_name(slots.kind): slots for slots in all_slots}
        self._is_stopping = False
        self._should_fetch = asyncio.Event()
        self._heartbeat_at = time.monotonic()
        self._renewing: asyncio.Task[None] | None = None
        self._fetched: set[int | None] = set()
        self._starting: dict[int | None, tuple[str, str]] = {}
        """The task and caller of entries that have a slot, and no lease yet."""
        self._may_have_lost_entry = False
        for slots in all_slots:
            slots.on_free = self._should_fetch.set

    def stop(self) -> None:
        self._is_stopping = True
        self._should_fetch.set()

    async def fetch_job(self, queues: Iterable[str] | None, worker_id: int) -> Entry | None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._should_fetch.wait(), POLL_SECONDS)
        if self._is_stopping or time.monotonic() - self._heartbeat_at > config.lease_seconds / 2:
            await asyncio.sleep(0.05)  # An entry fetched now could count as stalled immediately.
            return None
        self._should_fetch.clear()
        with _outage_logged("Taking work"):
            if self._may_have_lost_entry:
                self._may_have_lost_entry = False
                await self._lost_replace(worker_id)
            return await self._fetch_fairly(worker_id)
        self._may_have_lost_entry = True
        return None

    async def _fetch_fairly(self, worker_id: int) -> Entry | None:
        waiting = await db(dispatch.queues_waiting, [slots.kind for slots in self.slots.values()])
        while True:
            callers: dict[str, str] = {}
            for task, slots in self.slots.items():
                busy = slots.busy() + Counter(name for its_task, name in self._starting.values() if its_task == task)
                if (name := next_caller(slots.kind.slots(), busy, list(waiting[slots.kind]))) is not None:
                    callers |= dict.fromkeys(waiting[slots.kind].pop(name), name)
            if entry := await super().fetch_job([PERIODIC, *callers], worker_id):
                self._fetched.add(entry.id)
                if entry.queue in callers:
                    self._starting[entry.id] = (entry.task_name, callers[entry.queue])
                self._should_fetch.set()
            if entry or not callers:  # Otherwise other workers took the entries, so try the next callers.
                return entry

    async def execute(self, context: JobContext, id: str) -> None:
        """The task of each run, job and delivery."""
        try:
            await self._execute(context.job, id)
        except Exception as error:
            retry_log(id, error)  # `finish_job` then leaves the entry to be replaced.
            raise

    async def _execute(self, entry: Entry, id: str) -> None:
        slots = self.slots[entry.task_name]
        assert entry.id
        try:
            work = None if self._is_stopping else await db(dispatch.take, slots.kind, id, entry.id)
            if work and (former := slots.held.get(id)):  # This process was frozen, and lost the work.
                former.abandon()
                await asyncio.wait([former.task])
        finally:
            del self._starting[entry.id]
            self._should_fetch.set()
        if work and not self._is_stopping:
            lease = slots.start(work)
            lease.renewed_at = self._heartbeat_at
            try:
                await asyncio.wait([lease.task])
            finally:
                lease.abandon()
        # Usually the work has ended. If it failed instead, the delay prevents a tight retry loop.
        await self._work_requeue(entry, delay_seconds=0 if self._is_stopping else 1)

    async def finish_job(self, job: Entry, status: Status, delete_job: bool) -> None:
        """An entry whose task failed stays, until its work has been queued again."""
        try:
            if status is Status.SUCCEEDED:
                await super().finish_job(job, status, delete_job)
        except ConnectorException:  # An outage, or it has been removed as stalled.
            status = Status.FAILED
        self._fetched.discard(job.id)
        self._may_have_lost_entry |= status is not Status.SUCCEEDED

    async def update_heartbeat(self, worker_id: int) -> None:
        with failure_logged("Sending a heartbeat"), _outage_logged("Sending a heartbeat"):
            asked_at = time.monotonic()
            await super().update_heartbeat(worker_id)
            # After a long gap, another worker may be about to take the work. The next heartbeat will show that.
            was_silent, self._heartbeat_at = time.monotonic() - self._heartbeat_at > config.lease_seconds, asked_at
            # Not awaited: the database threads may be waiting for a frozen process's rows.
            if not self._renewing or self._renewing.done():
                self._renewing = asyncio.create_task(renew_all(self.slots.values(), 0 if was_silent else asked_at))

    async def listen_for_jobs(self, *, on_notification: Any, queues: Iterable[str] | None = None) -> None:
        async def notified(**notification: Any) -> None:
            self._should_fetch.set()
            await on_notification(**notification)

        while True:
            with suppress(ConnectorException):
                await super().listen_for_jobs(on_notification=notified, queues=queues)
            await asyncio.sleep(POLL_SECONDS)

    async def defer_periodic_job(self, job: Entry, periodic_id: str, defer_timestamp: int) -> int | None:
        if defer_timestamp < time.time() - 5 and defer_timestamp % 60:
            return None  # Otherwise it would catch up on every second of an outage.
        with suppress(ConnectorException):
            return await super().defer_periodic_job(job, periodic_id, defer_timestamp)
        return None

    async def _work_requeue(self, entry: Entry, delay_seconds: float = 0) -> None:
        if slots := self.slots.get(entry.task_name):
            its_work = Q(id=entry.task_kwargs["id"], queue_entry=entry.id)
            await db(leases.requeue, slots.kind, its_work, delay_seconds=delay_seconds)

    async def _replace(self, entries: Iterable[Entry]) -> None:
        for entry in entries:
            await self._work_requeue(entry)
            with suppress(ConnectorException):  # Another worker has done the same.
                await super().finish_job(entry, Status.ABORTED, delete_job=True)

    async def _lost_replace(self, worker_id: int) -> None:
        """Replace entries that this worker holds but is not running, after an outage hit their fetch or finish."""
        held = await self.list_jobs_async(status=Status.DOING.value, worker_id=worker_id)
        await self._replace(entry for entry in held if entry.id not in self._fetched)

    async def stalled_replace(self) -> None:
        await self._replace(await self.get_stalled_jobs(seconds_since_heartbeat=config.lease_seconds))
        for slots in self.slots.values():
            await db(dispatch.unqueued_requeue, slots.kind)

    async def unused_delete(self) -> None:
        """Delete entries that no worker would fetch: those of work cancelled while it waited, and those of 1.0.0."""
        waiting = await self.list_jobs_async(status=Status.TODO.value)
        in_use = await db(dispatch.entries_in_use, [slots.kind for slots in self.slots.values()])
        for entry in waiting:
            if entry.id and entry.id not in in_use and entry.queue != PERIODIC:
                await self.cancel_job_by_id_async(entry.id, delete_job=True)


def _periodic_add(app: App, function: Callable[[], Awaitable[None]], interval: str, *, one_at_a_time: bool) -> Any:
    name = f"{function.__module__}.{function.__name__}"

    @app.task(name=name, queue=PERIODIC, priority=1, queueing_lock=name, lock=name if one_at_a_time else None)
    async def task(timestamp: int) -> None:
        with failure_logged(function.__name__), _outage_logged(function.__name__):
            await function()

    return app.periodic(cron=CRON[interval])(task)


async def _autocommit(connection: psycopg.AsyncConnection) -> None:
    """Without autocommit, a process could freeze while it locks an entry's row, and nobody could remove the entry."""
    await connection.set_autocommit(True)


async def _refusals_update_forever(all_slots: Sequence[Slots]) -> None:
    while True:
        await asyncio.sleep(config.lease_seconds / 2)
        for slots in all_slots:
            with failure_logged("Checking folders"):
                await db(dispatch.refusals_update, slots.kind)


async def _worker_run(all_slots: Sequence[Slots]) -> None:
    connector = PsycopgConnector(kwargs=connector_params(), configure=_autocommit, min_size=1, max_size=4, timeout=2)
    app = App(connector=connector)
    app.job_manager = manager = Manager(connector, all_slots)
    for name in manager.slots:
        app.task(name=name, pass_context=True)(manager.execute)
    # With a lock, this task would wait forever for a dead worker's task.
    _periodic_add(app, manager.stalled_replace, "second", one_at_a_time=False)
    tasks = [_periodic_add(app, manager.unused_delete, "minute", one_at_a_time=True)]
    for path, interval in settings.HARNESS_PERIODIC_TASKS.items():
        tasks.append(_periodic_add(app, import_string(path), interval, one_at_a_time=True))

    async with app.open_async():
        for task in tasks:
            with suppress(AlreadyEnqueued):
                await task.defer_async(timestamp=0)
        worker = asyncio.create_task(
            app.run_worker_async(
                concurrency=UNLIMITED,
                fetch_job_polling_interval=0,  # `fetch_job` waits.
                delete_jobs="always",
                install_signal_handlers=False,
                shutdown_graceful_timeout=STOP_SECONDS,
                update_heartbeat_interval=config.lease_seconds / 4,
                stalled_worker_timeout=PRUNE_SECONDS,
            )
        )
        try:
            await asyncio.wait([worker])
        finally:
            manager.stop()
            worker.cancel()
            await asyncio.gather(worker, return_exceptions=True)
        worker.result()


async def work(all_slots: Sequence[Slots]) -> None:
    """Take a share of the work, until cancelled."""
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_refusals_update_forever(all_slots))
        while True:
            with failure_logged("The worker"), _outage_logged("Reaching the queues"):
                await _worker_run(all_slots)
            await asyncio.sleep(POLL_SECONDS)
