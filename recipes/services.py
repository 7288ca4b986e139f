"""Find, save and plan recipes. Every interface calls these."""

import re
from typing import Any

import msgspec
from django.db.models import Q

from harness_site.auth.caller import DEFAULT_TENANT, Caller, Scope
from harness_site.db import bus
from harness_site.errors import Conflict, Forbidden, Invalid, NotFound
from harness_site.text import Json, json_decode, json_text, shorten
from recipes import variables
from recipes.checks import definition_check, params_used, plan_bind
from recipes.files import RECIPES_TOPIC, file_remove, file_write, files_import, recipes_locked
from recipes.jobs import job_get, job_is_own
from recipes.models import Job, Recipe
from recipes.plans import Definition, Plan
from recipes.steps import INTENT, masked
from runs.models import Schedule
from runs.policy.scheduled import unscheduled_check
from runs.workspace.workspaces import workspace_resolve


def recipe_problems(*, caller: Caller) -> list[str]:
    """A message for each recipe file that cannot be read."""
    return list(files_import().values()) if caller.tenant == DEFAULT_TENANT else []


def _by_name(caller: Caller, **wanted: object) -> dict[str, Recipe]:
    """The tenant's own recipe hides a shared one of its name."""
    caller.require(Scope.RUNS_READ, Scope.TOOLS_CALL)
    rows = Recipe.objects.filter(Q(tenant=caller.tenant) | Q(shared=True), **wanted)
    return {recipe.name: recipe for recipe in sorted(rows, key=lambda row: (row.name, row.tenant == caller.tenant))}


def recipe_list(*, caller: Caller) -> list[Recipe]:
    """The recipes that the caller can run, by name."""
    broken = files_import()
    recipes = _by_name(caller, enabled=True).values()
    return [recipe for recipe in recipes if not (recipe.file and recipe.name.lower() in broken)]


def recipe_get(*, caller: Caller, name: str) -> Recipe:
    problem = files_import().get(name.lower())
    recipe = _by_name(caller, name=name, enabled=True).get(name)
    # A user who has just broken a file does not expect its last valid version to run.
    if problem and caller.tenant == DEFAULT_TENANT:
        raise Invalid(problem, code="invalid_recipe")
    if not recipe or (problem and recipe.file):
        available = [recipe.name for recipe in recipe_list(caller=caller)][:50]
        raise NotFound(
            f"There is no recipe {shorten(name, 80)!r}. The recipes are: {', '.join(available) or 'none yet'}.",
            code="recipe_not_found",
            available=available,
        )
    return recipe


def recipe_matching(*, caller: Caller, intent: str) -> Recipe | None:
    """The recipe with the longest trigger that the intent has as whole words, in any case."""
    text, best, longest = " ".join(intent.casefold().split()), None, 0
    for recipe in recipe_list(caller=caller):
        for words in (" ".join(trigger.casefold().split()) for trigger in recipe.triggers):
            if len(words) > longest and words in text and re.search(rf"(?<!\w){re.escape(words)}(?!\w)", text):
                best, longest = recipe, len(words)
    return best


def _recipe_to_change(caller: Caller, name: str) -> Recipe | None:
    caller.require(Scope.TOOLS_CALL)
    # On some file systems, two names that differ only in case would share one file.
    recipe = Recipe.objects.filter(tenant=caller.tenant, name__iexact=name).first()
    if recipe and recipe.shared and not caller.can(Scope.ADMIN):
        raise Forbidden(f"The recipe {recipe.name} is shared, so changing it needs the admin scope.")
    return recipe


def recipe_save(*, caller: Caller, definition: Definition, enabled: bool = True, shared: bool | None = None) -> Recipe:
    """Add a recipe, or replace the one of its name. Its apps need not be running."""
    definition_check(definition)
    files_import()
    with recipes_locked(caller.tenant):
        recipe = _recipe_to_change(caller, definition.name) or Recipe(tenant=caller.tenant, name=definition.name)
        if recipe.name != definition.name and recipe.enabled:
            raise Conflict(f"There is a recipe {recipe.name!r}. Use that spelling, or another name.", field="name")
        if shared is not None:
            caller.require(Scope.ADMIN)
            recipe.shared = shared
        recipe.definition, recipe.enabled = definition, enabled
        file_write(recipe)
        recipe.save()
        bus.publish(RECIPES_TOPIC)
    return recipe


