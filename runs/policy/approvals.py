"""Ask a person whether one call may proceed, and store their answer."""

import logging
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from django.db.models import Q, QuerySet
from django.utils import timezone

from harness_site import home
from harness_site.auth.caller import Caller, Scope, owner
from harness_site.config import config
from harness_site.db import bus, db, lock_rows, retried_transaction
from harness_site.db.paging import newest_first
from harness_site.errors import Conflict, Forbidden, Invalid, NotFound
from harness_site.text import Json, json_text, new_id, printable
from runs.models import Approval, Grant, Run
from runs.notify.announcements import approval_announce
from runs.notify.events import status_topic
from runs.policy.grants import grant_give
from runs.policy.hosts import NETWORK, host_allow
from runs.shapes import ApprovalView
from runs.toolkit.forms import SERVER_QUESTION, form_content
from runs.toolkit.tool import HARNESS_APP, Call, Tier

logger = logging.getLogger(__name__)

Status = Approval.Status
Remember = Approval.Remember


@dataclass(frozen=True, kw_only=True)
class Need:
    """What a person must agree to."""

    tool: str
    app: str = HARNESS_APP
    tier: Tier
    arguments: Any
    reason: str
    grant: str = ""
    fingerprint: str = ""
    is_remembered: bool = False
    fix: str = ""
    """The command that would allow it beforehand."""


class ConsentDenied(Forbidden):
    code = "consent_denied"

    def __init__(self, message: str, note: str = "") -> None:
        super().__init__(message)
        self.note = note
        """For the audit log: who denied it, and why."""


class PersonDenied(ConsentDenied):
    """A person answered no. Other denials mean that nobody answered."""


class ConsentNeeded(Exception):
    """Raised instead of asking when `Call.consent` is "raise". Nothing has been stored or done."""


def approval_topic(approval_id: str) -> str:
    return f"approval:{approval_id}"


async def approval_obtain(call: Call, need: Need) -> Approval:
    """Return once a person has approved, or raise `ConsentDenied`. After a crash, the same approval is found again."""
    if call.consent == "deny" or call.caller.unattended:
        fix = f" To allow it beforehand, a person can run: {need.fix}" if need.fix else ""
        raise ConsentDenied(
            f"Not done: it needs a person's consent, and nobody was asked. {need.reason}{fix}", "nobody could be asked"
        )
    if call.consent == "raise":
        raise ConsentNeeded
    approval = await call.session.write(lambda: _open(call, need))
    with bus.listen(approval_topic(approval.id)) as listener:
        async with call.session.awaiting_approval(call, approval.id):
            await db(approval.refresh_from_db)
            if approval.status == Status.PENDING:
                logger.info("%s waits for approval of %s: %s", approval.asked_by, need.tool, approval.admin_url)
            while approval.status == Status.PENDING:
                await listener.wait_until(approval.expires_at)
                if timezone.now() >= approval.expires_at:
                    await approvals_expire()
                await db(approval.refresh_from_db)
            if approval.status == Status.DENIED:
                note = f"{approval.id} by {approval.decided_by}{': ' if approval.answer else ''}{approval.answer}"
                raise PersonDenied(f"The person denied this. {approval.answer or 'Do not try it again.'}", note)
            if approval.status != Status.APPROVED:
                raise ConsentDenied(
                    "Not done: the request for approval went unanswered.", f"{approval.id} {approval.status}"
                )
    return approval


def _open(call: Call, need: Need) -> Approval:
    lock_rows(Run, call.caller.lineage)
    approval, is_new = Approval.objects.get_or_create(
        asked_by=call.session.id,
        call_id=call.id,
        defaults={
            "id": new_id("appr"),
            "tenant": call.caller.tenant,
            "key": call.caller.key,
            "expires_at": timezone.now() + timedelta(seconds=config.ask_user_timeout_seconds),
            **{name: value for name, value in vars(need).items() if name != "fix"},
        },
    )
    if is_new:
        approval.runs.set(Run.objects.filter(id__in=call.caller.lineage).only("id"))
        # An answer for the whole run may have come since the gate looked for a grant.
        terms = {"key": approval.key, "tool": approval.grant, "fingerprint": approval.fingerprint}
        if grant := Grant.objects.filter(only_for__in=call.caller.lineage, **terms).first():
            _close(Approval.objects.filter(id=approval.id), Status.APPROVED, decided_by=grant.given_by)
        else:
            approval_announce(call.caller, approval)
    if (approval.tool, approval.arguments, approval.fingerprint) != (need.tool, need.arguments, need.fingerprint):
        # The call has changed across a restart, and the old answer does not cover it.
        approval.delete()
        return _open(call, need)
    _run_statuses_update(approval)
    bus.publish(approval_topic(approval.id))
    return approval


