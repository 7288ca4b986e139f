"""Schedules."""

from typing import Any

from django import forms
from django.contrib import admin
from django.http import HttpRequest
from unfold import widgets

from harness_site.auth.rights import maker_name
from harness_site.db import on_loop
from harness_site.schemas import parser_for
from harness_site.ui import markup
from harness_site.ui.base import HarnessAdmin
from harness_site.ui.callers import caller_of, delegate_of
from harness_site.ui.columns import moment_column
from harness_site.ui.fields import JsonField, TextField, line_field
from recipes.schedules import ScheduleRequest, schedule_create, schedule_delete, schedule_update
from runs.admin.links import asker_urls, link
from runs.models import Schedule

WHEN = ("name", "cron", "timezone")


class ScheduleForm(forms.ModelForm):  # type: ignore[type-arg]
    name = line_field(max_length=200)
    cron = line_field(required=True, example="0 9 * * MON-FRI", help_text="Minute, hour, day, month and weekday.")
    active = forms.BooleanField(required=False, widget=widgets.UnfoldBooleanSwitchWidget)
    prompt = TextField(rows=4, required=False)
    folder = line_field(label="Workspace", help_text="A name or a path. Default: the daemon's.")
    parameters = JsonField(rows=3, required=False, empty={}, example='{"branch": "main"}')

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["active"] = self.instance.next_at is not None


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
        **dict.fromkeys(("invalid_workspace", "unknown_workspace"), "folder"),
        **dict.fromkeys(("recipe_not_found", "invalid_recipe"), "recipe"),
        **dict.fromkeys(("unknown_variable", "bad_variable", "invalid_arguments"), "parameters"),
    }

    def get_fieldsets(self, request: HttpRequest, schedule: Any = None) -> Any:
        if not schedule:
            run, recipe = {"fields": ("prompt",)}, {"fields": ("recipe", "parameters")}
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
        run = schedule.request
        return f"In {markup.folder_name(run.workspace)}:\n{run.prompt}" if run else f"The recipe {schedule.recipe}"

    def made_by(self, schedule: Schedule) -> str:
        return maker_name(schedule.caller)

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
        terms = {name: typed[name] for name in (*WHEN, "prompt", "recipe")}
        terms |= {"workspace": typed["folder"], "params": typed["parameters"]}
        return on_loop(schedule_create(caller=delegate_of(request), request=parser_for(ScheduleRequest)(terms)))

    def delete_model(self, request: HttpRequest, schedule: Schedule) -> None:
        schedule_delete(caller=caller_of(request, schedule.tenant), schedule_id=schedule.id)
