from django.core.validators import MinValueValidator
from django.db import models
from django.utils import timezone
from msgspec.structs import replace

from conversations.messages import Turn
from harness_site.auth.caller import DEFAULT_TENANT
from harness_site.fields import StructField
from harness_site.text import Json


def conversation_name(conversation_id: str) -> str:
    """The id as clients know it. See `Conversation.id`."""
    return conversation_id.partition("~")[0]


class VisibleConversations(models.Manager["Conversation"]):
    def get_queryset(self) -> "models.QuerySet[Conversation]":
        return super().get_queryset().filter(delete_at=None)


class Conversation(models.Model):
    id = models.CharField(max_length=200, primary_key=True)
    """The id that the client chose. If another tenant's conversation had that id first, `~tenant` is added to it."""
    tenant = models.CharField(max_length=64, default=DEFAULT_TENANT, editable=False)
    title = models.CharField(max_length=200, blank=True)
    forked_from = models.CharField(max_length=200, blank=True, editable=False)
    inherited: StructField[Json | None] = StructField(Json, null=True)
    """For a fork: the original's settings at the time of the fork, as a run request."""
    created_at = models.DateTimeField(default=timezone.now, editable=False)
    updated_at = models.DateTimeField(default=timezone.now, editable=False)
    delete_at = models.DateTimeField(null=True, editable=False)
    """Set during deletion and on an unfinished fork, which hides it. Retention deletes it after this time."""

    objects = VisibleConversations()
    with_hidden = models.Manager["Conversation"]()

    class Meta:
        indexes = (
            models.Index(fields=("tenant", "updated_at", "id"), name="conversation_tenant_recent"),
            models.Index(fields=("updated_at", "id"), name="conversation_recent"),
            models.Index(
                fields=("delete_at",), condition=models.Q(delete_at__isnull=False), name="conversation_hidden"
            ),
        )

    def __str__(self) -> str:
        return self.title or self.id

    @property
    def name(self) -> str:
        return conversation_name(self.id)


class Message(models.Model):
    """Never changed once written. The id gives the order."""

    conversation = models.ForeignKey(Conversation, models.CASCADE, related_name="messages")
    run_id = models.CharField(max_length=40, blank=True, db_index=True)
    role = models.CharField(max_length=9)
    content = models.TextField(blank=True)
    details: StructField[Turn] = StructField(Turn)
    """The turn without its content, which has its own column so that it can be searched."""
    created_at = models.DateTimeField(default=timezone.now)

    class Meta:
        indexes = (models.Index(fields=("conversation", "id"), condition=models.Q(role="summary"), name="summaries"),)

    def __str__(self) -> str:
        return f"{self.role} message {self.pk}"

    @property
    def turn(self) -> Turn:
        return replace(self.details, content=self.content)


def _rate(label: str, help_text: str) -> "models.FloatField[float | None, float | None]":
    return models.FloatField(label, null=True, blank=True, validators=[MinValueValidator(0)], help_text=help_text)


class Price(models.Model):
    """The owner's own prices and context window for a model. What is left empty comes from the published prices."""

    model = models.CharField(max_length=200, unique=True, help_text="As a run names it: name or provider/name.")
    input_usd = _rate("input", "US dollars for a million tokens. 0 for a model that is free.")
    output_usd = _rate("output", "US dollars for a million tokens.")
    cache_read_usd = _rate("cache read", "Default: the input price.")
    cache_write_usd = _rate("cache write", "Default: the input price.")
    context_window = models.PositiveIntegerField(
        null=True, blank=True, validators=[MinValueValidator(1000)], help_text="In tokens."
    )

    class Meta:
        constraints = (
            models.CheckConstraint(
                condition=models.Q(input_usd__isnull=False, output_usd__isnull=False)
                | models.Q(input_usd=None, output_usd=None, cache_read_usd=None, cache_write_usd=None),
                name="price_is_whole",
                violation_error_message="Give both the input and the output price, or no price at all.",
            ),
        )

    def __str__(self) -> str:
        return self.model
