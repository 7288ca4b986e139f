"""Runs: start one, watch it, and direct it."""

from typing import Any

from django.contrib import admin
from django.db.models import OuterRef, Subquery
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect

from conversations.models import Message, Price
from conversations.providers import model_resolve, models_configured
from harness_site.auth.rights import creator_name, user_id_of
from harness_site.errors import Conflict, HarnessError, Invalid
from harness_site.text import json_text
from harness_site.ui import markup
from harness_site.ui.base import subpage, verb
from harness_site.ui.callers import caller_of
from harness_site.ui.columns import moment_column
from harness_site.ui.fields import posted
from harness_site.ui.markup import url_of
from runs.admin.consent import SHOWN_CARDS, approval_cards
from runs.admin.labels import run_pills, task
from runs.admin.review import ReviewAdmin, review_context
from runs.admin.search import rows_matching
from runs.admin.spend import spend_chart
from runs.admin.start import FIELDSETS, RunForm, conversation_continued, form_initial, form_start
from runs.admin.transcript import message_whole, transcript_add_streamed, transcript_page
from runs.admin.workspaces import FOLDER_ERRORS
from runs.models import DailySpend, Question, Run
from runs.notify.events import ENDED_RUNS_TOPIC, events_topic, status_topic
from runs.notify.notices import notices_of
from runs.policy.approvals import approvals_pending
from runs.services.questions import question_answer
from runs.services.reports import attempts_of
from runs.services.review import REVIEWED_RUNS, runs_to_review, top_level
from runs.services.runs import run_cancel, run_steer
from runs.services.spending import UNKNOWN_COSTS
from runs.workspace.changes.work import Work
from runs.workspace.workspaces import workspace_default

LARGE_FIELDS = ("caller", "request", "progress", "output", "error", "files_changed")
LISTED_FILES = 8
HOME_LIVE_RUNS = 12
HOME_ENDED_RUNS = 6


def brief_runs() -> Any:
    """A follow-up has its conversation's title as `follows_title`, since its own prompt seldom names the task."""
    earlier = Run.objects.filter(conversation=OuterRef("conversation"), id__lt=OuterRef("id"))
    title = Subquery(earlier.values("conversation__title")[:1])
    return Run.objects.defer(*LARGE_FIELDS).annotate(follows_title=title).order_by("-id")


class ModelFilter(admin.SimpleListFilter):
    title = parameter_name = "model"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        # Django's own filter would read every run for this list.
        return list(DailySpend.objects.order_by("model").values_list("model", "model").distinct())

    def queryset(self, request: HttpRequest, runs: Any) -> Any:
        return runs.filter(model=self.value()) if self.value() else runs


class StageFilter(admin.SimpleListFilter):
    title = parameter_name = "stage"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        return [("live", "Live"), ("review", "Ready for review")]

    def queryset(self, request: HttpRequest, runs: Any) -> Any:
        if self.value() == "review":
            return runs_to_review(runs)
        return runs.filter(status__in=Run.UNFINISHED) if self.value() == "live" else runs


