from typing import ClassVar

from django.db import models


class Leased(models.Model):
    """Work that one process at a time carries out, and that another takes over if it dies. It has a `caller`."""

    EXECUTOR: ClassVar[str]
    """The dotted path of `async def execute(work, lease)`. It ends the work by writing `due_at=None`."""

    id = models.CharField(max_length=40, primary_key=True, editable=False)
    due_at = models.DateTimeField(null=True, editable=False)
    """When a process may claim the work. In the future while it is leased. Null if there is nothing to do."""
    owner = models.CharField(max_length=40, default="", editable=False)
    epoch = models.PositiveIntegerField(default=0, editable=False)
    """Incremented for each new owner. Each write checks it, so a replaced owner can no longer write."""
    caller_name = models.TextField(db_default="", default="", editable=False)
    """Slots and queue limits are counted by this."""
    queue_entry = models.BigIntegerField(null=True, editable=False)
    """Scaled out: the id of its Procrastinate job."""
    folder_mark = models.TextField(null=True, db_default="", default="", editable=False)  # noqa: DJ001
    """Scaled out: identifies the folder that it works in. Null until a server has read that."""
    refused_at = models.DateTimeField(null=True, editable=False)
    """Scaled out: the time since which only workers that lack its folder have seen it waiting."""
    owner_died = False
    """Set when it is claimed: another process had it, and did not release it."""

    class Meta:
        abstract = True
        indexes = [
            models.Index(
                fields=["caller_name", "due_at"], name="%(class)s_waits", condition=models.Q(due_at__isnull=False)
            )
        ]

    @classmethod
    def slots(cls) -> int:
        """How many one process works on at once."""
        return 64

    @property
    def folder(self) -> str:
        """The user's folder that it works in, if any."""
        return ""
