from django.db import models

from harness_site.auth.caller import Caller
from runs.models.leased import Leased
from runs.models.run import Run


class Delivery(Leased):
    """A webhook's announcement of a run's end."""

    EXECUTOR = "runs.notify.webhooks.execute"

    class Status(models.TextChoices):
        PENDING = "pending"
        DELIVERED = "delivered"
        FAILED = "failed"

    run = models.ForeignKey(Run, models.CASCADE, related_name="deliveries")
    status = models.CharField(max_length=16, choices=Status, default=Status.PENDING)
    body = models.TextField()
    attempts = models.PositiveIntegerField(default=0)
    error = models.TextField(blank=True, help_text="Of the latest attempt.")
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta(Leased.Meta):
        indexes = [*Leased.Meta.indexes, models.Index(fields=["status", "id"])]
        verbose_name = "webhook delivery"
        verbose_name_plural = "webhook deliveries"

    def __str__(self) -> str:
        return self.id

    @property
    def caller(self) -> Caller:
        return self.run.caller
