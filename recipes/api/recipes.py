"""`/v1/recipes` and `/v1/jobs`."""

from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct
from rest_framework.views import APIView

from harness_site.auth.caller import Caller
from harness_site.db import on_loop
from harness_site.rest.api import PageQuery, endpoint
from harness_site.text import Json
from recipes import jobs, services
from recipes.plans import Definition
from recipes.shapes import JobView, job_brief, job_view
from runs.toolkit.tool import Args


class RecipeList(Struct):
    recipes: list[Definition]
    problems: list[str]
    """One for each recipe file that cannot be read."""


class RecipeBody(Definition, kw_only=True):
    name: str = ""


class RunBody(Args):
    params: Json = {}
    workspace: Annotated[str, Meta(description="Where the harness app's tools work.")] = ""
    consent: Annotated[Literal["auto", "deny"], Meta(description="With deny, a step that would ask fails.")] = "auto"


class JobQuery(PageQuery, kw_only=True):
    status: Literal["pending", "consent_pending", "completed", "failed"] | None = None
    recipe: str = ""


class JobPage(Struct):
    jobs: list[JobView]
    next_cursor: str | None


class RecipesApi(APIView):
    @endpoint()
    def get(self, caller: Caller) -> RecipeList:
        """List recipes, by name."""
        recipes = [recipe.definition for recipe in services.recipe_list(caller=caller)]
        return RecipeList(recipes, services.recipe_problems(caller=caller))

    @endpoint(201)
    def post(self, caller: Caller, body: Definition) -> Definition:
        """Add a recipe, or replace the one of its name."""
        return services.recipe_save(caller=caller, definition=body).definition


class RecipeApi(APIView):
    @endpoint()
    def get(self, caller: Caller, name: str) -> Definition:
        """One recipe."""
        return services.recipe_get(caller=caller, name=name).definition

    @endpoint()
    def put(self, caller: Caller, name: str, body: RecipeBody) -> Definition:
        """Create or replace the recipe of that name."""
        return services.recipe_save(caller=caller, definition=msgspec.structs.replace(body, name=name)).definition

    @endpoint(204)
    def delete(self, caller: Caller, name: str) -> None:
        """Remove a recipe and its file."""
        services.recipe_delete(caller=caller, name=name)


class RecipeRunApi(APIView):
    @endpoint(202)
    def post(self, caller: Caller, name: str, body: RunBody) -> JobView:
        """Run a recipe as a job. Honours `Idempotency-Key`."""
        definition = services.recipe_get(caller=caller, name=name).definition
        plan = services.recipe_plan(definition=definition, params=body.params, workspace=body.workspace)
        key = self.request.headers.get("Idempotency-Key", "")
        job = on_loop(jobs.job_start(caller=caller, plan=plan, never_asks=body.consent == "deny", idempotency_key=key))
        return job_view(job, jobs.job_approval(job), caller=caller)


class JobsApi(APIView):
    @endpoint()
    def get(self, caller: Caller, query: JobQuery) -> JobPage:
        """List jobs, newest first, without their results."""
        page, cursor = jobs.job_list(caller=caller, **msgspec.structs.asdict(query))
        return JobPage([job_brief(job) for job in page], cursor)


class JobApi(APIView):
    @endpoint()
    def get(self, caller: Caller, job_id: str) -> JobView:
        """One job. Its results are shown to the key that started it, and to one with the `admin` scope."""
        return job_view(*jobs.job_with_approval(caller=caller, job_id=job_id), caller=caller)


class JobCancelApi(APIView):
    @endpoint()
    def post(self, caller: Caller, job_id: str) -> JobView:
        """Stop a job and the runs that it started."""
        return job_view(jobs.job_cancel(caller=caller, job_id=job_id), caller=caller)
