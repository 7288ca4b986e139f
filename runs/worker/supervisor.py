"""Carry out leased work in this process, and keep up the duties that only one process of a home has."""

import asyncio
import contextvars
import gc
import logging
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

from django.apps import apps
from django.conf import settings
from django.utils.module_loading import import_string

from conversations.providers import warm_up
from harness_site.config import config
from harness_site.db import OUTAGE, bus, db, main_loop
from runs.models import Leased
from runs.worker import leases
from runs.worker.crew import TICK_SECONDS, Crew, Executor, setback_log
from runs.worker.leases import Lease, LeaseLost

logger = logging.getLogger(__name__)

STOP_SECONDS = 6
RELEASE_SECONDS = 3

exits = AsyncExitStack()
"""Closed when the process stops supervising. For what belongs to the process, such as an upstream server."""
_tasks: set[asyncio.Task[None]] = set()
_crews: dict[type[Leased], Crew] = {}


def failure_log(task: asyncio.Task[Any]) -> None:
    error = None if task.cancelled() else task.exception()
    if isinstance(error, OUTAGE):
        setback_log(task.get_name(), error)
    elif error and not isinstance(error, LeaseLost):
        logger.error("%s failed", task.get_name(), exc_info=error)


def spawn(coroutine: Coroutine[Any, Any, None], name: str = "") -> asyncio.Task[None]:
    """Start a task that outlives the request that asked for it, and ends with the process."""
    task = asyncio.create_task(coroutine, name=name or repr(coroutine), context=contextvars.Context())
    _tasks.add(task)
    task.add_done_callback(_tasks.discard)
    task.add_done_callback(failure_log)
    return task


def take_on(work: Leased, executor: Executor) -> Lease:
    """Keep the lease of work that `leases.hold` has made this process's, until `executor` returns."""
    return _crews[type(work)].start(work, executor)


async def _keep_up(duty: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await duty()
        except Exception as error:
            setback_log(duty.__name__, error)
            await asyncio.sleep(5 * TICK_SECONDS)
        await asyncio.sleep(TICK_SECONDS)


async def duties_keep_up() -> None:
    """For ever. Each duty is safe to do twice, since a process that was given up for dead may still be at it."""
    await asyncio.gather(*(_keep_up(import_string(duty)) for duty in settings.HARNESS_DUTIES))


@asynccontextmanager
async def supervise(*, adopt: bool = False, web_only: bool = False) -> AsyncIterator[None]:
    """Execute what this process starts. With `adopt`, also all other work, and `settings.HARNESS_DUTIES`.

    Scaled out, the processes that adopt share all that, except those that are `web_only`.
    """
    leases.reserve_new_work = not adopt
    _crews.update({model: Crew(model, spawn) for model in apps.get_models() if issubclass(model, Leased)})
    with main_loop():
        spawn(bus.watch(after=await db(bus.latest)))
        for crew in _crews.values():
            spawn(crew.keep())
        if not (adopt and config.is_scaled_out):
            for crew in _crews.values():
                spawn(crew.seek())
            if adopt:
                spawn(duties_keep_up())
        elif not web_only:
            from runs.worker import cluster

            spawn(cluster.work(list(_crews.values()), duties_keep_up))
        try:
            yield
        finally:
            # Stopping is not cancelling: the work stays unfinished, and the next owner goes on with it.
            for task in _tasks:
                task.cancel()
            await asyncio.wait([*_tasks, asyncio.create_task(exits.aclose())], timeout=STOP_SECONDS)
            try:
                async with asyncio.timeout(RELEASE_SECONDS):
                    for kind in _crews:
                        await db(leases.release, kind)
            except (TimeoutError, *OUTAGE):
                logger.warning("The database does not answer, so this process's work waits until its leases run out.")
            leases.reserve_new_work = False


async def _warm() -> None:
    await warm_up()
    gc.freeze()  # What is loaded by now stays, so the collector need not walk it again.


async def supervise_until_stopped(greeting: str, *, web_only: bool = False) -> None:
    """The life of a server or a worker."""
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with supervise(adopt=True, web_only=web_only):
        print(greeting, flush=True)
        spawn(_warm())  # Apart, so that a stop need not wait for it.
        await stopping.wait()
    # All is saved. A thread that is stuck in a download or a view must not keep the process.
    logging.shutdown()
    sys.stdout.flush()
    os._exit(0)
