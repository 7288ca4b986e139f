"""The base of every management command."""

import hashlib
import sys
from argparse import ArgumentTypeError
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from getpass import getpass
from pathlib import Path
from typing import Any

from django.apps import apps
from django.core.management import BaseCommand, CommandError, call_command
from django.db import DatabaseError, connection
from django.db.migrations.recorder import MigrationRecorder

from harness_site import home
from harness_site.config import config
from harness_site.db import IS_SQLITE, bus, query
from harness_site.errors import HarnessError, Unavailable
from harness_site.models import HomeMark
from harness_site.text import printable

MIGRATION_LOCK = 0x4861726F  # Any number, as long as every version uses the same.


def database_prepare() -> None:
    """Create or migrate the database, so that every command works on an empty home."""
    try:
        # Even the check needs the lock: two first starts would both try to turn on SQLite's WAL.
        with home.locked("migrate"), _across_machines():
            if not _is_migrated():
                call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
        if not IS_SQLITE:
            _home_check()
    except DatabaseError as error:
        raise Unavailable(f"Cannot open the database {connection.settings_dict['NAME']}: {error}") from None


def _is_migrated() -> bool:
    """Compares file names only, since loading the migrations would slow every command."""
    files = {
        (app.label, file.stem) for app in apps.get_app_configs() for file in Path(app.path).glob("migrations/0*.py")
    }
    return files <= MigrationRecorder(connection).applied_migrations().keys()


@contextmanager
def _across_machines() -> Iterator[None]:
    if IS_SQLITE:
        yield
        return
    query("SELECT pg_advisory_lock(%s)", MIGRATION_LOCK)
    try:
        yield
    finally:
        query("SELECT pg_advisory_unlock(%s)", MIGRATION_LOCK)


def _home_check() -> None:
    """A machine that generated its own secrets would store data that the other machines could not read."""
    ours = hashlib.sha256(b"home " + home.secret("vault_key").encode()).hexdigest()
    if HomeMark.objects.get_or_create(id=1, defaults={"digest": ours})[0].digest != ours:
        raise Unavailable(
            f"This database was not created with the home {config.home}: its vault_key is different. "
            "Every process that uses one database needs the same HARNESS_HOME."
        )


def command(*arguments: str) -> str:
    """As `home.command`, but without the script's folder if this shell finds it."""
    return home.for_this_shell(home.command(*arguments))


def count_argument(text: str) -> int:
    if not (text.isdecimal() and 0 < int(text) < 2**31):
        raise ArgumentTypeError(f"expected a whole number from 1 up, not {text!r}")
    return int(text)


class Error(CommandError):
    """Django prints the name of the class before the message."""


class HarnessCommand(BaseCommand):
    requires_system_checks = ()
    suppressed_base_arguments = {
        *("--version", "--verbosity", "--settings", "--pythonpath", "--traceback", "--no-color", "--force-color")
    }
    needs_database = True

    def execute(self, *args: Any, **options: Any) -> str | None:
        try:
            if self.needs_database:
                database_prepare()
            return super().execute(*args, **options)
        except HarnessError as error:
            raise Error(printable(error.message)) from None
        except CommandError as error:
            raise Error(*error.args, returncode=error.returncode) from None
        finally:
            bus.wait_for_daemon_to_read()

    @property
    def at_terminal(self) -> bool:
        return sys.stdin.isatty() and self.stdout.isatty()

    def ask(self, question: str, *, secretly: bool = False) -> str:
        """Do not call this inside an event loop, which would delay Ctrl-C."""
        try:
            return (getpass if secretly else input)(question).strip()
        except (EOFError, KeyboardInterrupt):
            raise SystemExit("\nStopped. Only the steps above were done.") from None

    def agrees(self, question: str, *, default: bool = False) -> bool:
        """Ask a yes/no question. Without a terminal, the answer is no."""
        if not self.at_terminal:
            return False
        answer = self.ask(f"{question} {'[Y/n]' if default else '[y/N]'} ").lower()
        return answer in ("y", "yes") if answer else default

    def write_table(self, header: Sequence[str], rows: Iterable[Sequence[object]], *, if_empty: str = "") -> None:
        lines = [[printable(str(cell)).replace("\n", " ") for cell in row] for row in (header, *rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        self.stdout.write("\n".join(table) if len(lines) > 1 else if_empty)
