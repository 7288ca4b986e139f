"""Approvals, grants and the audit log."""

from collections.abc import Iterable
from typing import Any

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils.html import format_html

from harness_site.auth.caller import Scope
from harness_site.db import query
from harness_site.text import printable, shorten
from harness_site.ui import markup
from harness_site.ui.base import RecordAdmin, verb
from harness_site.ui.callers import caller_of
from harness_site.ui.columns import moment_column, pill_column
from harness_site.ui.fields import posted
from runs.admin.patches import arguments_html
from runs.models import Approval, AuditEntry, Grant, Run
from runs.policy.approvals import approval_approve, approval_deny, approval_topic, approval_view
from runs.policy.grants import grant_revoke

SHOWN_CARDS = 10


def asker_link(asked_by: str, label: str = "") -> str:
    """A run or a job has a page; a connection has none."""
    if not (model := {"run": "runs_run", "job": "recipes_job"}.get(asked_by.partition("_")[0])):
        return label or asked_by
    link = reverse(f"admin:{model}_change", args=[asked_by])
    return format_html('<a class="link" href="{}">{}</a>', link, label or asked_by)


def approval_cards(request: HttpRequest, approvals: Iterable[Approval]) -> list[dict[str, Any]]:
    """The context of `approval_card.html` for each."""
    if not (request.user.has_perm("runs.view_approval") or request.user.has_perm("runs.change_approval")):
        return []
    approvals = list(approvals)
    askers = Run.objects.filter(id__in=[approval.asked_by for approval in approvals]).only("prompt")
    runs = {run.id: run for run in askers} if request.user.has_perm("runs.view_run") else {}
    cards = []
    for approval in approvals:
        arguments = approval_view(approval, caller=caller_of(request, approval.tenant)).arguments
        cards.append(
            {
                "row": approval,
                "tool": approval.tool.removeprefix("harness."),
                "arguments": None if arguments is None else arguments_html(approval.tool, arguments),
                "run": runs.get(approval.asked_by),
                "asker": asker_link(approval.asked_by),
                "lasts_for": _session_kind(approval),
            }
        )
    return cards


def _session_kind(approval: Approval) -> str:
    if approval.runs.exists():
        return "run"
    return "job" if approval.asked_by.startswith("job_") else "session"


def _tools_asked_for() -> list[str]:
    """Hops through the index from one name to the next, where DISTINCT would read every approval."""
    first = f"SELECT MIN(tool) FROM {Approval._meta.db_table}"
    hops = f"{first} UNION ALL SELECT ({first} WHERE tool > name) FROM names WHERE name IS NOT NULL"
    return [name for (name,) in query(f"WITH RECURSIVE names(name) AS ({hops}) SELECT name FROM names") if name]


@admin.register(Approval)
class ApprovalAdmin(RecordAdmin):
    list_display = ("call", "state", "key", "decided_by", "asked")
    state = pill_column("status")
    asked = moment_column("created_at", "asked")
    list_defer = ("arguments",)
    list_filter = ("status",)
    search_fields = ("tool",)
    search_help_text = "A tool, or an id"
    home_topics = (approval_topic("*"),)

    def get_search_results(self, request: HttpRequest, approvals: Any, term: str) -> Any:
        if not (term := term.strip()):
            return approvals, False
        if tools := [tool for tool in _tools_asked_for() if term.lower() in tool.lower()]:
            return approvals.filter(tool__in=tools), False
        return approvals.filter(Q(id=term) | Q(asked_by=term)), False

    def call(self, approval: Approval) -> str:
        return markup.two_lines(approval.tool.removeprefix("harness."), shorten(approval.reason, 200))

    def home(self, request: HttpRequest) -> dict[str, Any]:
        # Oldest first, so that a new one never slides under a finger.
        pending = list(Approval.objects.filter(status=Approval.Status.PENDING).order_by("id")[: SHOWN_CARDS + 1])
        return {"approvals": approval_cards(request, pending[:SHOWN_CARDS]), "more_approvals": pending[SHOWN_CARDS:]}

    def show(self, request: HttpRequest, approval: Approval) -> HttpResponse:
        topics = [approval_topic(approval.id)] if approval.status == Approval.Status.PENDING else []
        [card] = approval_cards(request, [approval])
        return self.page(request, approval, "runs/approval.html", topics, approval=card)

    @verb("change", "Approved.")
    def approve(self, request: HttpRequest, approval: Approval) -> None:
        remember = request.POST.get("remember")
        approval_approve(
            caller=caller_of(request, approval.tenant),
            approval_id=approval.id,
            remember=remember if remember in Approval.Remember.values else Approval.Remember.ONCE,
            by=request.user.get_username(),
        )

    @verb("change", "Denied.")
    def deny(self, request: HttpRequest, approval: Approval) -> None:
        caller, reason = caller_of(request, approval.tenant), posted(request, "reason")
        approval_deny(caller=caller, approval_id=approval.id, reason=reason, by=request.user.get_username())


@admin.register(Grant)
class GrantAdmin(RecordAdmin):
    about = "Calls that go on without asking. Answering an approval with “Always” or “For this run” makes one."
    list_display = ("tool", "key", "lasts", "given_by", "given")
    given = moment_column("created_at", "given")
    search_fields = ("tool", "key__exact")
    search_help_text = "A tool, or a key"

    def lasts(self, grant: Grant) -> str:
        return asker_link(grant.only_for) or "always"

    def has_revoke_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("runs.delete_grant")

    def show(self, request: HttpRequest, grant: Grant) -> HttpResponse:
        return self.page(request, grant, "runs/grant.html", lasts=self.lasts(grant))

    @verb("revoke", "Revoked.")
    def revoke(self, request: HttpRequest, grant: Grant) -> str:
        caller = caller_of(request, grant.tenant).replace(scopes=frozenset({Scope.APPROVE}))
        grant_revoke(caller=caller, grant_id=grant.id)
        self.message_user(request, f"{grant.tool} will ask again.", "success")
        return reverse("admin:runs_grant_changelist")


@admin.register(AuditEntry)
class AuditAdmin(RecordAdmin):
    about = "What was decided about each call that could change something."
    list_display = ("call", "outcome", "key", "asker", "when")
    outcome = pill_column("decision")
    when = moment_column("created_at", "when")
    list_filter = ("decision",)
    search_fields = ("tool",)
    search_help_text = "A tool, or a run's id"

    def get_search_results(self, request: HttpRequest, entries: Any, term: str) -> Any:
        own = entries.filter(asked_by=term.strip())
        if term.strip().startswith(("run_", "job_", "conn_")) and own.exists():
            return own, False
        return super().get_search_results(request, entries, term)

    def call(self, entry: AuditEntry) -> str:
        return markup.two_lines(entry.tool.removeprefix("harness."), printable(shorten(entry.detail, 200)))

    @admin.display(description="asked by")
    def asker(self, entry: AuditEntry) -> str:
        return asker_link(entry.asked_by)

    def show(self, request: HttpRequest, entry: AuditEntry) -> HttpResponse:
        return self.page(request, entry, "runs/audit_entry.html", asker=self.asker(entry))
