import pytest

from conversations.messages import Usage
from conversations.models import Price
from conversations.prices import model_list, pricing_get
from conversations.providers import model_resolve
from harness_site.db import db

pytestmark = [pytest.mark.anyio, pytest.mark.django_db(transaction=True), pytest.mark.usefixtures("served")]


@pytest.mark.parametrize(
    ("name", "listed_as"),
    [
        ("gpt-4.1-mini", "gpt-4.1-mini"),
        ("claude-sonnet-4-5", "claude-sonnet-4-5"),
        ("gemini/gemini-2.5-pro", "gemini-2.5-pro"),
        ("openai/some-router/claude-opus-5", "claude-opus-5"),
    ],
)
async def test_cached_tokens_and_long_prompts_cost_what_the_price_list_says(name, listed_as):
    import genai_prices

    pricing = await pricing_get(model_resolve(name))
    for prompt in (10_000, 300_000):
        usage = genai_prices.Usage(
            input_tokens=prompt, output_tokens=700, cache_read_tokens=5000, cache_write_tokens=900
        )
        expected = float(genai_prices.calc_price(usage, listed_as).total_price)
        assert pricing.cost(Usage(prompt, 700, 5000, 900)) == pytest.approx(expected)


@pytest.mark.parametrize("name", ["nobodys-model", "ollama/gpt-oss-20b"])
async def test_an_unknown_price_is_not_zero(name):
    pricing = await pricing_get(model_resolve(name))
    assert (pricing.known, pricing.cost(Usage(10, 10))) == (False, None)


async def test_the_owners_price_is_used():
    await db(Price.objects.create, model="ollama/qwen", input_usd=2, output_usd=4, cache_read_usd=0)
    assert (await pricing_get(model_resolve("ollama/qwen"))).cost(Usage(3_000_000, 1_000_000, 2_000_000)) == 6


async def test_the_list_has_the_default_model_and_those_that_the_owner_priced():
    await db(Price.objects.create, model="ollama/qwen", input_usd=2, output_usd=4)
    await db(Price.objects.create, model="gpt-6.2-sol", context_window=5000)
    default, own = await model_list()
    assert (default.id, default.default, default.context_window) == ("gpt-6.2-sol", True, 5000)
    assert (default.usd_per_million_tokens["input"], own.id, own.default) == (2, "ollama/qwen", False)
