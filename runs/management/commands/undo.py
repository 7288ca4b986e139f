import asyncio
import sys
from argparse import ArgumentParser
from typing import Any

from harness_site.auth.caller import owner
from harness_site.commands import HarnessCommand
from harness_site.text import printable
from runs.services.undo import Undone, run_undo
from runs.worker.supervisor import supervise


class Command(HarnessCommand):
    help = "Put back the files that an ended run changed. Exits 1 if any had to be skipped."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("run_id", metavar="RUN")

    def handle(self, *, run_id: str, **options: Any) -> None:
        undone = asyncio.run(_undo(run_id))
        lines = [
            *(f"Restored {path}" for path in undone.restored),
            *(f"Skipped {each.path}: {each.reason}" for each in undone.skipped),
            *(f"Left {each.path}: {each.reason}" for each in undone.not_captured),
            undone.kept_in and f"What this replaced is kept in {undone.kept_in}",
            undone.next,
        ]
        self.stdout.write(printable("\n".join(filter(None, lines))) or "There was nothing to put back.")
        if undone.skipped:
            sys.exit(1)


async def _undo(run_id: str) -> Undone:
    async with supervise():
        return await run_undo(caller=owner(), run_id=run_id)
