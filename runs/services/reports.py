"""A run's details and its summary, as clients get them."""

from datetime import datetime
from typing import Self

from msgspec import Struct

from conversations.models import Message, conversation_name
from harness_site.auth.caller import Permissions
from harness_site.config import config
from runs import shapes
from runs.models import Run
from runs.notify.notices import notices_of


def attempts_of(run: Run) -> list[shapes.Attempt]:
    """An attempt that was steered after it ended has several runs. Its cost is their total."""
    if not run.attempts:
        return []
    runs = list(run.subagents.defer("caller", "request", "progress", "prompt", "output"))

    def view(latest: Run) -> shapes.Attempt:
        costs = [each.cost_usd for each in runs if each.conversation_id == latest.conversation_id]
        cost_usd = None if None in costs else round(sum(filter(None, costs)), 10)
        return shapes.Attempt(
            latest.id, latest.has_passed if latest.has_ended else None, cost_usd, latest.branch or None
        )

    return [view(each) for run_id in run.attempts for each in runs if each.id == run_id]


def progress_of(run: Run) -> shapes.RunProgress | None:
    return None if run.has_ended else shapes.RunProgress(run.steps, run.progress.current, run.progress.todos)


class UsageTotals(Struct):
    prompt_tokens_total: int
    completion_tokens_total: int
    total_tokens: int
    last_turn_tokens: int


class CostTotals(Struct):
    cost_usd_total: float | None
    last_turn_cost_usd: float | None
    cost_status: str


class RunDetail(Struct):
    id: str
    run_id: str
    prompt: str
    model: str
    provider_name: str
    status: str
    stop_reason: str | None
    output: str
    error: str | None
    messages: list[shapes.Said]
    """The run's latest page of them. The conversation has all."""
    cost_usd: float | None
    usage_totals: UsageTotals
    cost_totals: CostTotals
    tenant_id: str
    conversation_id: str
    parent_run_id: str | None
    workspace: str
    branch: str | None
    files_changed: list[str]
    check: shapes.Check | None
    attempts: list[shapes.Attempt]
    pushed_to: str | None
    pull_request_url: str | None
    progress: shapes.RunProgress | None
    notices: list[str]
    permissions: Permissions
    admin_url: str
    created_at: datetime
    updated_at: datetime

    @classmethod
    def of(cls, run: Run) -> Self:
        latest = Message.objects.filter(run_id=run.id).order_by("-id").values_list("role", "content")
        total_tokens = run.prompt_tokens + run.completion_tokens
        return cls(
            id=run.id,
            run_id=run.id,
            prompt=run.prompt,
            model=run.model,
            provider_name=run.provider,
            status=run.status,
            stop_reason=run.stop_reason or None,
            output=run.output,
            error=run.error or None,
            messages=[shapes.Said(*message) for message in latest[: config.max_page_size]][::-1],
            cost_usd=run.cost_usd,
            usage_totals=UsageTotals(run.prompt_tokens, run.completion_tokens, total_tokens, run.last_turn_tokens),
            cost_totals=CostTotals(run.cost_usd, None if run.cost_usd is None else run.last_turn_usd, run.cost_status),
            tenant_id=run.tenant,
            conversation_id=conversation_name(run.conversation_id),
            parent_run_id=run.parent_id,
            workspace=run.workspace,
            branch=run.branch or None,
            files_changed=run.files_changed,
            check=run.checked,
            attempts=attempts_of(run),
            pushed_to=run.pushed_to or None,
            pull_request_url=run.pull_request_url or None,
            progress=progress_of(run),
            notices=notices_of(run.id),
            permissions=run.caller.permissions,
            admin_url=run.admin_url,
            created_at=run.created_at,
            updated_at=run.updated_at,
        )


class CallMade(Struct):
    tool_name: str
    step: int


class RunSummary(Struct):
    run_id: str
    status: str
    steps_taken: int
    total_prompt_tokens: int
    total_completion_tokens: int
    total_cost_usd: float | None
    cost_status: str
    tool_calls: list[CallMade]
    cache_hit_rate: float

    @classmethod
    def of(cls, run: Run) -> Self:
        turns = Message.objects.filter(run_id=run.id, role="assistant").order_by("id").values_list("details", flat=True)
        return cls(
            run_id=run.id,
            status=run.status,
            steps_taken=run.steps,
            total_prompt_tokens=run.prompt_tokens,
            total_completion_tokens=run.completion_tokens,
            total_cost_usd=run.cost_usd,
            cost_status=run.cost_status,
            tool_calls=[CallMade(call.name, turn.step) for turn in turns for call in turn.tool_calls],
            cache_hit_rate=run.cache_read_tokens / (run.prompt_tokens or 1),
        )
