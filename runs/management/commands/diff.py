import sys
from argparse import ArgumentParser
from typing import Any

from harness_site.auth.caller import owner
from harness_site.commands import HarnessCommand
from harness_site.text import printable
from runs.management import terminal
from runs.services.diff import DiffQuery, run_diff


class Command(HarnessCommand):
    help = "Print what a run changed, as a patch."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("run_id", metavar="RUN")
        parser.add_argument("--path", default="", help="Only this file or folder of its workspace.")

    def handle(self, *, run_id: str, path: str, **options: Any) -> None:
        cursor: str | None = ""
        while cursor is not None:
            page = run_diff(caller=owner(), run_id=run_id, query=DiffQuery(path=path, cursor=cursor))
            self.stdout.write(printable(page.diff) if sys.stdout.isatty() else page.diff, ending="")
            for missed in page.not_captured:
                terminal.show_line(f"Not captured: {missed.path} ({missed.reason})", dim=True)
            cursor = page.next_cursor
        if not page.total_files:
            terminal.show_line("No changes are recorded.")
