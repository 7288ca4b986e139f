import asyncio
import os
from argparse import ArgumentParser
from operator import attrgetter
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

from django.db.models import QuerySet

from harness_site import home
from harness_site.auth.caller import TOKEN_SCOPES, Caller, owner
from harness_site.commands import HarnessCommand, command
from harness_site.errors import HarnessError, Invalid
from harness_site.schemas import parser_for
from harness_site.text import clean, printable
from recipes import schedules
from recipes.management.params import params_parse
from recipes.services import recipe_get
from runs.management.naming import row_named
from runs.management.options import run_options_add, run_options_given
from runs.models import Schedule
from runs.workspace.workspaces import workspace_add, workspace_resolve
from runs.workspace.worktrees.remotes import remote_in

CHANGES = {"pause": "Stop starting its work.", "resume": "Start its work again.", "remove": "Delete a schedule."}


class Command(HarnessCommand):
    help = "Start a run or a recipe at set times."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        add = actions.add_parser("add", help="Schedule work in the current folder, and make that a workspace.")
        add.add_argument("cron", help="Such as '0 9 * * MON-FRI', or @daily.")
        work = add.add_mutually_exclusive_group(required=True)
        work.add_argument("--prompt", help="The task of the run to start.")
        work.add_argument("--recipe", metavar="NAME", help="Or the recipe to run.")
        add.add_argument("--param", action="append", default=[], metavar="K=V", help="Text; K:=V gives JSON.")
        add.add_argument("--timezone", help="Such as Europe/Paris. Default: this machine's.")
        run_options_add(add)
        actions.add_parser("list", help="List the schedules.")
        for name, text in CHANGES.items():
            actions.add_parser(name, help=text).add_argument("id", help="Its id, or any unique part of it.")

    def handle(self, *, action: str, **options: Any) -> None:
        if action == "add":
            self._add(**options)
        elif action in CHANGES:
            self._change(action, options["id"])
        else:
            found = _schedules().order_by("id")
            rows = [(s.id, printable(s.name), s.cron, _next(s), s.note or s.last_id) for s in found]
            self.write_table(("ID", "NAME", "CRON", "NEXT", "LAST"), rows, if_empty="There are no schedules.")

    def _change(self, action: str, name: str) -> None:
        found = row_named(_schedules(), name, title=attrgetter("name"), listed_by=command("schedule", "list"))
        if action == "remove":
            schedules.schedule_delete(caller=owner(), schedule_id=found.id)
            self.stdout.write(f"Removed {found.id}.")
        else:
            found = schedules.schedule_update(caller=owner(), schedule_id=found.id, enabled=action == "resume")
            self.stdout.write(f"{found.id} next starts at {_next(found)}." if found.next_at else f"Paused {found.id}.")

    def _add(self, *, cron: str, prompt: str | None, recipe: str | None, param: list[str], **options: Any) -> None:
        if (given := run_options_given(options)) and recipe:
            raise Invalid("The options of a run go with --prompt. A recipe takes --param.")
        # It keeps the terminal's rights only if its run may need them.
        caller = owner() if "permissions" in given else owner().replace(scopes=TOKEN_SCOPES)
        folder, is_known = workspace_resolve(caller=caller, wanted=os.getcwd())
        defaults = recipe_get(caller=caller, name=recipe).definition.params if recipe else {}
        work: dict[str, Any] = {"params": params_parse(param, defaults)}
        work |= {"recipe": recipe} if recipe else {"run": {"prompt": clean(prompt or ""), **given}}
        zone = options["timezone"] or os.path.realpath("/etc/localtime").partition("zoneinfo/")[2] or "UTC"
        request = parser_for(schedules.ScheduleRequest)(
            {"cron": cron, "timezone": zone, "workspace": str(folder), **work}
        )
        schedule = asyncio.run(schedules.schedule_create(caller=caller, request=request))
        self.stdout.write(f"{schedule.id} next starts at {_next(schedule)}, in {folder}.")
        if not is_known:
            workspace_add(caller=owner(), path=str(folder))
            self.stdout.write("That folder is now a workspace.")
        if "deliver" in given and (problem := asyncio.run(_push_problem(caller, folder))):
            self.stdout.write(printable(home.for_this_shell(f"It cannot push yet. {problem}")))
        if not home.daemon_running():
            self.stdout.write(f"It needs the daemon, and none is running: {command('service', 'install')}")


def _schedules() -> QuerySet[Schedule]:
    return Schedule.objects.filter(tenant=owner().tenant)


async def _push_problem(caller: Caller, folder: Path) -> str:
    try:
        remote = await remote_in(caller, str(folder))
    except HarnessError as error:
        return error.message
    return "" if await remote.is_granted(caller) else f"To allow that: {remote.grant_command(caller)}"


def _next(schedule: Schedule) -> str:
    if not schedule.next_at:
        return "paused"
    return f"{schedule.next_at.astimezone(ZoneInfo(schedule.timezone)):%a %Y-%m-%d %H:%M %Z}"
