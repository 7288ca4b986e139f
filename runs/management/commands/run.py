import asyncio
import logging
import signal
import sys
from argparse import ArgumentParser
from contextlib import suppress
from typing import Any, get_args

from harness_site import home
from harness_site.auth.caller import Caller, Permissions, owner
from harness_site.commands import HarnessCommand
from harness_site.db import db
from harness_site.errors import Conflict, HarnessError, Unavailable
from harness_site.schemas import parser_for
from harness_site.text import clean, json_text, printable
from runs.management import terminal
from runs.models import Run
from runs.services.reports import RunDetail
from runs.services.runs import run_cancel, run_get, run_start
from runs.shapes import RunRequest
from runs.worker.supervisor import spawn, supervise
from runs.workspace.workspaces import workspace_check

PERMISSIONS = {
    "sandbox": "local frees commands from the sandbox; unrestricted frees the file tools too.",
    "approval": "destructive asks before each change; all asks before every call.",
    "network": "deny cuts the run's commands off from the network.",
}


class Command(HarnessCommand):
    help = "Run the agent in the current folder, and show it live. Exits 0 only if it finished."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("prompt", help="The task, or - to read it from stdin.")
        parser.add_argument("--json", action="store_true", help="Print the run as JSON, instead of its answer.")
        parser.add_argument("--model")
        parser.add_argument("--conversation", dest="conversation_id", metavar="ID", help="Go on in this conversation.")
        parser.add_argument("--max-steps", type=int)
        parser.add_argument("--max-cost-usd", type=float)
        parser.add_argument(
            "--worktree",
            dest="workspace_type",
            action="store_const",
            const="worktree",
            help="Work in a clone, on a branch.",
        )
        for name, text in PERMISSIONS.items():
            parser.add_argument(f"--{name}", choices=get_args(Permissions.__annotations__[name]), help=text)

    def handle(self, *, prompt: str, json: bool, **options: Any) -> None:
        logging.disable(logging.INFO)  # The terminal shows the same, better.
        folder = str(workspace_check("."))
        given = {name: options[name] for name in RunRequest.__struct_fields__ if name in options}
        request = parser_for(RunRequest)(
            {
                **given,
                "prompt": clean(sys.stdin.buffer.read().decode("utf-8-sig", "replace") if prompt == "-" else prompt),
                "workspace": folder,
                "permissions": {name: options[name] for name in PERMISSIONS if options[name]},
                "unattended": not terminal.has_person(),
            }
        )
        run = asyncio.run(_run(owner().replace(workspace=folder, workspace_granted=True), request))

        if json:
            self.stdout.write(json_text(RunDetail.of(run)))
        elif run.output and not (sys.stdout.isatty() and run.stop_reason == Run.StopReason.FINISHED):
            self.stdout.write(printable(run.output) if sys.stdout.isatty() else run.output)
        if run.error:
            terminal.show_line(run.error)
        files = len(run.files_changed)
        facts = [
            f"{run.id} {run.status} ({run.stop_reason})",
            f"{run.steps} step{'s' * (run.steps != 1)}",
            "cost unknown" if run.cost_usd is None else f"${run.cost_usd:.4f}",
            f"{files} file{'s' * (files != 1)} changed" + (f" on the branch {run.branch}" if run.branch else ""),
        ]
        if files:
            terminal.show_line(f"To see the changes: {home.command('diff', run.id)}", dim=True)
        terminal.show_line(", ".join(facts), dim=True)
        if run.stop_reason != Run.StopReason.FINISHED:
            sys.exit(1)


async def _run(caller: Caller, request: RunRequest) -> Run:
    async def cancel() -> None:
        with suppress(Conflict):
            await db(run_cancel, caller=caller, run_id=run_id)

    async with supervise():
        run_id = await _start(caller, request)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, lambda: spawn(cancel()))
        if terminal.has_person():
            spawn(terminal.attend(caller, run_id))
        await terminal.follow(run_id)
        return await db(run_get, caller=caller, run_id=run_id)


async def _start(caller: Caller, request: RunRequest) -> str:
    try:
        run = await db(run_start, caller=caller, request=request)
    except HarnessError as error:
        if error.code == "model_not_configured" and (daemon := home.daemon_running()):
            return await _start_at(daemon, request)
        raise
    if not run.due_at:
        note = f"It waits for the conversation's earlier run. If nothing works on that: {home.command('serve')}"
        terminal.show_line(note, dim=True)
    return run.id


async def _start_at(daemon: home.Daemon, request: RunRequest) -> str:
    """The daemon's environment may have a model that this shell's lacks."""
    import httpx2

    try:
        async with httpx2.AsyncClient(trust_env=False, timeout=30) as client:
            headers = {"authorization": f"Bearer {home.token()}"}
            reply = await client.post(f"{daemon.url}/v1/runs", content=json_text(request), headers=headers)
    except httpx2.HTTPError:
        raise Unavailable(f"This shell has no model, and the daemon at {daemon.url} does not answer.") from None
    if reply.is_error:
        raise HarnessError(reply.json()["error"]["message"])
    terminal.show_line("This shell has no model, so the daemon carries out the run.", dim=True)
    return str(reply.json()["run_id"])
