from django.db import models

from harness_site.auth.caller import Caller
from harness_site.fields import StructField
from runs.models.leased import Leased


class Notification(Leased):
    """A message for one of `HARNESS_NOTIFY_URLS`. Deleted once it has been sent."""

    EXECUTOR = "runs.notify.channels.execute"

    class Status(models.TextChoices):
        PENDING = "pending"

    status = models.CharField(max_length=16, choices=Status, default=Status.PENDING)
    caller: StructField[Caller] = StructField(Caller)
    url_digest = models.CharField(max_length=64)
    title = models.TextField()
    body = models.TextField()
    attempts = models.PositiveIntegerField(default=0)

    class Meta(Leased.Meta):
        default_permissions = ()

    def __str__(self) -> str:
        return self.title
