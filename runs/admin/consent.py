"""Approvals, grants and the audit log."""

import re
from collections.abc import Iterable
from typing import Any, NamedTuple

from django.contrib import admin
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.urls import reverse

from harness_site.auth.caller import HOME_KEY, Scope
from harness_site.db import query
from harness_site.text import clean, first_argument, gist, json_text, printable, shorten
from harness_site.ui import markup
from harness_site.ui.base import RecordAdmin, verb
from harness_site.ui.callers import caller_of
from harness_site.ui.columns import moment_column, pill_column
from harness_site.ui.fields import posted
from runs.admin.links import asker_link, asker_urls, link
from runs.admin.patches import arguments_html
from runs.models import Approval, AuditEntry, Grant, Run
from runs.policy.approvals import approval_approve, approval_deny, approval_topic, approval_view
from runs.policy.grants import grant_revoke
from runs.policy.hosts import NETWORK
from runs.toolkit.forms import SERVER_QUESTION, form_fields
from runs.workspace.workspaces import NEW_FOLDER

PUSH = "harness.push"
SHOWN_CARDS = 10


class OwnRequest(NamedTuple):
    """The card for something that Harness asks for itself. Its reason already names most of its arguments."""

    title: str
    labels: dict[str, str] = {}
    """For the other arguments."""
    remembered: str = ""
    """What “Always” allows."""


OWN_REQUESTS = {
    NEW_FOLDER: OwnRequest("Work in this folder?"),
    NETWORK: OwnRequest("Allow this connection?", {"for": "For", "workspace": "Workspace"}),
    f"{NETWORK}.open": OwnRequest("Open the network?", {"workspace": "Workspace"}),
    PUSH: OwnRequest(
        "Push this work?",
        {"repository": "From", "commit": "Commit"},
        "“Always” lets later runs push their branches from this repository to this remote.",
    ),
    SERVER_QUESTION: OwnRequest("An MCP server's question"),
}


def without_vault_value(tool: str, arguments: Any, mask: str = "[vault value]") -> tuple[Any, Any]:
    """A call's arguments with what it would write to a vault masked, and that value. A relayed call counts too."""
    if isinstance(arguments, dict) and tool.endswith("vault.write") and "value" in arguments:
        return arguments | {"value": mask}, arguments["value"]
    if isinstance(arguments, dict) and tool.endswith("mcp.call") and "args" in arguments:
        inner, value = without_vault_value(str(arguments.get("tool")), arguments["args"], mask)
        return arguments | {"args": inner}, value
    return arguments, None


def _arguments(request: HttpRequest, approval: Approval) -> Any:
    """None if this user may not see them."""
    arguments = approval_view(approval, caller=caller_of(request, approval.tenant)).arguments
    return without_vault_value(approval.tool, arguments)[0]


def _prompts(request: HttpRequest, approvals: Iterable[Approval]) -> dict[str, Run]:
    askers = Run.objects.filter(id__in=[approval.asked_by for approval in approvals])
    askers = askers.select_related("parent").only("prompt", "parent__attempts")
    return {run.id: run for run in askers} if request.user.has_perm("runs.view_run") else {}


def _askers_link(request: HttpRequest, rows: Any, field: str) -> None:
    urls = asker_urls(request, [getattr(row, field) for row in rows])
    for row in rows:
        row.asker = link(urls.get(getattr(row, field)), getattr(row, field))


def approval_cards(request: HttpRequest, approvals: Iterable[Approval]) -> list[dict[str, Any]]:
    """The context of `approval_card.html` for each. A user without the permission sees only their own approvals."""
    if not (request.user.has_perm("runs.view_approval") or request.user.has_perm("runs.change_approval")):
        approvals = [approval for approval in approvals if approval.key == caller_of(request).key]
    approvals = list(approvals)
    runs = _prompts(request, approvals)
    urls = asker_urls(request, [approval.asked_by for approval in approvals if approval.asked_by not in runs])
    cards = []
    for approval in approvals:
        arguments, own = _arguments(request, approval), OWN_REQUESTS.get(approval.tool)
        card = {
            "row": approval,
            "tool": approval.tool.removeprefix("harness."),
            "own": own,
            "run": runs.get(approval.asked_by),
            "asker": link(urls.get(approval.asked_by), approval.asked_by),
            "key": "" if approval.key == HOME_KEY else approval.key,
            "lasts_for": _session_kind(approval),
            "is_hidden": arguments is None,
        }
        if arguments and own:
            card["facts"] = {label: arguments[name] for name, label in own.labels.items() if name in arguments}
            card["fields"] = form_fields(arguments) if approval.tool == SERVER_QUESTION else []
        elif arguments is not None:
            card["arguments"] = arguments_html(approval.tool, arguments)
        cards.append(card)
    return cards


