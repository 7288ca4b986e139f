import sys
from argparse import ArgumentParser
from typing import Any

from harness_site.commands import HarnessCommand, count_argument
from harness_site.config import config
from harness_site.errors import Invalid
from harness_site.screen import Screen
from harness_site.ui.markup import counted, folder_name, usd
from runs.management.report import json_for_terminal
from runs.services.spending import DAYS, daily_costs, model_costs, unknown_cost_count, workspace_costs

MAX_DAYS = 3660


class Command(HarnessCommand):
    help = "Show what runs have cost, by day, model and workspace."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--days", type=count_argument, default=DAYS, metavar="N", help=f"Default: {DAYS}.")
        parser.add_argument("--json", action="store_true", help="Print it as JSON.")

    def handle(self, *, days: int, json: bool, **options: Any) -> None:
        if days > MAX_DAYS:
            raise Invalid(f"--days may be at most {MAX_DAYS}.")
        costs = daily_costs(days)
        by_day = {day.isoformat(): sum(each.values()) for day, each in costs.items() if each}
        by_model, by_workspace = model_costs(costs), workspace_costs(min(costs))
        total, today = sum(by_day.values()), sum(costs[max(costs)].values())
        other, unknown = max(0, round(total - sum(by_workspace.values()), 8)), unknown_cost_count(min(costs))
        if json:
            figures = {
                "days": days,
                "total_usd": total,
                "today_usd": today,
                "max_cost_per_day_usd": config.max_cost_per_day_usd,
                "by_day": by_day,
                "by_model": by_model,
                "by_workspace": by_workspace,
                "other_usd": other,
                "runs_of_unknown_cost": unknown,
            }
            self.stdout.write(json_for_terminal(figures))
            return

        screen = Screen(sys.stdout)
        summary = f"{usd(total)} in {counted(days, 'day')}. Today {usd(today)}, of {usd(config.max_cost_per_day_usd)}."
        lines = [screen.paint(line, "bold") for line in screen.wrap(summary)]
        folders = {folder_name(path): cost for path, cost in by_workspace.items()}
        if other:
            folders["(deleted or earlier runs, summaries)"] = other
        for title, rows in (("DAY (UTC)", by_day), ("MODEL", by_model), ("WORKSPACE", folders)):
            if rows:
                cells = [(f"{usd(cost):>9}", name) for name, cost in rows.items()]
                lines += ["", screen.paint(f"{'COST':>9}  {title}", "dim")]
                lines += [f"{cost}  " + f"\n{'':11}".join(screen.wrap(name, indent=11)) for cost, name in cells]
        if unknown:
            note = f"The true cost of {counted(unknown, 'run')} is unknown. What counted toward the caps is included."
            lines += ["", *screen.wrap(note)]
        self.stdout.write("\n".join(lines))
