from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.contrib.auth.models import User

from harness_site import home
from harness_site.auth.caller import DEFAULT_TENANT, HOME_KEY, owner
from harness_site.auth.keys import digest, key_revoke
from harness_site.auth.revocations import revocations, users_revoke_again
from harness_site.commands import HarnessCommand, command, database_prepare
from harness_site.config import config
from harness_site.db import transaction
from harness_site.db.backups import backup_restore
from harness_site.errors import Conflict
from harness_site.models import ApiKey
from recipes import files
from recipes.jobs import job_cancel
from recipes.models import Job, Recipe
from runs.models import AllowedHost, Grant, Run
from runs.policy.hosts import host_identity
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
            moved_to = backup_restore(options["file"].absolute(), replace=options["replace"])
            database_prepare()
            _revoke_again()
            _recipe_paths_update()
            cancelled = _unfinished_cancel()
        self.stdout.write(f"Restored {config.home}.")
        if moved_to:
            self.stdout.write(f"What it held is in {moved_to}.")
        if (settings := config.home / ".env.restored").exists():
            self.stdout.write(f"Its .env was kept. The backup's is {settings}.")
        if cancelled:
            self.stdout.write(f"Cancelled, since they may have gone further after the backup: {', '.join(cancelled)}")
        if access := "".join(f"\n  {kind}: {', '.join(names)}" for kind, names in _access().items() if names):
            self.stdout.write(f"Check that these should still have access:{access}")
        self.stdout.write(f"Start it with: {command('start')}")


@transaction()
def _revoke_again() -> None:
    revoked = revocations()
    digests = dict(ApiKey.objects.filter(revoked_at=None).values_list("name", "digest"))
    digests[HOME_KEY] = digest(home.token())
    for name in digests:
        if digests[name] in revoked:
            key_revoke(caller=owner(DEFAULT_TENANT), name=name)
    users_revoke_again()
    Grant.objects.filter(id__in=revoked.keys() & set(Grant.objects.values_list("id", flat=True))).delete()
    for allowed in AllowedHost.objects.all():
        if host_identity(allowed) in revoked:
            allowed.delete()


def _access() -> dict[str, list[str]]:
    """A new home knows of no revocation."""
    return {
        "Keys": sorted(map(str, ApiKey.objects.filter(revoked_at=None))),
        "Users": sorted(map(str, User.objects.filter(is_active=True, is_staff=True))),
        "Grants": sorted(map(str, Grant.objects.filter(only_for=""))),
        "Hosts": sorted(set(map(str, AllowedHost.objects.all()))),
    }


@transaction()
def _recipe_paths_update() -> None:
    for recipe in Recipe.objects.exclude(file=""):
        Recipe.objects.filter(id=recipe.id).update(file=str(files.FOLDER / Path(recipe.file).name))


@transaction()
def _unfinished_cancel() -> list[str]:
    """Work that resumed from the backup would repeat its side effects."""
    runs = list(Run.objects.filter(status__in=Run.UNFINISHED).values_list("id", flat=True))
    jobs = dict(Job.objects.filter(status__in=Job.UNFINISHED).values_list("id", "tenant"))
    for job_id, tenant in jobs.items():
        job_cancel(caller=owner(tenant), job_id=job_id)
    for run_id in runs:
        run_interrupt(run_id)
    return [*runs, *jobs]
