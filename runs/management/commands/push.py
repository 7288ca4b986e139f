import asyncio
from argparse import ArgumentParser
from typing import Any

from harness_site.auth.caller import Caller
from harness_site.commands import HarnessCommand
from harness_site.text import printable
from runs.management.naming import run_argument_add, run_named
from runs.services.publishing import Push, push_prepare, run_push
from runs.services.review import UNCHECKED


class Command(HarnessCommand):
    help = "Push a worktree run's branch with your git login. The run must have finished and passed any check."

    def add_arguments(self, parser: ArgumentParser) -> None:
        run_argument_add(parser)
        parser.add_argument("--pull-request", action="store_true", help="Also open a pull request, with gh or glab.")

    def handle(self, *, pull_request: bool, **options: Any) -> None:
        run, caller = run_named(options["run"])
        push = asyncio.run(_push(caller, run.id, with_pull_request=pull_request))
        run.refresh_from_db()
        pushed = f"Pushed {run.branch} ({push.state.commit[:12]}) to {push.remote.shown}."
        pushed += f" {UNCHECKED}" * push.is_changed_since_check
        self.stdout.write(printable(f"{pushed}\n{run.pull_request_url}".rstrip()))


async def _push(caller: Caller, run_id: str, *, with_pull_request: bool) -> Push:
    push = await push_prepare(caller=caller, run_id=run_id)
    await run_push(caller=caller, run_id=run_id, version=push.version, with_pull_request=with_pull_request)
    return push