@admin.register(Run)
class RunAdmin(ReviewAdmin):
    form = RunForm
    fieldsets = FIELDSETS
    error_fields = {
        **FOLDER_ERRORS,
        "model_not_configured": "model_name",
        "unpriced_model": "cost_limit",
        "check_required": "check",
    }
    add_form_template = "runs/start.html"
    list_display = ("task", "state", "model", "steps", "cost", "started")
    started = moment_column("created_at", "started")
    list_defer = LARGE_FIELDS
    list_filter = (StageFilter, "status", ModelFilter)
    search_fields = ("id",)
    search_help_text = "Words in messages, or an id"
    home_topics = (events_topic("*"), ENDED_RUNS_TOPIC)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("runs.add_run")

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> Any:
        if self.has_add_permission(request) and not self.has_view_permission(request):
            return redirect("admin:index")  # Home lists their own runs.
        return super().changelist_view(request, extra_context)

    def task(self, run: Run) -> str:
        return markup.two_lines(task(run), f"{run.id}{' · part of another run' * bool(run.parent_id)}")

    @admin.display(description="status")
    def state(self, run: Run) -> str:
        return run_pills(run)

    def cost(self, run: Run) -> str:
        return markup.usd(run.cost_usd)

    def get_search_results(self, request: HttpRequest, runs: Any, term: str) -> Any:
        if not (term := term.strip()):
            return top_level(runs), False  # A run's page lists its attempts and subagents.
        return rows_matching(request, runs, term, field="run_id", per_page=self.list_per_page)[0], False

    def has_home_permission(self, request: HttpRequest) -> bool:
        return self.has_view_permission(request) or self.has_add_permission(request)

    def home(self, request: HttpRequest) -> dict[str, Any]:
        runs, sees_all = brief_runs(), self.has_view_permission(request)
        waiting = Question.objects.filter(run__status=Run.Status.WAITING_FOR_USER, answers__isnull=True)
        if not sees_all:
            own = f'"key":{json_text(caller_of(request).key)}'
            runs = runs.filter(id__in=runs.values("id")[:REVIEWED_RUNS], caller__contains=own)
            waiting = waiting.filter(run__caller__contains=own)
        questions: list[Any] = list(waiting.select_related("run").order_by("run_id")[: SHOWN_CARDS + 1])
        for question in questions:
            question.may_answer = self.has_change_permission(request) or self.is_own(request, question.run)
        active = list(top_level(runs).filter(status__in=Run.UNFINISHED)[: HOME_LIVE_RUNS + 1])
        ready = list(runs_to_review(runs)[: HOME_ENDED_RUNS + 1])
        others = runs.exclude(status__in=Run.UNFINISHED).exclude(id__in=[run.id for run in ready])
        recent = list(top_level(others)[:HOME_ENDED_RUNS])
        return {
            "questions": questions[:SHOWN_CARDS],
            "more_questions": sees_all and questions[SHOWN_CARDS:],
            "active_runs": active[:HOME_LIVE_RUNS],
            "more_active": sees_all and active[HOME_LIVE_RUNS:],
            "ready_runs": ready[:HOME_ENDED_RUNS],
            "more_ready": sees_all and ready[HOME_ENDED_RUNS:],
            "recent_runs": recent,
            "first_steps": None if active or ready or recent else _defaults(),
            "spend": sees_all and spend_chart(),
            "has_unknown_cost": any(run.cost_status in UNKNOWN_COSTS for run in (*active, *ready, *recent)),
        }

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        widget = context["adminform"].form.fields["model_name"].widget
        priced = Price.objects.values_list("model", flat=True)
        widget.suggestions = [model.name for model, _ in models_configured(priced)]
        widget.attrs["placeholder"] = _defaults()["model"]
        conversation = conversation_continued(request)
        context["title"] = f"Continue “{conversation}”" if conversation else "Start a run"
        return super().render_change_form(request, context, *args, **kwargs)

    def store(self, request: HttpRequest, form: RunForm) -> Run:
        return form_start(request, form)

    def get_changeform_initial_data(self, request: HttpRequest) -> Any:
        return form_initial(conversation_continued(request)) | super().get_changeform_initial_data(request)

    def is_own(self, request: HttpRequest, run: Run) -> bool:
        return user_id_of(run.caller) == request.user.pk and self.has_add_permission(request)

    def response_add(self, request: HttpRequest, run: Run, *args: Any) -> HttpResponse:
        return redirect(url_of(run))

    def show(self, request: HttpRequest, run: Run) -> HttpResponse:
        transcript = transcript_page(request, Message.objects.filter(run_id=run.id))
        context = review_context(run)
        if is_live := not run.has_ended and not transcript.later:
            transcript_add_streamed(transcript, run)
            context["questions"] = run.questions.filter(answers__isnull=True)
            context["approvals"] = approval_cards(request, approvals_pending(run.id)[:SHOWN_CARDS])
        if run.has_ended and (listed := context["changed"][:LISTED_FILES]):
            work = Work.of(run, with_conversation=context["scope"] == "conversation")
            context |= {"listed_files": listed, "undone_files": work.undone_names(listed)}
        attempts = _attempts(run)
        topics = [events_topic(run.id), *map(status_topic, [run.id, *run.attempts]), *map(events_topic, run.attempts)]
        return self.page(
            request,
            run,
            "runs/run.html",
            topics if is_live else [],
            tab="run",
            maker=creator_name(run.caller),
            transcript=transcript,
            is_live=is_live,
            is_folded=(run.has_ended or run.request.attempts > 1) and not request.GET,
            elapsed_ms=run.ended_at and run.started_at and (run.ended_at - run.started_at).total_seconds() * 1000,
            steers=run.steer_set.exclude(text="").order_by("id"),
            is_answer_in_error=run.stop_reason == Run.StopReason.GAVE_UP and run.output in run.error,
            notices=notices_of(run.id),
            attempts=attempts,
            subagents=[] if attempts else brief_runs().filter(parent=run)[:30],
            **context,
        )

    @subpage
    def message(self, request: HttpRequest, run: Run) -> HttpResponse:
        return message_whole(request, Message.objects.filter(run_id=run.id))

    @verb("direct", "Steered.")
    def steer(self, request: HttpRequest, run: Run) -> None:
        run_steer(caller=caller_of(request, run.tenant), run_id=run.id, message=posted(request, "text"))

    @verb("direct", "Cancelled.")
    def cancel(self, request: HttpRequest, run: Run) -> None:
        run_cancel(caller=caller_of(request, run.tenant), run_id=run.id)

    @verb("direct", "Answered.")
    def answer(self, request: HttpRequest, run: Run) -> None:
        question = run.questions.filter(answers__isnull=True).first()
        if not question or question.call_id != request.POST.get("call_id"):
            now = "now asks another question" if question else "no longer waits for one"
            raise Conflict(f"Your answer came too late, and was not delivered: the run {now}.")
        answers: dict[str, str | list[str]] = {}
        for number, asked in enumerate(question.questions):
            labels = {str(index): option.label for index, option in enumerate(asked.options)}
            chosen = [labels[index] for index in request.POST.getlist(f"choice-{number}") if index in labels]
            own = list(filter(None, [posted(request, f"text-{number}")]))
            answers[asked.question] = chosen + own if asked.multi_select else own or chosen
        if not all(answers.values()):
            raise Invalid("Choose or write an answer to each question.")
        question_answer(caller=caller_of(request, run.tenant), run_id=run.id, answers=answers)


def _attempts(run: Run) -> list[tuple[Run, float | None]]:
    """Each attempt with its total cost."""
    if not run.attempts:
        return []
    runs = Run.objects.in_bulk(run.attempts)
    return [(runs[each.run_id], each.cost_usd) for each in attempts_of(run) if each.run_id in runs]


def _defaults() -> dict[str, str]:
    """The settings that a run gets for fields left empty in the form."""
    try:
        model, problem = model_resolve().name, ""
    except HarnessError as error:
        model, problem = "", error.message
    return {"model": model, "problem": problem, "workspace": markup.folder_name(workspace_default())}
