"""Start and stop all that a process does in the background."""

import asyncio
import contextvars
import gc
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from django.apps import apps
from django.conf import settings
from django.db.models import Q

from conversations.providers import warm_up
from harness_site import traces, upgrades
from harness_site.config import config
from harness_site.db import OUTAGE, bus, db, main_loop
from runs.models import Leased
from runs.worker import leases, local
from runs.worker.leases import Lease, LeaseLost
from runs.worker.slots import Executor, Slots, failure_logged, retry_log

logger = logging.getLogger(__name__)

STOP_SECONDS = 6
RELEASE_SECONDS = 3
# For `asyncio.to_thread`. Its default, six on two cores, lets a few slow file or git calls block all the others.
FILE_THREADS = 32

exits = AsyncExitStack()
"""Closed when the process stops supervising. For what belongs to the process, such as an upstream server."""
_tasks: set[asyncio.Task[None]] = set()
_slots: dict[type[Leased], Slots] = {}


def failure_log(task: asyncio.Task[Any]) -> None:
    error = None if task.cancelled() else task.exception()
    if isinstance(error, OUTAGE):
        retry_log(task.get_name(), error)
    elif error and not isinstance(error, LeaseLost):
        logger.error("%s failed", task.get_name(), exc_info=error)


def spawn(coroutine: Coroutine[Any, Any, None], name: str = "") -> asyncio.Task[None]:
    """Start a task that outlives the request that asked for it, and ends with the process."""
    task = asyncio.create_task(coroutine, name=name or repr(coroutine), context=contextvars.Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    task.add_done_callback(failure_log)
    return task


def work_start(work: Leased, executor: Executor) -> Lease:
    """Keep the lease of work that `leases.hold` has made this process's, until `executor` returns."""
    return _slots[type(work)].start(work, executor)


async def _marks_add_forever() -> None:
    with bus.listen(leases.UNMARKED_TOPIC) as listener:
        while True:
            for kind in _slots:
                with failure_logged("Marking folders"):
                    await db(leases.marks_add, kind)
            await listener.wait(config.lease_seconds / 2)


@asynccontextmanager
async def supervise(*, adopt: bool = False, web_only: bool = False) -> AsyncIterator[None]:
    """Execute what this process starts. With `adopt`, also all other work, and `settings.HARNESS_PERIODIC_TASKS`.

    Scaled out, the processes that adopt share all that, except those that are `web_only`.
    """
    leases.reserve_new_work = not adopt
    _slots.update({model: Slots(model, spawn) for model in apps.get_models() if issubclass(model, Leased)})
    with main_loop(), traces.exporting():
        spawn(bus.watch(after=await db(bus.latest)))
        if adopt and config.is_scaled_out:
            if not leases.leave_marks_to_servers:
                spawn(_marks_add_forever())
            if web_only:
                spawn(local.renew_forever(_slots.values()))
            else:
                from runs.worker import cluster

                spawn(cluster.work(list(_slots.values())))
        else:
            spawn(local.renew_forever(_slots.values()))
            for slots in _slots.values():
                spawn(local.claim_forever(slots))
            for path, interval in settings.HARNESS_PERIODIC_TASKS.items() if adopt else ():
                spawn(local.repeat_forever(path, interval))
        try:
            yield
        finally:
            # Stopping is not cancelling: the work stays unfinished, and the next owner resumes it.
            for task in _tasks:
                task.cancel()
            await asyncio.wait([*_tasks, asyncio.create_task(exits.aclose())], timeout=STOP_SECONDS)
            try:
                async with asyncio.timeout(RELEASE_SECONDS):
                    for kind in _slots:
                        await db(leases.requeue, kind, Q(owner=bus.PROCESS_ID))
            except (TimeoutError, *OUTAGE):
                logger.warning("The database does not answer, so this process's work waits until it counts as dead.")
            leases.reserve_new_work = False


async def _warm_up() -> None:
    await warm_up()
    gc.freeze()  # Objects loaded by now are permanent, so the collector need not scan them again.


async def supervise_until_stopped(greeting: str, *, web_only: bool = False) -> None:
    """Run a server or a worker until SIGINT or SIGTERM."""
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(FILE_THREADS))
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with supervise(adopt=True, web_only=web_only):
        print(greeting, flush=True)
        spawn(_warm_up())  # In the background, so that a stop need not wait for it.
        ends = [asyncio.create_task(stopping.wait()), asyncio.create_task(upgrades.wait_for_installer())]
        await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
    # Everything is saved. A thread that is stuck in a download or a view must not delay the exit.
    logging.shutdown()
    sys.stdout.flush()
    if not stopping.is_set():
        upgrades.restart()
    os._exit(0)
