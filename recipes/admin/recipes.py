"""Recipes, and the jobs that carry them out."""

from typing import Any

import msgspec
from django import forms
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from harness_site.auth.caller import Caller, Scope
from harness_site.db import on_loop
from harness_site.errors import Conflict, HarnessError
from harness_site.text import Json, shorten
from harness_site.ui import markup
from harness_site.ui.base import HarnessAdmin, RecordAdmin, subpage, verb
from harness_site.ui.callers import caller_of, delegate_of
from harness_site.ui.columns import moment_column, pill_column
from harness_site.ui.fields import posted
from harness_site.ui.markup import url_of
from recipes import jobs, services
from recipes.checks import definition_problems, plan_bind
from recipes.execution import job_topic
from recipes.forms import RecipeForm
from recipes.models import Job, Recipe
from recipes.plans import Plan, Step
from recipes.shapes import JobView, job_view
from recipes.steps import masked
from recipes.variables import as_text
from runs.admin.consent import SHOWN_CARDS, approval_cards
from runs.admin.patches import arguments_html
from runs.admin.runs import LARGE_FIELDS
from runs.policy.approvals import approval_topic, approvals_pending

SHOWN_CHARACTERS = 20_000


@admin.register(Recipe)
class RecipeAdmin(HarnessAdmin):
    about = "Saved plans of tool calls. They run without a model."
    form = RecipeForm
    change_form_outer_before_template = "recipes/tabs.html"
    list_display = ("recipe", "state", "step_count", "tenant", "updated")
    updated = moment_column("updated_at", "updated")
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
        params = []
        for name, default in services.recipe_params(recipe.definition).items():
            text = request.POST.get(f"param-{name}", "" if default is None else as_text(default))
            params.append((name, text, default))
        past = Job.objects.filter(recipe=recipe.name, tenant=recipe.tenant).defer("plan", "progress").order_by("-id")
        context: Json = {
            "steps": _steps(recipe.definition.steps),
            "params": params,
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


def _plan(request: HttpRequest, caller: Caller, recipe_name: str) -> Plan:
    definition = services.recipe_get(caller=caller, name=recipe_name).definition
    params = {}
    for name, default in services.recipe_params(definition).items():
        # Left empty, a parameter that is text is empty, and any other is not given.
        if (text := posted(request, f"param-{name}")) or isinstance(default, str):
            params[name] = services.recipe_param_parse(name, text, default=default)
    return services.recipe_plan(definition=definition, params=params, workspace=posted(request, "workspace"))


def _steps(steps: list[Step], secrets: tuple[str, ...] = ()) -> list[Json]:
    return [
        {"tool": step.tool, "key": step.result_key, "arguments": arguments_html(step.tool, masked(step.args, secrets))}
        for step in steps
    ]


def _job_steps(job: Job, view: JobView) -> list[Json]:
    """Each with its state, and its result where that was kept."""
    steps = _steps(job.plan.steps if job.plan.is_literal else plan_bind(job.plan), job.progress.secrets)
    finished, left = steps[: job.progress.done], steps[job.progress.done :]
    for step in finished:
        step["state"] = "completed"
    if left:
        left[0]["state"] = "running" if job.status == Job.Status.PENDING else job.status
    # Of the steps that share a resultKey, the last has the result.
    for key, step in {step["key"]: step for step in finished}.items():
        if key in view.results:
            step["result"] = shorten(markup.pretty(view.results[key]), SHOWN_CHARACTERS)
    if view.result is not msgspec.UNSET:
        steps[-1]["result"] = shorten(markup.pretty(view.result), SHOWN_CHARACTERS)
    return steps


@admin.register(Job)
class JobAdmin(RecordAdmin):
    about = "Recipes, and calls that had to wait, as they are carried out."
    list_display = ("job", "state", "key", "started")
    state = pill_column("status")
    started = moment_column("created_at", "started")
    list_defer = ("plan", "progress", "caller")
    list_filter = ("status",)
    search_fields = ("id__exact", "recipe__exact")
    search_help_text = "A recipe's name, or an id"

    def job(self, job: Job) -> str:
        return markup.two_lines(job.title, job.id)

    def has_keep_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("recipes.add_recipe")

    def show(self, request: HttpRequest, job: Job) -> HttpResponse:
        caller = caller_of(request, job.tenant)
        view = job_view(job, caller=caller, hide_secrets=True)
        return self.page(
            request,
            job,
            "recipes/job.html",
            [] if job.has_ended else [job_topic(job.id), approval_topic("*")],
            steps=_job_steps(job, view) if jobs.job_is_own(caller=caller, job=job) else [],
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
