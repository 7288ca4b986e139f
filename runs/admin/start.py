"""The form that starts a run."""

import os
from typing import Any, get_args

import msgspec
from django import forms
from django.http import HttpRequest
from unfold import widgets

from conversations.models import Conversation
from harness_site.auth.caller import DEFAULT_TENANT, Permissions
from harness_site.config import config
from harness_site.errors import Invalid
from harness_site.schemas import parser_for
from harness_site.text import clean
from harness_site.ui.callers import caller_of
from harness_site.ui.fields import Suggesting, TextField, line_field
from runs.models import Run
from runs.services.runs import run_start
from runs.services.settings import conversation_settings
from runs.shapes import Effort, RunRequest
from runs.workspace.workspaces import workspace_resolve

FIELDSETS: Any = (
    (None, {"fields": ("prompt", "folder", "check", "model_name", "approval")}),
    ("Work on a branch", {"fields": ("in_a_clone", "include_uncommitted", "attempt_count", "deliver")}),
    (
        "Limits and more",
        {
            "classes": ("collapse",),
            "fields": (
                *("cost_limit", "step_limit", "skip_check", "sandbox", "network"),
                *("reasoning_effort", "system_prompt", "conversation_id"),
            ),
        },
    ),
)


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


def _switch(**options: Any) -> forms.BooleanField:
    return forms.BooleanField(required=False, widget=widgets.UnfoldBooleanSwitchWidget, **options)


class RunForm(forms.ModelForm):  # type: ignore[type-arg]
    prompt = TextField(rows=6, help_text="The whole task. The agent sees this and the workspace, and nothing else.")
    folder = forms.CharField(label="Workspace", required=False, widget=Suggesting, help_text="A name or a path.")
    check = line_field(help_text="A command that must pass, such as make test. Default: the one in .harness.toml.")
    skip_check = _switch(label="Skip the project's check", help_text="Ignore the one in .harness.toml.")
    in_a_clone = _switch(help_text="The result arrives as a git branch. Each choice below turns this on.")
    include_uncommitted = _switch(help_text="The clone starts with your uncommitted changes.")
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
    conversation_id = line_field(label="Conversation", help_text="The id of one to continue. It keeps its settings.")

    def request(self) -> RunRequest:
        given = {name: value for name, value in self.cleaned_data.items() if value}
        permissions = {name: given.pop(name) for name in ("sandbox", "approval", "network") if name in given}
        kind = "worktree" if given.pop("in_a_clone", False) else None
        if given.pop("skip_check", False):
            given.setdefault("check", "")
        terms = {REQUEST_NAMES.get(name, name): value for name, value in given.items()}
        return parser_for(RunRequest)({**terms, "permissions": permissions, "workspace_type": kind})

    def clean_conversation_id(self) -> str:
        id: str = self.cleaned_data["conversation_id"]
        if id and not Conversation.objects.filter(id=id).exists():
            raise forms.ValidationError("There is no such conversation. Check the id, or leave it empty to start one.")
        return id


def _tenant_of(conversation_id: str | None) -> str:
    return Conversation.objects.filter(id=conversation_id).values_list("tenant", flat=True).first() or DEFAULT_TENANT


def _settings_of(conversation_id: str | None) -> RunRequest | None:
    if not conversation_id:
        return None
    return conversation_settings(tenant=_tenant_of(conversation_id), conversation_id=conversation_id)


def form_initial(conversation_id: str) -> dict[str, Any]:
    """The form's initial values for a conversation's next run. The sandbox is on again unless the user turns it off."""
    if not (kept := _settings_of(clean(conversation_id))):
        return {}
    permissions = kept.permissions or Permissions()
    return {
        **{field: getattr(kept, name) for field, name in REQUEST_NAMES.items()},
        **{name: getattr(kept, name) for name in ("check", "reasoning_effort", "system_prompt")},
        "skip_check": kept.check == "",
        "in_a_clone": bool(kept.workspace_type),
        "approval": permissions.approval,
        "network": permissions.network,
    }


def form_start(request: HttpRequest, form: RunForm) -> Run:
    wanted = form.request()
    caller, kept = caller_of(request, _tenant_of(wanted.conversation_id)), _settings_of(wanted.conversation_id)
    if (
        kept
        and kept.permissions
        and wanted.permissions
        and wanted.conversation_id != request.GET.get("conversation_id")
    ):
        # The id was typed, so the form has not shown the conversation's safeguards.
        strict = wanted.permissions.within(kept.permissions)
        wanted.permissions = msgspec.structs.replace(strict, sandbox=wanted.permissions.sandbox)
    if wanted.workspace_type or wanted.deliver or wanted.include_uncommitted or wanted.attempts > 1:
        folder, _ = workspace_resolve(caller=caller, wanted=wanted.workspace or (kept.workspace if kept else ""))
        if not any(os.path.lexists(each / ".git") for each in (folder, *folder.parents)):
            raise Invalid(f"A clone needs a git repository, and {folder} is not in one.", field="folder")
    return run_start(caller=caller, request=wanted)
