"""Start, find and direct runs. Every interface calls these."""

from pathlib import Path
from typing import Literal

import msgspec
from django.utils import timezone

from conversations.models import conversation_name
from conversations.prices import is_priced, price_command
from conversations.providers import Model, model_resolve
from conversations.services import conversation_create, conversation_ensure, conversations_named
from harness_site import home
from harness_site.auth.caller import Caller, Permissions, Scope
from harness_site.config import config
from harness_site.db import bus, lock_name, now, query, retried_transaction, transaction
from harness_site.db.paging import newest_first
from harness_site.errors import Conflict, Forbidden, Invalid, NotFound, TooLarge
from harness_site.text import new_id, shorten
from runs.models import Delivery, Run, Steer
from runs.models.run import Progress
from runs.notify.events import event_next, events_store
from runs.notify.webhooks import webhook_check
from runs.policy.hosts import webhook_host_check
from runs.services import lifecycle
from runs.services.settings import conversation_settings, request_completed, run_latest, run_settings
from runs.shapes import Project, RunRequest
from runs.toolkit import registry
from runs.worker import leases
from runs.workspace.project import project_read
from runs.workspace.workspaces import workspace_resolve
from runs.workspace.worktrees import clone_keeper, has_clone


def size_check(text: str, name: str) -> None:
    if len(text.encode()) > config.max_prompt_bytes:
        raise TooLarge(f"{name} may be {config.max_prompt_bytes} bytes (HARNESS_MAX_PROMPT_BYTES).")


def text_check(text: str, name: str) -> str:
    size_check(text, name)
    if not text.strip():
        raise Invalid(f"{name} is empty. Say what the agent should do.")
    return text


def run_get(*, caller: Caller, run_id: str, scope: Scope = Scope.RUNS_READ) -> Run:
    caller.require(scope)
    try:
        return Run.objects.get(id=run_id, tenant=caller.tenant)
    except Run.DoesNotExist:
        raise _no_run(run_id) from None


def run_check(*, caller: Caller, run_id: str) -> None:
    """Raise as `run_get` would, without loading the run."""
    caller.require(Scope.RUNS_READ)
    if not query(f"SELECT 1 FROM {Run._meta.db_table} WHERE id = %s AND tenant = %s", run_id, caller.tenant):
        raise _no_run(run_id)


def _no_run(run_id: str) -> NotFound:
    return NotFound(f"There is no run {shorten(run_id, 80)!r}. List the runs to find its id.")


def run_get_to_direct(*, caller: Caller, run_id: str) -> Run:
    """A caller who directs a run uses the run's permissions, and so needs the scope that starting it required."""
    run = run_get(caller=caller, run_id=run_id, scope=Scope.RUNS_WRITE)
    _permissions_check(caller, run.caller.permissions)
    if _needs_network_approval(caller, run.caller.permissions) and not run.has_ended and caller.key != run.caller.key:
        raise Forbidden("Only its own key or an admin can direct a run that has more network than the default.")
    if caller.lineage and caller.run_id not in run.caller.lineage:
        raise Forbidden("A run can direct only the runs that it started.")
    return run


def run_list(
    *, caller: Caller, conversation_id: str = "", status: str | None = None, limit: int = 20, cursor: str = ""
) -> tuple[list[Run], str | None]:
    caller.require(Scope.RUNS_READ)
    runs = Run.objects.filter(tenant=caller.tenant).defer("caller", "request", "progress", "output")
    if conversation_id:
        # As a subquery, or SQLite would use the tenant's index and read every run.
        its_runs = Run.objects.filter(conversation__in=conversations_named(caller.tenant, conversation_id))
        runs = runs.filter(id__in=its_runs.values("id"))
    if status:
        runs = runs.filter(status=status)
    return newest_first(runs, limit=limit, cursor=cursor)


def request_check(caller: Caller, request: RunRequest) -> Model:
    """Refuse a request that could never run. Returns its model."""
    caller.require(Scope.RUNS_WRITE)
    _permissions_check(caller, request.permissions or caller.permissions)
    if request.webhook_url:
        webhook_check(caller, request.webhook_url)
        webhook_host_check(caller, request.webhook_url)
    if _needs_network_approval(caller, request.permissions) and (request.unattended or caller.unattended):
        raise Forbidden(
            f"An unattended run with more network than {config.network!r} (HARNESS_NETWORK) needs a key with the admin "
            f"scope. Or allow the hosts that it needs: {home.command('network', 'allow', 'HOST')}",
            code="insufficient_scope",
        )
    text_check(request.prompt, "prompt")
    size_check(request.system_prompt, "system_prompt")
    _isolation_check(caller, request)
    if request.allowed_tools:
        registry.names_check(request.allowed_tools)
    if caller.depth > config.max_subagent_depth:
        raise Forbidden(
            f"Runs may start runs {config.max_subagent_depth} deep (HARNESS_MAX_SUBAGENT_DEPTH). Do it yourself.",
            code="too_deep",
        )
    model = model_resolve(request.model or "")
    above = Run.objects.filter(id__in=caller.lineage).values_list("request", flat=True) if caller.lineage else ()
    if any(each.max_cost_usd for each in (request, *above)) and not is_priced(model):
        raise Invalid(
            f"{model.name} has no known price, so its spending cannot be limited to max_cost_usd. Leave the cap out, "
            f"or set the price at {home.base_url()}/admin/conversations/price/add/ or with: {price_command(model)}",
            code="unpriced_model",
        )
    return model


