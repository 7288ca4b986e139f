"""Reads by index that clients make very often."""

import functools
import sqlite3
from typing import Any

from django.db import OperationalError, connection

from harness_site.db import IS_SQLITE, db, query


async def read(statement: str, *parameters: Any) -> list[tuple[Any, ...]]:
    """Like `await db(query, ...)`, for a statement that reads a few rows by index.

    On SQLite it runs on the event loop. In WAL mode a reader never waits for a writer, and changing threads would
    cost several times as much as the read.
    """
    if not IS_SQLITE:
        return await db(query, statement, *parameters)
    try:
        return _reader().execute(_with_question_marks(statement), parameters).fetchall()
    except sqlite3.OperationalError as error:
        raise OperationalError(*error.args) from error


@functools.cache
def _reader() -> sqlite3.Connection:
    """Not one of Django's connections, which refuse to work on an event loop."""
    return sqlite3.connect(connection.settings_dict["NAME"], uri=True, check_same_thread=False)


@functools.cache
def _with_question_marks(statement: str) -> str:
    return statement.replace("%s", "?")
