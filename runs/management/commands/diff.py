import sys
from argparse import ArgumentParser
from typing import Any

from harness_site.commands import HarnessCommand
from harness_site.text import printable
from runs.management import terminal
from runs.management.naming import run_argument_add, run_named
from runs.services.diff import DiffQuery, DiffScope, run_diff


class Command(HarnessCommand):
    help = "Print what a run changed, as a patch."

    def add_arguments(self, parser: ArgumentParser) -> None:
        run_argument_add(parser)
        parser.add_argument("--path", default="", help="Only this file or folder of its workspace.")
        parser.add_argument("--all", action="store_true", help="The changes of all its conversation's runs.")

    def handle(self, *, run: str, path: str, **options: Any) -> None:
        found, caller = run_named(run, only_reads=True)
        scope: DiffScope = "conversation" if options["all"] else "run"
        cursor: str | None = ""
        while cursor is not None:
            query = DiffQuery(scope=scope, path=path, cursor=cursor)
            page = run_diff(caller=caller, run_id=found.id, query=query, with_undone=False)
            self.stdout.write(printable(page.diff) if sys.stdout.isatty() else page.diff, ending="")
            for file in page.files:
                if file.undone:
                    terminal.show_line(f"Undone: {file.path}", dim=True)
                elif file.uncertain:
                    terminal.show_line(f"Uncertain: {file.path} (someone else may have made this change)", dim=True)
            for missed in page.not_captured:
                terminal.show_line(f"Not captured: {missed.path} ({missed.reason})", dim=True)
            cursor = page.next_cursor
        if not page.total_files:
            terminal.show_line("No changes are recorded.")
