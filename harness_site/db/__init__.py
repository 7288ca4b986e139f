"""How async code reaches the database, and sync code the event loop."""

import asyncio
import functools
import logging
import threading
import time
import zlib
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from datetime import datetime
from typing import Any, ParamSpec, TypeVar

from django.conf import settings
from django.db import DatabaseError, InterfaceError, InternalError, OperationalError, connection, models
from django.db.transaction import atomic
from django.utils import timezone

from harness_site.config import config
from harness_site.errors import HarnessError, Unavailable

logger = logging.getLogger(__name__)

P = ParamSpec("P")
T = TypeVar("T")

IS_SQLITE = "sqlite" in str(settings.DATABASES["default"]["ENGINE"])
OUTAGE = (OperationalError, InterfaceError)
"""The database is down, full or locked. The affected work is not at fault, and can continue later."""
DROPPED_OR_READ_ONLY = ("25P03", "25006")
"""PostgreSQL's codes for two outages that psycopg does not class as such."""
DEADLOCK = "40P01"
DEADLOCK_RETRIES = 3
PATH_LOCKS = 1024
RECONNECT_SECONDS = 0.25
MAX_BATCH_PAUSE_SECONDS = 0.05

_threads = ThreadPoolExecutor(1 if IS_SQLITE else 4, thread_name_prefix="db")
_batch_threads = ThreadPoolExecutor(2, thread_name_prefix="db_batch")
# SQLite makes a second writer sleep and retry. With this lock, the next thread starts without that delay.
_sqlite_writer = threading.RLock()
_main_loop: asyncio.AbstractEventLoop | None = None
_thread = threading.local()
view_suspender: ContextVar[Callable[[Coroutine[Any, Any, Any]], Any]] = ContextVar("view_suspender")
"""Set by `serving/web.py` in each view."""


class _NotBegun(OperationalError):
    """The connection was lost before any transaction began, so the call can be made again."""