def approvals_pending(waiter_id: str) -> QuerySet[Approval]:
    """What a run, job or connection waits for, a run's subagents and jobs included."""
    pending = Approval.objects.filter(status=Status.PENDING)
    with_run = Approval.runs.through.objects.filter(run_id=waiter_id).values("approval_id")
    return pending.filter(Q(asked_by=waiter_id) | Q(id__in=with_run)).order_by("id")


def _run_statuses_update(approval: Approval) -> None:
    """Update the runs' statuses together with the approval, so that the person who answered never sees a stale one."""
    for run_id in approval.runs.values_list("id", flat=True):
        run = Run.objects.filter(id=run_id, cancel_requested=False)  # A cancelled run waits for nobody.
        if approvals_pending(run_id).exists():
            run.filter(status=Run.Status.RUNNING).update(status=Run.Status.WAITING_FOR_APPROVAL)
        else:
            run.filter(status=Run.Status.WAITING_FOR_APPROVAL).update(status=Run.Status.RUNNING)
        bus.publish(status_topic(run_id))


@retried_transaction
def _close(approvals: QuerySet[Approval], status: Status, **answer: str) -> int:
    closed = 0
    for approval in approvals.filter(status=Status.PENDING).defer("arguments"):
        lock_rows(Run, list(approval.runs.values_list("id", flat=True)))
        still_pending = Approval.objects.filter(id=approval.id, status=Status.PENDING)
        closed += still_pending.update(status=status, decided_at=timezone.now(), **answer)
        _run_statuses_update(approval)
        bus.publish(approval_topic(approval.id))
    return closed


async def approvals_expire() -> None:
    overdue = Approval.objects.filter(status=Status.PENDING, expires_at__lte=timezone.now())
    for approval_id in await db(lambda: list(overdue.values_list("id", flat=True))):
        await db(_close, overdue.filter(id=approval_id), Status.EXPIRED)


def approvals_withdraw(asked_by: str, **only: str) -> None:
    """Withdraw the pending approvals of a run, job or connection that has ended."""
    _close(Approval.objects.filter(asked_by=asked_by, **only), Status.WITHDRAWN)


def approval_get(*, caller: Caller, approval_id: str) -> Approval:
    """By its own id, or by that of a run or job with exactly one pending."""
    caller.require(Scope.RUNS_READ, Scope.APPROVE)
    if approval := Approval.objects.filter(id=approval_id, tenant=caller.tenant).first():
        return approval
    pending = list(approvals_pending(approval_id).filter(tenant=caller.tenant))
    if len(pending) > 1:
        raise Conflict(f"{approval_id} waits for several approvals. Name one: {', '.join(a.id for a in pending)}.")
    if not pending:
        raise NotFound(f"No approval is waiting for {approval_id!r}. Name an approval, or a run or job that waits.")
    return pending[0]


def approval_list(*, caller: Caller, status: str, limit: int, cursor: str = "") -> tuple[list[Approval], str | None]:
    caller.require(Scope.RUNS_READ, Scope.APPROVE)
    approvals = Approval.objects.filter(tenant=caller.tenant)
    return newest_first(approvals.filter(status=status) if status else approvals, limit=limit, cursor=cursor)


