import asyncio
import sys
from argparse import ArgumentParser
from typing import Any

from harness_site.auth.caller import Caller
from harness_site.commands import HarnessCommand, command
from harness_site.schemas import parser_for
from harness_site.text import printable, short_id
from runs.management.naming import run_argument_add, run_named
from runs.services.review import needs_check
from runs.services.settings import run_latest
from runs.services.undo import Undone, UndoRequest, run_undo
from runs.worker.supervisor import supervise


class Command(HarnessCommand):
    help = "Undo an ended run's changes to files. Exits 0 only if all that was asked for was undone."

    def add_arguments(self, parser: ArgumentParser) -> None:
        run_argument_add(parser)
        parser.add_argument(
            "--path", action="append", help="Only this file or folder of its workspace. It can be given several times."
        )
        parser.add_argument(
            "--include-uncertain", action="store_true", help="Also the changes that someone else may have made."
        )
        parser.add_argument("--all", action="store_true", help="The changes of all its conversation's runs.")

    def handle(self, *, run: str, path: list[str] | None, include_uncertain: bool, **options: Any) -> None:
        found, caller = run_named(run)
        scope = "conversation" if options["all"] else "run"
        request = parser_for(UndoRequest)({"paths": path, "include_uncertain": include_uncertain, "scope": scope})
        undone = asyncio.run(_undo(caller, found.id, request))
        skipped = {each.path: _with_options(each.reason) for each in undone.skipped}
        removed = set(undone.removed)
        lines = [
            *(f"{'Removed' if name in removed else 'Restored'} {name}" for name in undone.restored),
            *(f"Skipped {name}: {reason}" for name, reason in skipped.items()),
            *(f"Left {each.path}: {each.reason}" for each in undone.not_captured if each.path not in skipped),
            undone.kept_in and f"What this replaced is kept in {undone.kept_in}",
            undone.next,
        ]
        if undone.restored and needs_check(latest := run_latest(found.conversation_id) or found):
            lines.append(f"To check it again: {command('recheck', short_id(latest.id))}")
        self.stdout.write(printable("\n".join(filter(None, lines))))
        if undone.incomplete:
            sys.exit(1)


def _with_options(reason: str) -> str:
    return reason.replace("include_uncertain", "--include-uncertain").replace("scope=conversation", "--all")


async def _undo(caller: Caller, run_id: str, request: UndoRequest) -> Undone:
    async with supervise():
        return await run_undo(caller=caller, run_id=run_id, request=request)
