"""Make a consistent copy of a database that is in use, and load one."""

import os
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import quote, urlencode

from django.db import DatabaseError, connection

from harness_site.db import query
from harness_site.errors import Conflict, Unavailable


def sqlite_copy(source: Path, target: Path) -> None:
    """Copy in one step, which reads one snapshot. A copy in several steps would restart at each write."""
    try:
        with closing(sqlite3.connect(source, timeout=60)) as live, closing(sqlite3.connect(target)) as copy:
            live.backup(copy)
    except sqlite3.Error as error:
        raise Unavailable(f"Cannot copy {source}: {error}") from None


def sqlite_check_unused(file: Path) -> None:
    """In WAL mode each open connection holds a shared lock, so this also finds an idle `mcp_stdio`."""
    if file.exists():
        try:
            with closing(sqlite3.connect(file, timeout=0)) as opened:
                opened.executescript("PRAGMA locking_mode=EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
        except sqlite3.DatabaseError as error:
            # Other errors mean a damaged file, which a restore may replace.
            if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
                raise Conflict(f"Another process has {file} open, such as a host's mcp_stdio. End it first.") from None


def postgres_dump(target: Path) -> None:
    _postgres("pg_dump", "--format=custom", "--compress=0", f"--file={target}")


def postgres_check_empty() -> None:
    try:
        tables = query("SELECT 1 FROM pg_tables WHERE schemaname = current_schema() LIMIT 1")
    except DatabaseError as error:
        raise Unavailable(f"Cannot open the database of DATABASE_URL: {error}") from None
    if tables:
        raise Conflict("The database of DATABASE_URL has tables. Create an empty one, and restore into that.")


def postgres_load(dump: Path) -> None:
    _postgres("pg_restore", "--single-transaction", "--no-owner", "--no-privileges", str(dump))


def _postgres(program: str, *arguments: str) -> None:
    if not shutil.which(program):
        raise Unavailable(
            f"This needs {program} on PATH, no older than the server. Debian has it in postgresql-client."
        )
    given = {name: value for name, value in connection.get_connection_params().items() if isinstance(value, str | int)}
    # The password goes in the environment, because other users can read a command line.
    password = {"PGPASSWORD": str(given.pop("password"))} if "password" in given else {}
    command = [program, "--no-password", f"--dbname=postgresql://?{urlencode(given, quote_via=quote)}", *arguments]
    done = subprocess.run(command, env=os.environ | password, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise Unavailable(f"{program} failed: {done.stderr.strip()}")
