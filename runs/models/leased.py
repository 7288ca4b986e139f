from typing import ClassVar

from django.db import models


class Leased(models.Model):
    """Work that one process at a time carries out, and that another takes over if it dies."""

    EXECUTOR: ClassVar[str]
    """The dotted path of `async def execute(work, lease)`. It ends the work by writing `due_at=None`."""

    id = models.CharField(max_length=40, primary_key=True, editable=False)
    due_at = models.DateTimeField(null=True, editable=False)
    """From when a process may take it. Its owner keeps putting this off. Null when there is nothing to do."""
    owner = models.CharField(max_length=40, default="", editable=False)
    epoch = models.PositiveIntegerField(default=0, editable=False)
    """Counts the owners. Each write checks it, so an owner that was given up for dead can write nothing more."""
    owner_died = False
    """Set when it is claimed: another process had it, and did not release it."""

    class Meta:
        abstract = True
        indexes = [models.Index(fields=["due_at"], name="%(class)s_due", condition=models.Q(due_at__isnull=False))]

    @classmethod
    def slots(cls) -> int:
        """How many one process works on at once."""
        return 64
