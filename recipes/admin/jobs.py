"""Jobs."""

import base64

from django.contrib import admin
from django.http import Http404, HttpRequest, HttpResponse

from harness_site.auth.caller import Scope
from harness_site.auth.rights import creator_name, user_id_of
from harness_site.ui import markup
from harness_site.ui.base import RecordAdmin, subpage, verb
from harness_site.ui.callers import caller_of
from harness_site.ui.columns import moment_column
from harness_site.ui.fields import posted
from harness_site.ui.markup import url_of
from recipes import jobs, services
from recipes.admin.steps import images_of, job_rows, job_shown, job_state
from recipes.execution import job_topic
from recipes.models import Job, Recipe
from recipes.shapes import job_view
from runs.admin.consent import SHOWN_CARDS, approval_cards
from runs.admin.runs import LARGE_FIELDS
from runs.policy.approvals import approval_topic, approvals_pending


@admin.register(Job)
class JobAdmin(RecordAdmin):
    about = "Each run of a recipe, and each call that had to wait."
    list_display = ("job", "state", "key", "started")
    started = moment_column("created_at", "started")
    list_defer = ("plan", "progress", "caller")
    list_filter = ("status",)
    search_fields = ("id__exact", "recipe__exact")
    search_help_text = "A recipe's name, or an id"

    def job(self, job: Job) -> str:
        return markup.two_lines(job.title, job.id)

    @admin.display(description="status")
    def state(self, job: Job) -> str:
        return markup.pill(job_state(job))

    def is_own(self, request: HttpRequest, job: Job) -> bool:
        return user_id_of(job.caller) == request.user.pk and request.user.has_perm("recipes.add_job")

    def has_keep_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("recipes.add_recipe")

    def show(self, request: HttpRequest, job: Job) -> HttpResponse:
        caller = caller_of(request, job.tenant)
        recipes = Recipe.objects.filter(tenant=job.tenant, name=job.recipe)
        return self.page(
            request,
            job,
            "recipes/job.html",
            [] if job.has_ended else [job_topic(job.id), approval_topic("*")],
            state=job_state(job),
            maker=creator_name(job.caller),
            steps=job_rows(job) if jobs.job_is_own(caller=caller, job=job) else [],
            error=job_view(job, caller=caller).error,
            recipe=recipes.first() if request.user.has_perm("recipes.view_recipe") else None,
            approvals=approval_cards(request, approvals_pending(job.id)[:SHOWN_CARDS]),
            runs=jobs.job_runs(job).defer(*LARGE_FIELDS) if request.user.has_perm("runs.view_run") else [],
        )

    @subpage
    def result(self, request: HttpRequest, job: Job) -> HttpResponse:
        """The whole result of one `step`, as plain text; or one `image` of it."""
        is_own = jobs.job_is_own(caller=caller_of(request, job.tenant), job=job)
        outcomes = {str(number): shown.outcome for number, shown in enumerate(job_shown(job), 1)} if is_own else {}
        if not (outcome := outcomes.get(request.GET.get("step", ""))):
            raise Http404
        for index, image in enumerate(images_of(outcome)):
            if str(index) == request.GET.get("image"):
                return HttpResponse(base64.b64decode(image["data"]), content_type=image["mimeType"])
        return HttpResponse(markup.pretty(outcome.value), content_type="text/plain; charset=utf-8")

    @verb("direct", "Cancelled.")
    def cancel(self, request: HttpRequest, job: Job) -> None:
        # Django's permission covers every key's jobs. The service allows that to a caller with the approve scope.
        jobs.job_cancel(caller=caller_of(request, job.tenant).replace(scopes=frozenset({Scope.APPROVE})), job_id=job.id)

    @verb("keep", "Saved as a recipe.")
    def keep(self, request: HttpRequest, job: Job) -> str:
        caller = caller_of(request, job.tenant)
        return url_of(services.recipe_from_job(caller=caller, job_id=job.id, name=posted(request, "name")), "run")
