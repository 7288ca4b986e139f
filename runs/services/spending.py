"""What runs have cost, by day, model and workspace. Days are UTC, as for the daily cap."""

from collections import defaultdict
from datetime import UTC, date, datetime, time, timedelta

from django.db.models import Max, QuerySet, Sum
from django.utils import timezone

from harness_site.text import new_id
from runs.models import DailySpend, Run

DAYS = 14
UNKNOWN_COSTS = (Run.CostStatus.UNPRICED_MODEL, Run.CostStatus.PROVIDER_UNREPORTED)

DailyCosts = dict[date, dict[str, float]]
"""Each day, oldest first, with what each model cost on it."""


def daily_costs(days: int = DAYS) -> DailyCosts:
    today = timezone.now().date()
    costs: DailyCosts = {today - timedelta(days=ago): {} for ago in reversed(range(days))}
    spent = DailySpend.objects.filter(day__range=(min(costs), today), cost_usd__gt=0)
    for day, model, cost in spent.values_list("day", "model").annotate(Sum("cost_usd")):
        costs[day][model] = cost
    return costs


def model_costs(costs: DailyCosts) -> dict[str, float]:
    totals: defaultdict[str, float] = defaultdict(float)
    for by_model in costs.values():
        for model, cost in by_model.items():
            totals[model] += cost
    return _highest_first(totals)


def workspace_costs(since: date) -> dict[str, float]:
    """The costs of existing runs that started after `since`. Work in a clone counts for its repository."""
    spenders = _runs_since(since).filter(own_usd__gt=0)
    totals: defaultdict[str, float] = defaultdict(float)
    groups = list(spenders.values_list("workspace").annotate(Max("id"), Sum("own_usd")))
    samples = Run.objects.only("caller").in_bulk([run_id for _, run_id, _ in groups])
    for workspace, run_id, cost in groups:
        totals[(run_id in samples and samples[run_id].caller.origin) or workspace] += cost
    return _highest_first(totals)


def unknown_cost_count(since: date) -> int:
    return _runs_since(since).filter(parent=None, cost_status__in=UNKNOWN_COSTS).count()


def _runs_since(day: date) -> QuerySet[Run]:
    # Ids sort by age, and have an index.
    return Run.objects.filter(id__gte=new_id("run", datetime.combine(day, time(), UTC)))


def _highest_first(costs: dict[str, float]) -> dict[str, float]:
    return dict(sorted(costs.items(), key=lambda item: -item[1]))
