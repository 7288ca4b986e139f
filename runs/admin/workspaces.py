"""Workspaces."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest

from harness_site.db import transaction
from harness_site.ui import markup
from harness_site.ui.base import HarnessAdmin, OwnerOnly
from harness_site.ui.callers import caller_of
from harness_site.ui.fields import TextField, line_field
from runs.models import Workspace
from runs.workspace.workspaces import workspace_add, workspace_remove

EXTRAS = ("read_paths", "write_paths", "variables")


@admin.register(Workspace)
class WorkspaceAdmin(OwnerOnly, HarnessAdmin):
    about = "Runs may work in and under these folders without asking, as in the daemon's own workspace."
    list_display = ("folder", "tenant", "shared")
    search_fields = ("name", "path")
    error_fields = {"invalid_workspace": "path", "conflict": "name"}

    def folder(self, workspace: Workspace) -> str:
        return markup.two_lines(workspace.name, workspace.path)

    def get_fieldsets(self, request: HttpRequest, workspace: Any = None) -> Any:
        # A variable's value may be a secret.
        extras = EXTRAS if self.has_change_permission(request) else EXTRAS[:2]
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
        workspace = workspace_add(caller=caller, path=typed.path, name=typed.name, shared=typed.shared)
        # In the service's transaction, so its wake-up covers these too.
        Workspace.objects.filter(id=workspace.id).update(**{name: getattr(typed, name) for name in EXTRAS})
        return workspace

    def delete_model(self, request: HttpRequest, workspace: Workspace) -> None:
        workspace_remove(caller=caller_of(request), name=workspace.path)