async def db(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call ORM code on a database thread. Keep it short: every run in the process shares these threads.

    It waits for a database server that is restarting, for as long as a lease lasts.
    """
    return await _call_on(_threads, functools.partial(function, *args, **kwargs))


async def db_batch(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Like `db`, for one step of a long task. It may read for a long time, but must keep each transaction short.

    It uses separate threads, and then pauses for as long as the step took, so that other writers are not starved.
    """
    started = time.monotonic()
    result = await _call_on(_batch_threads, functools.partial(function, *args, **kwargs))
    await asyncio.sleep(min(time.monotonic() - started, MAX_BATCH_PAUSE_SECONDS))
    return result


async def _call_on(threads: ThreadPoolExecutor, call: Callable[[], T]) -> T:
    loop = asyncio.get_running_loop()
    deadline = loop.time() + config.lease_seconds
    while True:
        try:
            return await loop.run_in_executor(threads, _call, call)
        except _NotBegun:
            if loop.time() > deadline:
                raise
        await asyncio.sleep(RECONNECT_SECONDS)


def _call(function: Callable[[], T]) -> T:
    _thread.has_begun = False
    try:
        return function()
    except (DatabaseError, InterfaceError) as error:
        if connection.connection is None or not connection.is_usable():
            connection.close()
            if not _thread.has_begun:
                raise _NotBegun(*error.args) from error
        raise


def outage_error(error: Exception) -> HarnessError | None:
    """The error to show to a caller for an outage, or None if the error is not an outage."""
    if not isinstance(error, OUTAGE):
        return None
    logger.warning("The database failed: %s", error)
    message = "Harness cannot use its database, which may be down or out of disk space. Try again; its log says more."
    return Unavailable(message, code="database_unavailable")


@contextmanager
def transaction() -> Iterator[None]:
    """A write transaction. Also a decorator: `@transaction()`.

    On SQLite no other runs beside it. On PostgreSQL others do, so lock what a rule is about before reading it, with
    `lock_rows`, `lock_name`, `lock_paths` or an UPDATE that tests the rule itself. Against deadlocks, use this order:

    1. A setting: a server, the workspaces, a tenant's recipes, a key.
    2. A job.
    3. A run's lineage, outermost run first. Whoever holds that run may change the others, and their approvals,
       questions and grants, in any order.
    4. The day's spend. Each connection adds to a row of its own.
    5. An idempotency key.
    6. A conversation.
    7. The conversation's next queued run.
    8. The paths of changed files.

    Unrelated runs that direct each other can still deadlock. That is an `OUTAGE` to the transaction that loses.
    """
    is_outermost = not connection.in_atomic_block
    try:
        with _sqlite_writer if IS_SQLITE else nullcontext(), atomic():
            if is_outermost and not IS_SQLITE:
                _timeouts_set()
            _thread.has_begun = True
            yield
    except InternalError as error:
        if getattr(error.__cause__, "sqlstate", "") in DROPPED_OR_READ_ONLY:
            raise OperationalError(*error.args) from error
        raise


def _timeouts_set() -> None:
    """Set timeouts so that the server disconnects a frozen or unreachable lock holder before any lease expires."""
    milliseconds = str(round(max(config.lease_seconds / 2, 2) * 1000))
    query(
        "SELECT set_config('idle_in_transaction_session_timeout', %s, true), set_config('tcp_user_timeout', %s, true)",
        *(milliseconds, milliseconds),
    )


def retried_transaction(function: Callable[P, T]) -> Callable[P, T]:
    """Like `@transaction()`, but called again if PostgreSQL rolls it back to end a deadlock.

    Only for a function that changes nothing but the database. Inside another transaction, the outer transaction fails.
    """

    @functools.wraps(function)
    def retrying(*args: P.args, **kwargs: P.kwargs) -> T:
        for _ in range(0 if connection.in_atomic_block else DEADLOCK_RETRIES):
            try:
                return transaction()(function)(*args, **kwargs)
            except OperationalError as error:
                if getattr(error.__cause__, "sqlstate", "") != DEADLOCK:
                    raise
                logger.info("%s is tried again after a deadlock: %s", function.__name__, error)
        return transaction()(function)(*args, **kwargs)

    return retrying


def lock_rows(model: type[models.Model], ids: Sequence[Any]) -> None:
    """Lock these rows, in the order of their ids, until the transaction ends. Read them afterwards."""
    if ids and not IS_SQLITE:
        table, key = model._meta.db_table, model._meta.pk.column
        query(f"SELECT 1 FROM {table} WHERE {key} = ANY(%s) ORDER BY {key} FOR NO KEY UPDATE", list(ids))


def lock_name(*name: str) -> None:
    """Lock a name until the transaction ends. For rows that may not exist yet: `lock_name("price", model)`."""
    if not IS_SQLITE:
        query("SELECT pg_advisory_xact_lock(hashtextextended(%s, 0))", ascii(name))


def lock_paths(paths: Iterable[str]) -> None:
    """Lock these paths until the transaction ends. Some share a lock, since PostgreSQL has room for few."""
    if not IS_SQLITE:
        locks = sorted({zlib.crc32(path.encode()) % PATH_LOCKS for path in paths})
        query("SELECT pg_advisory_xact_lock(0, number) FROM unnest(%s::int[]) AS number", locks)


def now() -> datetime:
    """The database's time, for values that machines with different clocks must agree on. ORM code."""
    moment: datetime = timezone.now() if IS_SQLITE else query("SELECT clock_timestamp()")[0][0]
    return moment


@functools.cache
def _insert_statement(model: type[models.Model], columns: tuple[str, ...]) -> tuple[str, str]:
    names = ", ".join(f'"{column}"' for column in columns)
    return f"INSERT INTO {model._meta.db_table} ({names}) VALUES ", f"({', '.join(['%s'] * len(columns))})"


def insert_rows(model: type[models.Model], columns: tuple[str, ...], rows: Sequence[Sequence[Any]]) -> None:
    """`bulk_create` for the append-only logs that every step writes, at a tenth of its cost. Takes column values."""
    if not rows:
        return
    start, one_row = _insert_statement(model, columns)
    with connection.cursor() as cursor:
        if IS_SQLITE:
            cursor.executemany(start + one_row, rows)
        else:
            # `executemany` would open a pipeline, in which the server never sees a frozen process as idle.
            cursor.execute(start + ", ".join([one_row] * len(rows)), [value for row in rows for value in row])


def query(statement: str, *parameters: Any) -> list[tuple[Any, ...]]:
    """Plain SQL that returns rows, for the few statements on which the ORM would be most of a step's cost."""
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters)
        rows: list[tuple[Any, ...]] = cursor.fetchall()
    return rows


@contextmanager
def main_loop() -> Iterator[None]:
    """Make the running loop the one that `on_loop` uses."""
    global _main_loop
    _main_loop = asyncio.get_running_loop()
    try:
        yield
    finally:
        _main_loop = None


def on_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Wait for async code from a view or another thread. Never call it in a transaction, or on a database thread.

    A waiting view holds no thread. Raises `Busy` if the view's caller has too many waiting views.
    """
    if suspend := view_suspender.get(None):
        result: T = suspend(coroutine)
        return result
    return asyncio.run_coroutine_threadsafe(coroutine, _main_loop).result() if _main_loop else asyncio.run(coroutine)
