from argparse import ArgumentParser
from typing import Any

from harness_site.commands import HarnessCommand
from harness_site.text import clean
from runs.management.foreground import Start, next_caller, run_launch, start_arguments_add
from runs.management.naming import run_argument_add, run_named
from runs.services.review import run_recheck


class Command(HarnessCommand):
    help = "Run the check on a worktree run's branch again, with no model. Exits 0 only if it passes."

    def add_arguments(self, parser: ArgumentParser) -> None:
        run_argument_add(parser)
        parser.add_argument("check", nargs="?", metavar="CMD", help="The check from now on.")
        start_arguments_add(parser)

    def handle(self, *, check: str | None, detach: bool, json: bool, **options: Any) -> None:
        run, owner = run_named(options["run"])
        caller, check = next_caller(owner, run, detach=detach), check and clean(check)
        start = Start(
            caller=caller,
            model=run.model,
            here=lambda: run_recheck(caller=caller, run_id=run.id, check=check),
            path=f"/v1/runs/{run.id}/check",
            body={"check": check},
        )
        run_launch(start, detach=detach, json=json)
