"""What runs spend, and when they must stop."""

from collections.abc import Sequence
from datetime import UTC, datetime

from django.db.models import F

from conversations.messages import Turn, Usage
from conversations.prices import Pricing
from harness_site.config import config
from harness_site.db import query
from runs.models import DailySpend, Run

CostStatus = Run.CostStatus
SPEND_FIELDS = (
    *("prompt_tokens", "completion_tokens", "cache_read_tokens"),
    *("last_turn_tokens", "last_turn_usd", "own_usd", "cost_status"),
)


def spend_add(run: Run, turn: Turn, pricing: Pricing, sent: Sequence[Turn]) -> None:
    """Add a model's turn to the run's totals, in memory."""
    usage = turn.usage or Usage()
    run.prompt_tokens += usage.prompt_tokens
    run.completion_tokens += usage.completion_tokens
    run.cache_read_tokens += usage.cache_read_tokens
    run.last_turn_tokens = usage.prompt_tokens + usage.completion_tokens
    run.last_turn_usd = turn_cost(turn, pricing, sent)
    run.own_usd += run.last_turn_usd
    if not pricing.known:
        run.cost_status = CostStatus.UNPRICED_MODEL
    elif not turn.usage:
        run.cost_status = CostStatus.PROVIDER_UNREPORTED
    elif run.cost_status == CostStatus.PENDING:
        run.cost_status = CostStatus.AVAILABLE


def turn_cost(turn: Turn, pricing: Pricing, sent: Sequence[Turn]) -> float:
    """What counts toward the caps. Unreported use is not free: a guess stands in, and is never shown as the cost."""
    return pricing.cost(turn.usage or Usage(_guess_tokens(sent), _guess_tokens([turn]))) or 0


def _guess_tokens(turns: Sequence[Turn]) -> int:
    return sum(len(turn.content) + sum(len(call.arguments) for call in turn.tool_calls) for turn in turns) // 4


def spend_store(*, model: str, cost_usd: float, tokens: int, ancestors: Sequence[str] = ()) -> None:
    """Charge the day, and the runs that started the spender."""
    for run_id in reversed(ancestors):  # The order that a shared transaction must keep.
        Run.objects.filter(id=run_id).update(delegated_usd=F("delegated_usd") + cost_usd)
    table = DailySpend._meta.db_table
    query(
        f"INSERT INTO {table} (day, model, cost_usd, tokens) VALUES (%s, %s, %s, %s) ON CONFLICT (day, model) "
        f"DO UPDATE SET cost_usd = {table}.cost_usd + excluded.cost_usd, tokens = {table}.tokens + excluded.tokens "
        "RETURNING 1",
        *(_today(), model, cost_usd, tokens),
    )


def _today() -> str:
    return datetime.now(UTC).date().isoformat()


def limit_reached(lineage: Sequence[str]) -> str:
    """The cap that forbids these runs another model call, or ""."""
    rows = query(
        f"SELECT '', SUM(cost_usd), %s FROM {DailySpend._meta.db_table} WHERE day = %s UNION ALL "
        f"SELECT id, own_usd + delegated_usd, max_cost_usd FROM {Run._meta.db_table} "
        f"WHERE id IN ({', '.join(['%s'] * len(lineage)) or 'NULL'})",
        *(config.max_cost_per_day_usd, _today(), *lineage),
    )
    for run_id, spent, cap in rows:
        if spent and spent >= cap:
            if run_id:
                return f"Run {run_id} has spent ${spent:.4f} of its ${cap:g} (max_cost_usd)."
            return f"Today's runs have spent ${spent:.4f} of ${cap:g} (HARNESS_MAX_COST_PER_DAY_USD)."
    return ""
