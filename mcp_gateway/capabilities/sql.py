"""`sql.*`: an app's own SQLite database, from which no statement reaches another file."""

import base64
import csv
import io
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated, Any

from msgspec import Meta

from harness_site.config import MIB
from harness_site.errors import Invalid, TooLarge
from mcp_gateway.capabilities.base import capability, data_folder, threads_of
from runs.toolkit import truncate
from runs.toolkit.tool import Args, Call, Tier

MAX_SECONDS = 4
MAX_ROWS = 10_000
MAX_EXPORT_ROWS = 200_000
MAX_RESULT_BYTES = 4 * MIB
MAX_DATABASE_BYTES = 1024 * MIB

# The pragmas that describe the schema, and two that SQLite's full-text and R*Tree tables use internally.
_PRAGMAS = {"table_info", "table_xinfo", "table_list", "index_list", "index_info", "foreign_key_list", "user_version"}
_INTERNAL_PRAGMAS = {"data_version", "page_size"}
_ADVICE = {
    "SQLITE_INTERRUPT": f"A call may take {MAX_SECONDS} s. Narrow it, or add an index.",
    "SQLITE_READONLY": "sql.query only reads: use sql.execute.",
    "SQLITE_AUTH": "Each call is one transaction on one database, so ATTACH, BEGIN and most PRAGMAs are refused.",
    "SQLITE_TOOBIG": f"A value may have {MAX_RESULT_BYTES:,} bytes.",
    "SQLITE_FULL": f"An app's database may have {MAX_DATABASE_BYTES:,} bytes.",
}
_FORMULA = re.compile(r"[\t\r\n]|\s*[-+=@\uff0b\uff0d\uff1d\uff20]")


class SqlArgs(Args):
    sql: Annotated[str, Meta(min_length=1, max_length=MIB)]
    params: Annotated[list[Any] | dict[str, Any], Meta(description="A list for each ?, or an object for :names.")] = []


class ExportArgs(Args):
    table: Annotated[str, Meta(description="Default: all of them, each under a line with its name.")] = ""


@capability("sql.query", Tier.CAUTION, read_only=True, tags=("select", "rows", "tables"))
async def query(call: Call, args: SqlArgs, app: str) -> list[dict[str, Any]]:
    """Run a read-only SQL query on the app's SQLite database, and get its rows as objects."""

    def work() -> list[dict[str, Any]]:
        with _transaction(app, writes=False) as connection:
            return _objects(connection.execute(args.sql, args.params))

    return await threads_of(app, "sql").run(work)


@capability("sql.execute", Tier.SENSITIVE, tags=("insert", "update", "delete", "create table"))
async def execute(call: Call, args: SqlArgs, app: str) -> dict[str, Any]:
    """Change the app's SQLite database. Without params, sql may hold several statements: all take effect, or none."""

    def work() -> dict[str, Any]:
        with _transaction(app, writes=True) as connection:
            rows = []
            for statement in [args.sql] if args.params else _statements(args.sql):
                rows += _objects(connection.execute(statement, args.params))
            [(last_id,)] = connection.execute("SELECT last_insert_rowid()")
            return {"changes": connection.total_changes, "lastInsertRowid": last_id} | ({"rows": rows} if rows else {})

    return await threads_of(app, "sql").run(work)


@capability("sql.export", Tier.CAUTION, read_only=True, tags=("dump", "spreadsheet"))
async def export(call: Call, args: ExportArgs, app: str) -> str:
    """Export a table, or the app's whole database, as CSV."""
    return await threads_of(app, "sql").run(_export, app, args.table)


