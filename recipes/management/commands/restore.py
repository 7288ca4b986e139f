from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from harness_site import home
from harness_site.auth.caller import owner
from harness_site.commands import HarnessCommand, database_prepare
from harness_site.config import config
from harness_site.db import transaction
from harness_site.db.backups import backup_restore
from harness_site.errors import Conflict
from recipes import files
from recipes.jobs import job_cancel
from recipes.models import Job, Recipe
from runs.models import Run
from runs.services.lifecycle import run_interrupt


class Command(HarnessCommand):
    help = "Fill an empty home from a backup."
    needs_database = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("file", type=Path)
        parser.add_argument("--replace", action="store_true", help="Move what the home holds into a folder in it.")

    def handle(self, **options: Any) -> None:
        with home.daemon_lock() as lock:
            if not lock:
                raise Conflict(f"A server of {config.home} is already running. End it and each worker first.")
            aside = backup_restore(options["file"].absolute(), replace=options["replace"])
            database_prepare()
            cancelled = _settle()
        self.stdout.write(f"Restored {config.home}.")
        if aside:
            self.stdout.write(f"What it held is in {aside}.")
        if (settings := config.home / ".env.restored").exists():
            self.stdout.write(f"Its .env was kept. The backup's is {settings}.")
        if cancelled:
            self.stdout.write(f"Cancelled, since they may have gone further after the backup: {', '.join(cancelled)}")
        self.stdout.write(f"Start it with: {home.command('start')}")


@transaction()
def _settle() -> list[str]:
    """Point recipes at this machine's files, and cancel the work that would repeat its side effects."""
    for recipe in Recipe.objects.exclude(file=""):
        Recipe.objects.filter(id=recipe.id).update(file=str(files.FOLDER / Path(recipe.file).name))
    runs = list(Run.objects.filter(status__in=Run.UNFINISHED).values_list("id", flat=True))
    jobs = dict(Job.objects.filter(status__in=Job.UNFINISHED).values_list("id", "tenant"))
    for job_id, tenant in jobs.items():
        job_cancel(caller=owner(tenant), job_id=job_id)
    for run_id in runs:
        run_interrupt(run_id)
    return [*runs, *jobs]
