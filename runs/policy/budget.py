"""What runs spend, and when they must stop."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from django.db.models import F

from conversations.messages import Turn, Usage
from conversations.prices import Pricing, pricing_get
from conversations.providers import Model
from harness_site.config import config
from harness_site.db import IS_SQLITE, db, query, transaction
from harness_site.errors import HarnessError
from runs.models import DailySpend, Run

CostStatus = Run.CostStatus
SPEND_FIELDS = (
    "prompt_tokens",
    "completion_tokens",
    "cache_read_tokens",
    "last_turn_tokens",
    "last_turn_usd",
    "own_usd",
)
# On PostgreSQL the day's total is spread over several rows, or every step of every run would wait for the same one.
_PART = "0" if IS_SQLITE else "mod(pg_backend_pid(), 256)"


class Spend(NamedTuple):
    """The tokens and cost of one model reply."""

    usage: Usage
    usd: float
    """What counts toward the caps. Where the price or the usage is unknown it is an estimate, and is not shown."""
    status: CostStatus


class CapReached(HarnessError):
    """Stops the retries of a model request."""

    status = 409
    code = "cost_limit"


def spend_of(turn: Turn, pricing: Pricing) -> Spend:
    if pricing.cost(turn.usage) is not None:
        status = CostStatus.AVAILABLE
    else:
        status = CostStatus.PROVIDER_UNREPORTED if pricing.known else CostStatus.UNPRICED_MODEL
    return Spend(turn.usage or Usage(), pricing.counted(turn.usage or turn.estimate or Usage()), status)


def spend_add(run: Run, spend: Spend) -> None:
    """Add to the run's totals, in memory."""
    run.prompt_tokens += spend.usage.prompt_tokens
    run.completion_tokens += spend.usage.completion_tokens
    run.cache_read_tokens += spend.usage.cache_read_tokens
    run.last_turn_tokens, run.last_turn_usd = spend.usage.total_tokens, spend.usd
    run.own_usd += spend.usd
    if spend.status != CostStatus.AVAILABLE or run.cost_status == CostStatus.PENDING:
        run.cost_status = spend.status


def delegated_load(run: Run) -> None:
    """Load the costs that `spend_store` charged to this run for other runs. Store the run's own changes first."""
    statement = f"SELECT delegated_usd, cost_status FROM {Run._meta.db_table} WHERE id = %s"
    [(run.delegated_usd, run.cost_status)] = query(statement, run.id)


def spend_store(spend: Spend, *, model: str, ancestors: Sequence[str] = ()) -> None:
    """Charge the day, and the runs that started the spender."""
    unknown = {} if spend.status == CostStatus.AVAILABLE else {"cost_status": spend.status}
    for run_id in ancestors:  # Outermost first, which is the order in which runs are locked.
        Run.objects.filter(id=run_id).update(delegated_usd=F("delegated_usd") + spend.usd, **unknown)
    table = DailySpend._meta.db_table
    query(
        f"INSERT INTO {table} (day, model, part, cost_usd, tokens) VALUES (%s, %s, {_PART}, %s, %s) "
        "ON CONFLICT (day, model, part) "
        f"DO UPDATE SET cost_usd = {table}.cost_usd + excluded.cost_usd, tokens = {table}.tokens + excluded.tokens "
        "RETURNING 1",
        *(_today(), model, spend.usd, spend.usage.total_tokens),
    )


async def lost_reply_charge(model: Model, lineage: Sequence[str], turn: Turn) -> None:
    """An `OnLost`, for a request that is not a step of a run."""
    spend = spend_of(turn, await pricing_get(model))
    await db(transaction()(spend_store), spend, model=model.name, ancestors=lineage)
    if cap := await db(limit_reached, lineage):
        raise CapReached(cap)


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
