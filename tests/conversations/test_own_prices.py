"""The `price` command."""

import io
import json

import pytest
from django.core.management import CommandError, call_command

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def _in_this_database(monkeypatch):
    monkeypatch.setattr("harness_site.commands.database_prepare", lambda: None)


def price(arguments):
    call_command("price", *arguments.split(" "), stdout=(out := io.StringIO()))
    return out.getvalue()


def test_setting_one_figure_keeps_the_others():
    price("set ollama/m --input 0 --output 2.5")
    price("set ollama/m --window 64000")

    [row] = json.loads(price("list --json"))["prices"]
    assert (row["model"], row["input_usd"], row["output_usd"], row["context_window"]) == ("ollama/m", 0, 2.5, 64000)
    assert price("list").splitlines()[1].split() == ["ollama/m", "0", "2.5", "-", "-", "64000"]


def test_a_removed_price_is_gone():
    price("set m --window 64000")
    price("remove m")

    assert "published prices apply" in price("list")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("set m", "Give an input and an output price"),
        ("set m --input 1", "Give both"),
        ("set m --input -1 --output 1", "greater than or equal to 0"),
        ("set m --input nan --output inf", "must be a number"),
        ("set m --window 128", "greater than or equal to 1000"),
        (f"set m --window {10**400}", "at most"),
        ("set a\tb --window 5000", "without spaces"),
        ("remove m", "No price is set"),
    ],
    ids=range(8),
)
def test_a_bad_figure_is_refused_with_its_cause_and_nothing_is_stored(arguments, cause):
    with pytest.raises(CommandError, match=cause):
        price(arguments)
    assert json.loads(price("list --json")) == {"prices": []}
