"""How async code reaches the database, and sync code the event loop."""

import asyncio
import functools
import threading
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, ParamSpec, TypeVar

from django.conf import settings
from django.db import DatabaseError, InterfaceError, connection, models
from django.db.transaction import atomic

P = ParamSpec("P")
T = TypeVar("T")

IS_SQLITE = "sqlite" in str(settings.DATABASES["default"]["ENGINE"])

_threads = ThreadPoolExecutor(1 if IS_SQLITE else 4, thread_name_prefix="db")
# SQLite's own answer to a second writer is to sleep and try again; a lock hands over at once.
_writer = threading.RLock() if IS_SQLITE else nullcontext()
_main_loop: asyncio.AbstractEventLoop | None = None


async def db(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call ORM code on a database thread. Keep it short: every run in the process shares these threads."""
    return await asyncio.get_running_loop().run_in_executor(
        _threads, _call, functools.partial(function, *args, **kwargs)
    )


def _call(function: Callable[[], T]) -> T:
    try:
        return function()
    except (DatabaseError, InterfaceError):
        connection.close_if_unusable_or_obsolete()
        raise


@contextmanager
def transaction() -> Iterator[None]:
    """A write transaction. Also a decorator: `@transaction()`."""
    with _writer, atomic():
        yield


@functools.cache
def _insert_statement(model: type[models.Model], columns: tuple[str, ...]) -> str:
    names = ", ".join(f'"{column}"' for column in columns)
    return f"INSERT INTO {model._meta.db_table} ({names}) VALUES ({', '.join(['%s'] * len(columns))})"


def insert_rows(model: type[models.Model], columns: tuple[str, ...], rows: Sequence[Sequence[Any]]) -> None:
    """`bulk_create` for the append-only logs that every step writes, at a tenth of its cost. Takes column values."""
    if rows:
        with connection.cursor() as cursor:
            cursor.executemany(_insert_statement(model, columns), rows)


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
    """Wait for async code from a view, an admin action or a command. Never from a database thread."""
    return asyncio.run_coroutine_threadsafe(coroutine, _main_loop).result() if _main_loop else asyncio.run(coroutine)