def _export(app: str, only: str) -> str:
    writer = csv.writer(text := io.StringIO())
    with _transaction(app, writes=False) as connection:
        listed = connection.execute("PRAGMA main.table_list").fetchall()
        names = sorted(name for _, name, kind, *_ in listed if kind in ("table", "virtual"))
        tables = [only] if only else [name for name in names if not name.startswith("sqlite_")]
        for table in tables:
            if len(tables) > 1:
                if table != tables[0]:
                    writer.writerow([])
                writer.writerow([f"# {table}"])
            cursor = connection.execute('SELECT * FROM "{}"'.format(table.replace('"', '""')))
            writer.writerow(_cell(column[0]) for column in cursor.description)
            writer.writerows(map(_cell, row) for row in _rows(cursor, MAX_EXPORT_ROWS))
            if text.tell() > MAX_RESULT_BYTES:
                raise TooLarge(f"An export may have {MAX_RESULT_BYTES:,} bytes. Name one table, or use sql.query.")
    return text.getvalue()


def _cell(value: Any) -> Any:
    # A spreadsheet would run such text as a formula.
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


@contextmanager
def _transaction(app: str, *, writes: bool) -> Iterator[sqlite3.Connection]:
    try:
        file = data_folder(app) / "data.sqlite3"
        with closing(sqlite3.connect(file, timeout=MAX_SECONDS, isolation_level=None)) as opened:
            [(page_bytes,)] = opened.execute("PRAGMA page_size")
            opened.executescript(
                f"PRAGMA foreign_keys=ON; PRAGMA max_page_count={MAX_DATABASE_BYTES // page_bytes}; "
                + ("BEGIN IMMEDIATE" if writes else "PRAGMA query_only=ON; BEGIN")
            )
            opened.text_factory = truncate.decode
            opened.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)
            opened.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_RESULT_BYTES)
            opened.setlimit(sqlite3.SQLITE_LIMIT_COLUMN, 250)
            opened.set_authorizer(_authorize)
            deadline = time.monotonic() + MAX_SECONDS
            opened.set_progress_handler(lambda: time.monotonic() > deadline, 200)
            yield opened
            opened.set_authorizer(None)
            opened.commit()
    except (sqlite3.Error, OverflowError) as error:
        advice = _ADVICE.get(getattr(error, "sqlite_errorname", ""), "")
        raise Invalid(f"SQLite: {str(error).rstrip('.')}. {advice}".strip(), code="sql_error") from None


def _authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
    if action == sqlite3.SQLITE_PRAGMA:
        allowed = (first or "").lower() in _PRAGMAS or (first in _INTERNAL_PRAGMAS and second is None)
    else:
        allowed = action not in (sqlite3.SQLITE_ATTACH, sqlite3.SQLITE_DETACH, sqlite3.SQLITE_TRANSACTION)
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def _statements(script: str) -> Iterator[str]:
    start, deadline = 0, time.monotonic() + MAX_SECONDS
    for semicolon in re.finditer(";", script):
        if time.monotonic() > deadline:
            raise TooLarge(f"A call may take {MAX_SECONDS} s. Send fewer statements, and long values as params.")
        if sqlite3.complete_statement(statement := script[start : semicolon.end()]):
            yield statement
            start = semicolon.end()
    yield script[start:]


def _rows(cursor: sqlite3.Cursor, max_rows: int) -> Iterator[list[Any]]:
    """Too many is an error, since a truncated list could be mistaken for the whole."""
    size = 0
    for count, row in enumerate(cursor, 1):
        size += sum(len(value) if isinstance(value, str | bytes) else 8 for value in row)
        if count > max_rows or size > MAX_RESULT_BYTES:
            raise TooLarge(
                f"A result may have {max_rows:,} rows and {MAX_RESULT_BYTES:,} bytes. Query with LIMIT and OFFSET."
            )
        yield [base64.b64encode(value).decode() if isinstance(value, bytes) else value for value in row]


def _objects(cursor: sqlite3.Cursor) -> list[dict[str, Any]]:
    names: list[str] = []
    for column in cursor.description or ():
        name, repeat = column[0], 0
        while name in names:  # As in a join, where both tables have an `id`.
            repeat += 1
            name = f"{column[0]}:{repeat}"
        names.append(name)
    return [dict(zip(names, row, strict=True)) for row in _rows(cursor, MAX_ROWS)]