def schedules_of(recipe: Recipe) -> list[Schedule]:
    named = Schedule.objects.filter(recipe=recipe.name).defer("params")
    return list(named if recipe.shared else named.filter(tenant=recipe.tenant))


def recipe_delete(*, caller: Caller, name: str) -> None:
    """Remove a recipe and its file. Its jobs stay, and those that have begun continue."""
    files_import()
    with recipes_locked(caller.tenant):
        if not (recipe := _recipe_to_change(caller, name)) or recipe.name != name:
            raise NotFound(f"This tenant has no recipe {shorten(name, 80)!r}.", code="recipe_not_found")
        unscheduled_check(caller, name, schedules_of(recipe))
        recipe.delete()
        file_remove(recipe)
        bus.publish(RECIPES_TOPIC)


def recipe_params(definition: Definition) -> Json:
    """Every parameter that it takes, declared or only used, with its default. One that is None must be given."""
    return definition.params | {name: definition.params.get(name) for name in params_used(definition.steps)}


def recipe_param_parse(name: str, text: str, *, default: Any) -> Any:
    """Parse typed text by the default's type: "5" is a number if the default is 10."""
    if isinstance(default, str | None):
        return text
    try:
        return json_decode(text)
    except Invalid:
        raise Invalid(f"The parameter {name} takes JSON, such as {shorten(json_text(default), 80)}.") from None


def recipe_plan(*, definition: Definition, params: Json, workspace: str = "") -> Plan:
    takes = recipe_params(definition)
    # A misspelt name would otherwise run the recipe with the default.
    if unknown := [name for name in params if name not in takes and name != INTENT]:
        raise Invalid(
            f"{definition.name} has no parameter {shorten(unknown[0], 80)!r}. It takes: {', '.join(takes) or 'none'}.",
            code="unknown_variable",
        )
    defaults = {name: default for name, default in takes.items() if default is not None}
    workspace = workspace or definition.workspace
    return Plan(steps=definition.steps, params=defaults | params, recipe=definition.name, workspace=workspace)


def recipe_from_job(*, caller: Caller, job_id: str, name: str) -> Recipe:
    """Save a completed job's plan as a new recipe. What it wrote to a vault becomes a parameter that must be given."""
    job = job_get(caller=caller, job_id=job_id)
    if not job_is_own(caller=caller, job=job):
        raise Forbidden(f"Job {job.id} belongs to the key {job.key!r}.")
    if job.status != Job.Status.COMPLETED:
        raise Conflict(f"Job {job.id} is {job.status}. Only a completed job's plan can be saved.")
    steps, params = plan_bind(job.plan) if job.plan.is_literal else job.plan.steps, dict(job.plan.params)
    for number, step in enumerate(steps, 1):
        if step.tool.endswith("vault.write") and "value" in step.args:
            if not variables.used(step.args["value"]):
                step.args["value"] = f"$secret_{number}"
            params |= dict.fromkeys(set(variables.used(step.args["value"])) & set(params_used(steps)))
    written = msgspec.to_builtins([params, [step.args for step in steps]])
    if masked(written, [*job.progress.secrets, *variables.escape(list(job.progress.secrets))]) != written:
        raise Conflict("This plan contains a vault value, which a recipe would store unencrypted. Write it by hand.")
    folder = job.folder
    is_default = not job.plan.workspace and folder == str(workspace_resolve(caller=caller)[0])
    definition = Definition(name=name, params=params, steps=steps, workspace="" if is_default else folder)
    with recipes_locked(caller.tenant):
        if _recipe_to_change(caller, name):
            raise Conflict(f"There is a recipe {name!r} already. Choose another name.", field="name")
        return recipe_save(caller=caller, definition=definition)