def attempts_check(run: Run) -> None:
    if run.request.attempts > 1 and not run.check_command:
        raise Invalid(
            "Several attempts need a check to choose among them. Give one, or set one in .harness.toml.",
            code="check_required",
        )


def _isolation_check(caller: Caller, request: RunRequest) -> None:
    if request.check and not registry.is_allowed(caller, registry.get("bash")):
        raise Forbidden("A check is a command, and bash is not among this run's allowed_tools.")
    if caller.origin and (request.deliver or request.attempts > 1):
        raise Invalid("What a run starts in its worktree shares that clone, so it can have no attempts or deliver.")


def _workspace_type(request: RunRequest) -> Literal["worktree"] | None:
    is_implied = request.deliver or request.attempts > 1 or request.include_uncommitted
    return "worktree" if is_implied else request.workspace_type


def _project_for(folder: Path, request: RunRequest, previous: Run | None, parent_id: str | None) -> Project | None:
    """Read once for a conversation, so that the agent cannot edit its own check."""
    if parent_id:  # An attempt uses its parent's project. A subagent's work is checked with its parent's work.
        return Run.objects.only("project").get(id=parent_id).project if request.workspace_type else None
    if previous and previous.workspace == str(folder) and previous.project is not None:
        # After a failed setup no agent has worked yet, and the user may have corrected the file.
        worked = Run.objects.filter(conversation_id=previous.conversation_id, steps__gt=0)
        if previous.status != Run.Status.FAILED or worked.exists():
            return previous.project
    return project_read(str(folder))


def run_start(*, caller: Caller, request: RunRequest, parent_id: str | None = None, job_id: str = "") -> Run:
    """Queue a run. `parent_id` makes it a subagent, which is cancelled with its parent."""
    asked = request
    if request.conversation_id:
        kept = conversation_settings(tenant=caller.tenant, conversation_id=request.conversation_id)
        request = request_completed(caller, request, kept)
    model = request_check(caller, request)
    stored_request = msgspec.structs.replace(request, prompt="", workspace_type=_workspace_type(request))

    with transaction():
        if request.idempotency_key and (earlier := _started_earlier(caller, asked)):
            return earlier
        leases.run_limit_check(caller)
        if request.webhook_url:
            leases.limit_check(Delivery, caller)
        conversation_id, run_id = _conversation_lock(caller, request)
        previous = run_latest(conversation_id) if request.conversation_id else None
        if previous:
            run_get_to_direct(caller=caller, run_id=previous.id)
        folder, is_known = _folder_for(caller, request, previous)
        if previous and previous.workspace == str(folder):
            stored_request.workspace_type = stored_request.workspace_type or previous.request.workspace_type
        run = Run(
            id=run_id,
            conversation_id=conversation_id,
            parent_id=parent_id,
            job_id=job_id,
            tenant=caller.tenant,
            idempotency_key=request.idempotency_key or "",
            prompt=request.prompt,
            request=stored_request,
            model=model.name,
            provider=model.provider,
            max_steps=request.max_steps or config.max_steps,
            max_cost_usd=request.max_cost_usd or config.max_cost_per_run_usd,
            workspace=str(folder),
            caller=_run_caller(caller, request).replace(
                workspace=str(folder), workspace_granted=is_known, lineage=(*caller.lineage, run_id)
            ),
            project=_project_for(folder, request, previous, parent_id),
            progress=_progress_inherited(previous),
        )
        attempts_check(run)
        if previous and Run.objects.filter(conversation_id=conversation_id, ended_at=None).exists():
            leases.defer(run)
        else:
            leases.offer(run)
        queued = event_next(run, "run.queued", prompt=shorten(run.prompt, 200))
        run.save(force_insert=True)
        events_store([queued])
    return run


def _conversation_lock(caller: Caller, request: RunRequest) -> tuple[str, str]:
    """Lock or create the conversation. Returns its stored id, and the id of its next run."""
    if not request.conversation_id:
        run_id = new_id("run", now())
        conversation_create(tenant=caller.tenant, stored_id=run_id, title=request.prompt)
        return run_id, run_id
    conversation_id = conversation_ensure(caller=caller, conversation_id=request.conversation_id, title=request.prompt)
    return conversation_id, new_id("run", now())  # Created under the lock, since runs execute in id order.


def _folder_for(caller: Caller, request: RunRequest, previous: Run | None) -> tuple[Path, bool]:
    if not previous or request.workspace not in ("", previous.workspace):
        return workspace_resolve(caller=caller, wanted=request.workspace)
    if previous.caller.origin and not has_clone(previous) and not caller.lineage:
        holder = clone_keeper(previous) or "a run that has been deleted"
        raise Conflict(f"{previous.id} worked in the clone of {holder}, and only that run can be continued there.")
    return workspace_resolve(caller=caller, wanted=previous.workspace)


