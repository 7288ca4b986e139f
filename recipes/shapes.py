"""How a job and a recipe look to a client."""

from datetime import datetime
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from harness_site.auth.caller import Caller
from harness_site.text import Json
from recipes.jobs import job_is_own
from recipes.models import Job
from runs.models import Approval
from runs.policy.approvals import approval_view


class Requires(Struct, rename="camel"):
    """The consent that a job waits for, and how a person can give it."""

    bundle_id: str
    capability: str
    tier: str
    reason: str
    approval_id: str
    admin_url: str
    command: str


class JobView(Struct, kw_only=True, omit_defaults=True):
    id: str
    status: str
    title: str
    recipe: str | None
    key: str
    created_at: datetime
    ended_at: datetime | None
    admin_url: str
    requires: Requires | None = None
    result: Any | UnsetType = UNSET
    """The last step's value, once it has completed. Only for the job's own key, as are `results` and `text`."""
    results: Json = {}
    text: str = ""
    """What an MCP server sent beside a structured value."""
    error: Json | None = None


def job_brief(job: Job) -> JobView:
    return JobView(
        id=job.id,
        status=job.status,
        title=job.title,
        recipe=job.recipe or None,
        key=job.key,
        created_at=job.created_at,
        ended_at=job.ended_at,
        admin_url=job.admin_url,
        error={"code": job.error_code} if job.error_code else None,
    )


def job_view(job: Job, approval: Approval | None = None, *, caller: Caller) -> JobView:
    view, progress = job_brief(job), job.progress
    view.requires = requires(approval, caller=caller) if approval else None
    if job_is_own(caller=caller, job=job):
        view.results, view.text, view.error = progress.results, progress.text, progress.error
        view.result = progress.value if job.status == Job.Status.COMPLETED else UNSET
    return view


def requires(approval: Approval, *, caller: Caller) -> Requires:
    view = approval_view(approval, caller=caller)
    app, capability = approval.app, approval.tool.removeprefix(f"{approval.app}.")
    return Requires(app, capability, view.tier, view.reason, view.id, view.admin_url, view.command)
