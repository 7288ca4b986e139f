import asyncio
from argparse import ArgumentParser
from typing import Any

from harness_site.commands import HarnessCommand
from harness_site.text import printable
from runs.management.naming import run_argument_add, run_named
from runs.services.review import discard_describe, run_discard


class Command(HarnessCommand):
    help = "Delete a worktree run's branch and clone, and those of its attempts."

    def add_arguments(self, parser: ArgumentParser) -> None:
        run_argument_add(parser)

    def handle(self, **options: Any) -> None:
        run, caller = run_named(options["run"])
        tips = asyncio.run(run_discard(caller=caller, run_id=run.id))
        lines = [discard_describe(branch, tip) for branch, tip in tips.items()]
        self.stdout.write(printable("\n".join(lines) or f"Discarded. {run.branch} had already been deleted."))
