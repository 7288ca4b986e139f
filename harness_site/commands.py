"""The base of every management command."""

from collections.abc import Iterable, Sequence
from typing import Any

from django.core.management import BaseCommand, CommandError, call_command
from django.db import DatabaseError, connection
from django.db.migrations.executor import MigrationExecutor

from harness_site import home
from harness_site.errors import HarnessError, Unavailable


def database_prepare() -> None:
    """Create or migrate the database, so that every command works on an empty home."""
    try:
        # Under the lock even to look: two first starts would both try to turn on SQLite's WAL.
        with home.locked("migrate"):
            executor = MigrationExecutor(connection)
            if executor.migration_plan(executor.loader.graph.leaf_nodes()):
                call_command("migrate", verbosity=0, interactive=False, skip_checks=True)
    except DatabaseError as error:
        raise Unavailable(f"Cannot open the database {connection.settings_dict['NAME']}: {error}") from None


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
            raise CommandError(error.message) from None

    def write_table(self, header: Sequence[str], rows: Iterable[Sequence[object]], *, if_empty: str = "") -> None:
        lines = [[str(cell) for cell in row] for row in (header, *rows)]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        table = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
        self.stdout.write("\n".join(table) if len(lines) > 1 else if_empty)
