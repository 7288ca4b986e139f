import msgspec
from django.http import HttpResponse
from msgspec import Struct
from rest_framework.views import APIView

from conversations import services, shapes
from conversations.prices import ModelEntry, model_list
from conversations.search import conversation_search
from harness_site.auth.caller import Caller, Scope
from harness_site.db import on_loop
from harness_site.rest.api import PageQuery, endpoint
from runs.services.conversations import conversation_compact
from runs.services.deletion import conversation_cleanup, conversation_delete
from runs.services.forks import conversation_fork
from runs.services.runs import run_list
from runs.services.status import run_page
from runs.shapes import Compacted, Natural, RunPage
from runs.toolkit.tool import Args


class SearchQuery(Args):
    q: str
    limit: int = 20
    cursor: str = ""


class CompactBody(Args):
    keep_from_step: Natural | None = None
    summary: str = ""


class CleanupBody(Args):
    max_age_days: float


class Deleted(Struct):
    deleted: int


class Models(Struct):
    models: list[ModelEntry]


class ConversationsApi(APIView):
    @endpoint()
    def get(self, caller: Caller, query: PageQuery) -> shapes.ConversationPage:
        """List conversations, last used first."""
        page, cursor = services.conversation_list(caller=caller, limit=query.limit, cursor=query.cursor)
        return shapes.ConversationPage(list(map(shapes.ConversationView.of, page)), cursor)


class SearchApi(APIView):
    @endpoint()
    def get(self, caller: Caller, query: SearchQuery) -> shapes.SearchResults:
        """Find what users and the agent said, newest first."""
        page = conversation_search(caller=caller, query=query.q, limit=query.limit, cursor=query.cursor)
        return shapes.SearchResults(*page)


class CleanupApi(APIView):
    @endpoint()
    def post(self, caller: Caller, body: CleanupBody) -> Deleted:
        """Delete conversations, with their runs, that have not been used for that many days."""
        return Deleted(on_loop(conversation_cleanup(caller=caller, max_age_days=body.max_age_days)))


class ConversationApi(APIView):
    @endpoint()
    def get(self, caller: Caller, conversation_id: str) -> shapes.ConversationView:
        """One conversation."""
        return shapes.ConversationView.of(services.conversation_get(caller=caller, conversation_id=conversation_id))

    @endpoint()
    def delete(self, caller: Caller, conversation_id: str) -> Deleted:
        """Delete a conversation and its runs."""
        on_loop(conversation_delete(caller=caller, conversation_id=conversation_id))
        return Deleted(1)


class MessagesQuery(PageQuery, kw_only=True):
    limit: int = 200


class MessagesApi(APIView):
    @endpoint()
    def get(self, caller: Caller, conversation_id: str, query: MessagesQuery) -> shapes.MessagePage:
        """Its messages, oldest first. Compaction removes none."""
        page, cursor = services.message_list(
            caller=caller, conversation_id=conversation_id, limit=query.limit, cursor=query.cursor
        )
        return shapes.MessagePage(list(map(shapes.MessageView.of, page)), cursor)


class ConversationRunsApi(APIView):
    @endpoint()
    def get(self, caller: Caller, conversation_id: str, query: PageQuery) -> RunPage:
        """Its runs, newest first."""
        services.conversation_get(caller=caller, conversation_id=conversation_id)
        page = run_list(caller=caller, conversation_id=conversation_id, limit=query.limit, cursor=query.cursor)
        return run_page(*page)


class ExportApi(APIView):
    @endpoint(media_type="application/x-ndjson")
    def get(self, caller: Caller, conversation_id: str) -> HttpResponse:
        """All of its messages, one JSON object per line."""
        lines = services.conversation_export(caller=caller, conversation_id=conversation_id)
        return HttpResponse(lines, content_type="application/x-ndjson")


class CompactApi(APIView):
    @endpoint()
    def post(self, caller: Caller, conversation_id: str, body: CompactBody) -> Compacted:
        """Replace the older messages with a summary, in what the model is sent."""
        terms = msgspec.structs.asdict(body)
        return on_loop(conversation_compact(caller=caller, conversation_id=conversation_id, **terms))


class ForkApi(APIView):
    @endpoint()
    def post(self, caller: Caller, conversation_id: str) -> shapes.Forked:
        """Copy its history and settings to a new conversation."""
        fork, count = on_loop(conversation_fork(caller=caller, conversation_id=conversation_id))
        return shapes.Forked(fork.id, conversation_id, count)


class ModelsApi(APIView):
    @endpoint()
    def get(self, caller: Caller) -> Models:
        """The configured models, with their prices."""
        caller.require(Scope.RUNS_READ)
        return Models(on_loop(model_list()))
