import sys
from argparse import ArgumentParser
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from django.utils import timezone

from harness_site.commands import HarnessCommand, command, count_argument
from harness_site.screen import Screen
from harness_site.text import gist, short_id, shorten
from harness_site.ui.markup import usd
from runs.management import report, terminal
from runs.management.naming import top_level_runs
from runs.models import Run
from runs.services.status import run_page

HEADER = ("RUN", "STATUS", "CHECK", "AGE", "COST", "FOLDER", "TASK")


class Command(HarnessCommand):
    help = "List the runs, newest first."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--limit", "-n", type=count_argument, default=20, metavar="N", help="Default: 20.")
        parser.add_argument("--status", choices=Run.Status.values, metavar="STATUS", help="One of: %(choices)s.")
        parser.add_argument("--json", action="store_true", help="Print them as JSON.")

    def handle(self, *, limit: int, status: str | None, json: bool, **options: Any) -> None:
        wanted = top_level_runs().defer("caller", "request", "progress", "output")
        found = list((wanted.filter(status=status) if status else wanted)[: limit + 1])
        runs = found[:limit]
        if json:
            briefs = zip(runs, run_page(runs, None).runs, strict=True)
            rows = [msgspec.structs.asdict(brief) | {"check": run.checked} for run, brief in briefs]
            self.stdout.write(report.json_for_terminal({"runs": rows}))
        elif runs:
            self.stdout.write("\n".join(Screen(sys.stdout).table(HEADER, [_row(run) for run in runs])))
            if any(map(report.has_no_worker, runs)):
                terminal.show_line(f"No daemon runs, so the unfinished runs wait. To start one: {command('start')}")
            if len(found) > limit and sys.stdout.isatty():
                terminal.show_line("There are more. Raise --limit.", dim=True)
        elif status:
            terminal.show_line(f"No run is {status}.")
        else:
            terminal.show_line(f"There are no runs yet. Start one with: {command('run', 'TASK')}")


def _row(run: Run) -> list[report.Part]:
    check, style = report.check_part(run)
    return [
        (short_id(run.id), "bold"),
        report.status_part(run),
        (check or "-", style),
        (_age(run.created_at), ""),
        (usd(run.cost_usd), ""),
        (shorten(Path(run.workspace).name, 20), ""),
        (gist(run.prompt, 200), ""),
    ]


def _age(moment: datetime) -> str:
    seconds = max(0, int((timezone.now() - moment).total_seconds()))
    unit, size = next((each for each in (("d", 86_400), ("h", 3600), ("m", 60)) if seconds >= each[1]), ("s", 1))
    return f"{seconds // size}{unit}"
