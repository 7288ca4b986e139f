import asyncio
from argparse import ArgumentParser
from typing import Any

from harness_site.commands import HarnessCommand
from harness_site.text import printable
from runs.management.naming import run_argument_add, run_named
from runs.services.apply import run_apply

SHOWN_FILES = 30


class Command(HarnessCommand):
    help = "Merge a worktree run's branch into your checkout. On a conflict it changes nothing, and exits 1."

    def add_arguments(self, parser: ArgumentParser) -> None:
        run_argument_add(parser)

    def handle(self, **options: Any) -> None:
        run, caller = run_named(options["run"])
        applied = asyncio.run(run_apply(caller=caller, run_id=run.id))
        headline = {
            "merged": f"Merged {applied.branch} into {run.workspace}.",
            "uncommitted": f"Added the work on {applied.branch} to your uncommitted changes in {run.workspace}.",
            "already_applied": f"{run.workspace} already has all of {applied.branch}.",
        }[applied.result]
        more = len(applied.files) - SHOWN_FILES
        files = [*applied.files[:SHOWN_FILES], *([f"and {more:,} more"] if more > 0 else [])]
        self.stdout.write(
            printable("\n".join(filter(None, [headline, *(f"  {file}" for file in files), applied.next])))
        )
