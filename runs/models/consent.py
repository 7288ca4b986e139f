from typing import Any

from django.db import models
from django.utils import timezone

from harness_site import home
from harness_site.fields import EncryptedField
from runs.models.run import Run


class Approval(models.Model):
    """One call that waits for a person. The answer covers that call, with exactly these arguments."""

    class Status(models.TextChoices):
        PENDING = "pending"
        APPROVED = "approved"
        DENIED = "denied"
        EXPIRED = "expired"
        WITHDRAWN = "withdrawn"

    class Remember(models.TextChoices):
        ONCE = "once"
        RUN = "run"
        WORKSPACE = "workspace"
        ALWAYS = "always"

    id = models.CharField(max_length=40, primary_key=True)
    tenant = models.CharField(max_length=64)
    key = models.CharField(max_length=64)
    asked_by = models.CharField(max_length=40, help_text="The run, job or connection that waits.")
    runs = models.ManyToManyField(Run, related_name="approvals", help_text="The runs that wait with it.")
    call_id = models.CharField(max_length=128)
    tool = models.TextField()
    app = models.TextField(help_text="The bundleId with which the tool's name begins.")
    tier = models.CharField(max_length=16)
    arguments: EncryptedField[Any] = EncryptedField()
    reason = models.TextField()
    grant = models.TextField(blank=True, help_text="What a lasting answer allows. Empty if it is asked each time.")
    fingerprint = models.CharField(max_length=64, blank=True)
    is_remembered = models.BooleanField(default=False, help_text="A plain yes lasts.")
    status = models.CharField(max_length=16, choices=Status, default=Status.PENDING)
    answer = models.TextField(blank=True, help_text="Why it was denied. The model is told.")
    decided_by = models.CharField(max_length=160, blank=True)
    created_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField()
    decided_at = models.DateTimeField(null=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["asked_by", "call_id"], name="one_approval_a_call")]
        indexes = [models.Index(fields=["status", "id"]), models.Index(fields=["tool", "id"])]

    def __str__(self) -> str:
        return f"{self.tool} for {self.asked_by}"

    @property
    def admin_url(self) -> str:
        return f"{home.base_url()}/admin/runs/approval/{self.id}/change/"


class Grant(models.Model):
    """Stored consent for one key to call one tool."""

    id = models.CharField(max_length=40, primary_key=True)
    tenant = models.CharField(max_length=64)
    key = models.CharField(max_length=64)
    tool = models.TextField()
    fingerprint = models.CharField(max_length=64, blank=True, help_text="It lapses when the tool's differs.")
    only_for = models.CharField(max_length=40, blank=True, help_text="The run, job or connection that it ends with.")
    given_by = models.CharField(max_length=160)
    created_at = models.DateTimeField(auto_now_add=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["key", "tool", "only_for"], name="one_grant")]

    def __str__(self) -> str:
        return f"{self.tool} for {self.key}"


class AuditEntry(models.Model):
    """What the gate decided about one call."""

    class Decision(models.TextChoices):
        ALLOWED = "allowed"
        GRANTED = "granted"
        APPROVED = "approved"
        DENIED = "denied"
        REFUSED = "refused"

    created_at = models.DateTimeField()
    tenant = models.CharField(max_length=64)
    key = models.CharField(max_length=64)
    asked_by = models.CharField(max_length=40, db_index=True)
    tool = models.TextField()
    tier = models.CharField(max_length=16)
    decision = models.CharField(max_length=16, choices=Decision)
    detail = models.TextField(blank=True)

    class Meta:
        indexes = [models.Index(fields=["decision", "id"])]
        verbose_name = "audit entry"
        verbose_name_plural = "audit log"

    def __str__(self) -> str:
        return f"{self.tool} {self.decision}"
