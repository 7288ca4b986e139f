"""The form that starts a run."""

import os
from typing import Any, get_args

from django import forms
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest
from unfold import widgets

from conversations.models import Conversation
from harness_site.auth.caller import Caller, Permissions
from harness_site.config import config
from harness_site.db import transaction
from harness_site.errors import Invalid, NotFound
from harness_site.schemas import parser_for
from harness_site.text import clean
from harness_site.ui.callers import caller_of
from harness_site.ui.fields import Suggesting, TextField, line_field, switch_field
from runs.admin.workspaces import FolderField, folder_register
from runs.models import Run
from runs.services.runs import run_start
from runs.services.settings import conversation_settings
from runs.shapes import Effort, RunRequest
from runs.workspace.workspaces import workspace_resolve

MORE = ("cost_limit", "step_limit", "skip_check", "sandbox", "network", "reasoning_effort", "system_prompt")
FIELDSETS: Any = (
    (None, {"fields": ("prompt", "folder", "check", "model_name", "approval")}),
    ("Work on a branch", {"fields": ("in_a_worktree", "include_uncommitted", "attempt_count", "deliver")}),
    ("Limits and more", {"classes": ("collapse",), "fields": MORE}),
)
CHECK_HELP = "A command that must pass, such as make test. Default: the one in .harness.toml."
WORKTREE_HELP = "It works in a clone, and the result is a git branch."
REQUEST_NAMES = {
    "folder": "workspace",
    "model_name": "model",
    "cost_limit": "max_cost_usd",
    "step_limit": "max_steps",
    "attempt_count": "attempts",
}
EFFORTS = get_args(Effort)


def _choice(choices: dict[str, str], **options: Any) -> forms.ChoiceField:
    return forms.ChoiceField(choices=choices, required=False, widget=widgets.UnfoldAdminSelectWidget, **options)


class RunForm(forms.ModelForm):  # type: ignore[type-arg]
    prompt = TextField(rows=6, help_text="The whole task. The agent sees this and the workspace, and nothing else.")
    folder = FolderField()
    check = line_field(help_text=CHECK_HELP)
    skip_check = switch_field(label="Skip the project's check", help_text="Ignore the one in .harness.toml.")
    in_a_worktree = switch_field(help_text=f"{WORKTREE_HELP} Each choice below turns this on.")
    include_uncommitted = switch_field(help_text="The clone starts with your uncommitted changes.")
    attempt_count = forms.IntegerField(
        label="Attempts",
        required=False,
        min_value=1,
        max_value=5,
        help_text="Tries side by side, under one budget. The check chooses among them.",
        widget=widgets.UnfoldAdminIntegerFieldWidget({"placeholder": 1}),
    )
    deliver = _choice(
        {"": "Leave the branch for me to review", "push": "Push it", "pull_request": "Open a pull request"},
        label="Delivery",
        help_text="Once the check has passed, and you have approved the push.",
    )
    model_name = forms.CharField(label="Model", required=False, max_length=128, widget=Suggesting)
    approval = _choice(
        {"none": "Only to leave the sandbox", "destructive": "Before each change", "all": "Before every call"},
        label="Ask me",
    )
    cost_limit = forms.FloatField(
        required=False,
        min_value=0.0001,
        help_text="In US dollars.",
        widget=widgets.UnfoldAdminDecimalFieldWidget({"placeholder": f"{config.max_cost_per_run_usd:g}"}),
    )
    step_limit = forms.IntegerField(
        required=False, min_value=1, widget=widgets.UnfoldAdminIntegerFieldWidget({"placeholder": config.max_steps})
    )
    sandbox = _choice(
        {"workspace": "On", "local": "Off for commands", "unrestricted": "Off for commands and file tools"},
        help_text="Only a superuser can turn it off.",
    )
    network = _choice({"ask": "Ask", "allow": "Allow", "deny": "Deny"}, initial=config.network)
    reasoning_effort = _choice({"": "The model's default"} | {effort: effort for effort in EFFORTS})
    system_prompt = TextField(rows=3, required=False)

    def request(self) -> RunRequest:
        given = {name: value for name, value in self.cleaned_data.items() if value}
        permissions = {name: given.pop(name) for name in ("sandbox", "approval", "network") if name in given}
        kind = "worktree" if given.pop("in_a_worktree", False) else None
        if given.pop("skip_check", False):
            given.setdefault("check", "")
        terms = {REQUEST_NAMES.get(name, name): value for name, value in given.items()}
        return parser_for(RunRequest)({**terms, "permissions": permissions, "workspace_type": kind})


def conversation_continued(request: HttpRequest) -> Conversation | None:
    """The form makes a new conversation, unless a conversation's own page has linked to it."""
    if "conversation_id" not in request.GET:
        return None
    if not request.user.has_perm("conversations.view_conversation"):
        raise PermissionDenied
    return Conversation.objects.filter(id=clean(request.GET["conversation_id"])).first()


def form_initial(conversation: Conversation | None) -> dict[str, Any]:
    """The form's initial values for a conversation's next run. The sandbox is on again unless the user turns it off."""
    kept = conversation and conversation_settings(tenant=conversation.tenant, conversation_id=conversation.id)
    if not kept:
        return {}
    permissions = kept.permissions or Permissions()
    return {
        **{field: getattr(kept, name) for field, name in REQUEST_NAMES.items()},
        **{name: getattr(kept, name) for name in ("check", "reasoning_effort", "system_prompt")},
        "skip_check": kept.check == "",
        "in_a_worktree": bool(kept.workspace_type),
        "approval": permissions.approval,
        "network": permissions.network,
    }


def repository_check(caller: Caller, wanted: str) -> None:
    folder, _ = workspace_resolve(caller=caller, wanted=wanted)
    if not any(os.path.lexists(each / ".git") for each in (folder, *folder.parents)):
        raise Invalid(f"A worktree needs a git repository, and {folder} is not in one.", field="folder")


def form_start(request: HttpRequest, form: RunForm) -> Run:
    wanted, caller = form.request(), caller_of(request)
    if conversation := conversation_continued(request):
        wanted.conversation_id, caller = conversation.id, caller_of(request, conversation.tenant)
    elif "conversation_id" in request.GET:
        raise NotFound("The conversation that this run would continue has been deleted.")
    folder = wanted.workspace or form.initial.get("folder", "")
    if wanted.workspace_type or wanted.deliver or wanted.include_uncommitted or wanted.attempts > 1:
        repository_check(caller, folder)
    with transaction():
        folder_register(request, caller, folder)
        return run_start(caller=caller, request=wanted)
