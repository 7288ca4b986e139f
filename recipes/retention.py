"""Delete old jobs, and the grants of ended jobs and connections."""

from django.db.models import Q

from harness_site.config import config
from harness_site.db.deleting import rows_delete
from recipes.models import Job
from runs.models import Grant, Run
from runs.services.retention import days_ago

JOBS_AT_ONCE = 20  # Deleting a job also deletes its steps' results.


async def prune() -> None:
    # Nothing records that a connection has ended, so its grants are deleted by age.
    ended = Q(only_for__in=Job.objects.filter(status__in=Job.ENDED).values("id"))
    old = Q(created_at__lt=days_ago(config.keep_jobs_days))
    grants = Grant.objects.exclude(only_for="").filter(ended | old)
    for kind in (Run, Job):
        grants = grants.exclude(only_for__in=kind.objects.filter(status__in=kind.UNFINISHED).values("id"))
    await rows_delete(grants)
    jobs = Job.objects.filter(status__in=Job.ENDED, ended_at__lt=days_ago(config.keep_jobs_days))
    await rows_delete(jobs, at_once=JOBS_AT_ONCE)
