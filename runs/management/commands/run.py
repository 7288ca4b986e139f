from argparse import ArgumentParser
from typing import Any, get_args

from harness_site.auth.caller import Permissions, owner
from harness_site.commands import HarnessCommand, count_argument
from harness_site.config import config
from harness_site.schemas import parser_for
from harness_site.text import clean
from runs.management import terminal
from runs.management.foreground import Start, run_attend, run_detach, start_arguments_add, text_given
from runs.services.runs import run_start
from runs.shapes import RunRequest
from runs.workspace.workspaces import workspace_check

PERMISSIONS = {
    "sandbox": "local frees commands from the sandbox; unrestricted frees the file tools too.",
    "approval": "destructive asks before each change; all asks before every call.",
    "network": "allow lets commands reach any host without asking; deny lets them reach none.",
}


class Command(HarnessCommand):
    help = "Run the agent in the current folder, and show it live. Exits 0 only if it finished."

    def add_arguments(self, parser: ArgumentParser) -> None:
        def switch(flag: str, field: str, value: object, text: str) -> None:
            parser.add_argument(flag, dest=field, action="store_const", const=value, help=text)

        start_arguments_add(parser, "The task")
        parser.add_argument("--check", metavar="CMD", help="Must pass before the run counts as done. '' for none.")
        parser.add_argument(
            "--attempts", type=int, choices=range(1, 6), metavar="N", help="Up to 5 tries side by side. Needs a check."
        )
        switch("--worktree", "workspace_type", "worktree", "Work in a clone, on a branch.")
        switch("--include-uncommitted", "include_uncommitted", True, "Start the clone with your uncommitted changes.")
        switch("--push", "push", "push", "Push the branch, once any check has passed. Implies --worktree.")
        switch("--pull-request", "deliver", "pull_request", "Push it, and open a pull request with gh or glab.")
        parser.add_argument("--model", help="name or provider/name.")
        parser.add_argument("--conversation", dest="conversation_id", metavar="ID", help="Go on in this conversation.")
        parser.add_argument("--max-steps", type=count_argument, metavar="N", help="Stop after this many model turns.")
        parser.add_argument("--max-cost-usd", type=float, metavar="USD", help="Stop at this cost.")
        for name, text in PERMISSIONS.items():
            parser.add_argument(f"--{name}", choices=get_args(Permissions.__annotations__[name]), help=text)

    def handle(self, *, prompt: str, detach: bool, json: bool, **options: Any) -> None:
        folder = str(workspace_check("."))
        given = {name: options.get(name) for name in RunRequest.__struct_fields__} | {
            "prompt": text_given(prompt),
            "workspace": folder,
            "deliver": options["deliver"] or options["push"],
            "model": options["model"] or (detach and config.model) or None,
            "permissions": {name: options[name] for name in PERMISSIONS if options[name]},
            "unattended": not (detach or terminal.has_person()),
        }
        request = parser_for(RunRequest)(
            {
                name: clean(value) if isinstance(value, str) else value
                for name, value in given.items()
                if value is not None
            }
        )
        caller = owner().replace(workspace=folder, workspace_granted=True)
        start = Start(
            caller=caller,
            model=request.model or "",
            here=lambda: run_start(caller=caller, request=request),
            path="/v1/runs",
            body=request,
            registers_folder=True,
        )
        (run_detach if detach else run_attend)(start, json=json)
