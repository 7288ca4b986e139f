"""The prices and windows that the owner sets, from the admin or the terminal. All of it is ORM code."""

import math

from django.core.exceptions import ValidationError

from conversations.models import Price
from conversations.providers import model_name_check
from harness_site.db import lock_name, transaction
from harness_site.errors import Invalid, NotFound

PRICE_FIELDS = ("input_usd", "output_usd", "cache_read_usd", "cache_write_usd", "context_window")
MAX_CONTEXT_WINDOW = 1_000_000_000


@transaction()
def price_set(*, model: str, **fields: float | None) -> Price:
    """Takes `PRICE_FIELDS`. Omitted fields are unchanged."""
    model_name_check(model)
    lock_name("prices")
    price = Price.objects.filter(model=model).first() or Price(model=model)
    for field, value in fields.items():
        setattr(price, field, value)
    values = [value for field in PRICE_FIELDS if (value := getattr(price, field)) is not None]
    if not values:
        raise Invalid("Give an input and an output price, a context window, or both.")
    if (price.context_window or 0) > MAX_CONTEXT_WINDOW:
        raise Invalid(f"A context window is at most {MAX_CONTEXT_WINDOW:,} tokens.", field="context_window")
    if not all(math.isfinite(value) for value in values if isinstance(value, float)):
        raise Invalid("A price must be a number.")
    try:
        price.full_clean()
    except ValidationError as error:
        field, (problem, *_) = next(iter(error.message_dict.items()))
        raise Invalid(f"{field}: {problem}" if field in PRICE_FIELDS else problem, field=field) from None
    price.save()
    return price


def price_list() -> list[Price]:
    return list(Price.objects.order_by("model"))


@transaction()
def price_remove(*, model: str) -> None:
    model_name_check(model)
    lock_name("prices")
    if not Price.objects.filter(model=model).delete()[0]:
        raise NotFound(f"No price is set for {model!r}. `harness price list` shows those that are.")
