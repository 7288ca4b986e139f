import msgspec
from msgspec import Struct
from rest_framework.views import APIView

from harness_site.auth.caller import Caller, Scope
from harness_site.db import on_loop
from harness_site.errors import Invalid
from harness_site.rest.api import described_only, endpoint
from harness_site.text import clean
from runs import shapes
from runs.api.consumers import StatusQuery
from runs.api.conversations import CompactBody
from runs.notify import webhooks
from runs.services import questions
from runs.services.conversations import conversation_compact, run_context
from runs.services.reports import RunDetail, RunSummary
from runs.services.runs import run_cancel, run_continue, run_get, run_get_to_direct, run_list, run_start, run_steer
from runs.services.status import run_page, run_started
from runs.toolkit.tool import Args


class PromptBody(Args):
    prompt: str


class ContinueBody(PromptBody):
    queue: bool = False
    check: str | None = None


class AnswersBody(Args):
    answers: dict[str, str | list[str]] | str


class Todos(Struct):
    todos: list[shapes.Todo]


class RunsApi(APIView):
    @endpoint()
    def get(self, caller: Caller, query: shapes.ListRunsArgs) -> shapes.RunPage:
        """List runs, newest first."""
        return run_page(*run_list(caller=caller, **msgspec.structs.asdict(query)))

    @endpoint(202)
    def post(self, caller: Caller, body: shapes.RunRequest) -> shapes.Started:
        """Start a run. The same `Idempotency-Key` header gives the same run."""
        if key := clean(self.request.META.get("HTTP_IDEMPOTENCY_KEY", "")):
            if len(key) > 128:
                raise Invalid("An Idempotency-Key may have 128 characters.")
            body.idempotency_key = key
        return run_started(run_start(caller=caller, request=body))


class RunApi(APIView):
    @endpoint()
    def get(self, caller: Caller, run_id: str) -> RunDetail:
        """A run, with its messages, usage and cost."""
        return RunDetail.of(run_get(caller=caller, run_id=run_id))


class ServerSentEvent(Struct):
    id: str
    event: str
    data: str


class EventsApi(APIView):
    get = described_only(
        "The run's events, from the start or after `Last-Event-ID`, to the terminal one.",
        returns=ServerSentEvent,
        media_type="text/event-stream",
    )


class StatusApi(APIView):
    get = described_only(
        "The run's status, in under 8 KB. With `wait_seconds`, as soon as it ends or needs a person.",
        query=StatusQuery,
        returns=shapes.RunStatus,
    )


class SummaryApi(APIView):
    @endpoint()
    def get(self, caller: Caller, run_id: str) -> RunSummary:
        """The run's steps, tokens, cost and tool calls."""
        return RunSummary.of(run_get(caller=caller, run_id=run_id))


class InputApi(APIView):
    @endpoint()
    def get(self, caller: Caller, run_id: str) -> shapes.PendingInput:
        """The question that the run waits on."""
        return questions.question_view(questions.question_pending(run_get(caller=caller, run_id=run_id)))

    @endpoint(202)
    def post(self, caller: Caller, run_id: str, body: AnswersBody) -> shapes.Acknowledged:
        """Answer it: a map from each question to its answer, or free text."""
        questions.question_answer(caller=caller, run_id=run_id, answers=body.answers)
        return shapes.Acknowledged("accepted", run_id)


class SteerApi(APIView):
    @endpoint(202)
    def post(self, caller: Caller, run_id: str, body: PromptBody) -> shapes.Acknowledged:
        """Give an active run more guidance."""
        run_steer(caller=caller, run_id=run_id, message=body.prompt)
        return shapes.Acknowledged("accepted", run_id)


class CancelApi(APIView):
    @endpoint()
    def post(self, caller: Caller, run_id: str) -> shapes.Acknowledged:
        """Stop a run, and its subagents."""
        run_cancel(caller=caller, run_id=run_id)
        return shapes.Acknowledged("cancelling", run_id)


class ContinueApi(APIView):
    @endpoint(202)
    def post(self, caller: Caller, run_id: str, body: ContinueBody) -> shapes.Started:
        """Start the conversation's next run, with this one's settings. Until this one has ended, only with `queue`."""
        run = run_continue(caller=caller, run_id=run_id, prompt=body.prompt, queue=body.queue, check=body.check)
        return run_started(run)


class ReplyApi(APIView):
    @endpoint(202)
    def post(self, caller: Caller, run_id: str, body: PromptBody) -> shapes.Started:
        """Answer the run's question if it has one open, and else queue the conversation's next run."""
        return run_started(questions.run_reply(caller=caller, run_id=run_id, prompt=body.prompt))


class RunCompactApi(APIView):
    @endpoint()
    def post(self, caller: Caller, run_id: str, body: CompactBody) -> shapes.Compacted:
        """Compact the run's conversation."""
        run = run_get_to_direct(caller=caller, run_id=run_id)
        terms = msgspec.structs.asdict(body)
        return on_loop(conversation_compact(caller=caller, conversation_id=run.conversation_id, **terms))


class TodosApi(APIView):
    @endpoint()
    def get(self, caller: Caller, run_id: str) -> Todos:
        """The agent's own plan."""
        return Todos(run_get(caller=caller, run_id=run_id).progress.todos)


class ContextApi(APIView):
    @endpoint()
    def get(self, caller: Caller, run_id: str) -> shapes.Context:
        """How full the model's context window is."""
        return on_loop(run_context(caller=caller, run_id=run_id))


class WebhookSecret(Struct):
    secret: str


class WebhookSecretApi(APIView):
    @endpoint()
    def get(self, caller: Caller) -> WebhookSecret:
        """The secret with which this tenant's webhooks are signed."""
        caller.require(Scope.RUNS_WRITE)
        return WebhookSecret(webhooks.webhook_secret(caller.tenant))
