import msgspec
from msgspec import Struct
from rest_framework.views import APIView

from harness_site.api import described_only, endpoint
from harness_site.caller import Caller, Scope
from harness_site.db import on_loop
from harness_site.errors import Invalid
from harness_site.text import clean
from runs import questions, services, watch, webhooks, wire
from runs.api.consumers import StatusQuery
from runs.api.conversations import CompactBody
from runs.conversations import conversation_compact, run_context
from runs.reports import RunDetail, RunSummary
from runs.tool import Args


class PromptBody(Args):
    prompt: str


class ContinueBody(PromptBody):
    queue: bool = False


class AnswersBody(Args):
    answers: dict[str, str | list[str]] | str


class Todos(Struct):
    todos: list[wire.Todo]


class RunsApi(APIView):
    @endpoint()
    def get(self, caller: Caller, query: wire.ListRunsArgs) -> wire.RunPage:
        """List runs, newest first."""
        return watch.run_page(*services.run_list(caller=caller, **msgspec.structs.asdict(query)))

    @endpoint(202)
    def post(self, caller: Caller, body: wire.RunRequest) -> wire.Started:
        """Start a run. The same `Idempotency-Key` header gives the same run."""
        if key := clean(self.request.META.get("HTTP_IDEMPOTENCY_KEY", "")):
            if len(key) > 128:
                raise Invalid("An Idempotency-Key may have 128 characters.")
            body.idempotency_key = key
        return watch.run_started(services.run_start(caller=caller, request=body))


class RunApi(APIView):
    @endpoint()
    def get(self, caller: Caller, run_id: str) -> RunDetail:
        """A run, with its messages, usage and cost."""
        return RunDetail.of(services.run_get(caller=caller, run_id=run_id))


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
        returns=wire.RunStatus,
    )


class SummaryApi(APIView):
    @endpoint()
    def get(self, caller: Caller, run_id: str) -> RunSummary:
        """The run's steps, tokens, cost and tool calls."""
        return RunSummary.of(services.run_get(caller=caller, run_id=run_id))


class InputApi(APIView):
    @endpoint()
    def get(self, caller: Caller, run_id: str) -> wire.PendingInput:
        """The question that the run waits on."""
        return questions.question_view(questions.question_pending(services.run_get(caller=caller, run_id=run_id)))

    @endpoint(202)
    def post(self, caller: Caller, run_id: str, body: AnswersBody) -> wire.Acknowledged:
        """Answer it: a map from each question to its answer, or free text."""
        questions.question_answer(caller=caller, run_id=run_id, answers=body.answers)
        return wire.Acknowledged("accepted", run_id)


class SteerApi(APIView):
    @endpoint(202)
    def post(self, caller: Caller, run_id: str, body: PromptBody) -> wire.Acknowledged:
        """Give an active run more guidance."""
        services.run_steer(caller=caller, run_id=run_id, message=body.prompt)
        return wire.Acknowledged("accepted", run_id)


class CancelApi(APIView):
    @endpoint()
    def post(self, caller: Caller, run_id: str) -> wire.Acknowledged:
        """Stop a run, and its subagents."""
        services.run_cancel(caller=caller, run_id=run_id)
        return wire.Acknowledged("cancelling", run_id)


class ContinueApi(APIView):
    @endpoint(202)
    def post(self, caller: Caller, run_id: str, body: ContinueBody) -> wire.Started:
        """Start the conversation's next run, with this one's settings. Until this one has ended, only with `queue`."""
        return watch.run_started(
            services.run_continue(caller=caller, run_id=run_id, prompt=body.prompt, queue=body.queue)
        )


class RunCompactApi(APIView):
    @endpoint()
    def post(self, caller: Caller, run_id: str, body: CompactBody) -> wire.Compacted:
        """Compact the run's conversation."""
        run = services.run_get_to_direct(caller=caller, run_id=run_id)
        terms = msgspec.structs.asdict(body)
        return on_loop(conversation_compact(caller=caller, conversation_id=run.conversation_id, **terms))


class TodosApi(APIView):
    @endpoint()
    def get(self, caller: Caller, run_id: str) -> Todos:
        """The agent's own plan."""
        return Todos(services.run_get(caller=caller, run_id=run_id).progress.todos)


class ContextApi(APIView):
    @endpoint()
    def get(self, caller: Caller, run_id: str) -> wire.Context:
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
