import asyncio
from argparse import ArgumentParser
from typing import Any

from harness_site.auth.caller import Caller
from harness_site.commands import HarnessCommand, command
from runs.management import report
from runs.management.naming import run_argument_add, run_named
from runs.models import Run
from runs.services.runs import run_cancel
from runs.services.status import run_wait
from runs.worker.supervisor import supervise

WAIT_SECONDS = 10


class Command(HarnessCommand):
    help = "Stop a run. Its changes so far stay."

    def add_arguments(self, parser: ArgumentParser) -> None:
        run_argument_add(parser)

    def handle(self, **options: Any) -> None:
        run, caller = run_named(options["run"])
        run_cancel(caller=caller, run_id=run.id)
        run.refresh_from_db()
        if report.has_no_worker(run):
            self.stdout.write(f"{run.id} does nothing more. It ends when a daemon next runs: {command('start')}")
        elif (status := asyncio.run(_status_at_end(caller, run.id))) in Run.ENDED:
            self.stdout.write(f"{run.id} is {status}.")
        else:
            self.stdout.write(f"{run.id} has been told to stop, and is still ending.")


async def _status_at_end(caller: Caller, run_id: str) -> str:
    async with supervise():
        return (await run_wait(caller=caller, run_id=run_id, seconds=WAIT_SECONDS, until=Run.ENDED)).status