@retried_transaction
def approval_approve(
    *, caller: Caller, approval_id: str, remember: str = Remember.ONCE, by: str = "", answers: Json | None = None
) -> Approval:
    """`by` names the person, where the key does not. `answers` fill in the form of a server's question."""
    approval = _decide(caller, approval_id, Status.APPROVED, decided_by=by or caller.key)
    if approval.tool == SERVER_QUESTION:
        approval.answer = json_text(form_content(approval.arguments, answers or {}))
        approval.save(update_fields=["answer"])
    if remember != Remember.ONCE and not approval.grant:
        raise Invalid(f"This kind of call to {approval.tool} is asked each time. Approve it once.")
    terms = {"key": approval.key, "tool": approval.grant, "fingerprint": approval.fingerprint, "given_by": by}
    if remember == Remember.WORKSPACE and not (approval.tool == NETWORK and approval.arguments["workspace"]):
        raise Invalid("Only a host that a workspace's command asks for can be remembered for that workspace.")
    if approval.tool == NETWORK and remember in (Remember.WORKSPACE, Remember.ALWAYS):
        workspace = approval.arguments["workspace"] if remember == Remember.WORKSPACE else ""
        host_allow(caller=caller, host=approval.arguments["host"], workspace=workspace, by=by)
        return approval
    if remember != Remember.ONCE:
        # For "always" too: a run's own approval policy overrides the key's grants, but not a grant for the run.
        grant_give(caller=caller, only_for=_outermost_requester(approval), **terms)
    if remember == Remember.ALWAYS or (remember == Remember.ONCE and approval.is_remembered):
        grant_give(caller=caller, only_for="", **terms)
    if remember != Remember.ONCE:
        # The run's subagents and attempts may already wait with the same question.
        same = {name: getattr(approval, name) for name in ("key", "grant", "fingerprint")}
        _close(
            approvals_pending(_outermost_requester(approval)).filter(**same),
            Status.APPROVED,
            decided_by=by or caller.key,
        )
    return approval


def _outermost_requester(approval: Approval) -> str:
    """Skips ended runs, such as the one that made a schedule: a grant for one of those would never be deleted."""
    active = approval.runs.filter(status__in=Run.UNFINISHED)
    return active.order_by("id").values_list("id", flat=True).first() or approval.asked_by


@retried_transaction
def approval_deny(*, caller: Caller, approval_id: str, reason: str = "", by: str = "") -> Approval:
    return _decide(caller, approval_id, Status.DENIED, decided_by=by or caller.key, answer=reason)


def _decide(caller: Caller, approval_id: str, status: Status, **answer: str) -> Approval:
    if not caller.can(Scope.APPROVE):
        raise Forbidden(
            f"The key {caller.key!r} lacks the approve scope. A person can answer in the admin, "
            f"or with: {home.command('deny' if status == Status.DENIED else 'approve', approval_id)}",
            code="insufficient_scope",
        )
    approval = approval_get(caller=caller, approval_id=approval_id)
    is_decided = _close(Approval.objects.filter(id=approval.id, expires_at__gt=timezone.now()), status, **answer)
    approval = approval_get(caller=caller, approval_id=approval.id)
    if not is_decided:
        state = Status.EXPIRED if approval.status == Status.PENDING else approval.status
        raise Conflict(f"Approval {approval.id} is already {state}.", code="approval_not_pending")
    return approval


def approval_view(approval: Approval, *, caller: Caller) -> ApprovalView:
    # A job's arguments may hold a vault value, which only those who can decide may see.
    is_visible = approval.asked_by.startswith("run_") or (
        approval.tool == SERVER_QUESTION and approval.key == caller.key
    )
    return ApprovalView(
        id=approval.id,
        status=approval.status,
        tool=approval.tool,
        tier=approval.tier,
        arguments=approval.arguments if is_visible or caller.can(Scope.APPROVE) else None,
        reason=approval.reason,
        key=approval.key,
        asked_by=approval.asked_by,
        created_at=approval.created_at,
        expires_at=approval.expires_at,
        admin_url=approval.admin_url,
        command=home.command("approve", approval.id),
        can_answer=caller.can(Scope.APPROVE),
    )


def approval_describe(approval: Approval) -> str:
    """The full request, for a terminal. Characters that could hide a part of it are escaped."""
    lines = [f"{approval.id}: {approval.tool}, for {approval.asked_by} (key {approval.key})", f"  {approval.reason}"]
    # They are stored as they were sent, which may be null or JSON text.
    arguments = approval.arguments if isinstance(approval.arguments, dict) else {"arguments": approval.arguments}
    for name, value in arguments.items():
        is_plain = isinstance(value, str) and value.isprintable() and value == value.strip() != ""
        lines.append(f"    {name}: {value if is_plain else json_text(value)}")
    return "\n".join(printable(line).replace("\n", "\\n") for line in lines)


def owner_of(approval_id: str) -> Caller:
    """The machine's owner, as a member of the tenant whose approval, run or job this is."""
    approval = Approval.objects.filter(id=approval_id).first() or approvals_pending(approval_id).first()
    return owner(approval.tenant) if approval else owner()
