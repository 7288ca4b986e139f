import asyncio
import sys
from argparse import ArgumentParser
from typing import Any

from harness_site.auth.caller import Caller
from harness_site.commands import HarnessCommand, command
from harness_site.text import short_id
from runs.management import handover, report, terminal
from runs.management.foreground import result_print
from runs.management.naming import run_argument_add, run_named
from runs.models import Run
from runs.worker.supervisor import spawn, supervise

REPLAYED_EVENTS = 300


class Command(HarnessCommand):
    help = "Follow a run live, and answer its questions and approvals. Leaving does not cancel it."

    def add_arguments(self, parser: ArgumentParser) -> None:
        run_argument_add(parser)
        parser.add_argument("--json", action="store_true", help="Print the ended run as JSON, instead of its answer.")

    def handle(self, *, json: bool, **options: Any) -> None:
        run, caller = run_named(options["run"], only_reads=True)
        if report.has_no_worker(run):
            handover.daemon_ensure(run.model)
        if not run.has_ended and terminal.has_person():
            terminal.show_line("Ctrl-C leaves, and the run continues.", dim=True)
        shown = terminal.Reply()
        try:
            asyncio.run(_follow(caller, run, shown))
        except KeyboardInterrupt:
            terminal.show_line(f"\nThe run continues. To stop it: {command('cancel', short_id(run.id))}", dim=True)
            raise
        run, _ = run_named(run.id)
        result_print(run, shown, json=json)
        if run.stop_reason != Run.StopReason.FINISHED:
            sys.exit(1)


async def _follow(caller: Caller, run: Run, reply: terminal.Reply) -> None:
    if start := max(0, run.event_count - REPLAYED_EVENTS):
        terminal.show_line(f"(The earlier steps are at {run.admin_url})", dim=True)
    async with supervise():
        spawn(terminal.attend(caller, run.id))
        await terminal.follow(run.id, start, reply=reply)
