"""The one rule for a list's `limit` and `cursor`."""

from typing import TypeVar

from django.db import models

from harness_site.config import config
from harness_site.errors import Invalid

M = TypeVar("M", bound=models.Model)


def limit_check(limit: int) -> int:
    if not 1 <= limit <= config.max_page_size:
        raise Invalid(f"limit must be from 1 to {config.max_page_size} (HARNESS_MAX_PAGE_SIZE).")
    return limit


def newest_first(rows: models.QuerySet[M], *, limit: int, cursor: str) -> tuple[list[M], str | None]:
    """A page of rows whose ids came from `new_id`, and the cursor of the next."""
    page = list((rows.filter(pk__lt=cursor) if cursor else rows).order_by("-pk")[: limit_check(limit) + 1])
    return page[:limit], page[limit - 1].pk if len(page) > limit else None
