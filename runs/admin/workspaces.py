"""Workspaces, and the hosts that their runs may reach."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.db.transaction import on_commit
from django.http import HttpRequest

from harness_site.auth.caller import Caller, Scope
from harness_site.db import lock_name, transaction
from harness_site.errors import Conflict
from harness_site.ui import markup
from harness_site.ui.base import HarnessAdmin, OwnerOnly
from harness_site.ui.callers import caller_of
from harness_site.ui.fields import Suggesting, TextField, line_field
from runs.models import AllowedHost, Workspace
from runs.policy.hosts import entry_parse, host_allow, host_revoke
from runs.workspace.workspaces import (
    workspace_add,
    workspace_check,
    workspace_default,
    workspace_remove,
    workspace_resolve,
)

EXTRAS = ("read_paths", "write_paths", "variables")

FOLDER_ERRORS = dict.fromkeys(("invalid_workspace", "unknown_workspace"), "folder")


class FolderField(forms.CharField):
    def __init__(self) -> None:
        super().__init__(label="Workspace", required=False, widget=Suggesting, help_text="A name, or a folder's path.")

    def get_bound_field(self, form: Any, field_name: str) -> forms.BoundField:
        self.widget.suggestions = Workspace.objects.values_list("name", flat=True)
        self.widget.attrs["placeholder"] = markup.folder_name(workspace_default())
        return super().get_bound_field(form, field_name)


def folder_register(request: HttpRequest, caller: Caller, folder: str) -> None:
    """A new folder that the owner has typed needs no approval, as in the terminal."""
    path, is_known = workspace_resolve(caller=caller, wanted=folder)
    if not is_known and caller.can(Scope.ADMIN):
        workspace_add(caller=caller, path=str(path))
        on_commit(lambda: messages.info(request, f"{markup.folder_name(path)} is now a workspace."))


def _hosts_of(workspace: Workspace) -> list[str]:
    own = AllowedHost.objects.filter(tenant=workspace.tenant, workspace=workspace.path)
    return list(own.values_list("host", flat=True)) if workspace.path else []


class WorkspaceForm(forms.ModelForm):  # type: ignore[type-arg]
    hosts = TextField(
        rows=3,
        required=False,
        attrs={"class": "source"},
        help_text="What its commands and fetch reach without asking, one per line: example.com, *.example.com or "
        "localhost:5432. The page Allowed hosts also has those for all workspaces.",
    )
    shown_hosts = forms.CharField(required=False, widget=forms.HiddenInput)
    """An approval may add a host while the page is open, and saving must not revoke that one."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["hosts"] = self.initial["shown_hosts"] = "\n".join(_hosts_of(self.instance))


@admin.register(Workspace)
class WorkspaceAdmin(OwnerOnly, HarnessAdmin):
    about = "Runs may work in and under these folders without asking, as in the daemon's own workspace."
    form = WorkspaceForm
    list_display = ("folder", "tenant", "shared")
    search_fields = ("name", "path")
    error_fields = {"invalid_workspace": "path", "conflict": "name", "invalid_host": "hosts", "invalid_url": "hosts"}

    def folder(self, workspace: Workspace) -> str:
        return markup.two_lines(workspace.name, workspace.path)

    def get_fieldsets(self, request: HttpRequest, workspace: Any = None) -> Any:
        # A variable's value may be a secret.
        extras = (*EXTRAS, "hosts", "shown_hosts") if self.has_change_permission(request) else EXTRAS[:2]
        return ((None, {"fields": ("path", "name", "tenant", "shared")}), ("Its sandbox", {"fields": extras}))

    def get_readonly_fields(self, request: HttpRequest, workspace: Any = None) -> tuple[str, ...]:
        return ("path",) if workspace else ()

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **options: Any) -> Any:
        if db_field.name in EXTRAS:
            return TextField(rows=3, required=False, help_text=db_field.help_text, attrs={"class": "source"})
        if db_field.name in ("path", "name"):
            hint = "On the machine where Harness runs." if db_field.name == "path" else "Default: the folder's name."
            return line_field(required=db_field.name == "path", help_text=hint)
        return super().formfield_for_dbfield(db_field, request, **options)

    @transaction()
    def store(self, request: HttpRequest, form: Any) -> Workspace:
        typed = form.instance
        caller = caller_of(request, typed.tenant)
        lock_name("workspaces")
        if not typed.pk and (known := Workspace.objects.filter(path=str(workspace_check(typed.path))).first()):
            raise Conflict(f"That folder is already the workspace {known.name!r}. Edit that one.", field="path")
        workspace = workspace_add(caller=caller, path=typed.path, name=typed.name, shared=typed.shared)
        # In the service's transaction, so the change that it publishes includes these.
        Workspace.objects.filter(id=workspace.id).update(**{name: getattr(typed, name) for name in EXTRAS})
        by, hosts = request.user.get_username(), set(map(entry_parse, form.cleaned_data["hosts"].split()))
        shown = set(form.cleaned_data["shown_hosts"].split())
        for host in sorted(hosts - shown):
            host_allow(caller=caller, host=host, workspace=workspace.path, by=by)
        for host in sorted((shown - hosts) & set(_hosts_of(workspace))):
            host_revoke(caller=caller, host=host, workspace=workspace.path, by=by)
        return workspace

    def delete_model(self, request: HttpRequest, workspace: Workspace) -> None:
        workspace_remove(caller=caller_of(request), name=workspace.path)


@admin.register(AllowedHost)
class AllowedHostAdmin(OwnerOnly, HarnessAdmin):
    about = "Commands and fetch reach these hosts without asking. Your package indexes need no entry."
    list_display = ("host", "where", "tenant", "given_by")
    fields = ("host", "workspace", "tenant")
    search_fields = ("host", "workspace")
    error_fields = {
        **dict.fromkeys(("invalid_host", "invalid_url"), "host"),
        **dict.fromkeys(("invalid_workspace", "unknown_workspace"), "workspace"),
    }

    @admin.display(description="workspace")
    def where(self, allowed: AllowedHost) -> str:
        return allowed.workspace or "all"

    def has_change_permission(self, request: Any, obj: Any = None) -> bool:
        return False

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **options: Any) -> Any:
        if db_field.name in ("host", "workspace"):
            return line_field(required=db_field.name == "host", help_text=db_field.help_text)
        return super().formfield_for_dbfield(db_field, request, **options)

    def store(self, request: HttpRequest, form: Any) -> AllowedHost:
        typed = form.instance
        caller = caller_of(request, typed.tenant)
        folder = str(workspace_resolve(caller=caller, wanted=typed.workspace)[0]) if typed.workspace else ""
        return host_allow(caller=caller, host=typed.host, workspace=folder, by=request.user.get_username())

    def delete_model(self, request: HttpRequest, allowed: AllowedHost) -> None:
        caller, by = caller_of(request, allowed.tenant), request.user.get_username()
        host_revoke(caller=caller, host=allowed.host, workspace=allowed.workspace, by=by)
