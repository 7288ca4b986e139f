"""What a model costs and how much it can read: the owner's word first, then `genai-prices`."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING

import msgspec
from cachetools import TTLCache

from conversations.messages import Usage
from conversations.models import Price
from conversations.providers import Model, models_configured
from harness_site.db import db

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, TieredPrices

UNKNOWN_CONTEXT_WINDOW = 32_768
FAKE_PRICE = Price(input_usd=1, output_usd=2, context_window=200_000)

_cache: TTLCache[str, "Pricing"] = TTLCache(256, ttl=3)


class Pricing(msgspec.Struct, frozen=True):
    context_window: int
    own: Price | None = None
    published: "ModelInfo | None" = None

    @property
    def known(self) -> bool:
        return bool(self.own or self.published)

    def cost(self, usage: Usage | None) -> float | None:
        """In US dollars, or None when either the price or the usage is unknown."""
        if usage is None:
            return None
        if usage.billed_usd is not None:
            return usage.billed_usd
        read = min(usage.cache_read_tokens, usage.prompt_tokens)
        written = min(usage.cache_write_tokens, usage.prompt_tokens - read)
        tokens = {
            "input": usage.prompt_tokens - read - written,
            "output": usage.completion_tokens,
            "cache_read": read,
            "cache_write": written,
        }
        rates = self.rates(usage.prompt_tokens)
        return round(sum(rates[kind] * count for kind, count in tokens.items()) / 1e6, 12) if rates else None

    def rates(self, prompt_tokens: int = 0) -> dict[str, float] | None:
        """Today's dollars for a million tokens of each kind. Some models charge more past a size of prompt."""
        kinds = ("input", "output", "cache_read", "cache_write")
        if self.own:
            given = {kind: getattr(self.own, f"{kind}_usd") for kind in kinds}
        elif self.published:
            prices = self.published.get_prices(datetime.now(UTC))
            given = {kind: _tier(getattr(prices, f"{kind}_mtok"), prompt_tokens) for kind in kinds}
        else:
            return None
        return {kind: float((given["input"] or 0) if rate is None else rate) for kind, rate in given.items()}


def _tier(price: "Decimal | TieredPrices | None", prompt_tokens: int) -> Decimal | None:
    if price is None or isinstance(price, Decimal):
        return price
    return next((tier.price for tier in reversed(price.tiers) if prompt_tokens > tier.start), price.base)


async def pricing_get(model: Model) -> Pricing:
    if (pricing := _cache.get(model.id)) is None:
        own = await db(_own, model)
        published = None if model.provider == "fake" else await asyncio.to_thread(_published, model)
        window = (own and own.context_window) or (published and published.context_window) or UNKNOWN_CONTEXT_WINDOW
        pricing = _cache[model.id] = Pricing(window, own if own and own.input_usd is not None else None, published)
    return pricing


def is_priced(model: Model) -> bool:
    """ORM code."""
    return bool(((own := _own(model)) and own.input_usd is not None) or _published(model))


def _own(model: Model) -> Price | None:
    names = (model.id, model.remote_name)
    prices = {price.model: price for price in Price.objects.filter(model__in=names)}
    return prices.get(names[0]) or prices.get(names[1]) or (FAKE_PRICE if model.provider == "fake" else None)


def _published(model: Model) -> "ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot

    name, endpoint = model.remote_name, model.endpoint
    if endpoint.is_local:
        return None  # A hosted model of the same name has another price and another window.
    searches: list[tuple[str, str | None, str | None]] = [(name, endpoint.price_list or endpoint.name, None)]
    if endpoint.is_moved:
        searches = [(name, None, endpoint.url), *searches, (name, None, None), (name.rpartition("/")[2], None, None)]
    for reference, provider, url in searches:
        with suppress(LookupError):
            return get_snapshot().find_provider_model(reference, None, provider, url)[1]
    return None


class ModelEntry(msgspec.Struct, frozen=True):
    id: str
    provider: str
    default: bool
    context_window: int
    usd_per_million_tokens: dict[str, float] | None
    """For `input`, `output`, `cache_read` and `cache_write`. Null when the price is unknown."""


async def model_list() -> list[ModelEntry]:
    """The default model, those that the owner has priced, and a usual one of each provider that has a key."""
    priced = await db(lambda: list(Price.objects.order_by("model").values_list("model", flat=True)))
    entries = []
    for model, is_default in models_configured(priced):
        pricing = await pricing_get(model)
        entries.append(ModelEntry(model.name, model.provider, is_default, pricing.context_window, pricing.rates()))
    return entries
