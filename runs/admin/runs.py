"""Runs: start one, watch it, and direct it."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.template.defaultfilters import pluralize

from conversations.models import Conversation, Message, Price
from conversations.providers import model_resolve, models_configured
from conversations.search import Hit, message_search
from harness_site.auth.caller import DEFAULT_TENANT
from harness_site.db import on_loop
from harness_site.errors import Conflict, HarnessError, Invalid
from harness_site.schemas import parser_for
from harness_site.text import shorten
from harness_site.ui import markup
from harness_site.ui.base import RecordAdmin, subpage, verb
from harness_site.ui.callers import caller_of
from harness_site.ui.columns import moment_column, pill_column
from harness_site.ui.fields import posted
from harness_site.ui.markup import url_of
from runs.admin.consent import SHOWN_CARDS, approval_cards
from runs.admin.patches import diff_files
from runs.admin.spend import spend_chart
from runs.admin.start import FIELDSETS, RunForm
from runs.admin.transcript import message_whole, transcript_add_streamed, transcript_page
from runs.models import DailySpend, Question, Run, Workspace
from runs.notify.events import events_topic, status_topic
from runs.policy.approvals import approvals_pending
from runs.services.diff import DiffQuery, diff_finish_masked, diff_gather
from runs.services.questions import question_answer, question_pending
from runs.services.runs import run_cancel, run_continue, run_start, run_steer
from runs.services.undo import run_undo
from runs.workspace.workspaces import workspace_default

LARGE_FIELDS = ("caller", "request", "progress", "output", "error", "files_changed")
MAX_SEARCH_CHARACTERS = 200
SEARCHED_MESSAGES = 200
DIFF_PAGE_BYTES = 200_000


def brief_runs() -> Any:
    return Run.objects.defer(*LARGE_FIELDS).order_by("-id")


def messages_matching(term: str) -> list[Hit]:
    """The latest, of every tenant."""
    return message_search(query=term.strip()[:MAX_SEARCH_CHARACTERS], limit=SEARCHED_MESSAGES, tenant=None)


class ModelFilter(admin.SimpleListFilter):
    title = parameter_name = "model"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        # Django's own filter would read every run for this list.
        return list(DailySpend.objects.order_by("model").values_list("model", "model").distinct())

    def queryset(self, request: HttpRequest, runs: Any) -> Any:
        return runs.filter(model=self.value()) if self.value() else runs


@admin.register(Run)
class RunAdmin(RecordAdmin):
    form = RunForm
    fieldsets = FIELDSETS
    error_fields = {
        **dict.fromkeys(("invalid_workspace", "unknown_workspace"), "folder"),
        "model_not_configured": "model_name",
        "unpriced_model": "cost_limit",
    }
    add_form_template = "runs/start.html"
    list_display = ("task", "state", "model", "steps", "cost", "started")
    state = pill_column("status")
    started = moment_column("created_at", "started")
    list_defer = LARGE_FIELDS
    list_filter = ("status", ModelFilter)
    search_fields = ("id",)
    search_help_text = "Words that were said, or an id"
    home_topics = (events_topic("*"),)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("runs.add_run")

    def task(self, run: Run) -> str:
        return markup.two_lines(shorten(run.prompt, 140), f"{run.id}{' · subagent' if run.parent_id else ''}")

    def cost(self, run: Run) -> str:
        return markup.usd(run.cost_usd)

    def get_search_results(self, request: HttpRequest, runs: Any, term: str) -> Any:
        if not (term := term.strip()):
            return runs, False
        hits = messages_matching(term)
        return runs.filter(id__in={term, *(hit.run_id for hit in hits)}), False

    def home(self, request: HttpRequest) -> dict[str, Any]:
        waiting = Question.objects.filter(run__status=Run.Status.WAITING_FOR_USER, answers__isnull=True)
        questions = list(waiting.select_related("run").order_by("run_id")[: SHOWN_CARDS + 1])
        active = list(brief_runs().filter(status__in=Run.UNFINISHED)[:12])
        recent = list(brief_runs().exclude(status__in=Run.UNFINISHED)[:6])
        return {
            "questions": questions[:SHOWN_CARDS],
            "more_questions": questions[SHOWN_CARDS:],
            "active_runs": active,
            "recent_runs": recent,
            "first_steps": None if active or recent else _defaults(),
            "spend": spend_chart(),
        }

    def render_change_form(self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        fields, defaults = context["adminform"].form.fields, _defaults()
        priced = Price.objects.values_list("model", flat=True)
        fields["model_name"].widget.suggestions = [model.name for model, _ in models_configured(priced)]
        fields["model_name"].widget.attrs["placeholder"] = defaults["model"]
        fields["folder"].widget.suggestions = Workspace.objects.values_list("name", flat=True)
        fields["folder"].widget.attrs["placeholder"] = defaults["workspace"]
        return super().render_change_form(request, context, *args, **kwargs)

    def store(self, request: HttpRequest, form: RunForm) -> Run:
        wanted = form.request()
        tenant = Conversation.objects.filter(id=wanted.conversation_id).values_list("tenant", flat=True).first()
        return run_start(caller=caller_of(request, tenant or DEFAULT_TENANT), request=wanted)

    def response_add(self, request: HttpRequest, run: Run, *args: Any) -> HttpResponse:
        return redirect(url_of(run))

    def show(self, request: HttpRequest, run: Run) -> HttpResponse:
        transcript = transcript_page(request, Message.objects.filter(run_id=run.id))
        is_live = not run.has_ended and not transcript.later
        if is_live:
            transcript_add_streamed(transcript, run)
        siblings = brief_runs().filter(conversation_id=run.conversation_id)
        return self.page(
            request,
            run,
            "runs/run.html",
            [events_topic(run.id), status_topic(run.id)] if is_live else [],
            run=run,
            transcript=transcript,
            is_live=is_live,
            elapsed_ms=((run.ended_at or run.updated_at) - (run.started_at or run.updated_at)).total_seconds() * 1000,
            questions=run.questions.filter(answers__isnull=True),
            approvals=approval_cards(request, approvals_pending(run.id)[:SHOWN_CARDS]),
            steers=run.steer_set.exclude(text="").order_by("id"),
            subagents=brief_runs().filter(parent=run)[:30],
            previous=siblings.filter(id__lt=run.id).first(),
            following=siblings.filter(id__gt=run.id).last(),
        )

    @subpage
    def changes(self, request: HttpRequest, run: Run) -> HttpResponse:
        query = parser_for(DiffQuery)({"cursor": request.GET.get("cursor", "")})
        caller = caller_of(request, run.tenant)
        gathered = diff_gather(caller=caller, run_id=run.id, query=query, max_bytes=DIFF_PAGE_BYTES)
        diff = on_loop(diff_finish_masked(gathered))
        listed = {file.path: file for file in diff.files}
        files = [(file, listed.get(file.path)) for file in diff_files(diff.diff)]
        can_undo = run.has_ended and not all(file.undone for file in diff.files)
        return self.page(request, run, "runs/changes.html", run=run, diff=diff, files=files, can_undo=can_undo)

    @subpage
    def message(self, request: HttpRequest, run: Run) -> HttpResponse:
        return message_whole(request, Message.objects.filter(run_id=run.id))

    @verb("change", "Steered.")
    def steer(self, request: HttpRequest, run: Run) -> None:
        run_steer(caller=caller_of(request, run.tenant), run_id=run.id, message=posted(request, "text"))

    @verb("change", "Cancelled.")
    def cancel(self, request: HttpRequest, run: Run) -> None:
        run_cancel(caller=caller_of(request, run.tenant), run_id=run.id)

    @verb("change", "Answered.")
    def answer(self, request: HttpRequest, run: Run) -> None:
        question = question_pending(run)
        if question.call_id != request.POST.get("call_id"):
            raise Conflict("That question has been answered, and the run now asks another. Load the page again.")
        answers: dict[str, str | list[str]] = {}
        for number, asked in enumerate(question.questions):
            labels = {str(index): option.label for index, option in enumerate(asked.options)}
            chosen = [labels[index] for index in request.POST.getlist(f"choice-{number}") if index in labels]
            answers[asked.question] = list(filter(None, [*chosen, posted(request, f"text-{number}")]))
        if not all(answers.values()):
            raise Invalid("Choose or write an answer to each question.")
        question_answer(caller=caller_of(request, run.tenant), run_id=run.id, answers=answers)

    @verb("change", "Undid its changes.")
    def undo(self, request: HttpRequest, run: Run) -> str:
        undone = on_loop(run_undo(caller=caller_of(request, run.tenant), run_id=run.id))
        count = len(undone.restored)
        restored = f"Put back {count} file{pluralize(count)}. " if count else ""
        self.message_user(request, restored + undone.next, "success" if count else "warning")
        if undone.skipped:
            reasons = shorten("; ".join(f"{each.path} ({each.reason})" for each in undone.skipped), 2000)
            self.message_user(request, f"Left {len(undone.skipped)} untouched: {reasons}", "warning")
        return url_of(run, "changes")

    @verb("add", "Continued.")
    def follow_up(self, request: HttpRequest, run: Run) -> str:
        caller = caller_of(request, run.tenant)
        return url_of(run_continue(caller=caller, run_id=run.id, prompt=posted(request, "text")))


def _defaults() -> dict[str, str]:
    """What a run gets if its form names nothing."""
    try:
        model, problem = model_resolve().name, ""
    except HarnessError as error:
        model, problem = "", error.message
    return {"model": model, "problem": problem, "workspace": str(workspace_default())}