def _started_earlier(caller: Caller, request: RunRequest) -> Run | None:
    lock_name("run", caller.tenant, request.idempotency_key or "")
    keyed = Run.objects.exclude(idempotency_key="")
    if not (run := keyed.filter(tenant=caller.tenant, idempotency_key=request.idempotency_key).first()):
        return None
    # Settings may have been inherited from the conversation.
    asked = msgspec.structs.replace(request, workspace_type=request.workspace_type or run.request.workspace_type)
    kept = run_settings(run) if request.conversation_id else None
    stored = msgspec.structs.replace(run.request, prompt=run.prompt)
    if request_completed(caller, asked, kept) != request_completed(caller, stored, kept):
        raise Conflict(
            f"That idempotency key started {run.id}, with a different request. Use a new key.",
            code="idempotency_key_reused",
        )
    return run


def _progress_inherited(previous: Run | None) -> Progress:
    if not previous:
        return Progress()
    return Progress(follows=previous.id, activated=previous.progress.activated, todos=previous.progress.todos)


def _permissions_check(caller: Caller, permissions: Permissions) -> None:
    if permissions.sandbox != "workspace" and not caller.lineage and not caller.can(Scope.ADMIN):
        raise Forbidden(
            f"A run with sandbox: {permissions.sandbox} needs a key with the admin scope.", code="insufficient_scope"
        )


def _needs_network_approval(caller: Caller, permissions: Permissions | None) -> bool:
    is_wider = bool(permissions and permissions.has_more_network_than(config.network))
    return is_wider and not caller.lineage and not caller.can(Scope.ADMIN)


def _run_caller(caller: Caller, request: RunRequest) -> Caller:
    """The run's own caller, which never has more rights than the one who starts it."""
    permissions = request.permissions or caller.permissions
    # Always a new object: `Caller` leaves its default out when stored, and the default can change.
    network = config.network if _needs_network_approval(caller, permissions) else permissions.network
    permissions = msgspec.structs.replace(permissions, network=network)
    tools = caller.allowed_tools
    if request.allowed_tools is not None:
        tools = frozenset(request.allowed_tools) if tools is None else tools & frozenset(request.allowed_tools)
    return caller.with_token_scopes().replace(
        permissions=permissions.within(caller.permissions) if caller.lineage else permissions,
        allowed_tools=tools,
        unattended=caller.unattended or request.unattended,
    )


@transaction()
def run_continue(
    *, caller: Caller, run_id: str, prompt: str, queue: bool = False, check: str | None = None, job_id: str = ""
) -> Run:
    """Start the conversation's next run, with this one's settings but one attempt.

    With `queue`, even before this one has ended. A `check` replaces this one's.
    """
    run = run_get(caller=caller, run_id=run_id, scope=Scope.RUNS_WRITE)
    if not (run.has_ended or queue):
        raise Conflict(f"Run {run.id} is {run.status}. Wait for it to end, or steer it.", code="run_not_completed")
    same = {"conversation_id": conversation_name(run.conversation_id), "model": run.model, "workspace": run.workspace}
    if len(run.caller.lineage) > 1:
        run.request = msgspec.structs.replace(run_settings(run), webhook_url=run.request.webhook_url)
    request = msgspec.structs.replace(run.request, prompt=prompt, idempotency_key=None, attempts=1, **same)
    if check is not None:
        request.check = check
    following = run_start(caller=caller, request=request, job_id=job_id)
    # Checked last, under the conversation's lock. If it has been deleted, its id has just started an empty one.
    if not Run.objects.filter(id=run.id, conversation_id=following.conversation_id).exists():
        raise _no_run(run_id)
    return following


def not_active(run: Run) -> Conflict:
    return Conflict(f"Run {run.id} has already ended. Continue it to send another prompt.", code="run_not_active")


@transaction()
def run_steer(*, caller: Caller, run_id: str, message: str) -> None:
    run = run_get_to_direct(caller=caller, run_id=run_id)
    if run.progress.is_recheck and not run.has_ended:
        raise Conflict(f"Run {run.id} only runs the check, with no model. Continue it instead.")
    if not steer_post(run, text_check(message, "The message")):
        raise not_active(run)


def steer_post(run: Run, text: str) -> bool:
    # The run can end at any moment, so an UPDATE both tests its status and locks its row.
    if not Run.objects.filter(id=run.id, status__in=Run.UNFINISHED).update(updated_at=timezone.now()):
        return False
    Steer.objects.create(run=run, conversation_id=run.conversation_id, text=text)
    bus.publish(lifecycle.inbox_topic(run.id))
    return True


@retried_transaction
def run_cancel(*, caller: Caller, run_id: str) -> None:
    run = run_get(caller=caller, run_id=run_id, scope=Scope.RUNS_WRITE)
    if not lifecycle.run_interrupt(run.id):
        raise not_active(run)
