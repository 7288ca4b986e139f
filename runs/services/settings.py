"""A conversation's settings: the defaults for its next run."""

from contextlib import suppress

import msgspec

from conversations.models import Conversation
from conversations.prices import is_priced
from conversations.providers import model_resolve
from conversations.services import conversations_named
from harness_site.auth.caller import Caller
from harness_site.errors import HarnessError
from runs.models import Run
from runs.shapes import RunRequest
from runs.workspace.workspaces import workspace_resolve

_ALWAYS_KEPT = ("model", "workspace", "system_prompt", "max_steps")


def run_latest(conversation_id: str) -> Run | None:
    """A fork continues from its original's latest run."""
    if run := Run.objects.filter(conversation_id=conversation_id).order_by("id").last():
        return run
    if not (fork := Conversation.objects.filter(id=conversation_id).first()):
        return None
    # The original may have been deleted, and its id reused.
    original = Conversation.objects.filter(id=fork.forked_from, tenant=fork.tenant, created_at__lt=fork.created_at)
    return run_latest(fork.forked_from) if original.exists() else None


def run_settings(run: Run) -> RunRequest:
    """The settings that the run actually used. A subagent's limits came from its parent, not from its request."""
    allowed = run.caller.allowed_tools
    return msgspec.structs.replace(
        run.request,
        model=run.model,
        workspace=run.workspace,
        permissions=run.caller.permissions,
        allowed_tools=None if allowed is None else sorted(allowed),
        webhook_url="",
    )


def conversation_settings(*, tenant: str, conversation_id: str) -> RunRequest | None:
    """The settings of its latest run. A fork with no runs has the original's settings from the time of the fork."""
    if not (conversation := conversations_named(tenant, conversation_id).first()):
        return None
    if conversation.inherited and not conversation.runs.exists():
        return msgspec.convert(conversation.inherited, RunRequest)
    return run_settings(run) if (run := run_latest(conversation.id)) else None


def _folder(caller: Caller, wanted: str) -> str:
    with suppress(HarnessError):  # The error is reported when the run starts.
        return str(workspace_resolve(caller=caller, wanted=wanted)[0])
    return ""


def request_completed(caller: Caller, request: RunRequest, kept: RunRequest | None) -> RunRequest:
    """Fill the request's missing settings from `kept`. Only permissions stricter than the default are kept."""
    if not kept:
        return request
    completed = msgspec.structs.replace(
        request, **{name: getattr(request, name) or getattr(kept, name) for name in _ALWAYS_KEPT}
    )
    if completed.allowed_tools is None:
        completed.allowed_tools = kept.allowed_tools
    if kept.permissions and not completed.permissions:
        completed.permissions = kept.permissions.within(caller.permissions)
    if completed.workspace == kept.workspace or _folder(caller, completed.workspace) == kept.workspace:
        completed.workspace_type = completed.workspace_type or kept.workspace_type
        completed.check = kept.check if completed.check is None else completed.check
    if completed.model == kept.model:
        completed.reasoning_effort = completed.reasoning_effort or kept.reasoning_effort
    if kept.max_cost_usd and (completed.model == kept.model or is_priced(model_resolve(completed.model or ""))):
        completed.max_cost_usd = completed.max_cost_usd or kept.max_cost_usd
    return completed
