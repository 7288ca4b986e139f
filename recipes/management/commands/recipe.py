import asyncio
import logging
import os
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from harness_site import home
from harness_site.auth.caller import Caller, owner
from harness_site.commands import HarnessCommand, command
from harness_site.config import config
from harness_site.db import bus, db
from harness_site.text import json_text, printable, shorten
from recipes import jobs, services, variables
from recipes.checks import RECIPE_NAME
from recipes.execution import job_topic
from recipes.files import file_read
from recipes.management.params import params_parse
from recipes.models import Job
from recipes.plans import Plan
from recipes.shapes import job_view
from runs.management import terminal
from runs.management.foreground import STOP_SIGNALS
from runs.models import Run
from runs.worker.supervisor import spawn, supervise


class Command(HarnessCommand):
    help = "Run a recipe in the current folder, or list the recipes."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        run = actions.add_parser("run", help="Run a recipe, and print its result. Exits 0 only if it completed.")
        run.add_argument("recipe", metavar="NAME|FILE")
        run.add_argument("--param", action="append", default=[], metavar="K=V", help="Text; K:=V gives JSON.")
        run.add_argument("--json", action="store_true", help="Print the job as JSON, instead of its result.")
        actions.add_parser("list", help="List the recipes, and name the files that cannot be read.")

    def handle(self, *, action: str, **options: Any) -> None:
        if action == "run":
            self._run(options["recipe"], options["param"], as_json=options["json"])
        else:
            self._list()

    def _list(self) -> None:
        recipes = [recipe.definition for recipe in services.recipe_list(caller=owner())]
        rows = [(r.name, ", ".join(services.recipe_params(r)), printable(shorten(r.description, 80))) for r in recipes]
        self.write_table(("NAME", "PARAMETERS", "DESCRIPTION"), rows, if_empty="There are no recipes.")
        for problem in services.recipe_problems(caller=owner()):
            terminal.show_line(problem)

    def _run(self, name: str, assignments: list[str], *, as_json: bool) -> None:
        config.workspace = os.getcwd()  # Running it here is the consent for this folder, as it is for `run`.
        logging.disable(logging.INFO)  # The terminal already shows these events.
        caller = owner().replace(unattended=not terminal.has_person())
        if RECIPE_NAME.fullmatch(name):
            definition = services.recipe_get(caller=caller, name=name).definition
        else:
            definition, _ = file_read(Path(name))
        plan = services.recipe_plan(definition=definition, params=params_parse(assignments, definition.params))
        job = asyncio.run(_run_to_end(caller, plan))

        if as_json:
            self.stdout.write(json_text(job_view(job, caller=caller)))
        elif not job.progress.error:
            text = variables.as_text(job.progress.value)
            self.stdout.write(printable(text) if sys.stdout.isatty() else text)
        if error := job.progress.error:
            terminal.show_line(f"{error['message']}\n{error.get('body', '')}".strip())
        for run in jobs.job_runs(job).filter(status__in=Run.UNFINISHED):
            where = "in the daemon" if home.daemon_running() else f"once a daemon runs: {command('start')}"
            terminal.show_line(f"The run {run.id} has not ended. It continues {where}")
        terminal.show_line(f"{job.id} {job.status}", dim=True)
        if error:
            sys.exit(1)


async def _run_to_end(caller: Caller, plan: Plan) -> Job:
    async with supervise():
        job = await jobs.job_start(caller=caller, plan=plan)
        for number in STOP_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(
                number, lambda: spawn(jobs.job_abandon(caller=caller, job_id=job.id))
            )
        shown, followed = 0, set[str]()
        with bus.listen(job_topic(job.id)) as listener:
            while True:
                job, approval = await db(jobs.job_with_approval, caller=caller, job_id=job.id)
                for step in plan.steps[shown : job.progress.done + 1]:
                    terminal.show_line(f"> {step.tool}")
                shown = job.progress.done + 1
                if job.has_ended:
                    return job
                for run_id in await db(set, jobs.job_runs(job).values_list("id", flat=True)) - followed:
                    followed.add(run_id)
                    spawn(terminal.follow(run_id))
                    if not caller.unattended:
                        spawn(terminal.attend(caller, run_id))
                if approval:
                    await terminal.approval_ask(caller, approval.id)
                else:
                    await listener.wait(2)  # Nothing announces the runs that a step starts.
