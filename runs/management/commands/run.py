from argparse import ArgumentParser
from typing import Any

from harness_site.auth.caller import owner
from harness_site.commands import HarnessCommand
from harness_site.config import config
from harness_site.schemas import parser_for
from runs.management import terminal
from runs.management.foreground import Start, run_launch, start_arguments_add, text_given
from runs.management.options import run_options_add, run_options_given
from runs.services.runs import run_start
from runs.shapes import RunRequest
from runs.workspace.workspaces import workspace_check


class Command(HarnessCommand):
    help = "Run the agent in the current folder, and show it live. Exits 0 only if it finished."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("prompt", help="The task, or - to read it from stdin.")
        start_arguments_add(parser)
        run_options_add(parser)

    def handle(self, *, prompt: str, detach: bool, json: bool, **options: Any) -> None:
        folder = str(workspace_check("."))
        fields = {
            "prompt": text_given(prompt),
            "workspace": folder,
            "unattended": not (detach or terminal.has_person()),
        }
        if detach and config.model and not options["conversation_id"]:
            fields["model"] = config.model
        request = parser_for(RunRequest)(fields | run_options_given(options))
        caller = owner().replace(workspace=folder, workspace_granted=True)
        start = Start(
            caller=caller,
            model=request.model or "",
            here=lambda: run_start(caller=caller, request=request),
            path="/v1/runs",
            body=request,
            registers_folder=True,
        )
        run_launch(start, detach=detach, json=json)
