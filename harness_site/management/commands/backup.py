from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.db import connection

from harness_site.commands import HarnessCommand, command, database_prepare
from harness_site.config import config
from harness_site.db import IS_SQLITE
from harness_site.db.backups import backup_write
from harness_site.text import printable


class Command(HarnessCommand):
    help = "Write the database, secrets, vault, apps' data and recipes to one private file. Runs may be active."
    needs_database = False  # A backup before an upgrade must not migrate.

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", type=Path, help="A ZIP file that does not exist yet.")

    def handle(self, **options: Any) -> None:
        target = options["file"].absolute()
        if IS_SQLITE and not Path(connection.settings_dict["NAME"]).exists():
            self.stderr.write(f"{config.home} had no database. If you meant another home, set HARNESS_HOME.")
            database_prepare()
        for skipped in backup_write(target):
            self.stderr.write(printable(f"Left out, since it is a link or not a regular file: {str(skipped)!r}"))
        self.stdout.write(
            f"Wrote {target} ({target.stat().st_size:,} bytes). It holds your keys and the vault: keep it private.\n"
            "It leaves out workspaces, the clones of worktree runs, caches and logs.\n"
            f"To restore it: {command('restore', str(target))}"
        )
