"""Start a run from the terminal and follow it to its end, or leave it to the daemon."""

import asyncio
import logging
import signal
import sys
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from harness_site import home
from harness_site.auth.caller import Caller
from harness_site.commands import command
from harness_site.db import db
from harness_site.errors import Conflict, HarnessError
from harness_site.text import clean, printable, short_id
from runs.management import handover, report, terminal
from runs.models import Run
from runs.services.runs import run_cancel, run_get
from runs.worker.supervisor import spawn, supervise

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@dataclass(frozen=True, kw_only=True)
class Start:
    """One request, in the forms that this process and the daemon take."""

    caller: Caller
    model: str
    here: Callable[[], Run]
    path: str
    body: object
    registers_folder: bool = False


def start_arguments_add(parser: ArgumentParser) -> None:
    # Otherwise an optional argument is not accepted after an option.
    parser.parse_args = parser.parse_intermixed_args  # type: ignore[method-assign]
    parser.add_argument("--detach", action="store_true", help="Leave the run to the daemon, and print only its id.")
    parser.add_argument("--json", action="store_true", help="Print the run as JSON, instead of its answer or id.")


def text_given(argument: str) -> str:
    return clean(sys.stdin.buffer.read().decode("utf-8-sig", "replace") if argument == "-" else argument)


def next_caller(owner: Caller, run: Run, *, detach: bool) -> Caller:
    """For the next run of that run's conversation."""
    return owner.replace(
        workspace=run.workspace,
        workspace_granted=run.caller.workspace_granted and len(run.caller.lineage) == 1,
        unattended=not (detach or terminal.has_person()),
    )


def run_launch(start: Start, *, detach: bool, json: bool) -> None:
    """In the foreground, it exits 1 unless the run finished."""
    if detach:
        _detach(start, json=json)
        return
    logging.disable(logging.INFO)  # The terminal already shows these events.
    if asyncio.run(_run_to_end(start, json=json)).stop_reason != Run.StopReason.FINISHED:
        sys.exit(1)


def _detach(start: Start, *, json: bool) -> None:
    handover.daemon_ensure(start.model)
    run = run_get(caller=start.caller, run_id=handover.daemon_post(start.caller, start.path, start.body))
    print(report.as_json(run) if json else run.id, flush=True)
    if start.registers_folder:
        handover.folder_register(start.caller)
    terminal.show_line(f"To follow it: {command('attach', short_id(run.id))}", dim=True)


async def _run_to_end(start: Start, *, json: bool) -> Run:
    async def cancel() -> None:
        with suppress(Conflict):
            await db(run_cancel, caller=start.caller, run_id=run_id)

    async with supervise():
        run_id = await db(_start, start)
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, lambda: spawn(cancel()))
        if terminal.has_person():
            spawn(terminal.attend(start.caller, run_id))
        await terminal.follow(run_id, reply=(shown := terminal.Reply()))
        run = await db(run_get, caller=start.caller, run_id=run_id)
        await db(result_print, run, shown, json=json)  # Before supervision ends, which may wait for a notification.
        return run


def _start(start: Start) -> str:
    try:
        run = start.here()
    except HarnessError as error:
        if error.code != "model_not_configured" or not home.daemon_running():
            raise
        run_id = handover.daemon_post(start.caller, start.path, start.body)
        terminal.show_line("This shell has no model, so the daemon executes the run.", dim=True)
        return run_id
    if not run.due_at:
        note = f"It waits for the conversation's earlier run. If nothing works on that: {command('start')}"
        terminal.show_line(note, dim=True)
    return run.id


def result_print(run: Run, shown: terminal.Reply, *, json: bool) -> None:
    """After a run was shown live: its answer on stdout, unless the terminal has just shown it, and its report."""
    terminal.show_line("")
    if json:
        print(report.as_json(run), flush=True)
    elif run.output and not sys.stdout.isatty():
        print(run.output.removesuffix("\n"), flush=True)
    elif run.output and not (sys.stderr.isatty() and run.output.strip() == shown.text.strip()):
        print(printable(run.output), end="\n\n", flush=True)
    print(report.as_text(run, sys.stderr, after_following=True), file=sys.stderr, flush=True)
