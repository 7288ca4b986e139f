"""Delete many rows without making other writers wait."""

from collections.abc import Sequence
from typing import Any

from django.db.models import Model, QuerySet

from harness_site.db import db_batch, lock_rows, retried_transaction

ROWS_AT_ONCE = 500
KEYS_IN_MEMORY = 20_000


async def rows_delete(rows: QuerySet[Any], *, at_once: int = ROWS_AT_ONCE) -> None:
    """Delete the rows in short transactions. A row that matched once is deleted, even if it has changed since."""
    while keys := await db_batch(lambda: list(rows.values_list("pk", flat=True)[:KEYS_IN_MEMORY])):
        for start in range(0, len(keys), at_once):
            await db_batch(_delete, rows.model, keys[start : start + at_once])


@retried_transaction
def _delete(model: type[Model], keys: Sequence[Any]) -> None:
    lock_rows(model, keys)  # So that nothing which refers to them is added meanwhile.
    model._base_manager.filter(pk__in=keys).only("pk").delete()
