"""Conversations: search them, read them whole, and compact, fork, export or delete them."""

from typing import Any
from urllib.parse import urlencode

from django.contrib import admin
from django.db.models import Count, OuterRef, Subquery
from django.http import HttpRequest, HttpResponse
from django.urls import reverse
from django.utils.html import format_html, format_html_join
from django.utils.http import content_disposition_header

from conversations.models import Conversation
from conversations.search import highlight, hits_of
from conversations.services import conversation_export
from harness_site.db import on_loop
from harness_site.text import clean
from harness_site.ui import markup
from harness_site.ui.base import RecordAdmin, subpage, verb
from harness_site.ui.callers import caller_of
from harness_site.ui.columns import moment_column
from harness_site.ui.markup import url_of
from runs.admin.runs import brief_runs
from runs.admin.search import MAX_SEARCH_CHARACTERS, rows_matching
from runs.admin.transcript import message_whole, transcript_page
from runs.models import Run
from runs.services.conversations import conversation_compact
from runs.services.deletion import conversation_delete
from runs.services.forks import conversation_fork

SHOWN_RUNS = 30


@admin.register(Conversation)
class ConversationAdmin(RecordAdmin):
    list_display = ("name", "run_count", "tenant", "used")
    used = moment_column("updated_at", "last used")
    ordering = ("-updated_at", "-id")
    search_fields = ("id",)
    search_help_text = "Words in messages, or an id"

    def get_queryset(self, request: HttpRequest) -> Any:
        runs = Run.objects.filter(conversation=OuterRef("id")).values("conversation").annotate(count=Count("id"))
        return super().get_queryset(request).annotate(run_total=Subquery(runs.values("count")))

    @admin.display(description="conversation")
    def name(self, conversation: Conversation) -> str:
        return markup.two_lines(conversation, conversation.id + (" · fork" if conversation.forked_from else ""))

    @admin.display(description="runs")
    def run_count(self, conversation: Any) -> int:
        return conversation.run_total or 0

    def get_search_results(self, request: HttpRequest, conversations: Any, term: str) -> Any:
        if term := term.strip():
            conversations, request.__dict__["matches"] = rows_matching(
                request, conversations, term, field="conversation_id", per_page=self.list_per_page
            )
        return conversations, False

    def list_prepare(self, request: HttpRequest, conversations: Any) -> None:
        matches = getattr(request, "matches", {})
        ids = [matches[each.id] for each in conversations if each.id in matches]
        found = hits_of(ids, request.GET.get("q", "")[:MAX_SEARCH_CHARACTERS], tenant=None)
        hits = {hit.conversation_id: hit for hit in found}
        for conversation in conversations:
            conversation.hit = hits.get(conversation.id)

    def get_list_display(self, request: HttpRequest) -> Any:
        if not (term := request.GET.get("q", "").strip()[:MAX_SEARCH_CHARACTERS]):
            return self.list_display

        def match(conversation: Any) -> str:
            if not (hit := conversation.hit):
                return ""
            pieces = [
                format_html("<mark>{}</mark>", text) if is_hit else text
                for text, is_hit in highlight(hit.snippet, term)
            ]
            link = f"{url_of(conversation)}?start={hit.message_id}#message-{hit.message_id}"
            return format_html('<a class="snippet" href="{}">{}</a>', link, format_html_join("", "{}", zip(pieces)))

        return ("name", match, "used")

    def show(self, request: HttpRequest, conversation: Conversation) -> HttpResponse:
        runs = brief_runs().filter(conversation=conversation)
        if before := clean(request.GET.get("runs_before", "")):
            runs = runs.filter(id__lt=before)
        runs = list(runs[: SHOWN_RUNS + 1]) if request.user.has_perm("runs.view_run") else []
        return self.page(
            request,
            conversation,
            "runs/conversation.html",
            transcript=transcript_page(request, conversation.messages.all()),
            runs=runs[:SHOWN_RUNS],
            older_runs=runs[SHOWN_RUNS - 1].id if runs[SHOWN_RUNS:] else "",
            continue_url=f"{reverse('admin:runs_run_add')}?{urlencode({'conversation_id': conversation.id})}",
        )

    def has_fork_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("conversations.add_conversation")

    def has_discard_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perms(["conversations.delete_conversation", "runs.delete_run"])

    @verb("fork", "Forked.")
    def fork(self, request: HttpRequest, conversation: Conversation) -> str:
        caller = caller_of(request, conversation.tenant)
        fork, count = on_loop(conversation_fork(caller=caller, conversation_id=conversation.id))
        self.message_user(request, f"This is the fork, with a copy of all {count:,} messages.", "success")
        return url_of(fork)

    @verb("change", "Compacted.")
    def compact(self, request: HttpRequest, conversation: Conversation) -> str:
        caller = caller_of(request, conversation.tenant)
        done = on_loop(conversation_compact(caller=caller, conversation_id=conversation.id))
        outcome = f"The model is now sent {done.messages_after} messages in place of {done.messages_before}."
        self.message_user(request, outcome if done.compacted else "It is too short to compact.", "success")
        return url_of(conversation)

    @verb("discard", "Deleted.")
    def discard(self, request: HttpRequest, conversation: Conversation) -> str:
        on_loop(conversation_delete(caller=caller_of(request, conversation.tenant), conversation_id=conversation.id))
        self.message_user(request, f"“{conversation}” and its runs are deleted.", "success")
        return reverse("admin:conversations_conversation_changelist")

    @subpage
    def export(self, request: HttpRequest, conversation: Conversation) -> HttpResponse:
        lines = conversation_export(caller=caller_of(request, conversation.tenant), conversation_id=conversation.id)
        disposition = content_disposition_header(True, f"{conversation.id}.ndjson")
        return HttpResponse(lines, content_type="application/x-ndjson", headers={"Content-Disposition": disposition})

    @subpage
    def message(self, request: HttpRequest, conversation: Conversation) -> HttpResponse:
        return message_whole(request, conversation.messages.all())