def _session_kind(approval: Approval) -> str:
    if approval.runs.exists():
        return "run"
    return "job" if approval.asked_by.startswith("job_") else "session"


def _tools_asked_for() -> list[str]:
    """The distinct tools, by one index lookup each. DISTINCT would read every approval."""
    first = f"SELECT MIN(tool) FROM {Approval._meta.db_table}"
    lookups = f"{first} UNION ALL SELECT ({first} WHERE tool > name) FROM names WHERE name IS NOT NULL"
    return [name for (name,) in query(f"WITH RECURSIVE names(name) AS ({lookups}) SELECT name FROM names") if name]


@admin.register(Approval)
class ApprovalAdmin(RecordAdmin):
    list_display = ("call", "state", "asker", "decided_by", "asked")
    state = pill_column("status")
    asked = moment_column("created_at", "asked")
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

    def list_prepare(self, request: HttpRequest, approvals: Any) -> None:
        runs = _prompts(request, approvals)
        for approval in approvals:
            arguments, run = _arguments(request, approval), runs.get(approval.asked_by)
            approval.gist = first_argument(json_text(arguments)) if arguments else shorten(approval.reason, 200)
            approval.asker = markup.two_lines(gist(run.prompt, 60) if run else approval.asked_by, approval.key)

    def call(self, approval: Any) -> str:
        return markup.two_lines(approval.tool.removeprefix("harness."), printable(approval.gist))

    @admin.display(description="asked by")
    def asker(self, approval: Any) -> Any:
        return approval.asker

    def home(self, request: HttpRequest) -> dict[str, Any]:
        # Oldest first, so that a new card never moves a card that the user is about to click.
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
            answers={
                field.name: clean(", ".join(request.POST.getlist(f"field-{field.name}")))
                for field in (form_fields(approval.arguments) if approval.tool == SERVER_QUESTION else ())
            },
        )

    @verb("change", "Denied.")
    def deny(self, request: HttpRequest, approval: Approval) -> None:
        caller, reason = caller_of(request, approval.tenant), posted(request, "reason")
        approval_deny(caller=caller, approval_id=approval.id, reason=reason, by=request.user.get_username())


@admin.register(Grant)
class GrantAdmin(RecordAdmin):
    about = "Calls that are allowed without asking. Answering an approval with “Always” or “For this run” makes one."
    list_display = ("tool", "key", "lasts", "given_by", "given")
    given = moment_column("created_at", "given")
    search_fields = ("tool", "key__exact")
    search_help_text = "A tool, or a key"

    def list_prepare(self, request: HttpRequest, grants: Any) -> None:
        _askers_link(request, grants, "only_for")

    def lasts(self, grant: Any) -> Any:
        return grant.asker or "always"

    def has_revoke_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("runs.delete_grant")

    def show(self, request: HttpRequest, grant: Grant) -> HttpResponse:
        return self.page(request, grant, "runs/grant.html", lasts=asker_link(request, grant.only_for) or "always")

    @verb("revoke", "Revoked.")
    def revoke(self, request: HttpRequest, grant: Grant) -> str:
        caller = caller_of(request, grant.tenant).replace(scopes=frozenset({Scope.APPROVE}))
        grant_revoke(caller=caller, grant_id=grant.id)
        self.message_user(request, f"{grant.tool} will ask again.", "success")
        return reverse("admin:runs_grant_changelist")


@admin.register(AuditEntry)
class AuditAdmin(RecordAdmin):
    about = "What was decided about each call that could change something, and changes to servers and hosts."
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
        """The entry's own page has the approval's id and all arguments."""
        note, brace, rest = re.sub(r"^appr_\w+ ", "", entry.detail).partition('{"')
        detail = " · ".join(filter(None, [shorten(note.strip(), 200), first_argument(brace + rest)]))
        return markup.two_lines(entry.tool.removeprefix("harness."), printable(detail))

    @admin.display(description="asked by")
    def asker(self, entry: Any) -> Any:
        return entry.asker

    def list_prepare(self, request: HttpRequest, entries: Any) -> None:
        _askers_link(request, entries, "asked_by")

    def show(self, request: HttpRequest, entry: AuditEntry) -> HttpResponse:
        return self.page(request, entry, "runs/audit_entry.html", asker=asker_link(request, entry.asked_by))
