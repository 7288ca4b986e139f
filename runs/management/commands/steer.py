from argparse import ArgumentParser
from typing import Any

from harness_site.commands import HarnessCommand, command
from harness_site.text import short_id
from runs.management.foreground import text_given
from runs.management.naming import run_argument_add, run_named
from runs.models import Run
from runs.services.runs import run_steer


class Command(HarnessCommand):
    help = "Give an active run more guidance."

    def add_arguments(self, parser: ArgumentParser) -> None:
        run_argument_add(parser)
        parser.add_argument("text", help="The guidance, or - to read it from stdin.")

    def handle(self, *, text: str, **options: Any) -> None:
        run, caller = run_named(options["run"])
        run_steer(caller=caller, run_id=run.id, message=text_given(text))
        self.stdout.write(f"{run.id} will read that before its next step.")
        if run.status in Run.WAITING:
            self.stdout.write(f"First it needs an answer from you: {command('show', short_id(run.id))}")
