"""What a model costs and the size of its context window: from the owner, its server, or `genai-prices`."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import TYPE_CHECKING

import msgspec
from cachetools import TTLCache

from conversations.messages import Usage
from conversations.models import Price
from conversations.own_prices import price_list
from conversations.providers import Model, ServerInfo, model_resolve, models_configured, server_info_get
from conversations.providers.endpoints import FAKE
from harness_site import home
from harness_site.config import config
from harness_site.db import db
from harness_site.errors import HarnessError

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, TieredPrices

# For an unknown window. A hosted model refuses what is too long, but a local server may silently drop a part.
HOSTED_CONTEXT_WINDOW = 200_000
LOCAL_CONTEXT_WINDOW = 32_768
HIGH_PRICE = Price(input_usd=15, output_usd=75, cache_read_usd=1.5, cache_write_usd=18.75)
"""The price at which a hosted model with no known price counts toward the caps."""
FAKE_PRICE = Price(input_usd=1, output_usd=2, context_window=200_000)

_cache: TTLCache[str, "Pricing"] = TTLCache(256, ttl=3)


class Pricing(msgspec.Struct, frozen=True):
    context_window: int
    own: Price | None = None
    published: "ModelInfo | None" = None
    is_local: bool = False
    truncates: bool = False
    """Its server drops what is past the window, and reports no error."""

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

    def counted(self, usage: Usage) -> float:
        """What counts toward the caps: the cost or, if unknown, a high price unless the model is local."""
        if (cost := self.cost(usage)) is None and not self.is_local:
            cost = Pricing(self.context_window, HIGH_PRICE).cost(usage)
        return cost or 0

    def rates(self, prompt_tokens: int = 0) -> dict[str, float] | None:
        """Today's price in dollars per million tokens of each kind. Some models charge more above a prompt size."""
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
    if pricing := _cache.get(model.id):
        return pricing
    own, endpoint = await db(_own, model), model.endpoint
    if endpoint is FAKE:
        published, info, setting = None, ServerInfo(), None
    else:
        published = await asyncio.to_thread(_published, model)
        setting = config.context_window if _is_default(model) else None
        is_listed = published and published.context_window and not (endpoint.has_custom_url or setting)
        info = ServerInfo() if is_listed else await server_info_get(model)
    is_local = _is_local(model, info)
    if is_local and info.server:
        published = None  # A hosted model of the same name has another price and another window.
    window = (own and own.context_window) or info.window or setting or (published and published.context_window)
    assumed = LOCAL_CONTEXT_WINDOW if is_local else HOSTED_CONTEXT_WINDOW
    own_price = own if own and own.input_usd is not None else None
    pricing = Pricing(window or assumed, own_price, published, is_local, info.truncates)
    if not info.is_model_unloaded:
        _cache[model.id] = pricing
    return pricing


def is_priced(model: Model) -> bool:
    """Whether the model's real price is known, as a cost cap needs. ORM code."""
    own = _own(model)
    return bool((own and own.input_usd is not None) or _is_local(model, ServerInfo()) or _published(model))


def price_command(model: Model) -> str:
    return home.command("price", "set", model.name, "--input", "USD", "--output", "USD")


def _is_default(model: Model) -> bool:
    with suppress(HarnessError):
        return model_resolve().id == model.id
    return False


def _is_local(model: Model, info: ServerInfo) -> bool:
    """A gateway to paid models may also run on this machine, so a server with a key must identify itself as local."""
    endpoint = model.endpoint
    if model.quirks.is_hosted or endpoint.is_local:
        return not model.quirks.is_hosted
    return endpoint.is_nearby and (bool(info.server) or (endpoint.is_generic and not endpoint.key))


def _own(model: Model) -> Price | None:
    names = (model.id, model.name, model.remote_name)
    prices = {price.model: price for price in Price.objects.filter(model__in=names)}
    return next((prices[name] for name in names if name in prices), FAKE_PRICE if model.endpoint is FAKE else None)


def _published(model: Model) -> "ModelInfo | None":
    from genai_prices.data_snapshot import get_snapshot

    name, endpoint = model.remote_name, model.endpoint
    if endpoint.is_local:
        return None
    searches: list[tuple[str, str | None, str | None]] = [(name, endpoint.price_list or endpoint.name, None)]
    if endpoint.has_custom_url:
        searches = [(name, None, endpoint.url), *searches, (name, None, None), (name.rpartition("/")[2], None, None)]
    for reference, provider, url in searches:
        with suppress(LookupError):
            found = get_snapshot().find_provider_model(reference, None, provider, url)[1]
            # A model that is free at one host may cost money at another.
            if not endpoint.has_custom_url or name.endswith(":free") or found.get_prices(datetime.now(UTC)).input_mtok:
                return found
    return None


class ModelEntry(msgspec.Struct, frozen=True):
    id: str
    provider: str
    default: bool
    context_window: int
    usd_per_million_tokens: dict[str, float] | None
    """For `input`, `output`, `cache_read` and `cache_write`. Null when the price is unknown."""


async def model_list() -> list[ModelEntry]:
    """The default model, those that the owner has priced, and the default model of each provider that has a key."""
    models = models_configured(price.model for price in await db(price_list))
    pricings = await asyncio.gather(*(pricing_get(model) for model, _ in models))
    return [
        ModelEntry(model.name, model.provider, is_default, pricing.context_window, pricing.rates())
        for (model, is_default), pricing in zip(models, pricings, strict=True)
    ]
