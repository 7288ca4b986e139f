"""Recipes."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from harness_site.auth.caller import Caller, Scope
from harness_site.db import on_loop
from harness_site.errors import Conflict, HarnessError
from harness_site.text import Json, shorten
from harness_site.ui import markup
from harness_site.ui.base import HarnessAdmin, subpage, verb
from harness_site.ui.callers import caller_of, delegate_of
from harness_site.ui.columns import moment_column
from harness_site.ui.fields import posted, posted_exactly
from harness_site.ui.markup import url_of
from recipes import jobs, services
from recipes.admin.steps import calls_of, job_state, step_row
from recipes.checks import definition_problems
from recipes.files import files_import
from recipes.forms import RecipeForm
from recipes.models import Job, Recipe
from recipes.plans import Plan
from recipes.variables import as_text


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
        return ("name", "description", "steps", "params", "words", "workspace", "enabled", *owners, "anyway")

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

    def get_queryset(self, request: HttpRequest) -> Any:
        files_import()  # A file may have been edited a moment ago.
        return super().get_queryset(request)

    def edited(self, recipe: Recipe) -> Any:
        return [recipe.definition, recipe.enabled, recipe.shared, _file_problem(recipe)]

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        if context["original"] and (problem := _file_problem(context["original"])):
            messages.warning(request, f"{problem} Saving here replaces that file.")
        return super().render_change_form(request, context, *args, **kwargs)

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
            params.append((name, text, default, "\n" in text or "\r" in text))
        past = Job.objects.filter(recipe=recipe.name, tenant=recipe.tenant).defer("plan", "progress").order_by("-id")
        context: Json = {
            "steps": [step_row(step, step.args) for step in recipe.definition.steps],
            "params": params,
            "jobs": [(job, job_state(job)) for job in past[:15]] if request.user.has_perm("recipes.view_job") else [],
        }
        return self.page(request, recipe, "recipes/run.html", **context | outcome)

    @verb("run")
    def start(self, request: HttpRequest, recipe: Recipe) -> HttpResponse:
        """Also for a dry run. An error is shown with the form as it was filled in."""
        caller = delegate_of(request, recipe.tenant)
        try:
            plan = _plan(request, caller, recipe.name)
            if "dry" not in request.POST:
                return redirect(url_of(on_loop(jobs.job_start(caller=caller, plan=plan))))
            _, tools = on_loop(jobs.execution_prepare(caller=caller, plan=plan))
        except HarnessError as error:
            return self.run(request, recipe, error=error.message)
        steps = [
            step_row(step, arguments) | {"tool": tool.full_name, "tier": tool.tier}
            for step, arguments, tool in zip(plan.steps, calls_of(plan, {}), tools, strict=True)
        ]
        return self.run(request, recipe, steps=steps, is_checked=True)


def _file_problem(recipe: Recipe) -> str:
    return files_import().get(recipe.name.lower(), "") if recipe.file else ""


def _plan(request: HttpRequest, caller: Caller, recipe_name: str) -> Plan:
    definition = services.recipe_get(caller=caller, name=recipe_name).definition
    params = {}
    for name, default in services.recipe_params(definition).items():
        text = posted_exactly(request, f"param-{name}")
        if isinstance(default, str) and text == default.replace("\r\n", "\n").replace("\r", "\n"):
            continue  # This is the default. A browser cannot send its line endings back unchanged.
        # An empty field means "" for a text parameter, and "not given" for any other.
        if text.strip() or isinstance(default, str):
            params[name] = services.recipe_param_parse(name, text, default=default)
    return services.recipe_plan(definition=definition, params=params, workspace=posted(request, "workspace"))
