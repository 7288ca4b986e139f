"""Recipes, and the jobs that carry them out."""

from typing import Any

import msgspec
from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from unfold import widgets

from harness_site.caller import Caller, Scope
from harness_site.db import on_loop
from harness_site.errors import Conflict, HarnessError
from harness_site.text import json_decode, json_text, shorten
from harness_site.ui import markup
from harness_site.ui.base import HarnessAdmin, RecordAdmin, caller_of, delegate_of, posted, subpage, verb
from harness_site.ui.fields import JsonField, TextField
from harness_site.ui.markup import url_of
from recipes import jobs, services
from recipes.checks import definition_problems, plan_bind
from recipes.execution import job_topic
from recipes.files import definition_parse
from recipes.models import Job, Recipe
from recipes.plans import Definition, Json, Plan, Step
from recipes.steps import masked
from recipes.wire import job_view
from runs.admin.consent import SHOWN_CARDS, approval_cards
from runs.admin.patches import arguments_html
from runs.admin.runs import LARGE_FIELDS
from runs.approvals import approval_topic, approvals_pending

EXAMPLE = '[\n  {"tool": "sql.query", "args": {"sql": "SELECT 1"}, "resultKey": "rows"},\n  …\n]'
SHOWN_CHARACTERS = 20_000


class RecipeForm(forms.ModelForm):  # type: ignore[type-arg]
    description = TextField(rows=2, required=False, max_length=2000)
    words = TextField(rows=2, required=False, label="Triggers", help_text="One a line. An intent with one chooses it.")
    params = JsonField(
        rows=3,
        required=False,
        empty={},
        label="Parameters",
        example='{"branch": "main", "ticket": null}',
        help_text="Each one's default, or null if it must be given.",
    )
    steps = JsonField(rows=14, empty=[], example=EXAMPLE, help_text="In args, $name is a parameter or a resultKey.")
    anyway = forms.BooleanField(
        required=False,
        label="Save anyway",
        help_text="Skip the check of its steps, as for an app that is not running now.",
        widget=widgets.UnfoldBooleanSwitchWidget,
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.initial["words"] = "\n".join(self.instance.triggers)

    def _part(self, name: str, value: Any) -> Any:
        """Parse one field alone, so that its error lands beside it."""
        try:
            definition_parse({"name": "", "steps": [], name: value})
        except HarnessError as error:
            raise forms.ValidationError(error.message) from None
        return value

    def clean_words(self) -> Any:
        return self._part("triggers", list(filter(None, map(str.strip, self.cleaned_data["words"].split("\n")))))

    def clean_params(self) -> Any:
        return self._part("params", self.cleaned_data["params"])

    def clean_steps(self) -> Any:
        return self._part("steps", self.cleaned_data["steps"])

    def definition(self) -> Definition:
        typed = {"name": self.instance.name, "triggers": self.cleaned_data["words"], **self.cleaned_data}
        return definition_parse({name: typed[name] for name in Definition.__struct_fields__})


@admin.register(Recipe)
class RecipeAdmin(HarnessAdmin):
    about = "Saved plans of tool calls. They run without a model."
    form = RecipeForm
    change_form_outer_before_template = "recipes/tabs.html"
    list_display = ("recipe", "state", "step_count", "tenant", "updated")
    list_filter = ("enabled",)
    list_view = "run"
    search_fields = ("name", "description")

    def get_fields(self, request: HttpRequest, recipe: Any = None) -> Any:
        if recipe and not self.has_change_permission(request):
            return ("name", "description", "triggers", "enabled", "tenant", "shared")
        owners = ("tenant", "shared") if caller_of(request).can(Scope.ADMIN) else ()
        return ("name", "description", "steps", "params", "words", "enabled", *owners, "anyway")

    def get_readonly_fields(self, request: HttpRequest, recipe: Any = None) -> tuple[str, ...]:
        return ("name", "tenant") if recipe else ()

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        return super().changelist_view(request, {"problems": services.recipe_problems(caller=caller_of(request))})

    def recipe(self, recipe: Recipe) -> str:
        return markup.two_lines(recipe.name, shorten(recipe.description, 200))

    @admin.display(description="status")
    def state(self, recipe: Recipe) -> str:
        return markup.pill("on" if recipe.enabled else "off")

    @admin.display(description="steps")
    def step_count(self, recipe: Recipe) -> int:
        return len(recipe.steps)

    def updated(self, recipe: Recipe) -> str:
        return markup.moment(recipe.updated_at)

    def store(self, request: HttpRequest, form: RecipeForm) -> Recipe:
        typed, definition = form.cleaned_data, form.definition()
        caller = caller_of(request, form.instance.tenant)
        if not form.instance.pk and Recipe.objects.filter(tenant=caller.tenant, name__iexact=definition.name).exists():
            raise Conflict("There is a recipe of that name. Choose another.", field="name")
        if not typed["anyway"] and (problems := on_loop(definition_problems(caller=caller, definition=definition))):
            raise forms.ValidationError(problems)
        return services.recipe_save(
            caller=caller, definition=definition, enabled=typed["enabled"], shared=typed.get("shared")
        )

    def delete_model(self, request: HttpRequest, recipe: Recipe) -> None:
        services.recipe_delete(caller=caller_of(request, recipe.tenant), name=recipe.name)

    def has_run_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("recipes.add_job")

    @subpage
    def run(self, request: HttpRequest, recipe: Recipe, **outcome: Any) -> HttpResponse:
        params = [
            (name, "" if default is None else default if isinstance(default, str) else json_text(default), default)
            for name, default in services.recipe_params(recipe.definition).items()
        ]
        past = Job.objects.filter(recipe=recipe.name, tenant=recipe.tenant).defer("plan", "progress").order_by("-id")
        context: Json = {
            "steps": _steps(recipe.definition.steps),
            "params": [(name, request.POST.get(f"param-{name}", text), default) for name, text, default in params],
            "jobs": past[:15] if request.user.has_perm("recipes.view_job") else [],
        }
        return self.page(request, recipe, "recipes/run.html", **context | outcome)

    @verb("run")
    def start(self, request: HttpRequest, recipe: Recipe) -> HttpResponse:
        """A dry run too. Either way, what is wrong is shown with the form as it was filled in."""
        caller = delegate_of(request, recipe.tenant)
        try:
            plan = _plan(request, caller, recipe.name)
            if "dry" not in request.POST:
                return redirect(url_of(on_loop(jobs.job_start(caller=caller, plan=plan))))
            _, tools = on_loop(jobs.execution_prepare(caller=caller, plan=plan))
        except HarnessError as error:
            return self.run(request, recipe, error=error.message)
        steps = [
            step | {"tool": tool.full_name, "tier": tool.tier}
            for step, tool in zip(_steps(plan_bind(plan)), tools, strict=True)
        ]
        return self.run(request, recipe, steps=steps, is_checked=True)


def _plan(request: HttpRequest, caller: Caller, name: str) -> Plan:
    definition = services.recipe_get(caller=caller, name=name).definition
    params = {
        # A value has its default's type.
        name: text if default is None or isinstance(default, str) else json_decode(text)
        for name, default in services.recipe_params(definition).items()
        if (text := posted(request, f"param-{name}")) or isinstance(default, str)
    }
    return services.recipe_plan(definition=definition, params=params, workspace=posted(request, "workspace"))


def _steps(steps: list[Step], secrets: tuple[str, ...] = ()) -> list[Json]:
    return [
        {"tool": step.tool, "key": step.result_key, "arguments": arguments_html(step.tool, masked(step.args, secrets))}
        for step in steps
    ]


@admin.register(Job)
class JobAdmin(RecordAdmin):
    about = "Recipes, and calls that had to wait, as they are carried out."
    list_display = ("job", "state", "key", "started")
    list_defer = ("plan", "progress", "caller")
    list_filter = ("status",)
    search_fields = ("id__exact", "recipe__exact")
    search_help_text = "A recipe's name, or an id"

    def job(self, job: Job) -> str:
        return markup.two_lines(job.title, job.id)

    @admin.display(description="status")
    def state(self, job: Job) -> str:
        return markup.pill(job.status)

    def started(self, job: Job) -> str:
        return markup.moment(job.created_at)

    def has_keep_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("recipes.add_recipe")

    def show(self, request: HttpRequest, job: Job) -> HttpResponse:
        caller, done = caller_of(request, job.tenant), job.progress.done
        view = job_view(job, caller=caller, hide_secrets=True)
        bound = job.plan.steps if job.plan.is_literal else plan_bind(job.plan)
        steps = _steps(bound, job.progress.secrets) if jobs.job_is_own(caller=caller, job=job) else []
        results = {step["key"]: number for number, step in enumerate(steps[:done])}
        for number, step in enumerate(steps):
            now = "running" if job.status == Job.Status.PENDING else job.status
            step["state"] = "completed" if number < done else now if number == done else ""
            if results.get(step["key"]) == number and step["key"] in view.results:
                step["result"] = shorten(markup.pretty(view.results[step["key"]]), SHOWN_CHARACTERS)
        if steps and view.result is not msgspec.UNSET:
            steps[-1]["result"] = shorten(markup.pretty(view.result), SHOWN_CHARACTERS)
        return self.page(
            request,
            job,
            "recipes/job.html",
            [] if job.has_ended else [job_topic(job.id), approval_topic("*")],
            steps=steps,
            error=view.error,
            recipe=Recipe.objects.filter(tenant=job.tenant, name=job.recipe).first(),
            approvals=approval_cards(request, approvals_pending(job.id)[:SHOWN_CARDS]),
            runs=jobs.job_runs(job).defer(*LARGE_FIELDS) if request.user.has_perm("runs.view_run") else [],
        )

    @verb("change", "Cancelled.")
    def cancel(self, request: HttpRequest, job: Job) -> None:
        # Django's permission covers every key's jobs, which the service allows to whoever can approve.
        jobs.job_cancel(caller=caller_of(request, job.tenant).replace(scopes=frozenset({Scope.APPROVE})), job_id=job.id)

    @verb("keep", "Saved as a recipe.")
    def keep(self, request: HttpRequest, job: Job) -> str:
        caller = caller_of(request, job.tenant)
        return url_of(services.recipe_from_job(caller=caller, job_id=job.id, name=posted(request, "name")), "run")
