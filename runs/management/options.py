"""The options that make up a run's request, for `run` and `schedule add`."""

from argparse import ArgumentParser
from collections.abc import Mapping
from typing import Any, get_args

from harness_site.auth.caller import Permissions
from harness_site.commands import count_argument
from harness_site.text import Json, clean
from runs.shapes import RunRequest

PERMISSIONS = {
    "sandbox": "local turns the sandbox off for commands; unrestricted also for the file tools.",
    "approval": "destructive asks before each change; all asks before every call.",
    "network": "allow lets commands reach any host without asking; deny lets them reach none.",
}


def run_options_add(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the run").add_argument

    def switch(flag: str, field: str, value: object, text: str) -> None:
        add(flag, dest=field, action="store_const", const=value, help=text)

    add("--check", metavar="CMD", help="Must pass before the run counts as done. '' turns the project's off.")
    add("--attempts", type=int, choices=range(1, 6), metavar="N", help="Up to 5 tries in parallel. Needs a check.")
    switch("--worktree", "workspace_type", "worktree", "Work in a clone, on a branch.")
    switch("--include-uncommitted", "include_uncommitted", True, "Start the clone with your uncommitted changes.")
    switch("--push", "push", "push", "Push the branch, once any check has passed. Implies --worktree.")
    switch("--pull-request", "deliver", "pull_request", "Push it, and open a pull request with gh or glab.")
    add("--model", help="name or provider/name.")
    add("--conversation", dest="conversation_id", metavar="ID", help="Continue this conversation.")
    add("--max-steps", type=count_argument, metavar="N", help="Stop after this many model turns.")
    add("--max-cost-usd", type=float, metavar="USD", help="Stop at this cost.")
    for name, text in PERMISSIONS.items():
        add(f"--{name}", choices=get_args(Permissions.__annotations__[name]), help=text)


def run_options_given(options: Mapping[str, Any]) -> Json:
    """As fields of a `RunRequest`."""
    fields = {name: options.get(name) for name in RunRequest.__struct_fields__} | {
        "deliver": options["deliver"] or options["push"],
        "permissions": {name: options[name] for name in PERMISSIONS if options[name]} or None,
    }
    return {name: clean(each) if isinstance(each, str) else each for name, each in fields.items() if each is not None}
