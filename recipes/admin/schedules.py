"""Schedules."""

from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest

from harness_site.auth.rights import creator_name
from harness_site.db import on_loop
from harness_site.errors import Invalid
from harness_site.schemas import parser_for
from harness_site.ui import markup
from harness_site.ui.base import HarnessAdmin
from harness_site.ui.callers import caller_of, delegate_of
from harness_site.ui.columns import moment_column
from harness_site.ui.fields import JsonField, TextField, line_field, switch_field
from recipes.schedules import ScheduleRequest, schedule_create, schedule_delete, schedule_update
from runs.admin.links import asker_urls, link
from runs.admin.start import CHECK_HELP, WORKTREE_HELP, repository_check
from runs.admin.workspaces import FOLDER_ERRORS, FolderField, folder_register
from runs.models import Schedule

WHEN = ("name", "cron", "timezone")


class ScheduleForm(forms.ModelForm):  # type: ignore[type-arg]
    name = line_field(max_length=200)
    cron = line_field(required=True, example="0 9 * * MON-FRI", help_text="Minute, hour, day, month and weekday.")
    timezone = line_field(required=True, label="Time zone", example="Europe/Paris", max_length=64)
    active = switch_field()
    folder = FolderField()
    prompt = TextField(rows=4, required=False)
    check = line_field(help_text=CHECK_HELP)
    in_a_worktree = switch_field(help_text=WORKTREE_HELP)
    parameters = JsonField(rows=3, required=False, empty={}, example='{"branch": "main"}')

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["active"] = self.instance.next_at is not None
        if not (self.instance.id or self.is_bound):
            self.fields["timezone"].widget.attrs["data-local-zone"] = True


@admin.register(Schedule)
class ScheduleAdmin(HarnessAdmin):
    about = "Each starts a run or a recipe at set times, with the rights of whoever made it."
    form = ScheduleForm
    list_display = ("schedule", "state", "next_time", "last_time")
    next_time = moment_column("next_at", "next time")
    list_defer = ("params",)
    search_fields = ("name",)
    ordering = ("-id",)
    error_fields = {
        **FOLDER_ERRORS,
        **dict.fromkeys(("recipe_not_found", "invalid_recipe"), "recipe"),
        **dict.fromkeys(("unknown_variable", "bad_variable", "invalid_arguments"), "parameters"),
    }

    def get_fieldsets(self, request: HttpRequest, schedule: Any = None) -> Any:
        if not schedule:
            run, recipe = {"fields": ("prompt", "check", "in_a_worktree")}, {"fields": ("recipe", "parameters")}
            return ((None, {"fields": (*WHEN, "folder")}), ("Start a run", run), ("Or a recipe", recipe))
        switch = "active" if self.has_change_permission(request) else "state"
        return ((None, {"fields": (*WHEN, switch, *self.get_readonly_fields(request, schedule))}),)

    def get_readonly_fields(self, request: HttpRequest, schedule: Any = None) -> tuple[str, ...]:
        return ("starts", "made_by", "next_time", "last_time", *(["note"] if schedule and schedule.note else []))

    def schedule(self, schedule: Schedule) -> str:
        return markup.two_lines(schedule.name, schedule.note or f"{schedule.cron} ({schedule.timezone})")

    @admin.display(description="status")
    def state(self, schedule: Schedule) -> str:
        return markup.pill("on" if schedule.next_at else "paused")

    def starts(self, schedule: Schedule) -> str:
        if not (run := schedule.request):
            return f"The recipe {schedule.recipe}"
        place = f"In {'a worktree of ' * bool(run.workspace_type)}{markup.folder_name(run.workspace)}"
        return f"{place}{f', checked by {run.check}' * bool(run.check)}:\n{run.prompt}"

    def made_by(self, schedule: Schedule) -> str:
        return creator_name(schedule.caller)

    def last_time(self, schedule: Any) -> str:
        return link(schedule.last_url, markup.moment(schedule.last_at))

    def list_prepare(self, request: HttpRequest, schedules: Any) -> None:
        urls = asker_urls(request, [schedule.last_id for schedule in schedules])
        for schedule in schedules:
            schedule.last_url = urls.get(schedule.last_id)

    def get_object(self, request: HttpRequest, object_id: str, from_field: Any = None) -> Any:
        if schedule := super().get_object(request, object_id, from_field):
            self.list_prepare(request, [schedule])
        return schedule

    def edited(self, schedule: Schedule) -> Any:
        return [schedule.name, schedule.cron, schedule.timezone, schedule.next_at is None]

    def store(self, request: HttpRequest, form: ScheduleForm) -> Schedule:
        typed, schedule = form.cleaned_data, form.instance
        if schedule.id:
            changed = {name: typed[name] for name in form.changed_data}
            return schedule_update(
                caller=caller_of(request, schedule.tenant),
                schedule_id=schedule.id,
                enabled=changed.get("active"),
                cron=changed.get("cron", ""),
                zone=changed.get("timezone", ""),
                name=typed["name"],
            )
        if bool(typed["prompt"]) == bool(typed["recipe"]):
            raise Invalid("Write a prompt or name a recipe, but not both.", field="prompt")
        caller, terms = delegate_of(request), {name: typed[name] for name in (*WHEN, "recipe")}
        terms |= {"workspace": typed["folder"], "params": typed["parameters"]}
        if typed["prompt"]:
            terms["run"] = {"prompt": typed["prompt"], "check": typed["check"] or None}
            if typed["in_a_worktree"]:
                repository_check(caller, typed["folder"])
                terms["run"]["workspace_type"] = "worktree"
        created = on_loop(schedule_create(caller=caller, request=parser_for(ScheduleRequest)(terms)))
        folder_register(request, caller, typed["folder"])
        return created

    def delete_model(self, request: HttpRequest, schedule: Schedule) -> None:
        schedule_delete(caller=caller_of(request, schedule.tenant), schedule_id=schedule.id)
