"""Cost by day and model, as the home page's chart."""

from datetime import date
from typing import Any

from harness_site.config import config
from runs.services.spending import daily_costs, model_costs

NAMED_MODELS = 4
OTHERS = "other models"


def spend_chart() -> dict[str, Any]:
    daily = daily_costs()
    days, by_model = list(daily), model_costs(daily)
    named = list(by_model)[:NAMED_MODELS]
    series = [*named, OTHERS] if len(by_model) > NAMED_MODELS else named
    costs = {day: dict.fromkeys(series, 0.0) for day in days}
    for day in days:
        for model, cost in daily[day].items():
            costs[day][model if model in named else OTHERS] += cost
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
        "today": totals[days[-1]],
        "total": sum(totals.values()),
        "cap": config.max_cost_per_day_usd,
    }
