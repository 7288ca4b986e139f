import asyncio
import sys
from argparse import ArgumentParser
from typing import Any

from harness_site.commands import HarnessCommand
from runs.management import report
from runs.management.naming import run_argument_add, run_named
from runs.services.review import check_compare_with_branch
from runs.services.status import run_status


class Command(HarnessCommand):
    help = "Report on a run: its answer, check, files and cost, or what it is doing or waits for."

    def add_arguments(self, parser: ArgumentParser) -> None:
        run_argument_add(parser)
        parser.add_argument("--json", action="store_true", help="Print it as JSON.")

    def handle(self, *, json: bool, **options: Any) -> None:
        run, caller = run_named(options["run"], only_reads=True)
        status = asyncio.run(run_status(caller=caller, run_id=run.id))
        asyncio.run(check_compare_with_branch(run))
        self.stdout.write(report.as_json(run, status) if json else report.as_text(run, sys.stdout, status))
