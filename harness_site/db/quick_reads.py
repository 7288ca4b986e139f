"""Reads by index that clients make very often."""

import functools
import sqlite3
from typing import Any

from django.db import OperationalError, connection

from harness_site.db import IS_SQLITE, db, query

_readers: list[sqlite3.Connection] = []


async def read(statement: str, *parameters: Any) -> list[tuple[Any, ...]]:
    """Like `await db(query, ...)`, for a statement that reads a few rows by index.

    On SQLite it runs on the event loop. In WAL mode a reader never waits for a writer, and changing threads would
    cost several times as much as the read.
    """
    if not IS_SQLITE:
        return await db(query, statement, *parameters)
    if not _readers:
        await db(_connect)
    try:
        return _readers[0].execute(_with_question_marks(statement), parameters).fetchall()
    except sqlite3.OperationalError as error:
        raise OperationalError(*error.args) from error


def _connect() -> None:
    if not _readers:
        _readers.append(connection.get_new_connection(connection.get_connection_params()))


@functools.cache
def _with_question_marks(statement: str) -> str:
    return statement.replace("%s", "?")
