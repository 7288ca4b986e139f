from argparse import ArgumentParser
from typing import Any

from conversations.models import Price
from conversations.own_prices import PRICE_FIELDS, price_list, price_remove, price_set
from harness_site.commands import HarnessCommand
from harness_site.text import json_text, printable

HEADER = ("MODEL", "INPUT", "OUTPUT", "CACHE READ", "CACHE WRITE", "WINDOW")


class Command(HarnessCommand):
    help = "Set, list and remove your own prices and context windows for models."

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        setting = actions.add_parser("set", help="In US dollars for a million tokens. Omitted values are unchanged.")
        setting.add_argument("model", help="As a run names it: name or provider/name.")
        for kind in ("input", "output", "cache-read", "cache-write"):
            setting.add_argument(f"--{kind}", dest=f"{kind.replace('-', '_')}_usd", type=float, metavar="USD")
        setting.add_argument("--window", dest="context_window", type=int, metavar="TOKENS")
        actions.add_parser("list", help="List those that you have set.").add_argument("--json", action="store_true")
        actions.add_parser("remove", help="Use the published price and window again.").add_argument("model")

    def handle(self, *, action: str, **options: Any) -> None:
        if action == "set":
            given = {field: options[field] for field in PRICE_FIELDS if options[field] is not None}
            self.write_table(HEADER, [_row(price_set(model=options["model"], **given))])
        elif action == "remove":
            price_remove(model=options["model"])
            self.stdout.write(f"Removed the price of {printable(options['model'])}.")
        elif options["json"]:
            rows = [{field: getattr(price, field) for field in ("model", *PRICE_FIELDS)} for price in price_list()]
            self.stdout.write(json_text({"prices": rows}))
        else:
            self.write_table(HEADER, map(_row, price_list()), if_empty="None is set, so the published prices apply.")


def _row(price: Price) -> list[str]:
    values = (getattr(price, field) for field in PRICE_FIELDS)
    return [printable(price.model), *("-" if value is None else f"{value:.10g}" for value in values)]
