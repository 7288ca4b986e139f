from typing import Any

from django.db import models

from harness_site.auth.caller import Caller
from harness_site.fields import EncryptedField, StructField
from runs.shapes import RunRequest


class Schedule(models.Model):
    """Starts a run, or a recipe, at the times of a cron expression."""

    id = models.CharField(max_length=40, primary_key=True, editable=False)
    tenant = models.CharField(max_length=64, editable=False)
    name = models.CharField(max_length=200)
    cron = models.CharField(max_length=200)
    timezone = models.CharField(max_length=64, default="UTC")
    caller: StructField[Caller] = StructField(Caller)
    request: StructField[RunRequest | None] = StructField(RunRequest, null=True)
    recipe = models.CharField(max_length=64, blank=True)
    params: EncryptedField[dict[str, Any]] = EncryptedField(default=dict)
    next_at = models.DateTimeField(null=True, db_index=True, editable=False, help_text="Empty while it is paused.")
    last_at = models.DateTimeField(null=True, editable=False)
    last_id = models.CharField(max_length=40, blank=True, editable=False, help_text="The latest run or job.")
    note = models.TextField(blank=True, editable=False, help_text="Why the latest firing started nothing.")
    created_at = models.DateTimeField(auto_now_add=True)

    def __str__(self) -> str:
        return self.name
