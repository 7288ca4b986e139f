"""Cost by day and model, as the home page's chart."""

from collections import defaultdict
from datetime import date, timedelta
from typing import Any

from django.utils import timezone

from harness_site.config import config
from runs.models import DailySpend

DAYS = 14
NAMED_MODELS = 4
OTHERS = "other models"


def spend_chart() -> dict[str, Any]:
    today = timezone.now().date()
    days = [today - timedelta(days=ago) for ago in reversed(range(DAYS))]
    rows = list(DailySpend.objects.filter(day__range=(days[0], today), cost_usd__gt=0))
    by_model: defaultdict[str, float] = defaultdict(float)
    for row in rows:
        by_model[row.model] += row.cost_usd
    named = sorted(by_model, key=by_model.__getitem__, reverse=True)[:NAMED_MODELS]
    series = [*named, OTHERS] if len(by_model) > NAMED_MODELS else named
    costs = {day: dict.fromkeys(series, 0.0) for day in days}
    for row in rows:
        costs[row.day][row.model if row.model in named else OTHERS] += row.cost_usd
    totals = {day: sum(costs[day].values()) for day in days}
    peak = max(totals.values())

    def bars(day: date) -> list[dict[str, Any]]:
        return [
            {"series": index, "model": model, "cost": cost, "percent": f"{100 * cost / peak:.1f}"}
            for index, (model, cost) in enumerate(costs[day].items())
            if cost
        ]

    return {
        "days": [{"day": day, "total": totals[day], "bars": bars(day)} for day in days],
        "models": {model: sum(costs[day][model] for day in days) for model in series},
        "peak": peak,
        "today": totals[today],
        "total": sum(totals.values()),
        "cap": config.max_cost_per_day_usd,
    }
