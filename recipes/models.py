from typing import Any

import msgspec
from django.db import models
from django.utils import timezone

from harness_site import home
from harness_site.auth.caller import DEFAULT_TENANT, Caller
from harness_site.fields import EncryptedField, StructField
from recipes.plans import Definition, Outcome, Plan, Progress
from runs.models import Leased


class Recipe(models.Model):
    """A plan with a name. Change one with `recipe_save`, which checks it and writes its file."""

    name = models.CharField(max_length=64, help_text="Letters, digits, _ and -.")
    description = models.TextField(blank=True)
    triggers = models.JSONField(default=list, blank=True, help_text="Words of an intent that choose this recipe.")
    params = models.JSONField(default=dict, blank=True, help_text="Each parameter's default; null if it must be given.")
    steps = models.JSONField(default=list, help_text='A list of {"tool", "args", "resultKey"}.')
    workspace = models.TextField(blank=True, db_default="", help_text="A name or a path. Default: the caller's.")
    enabled = models.BooleanField(default=True)
    tenant = models.SlugField(max_length=64, default=DEFAULT_TENANT)
    shared = models.BooleanField(default=False, help_text="Every tenant may run it.")
    file = models.TextField(blank=True, editable=False)
    file_digest = models.CharField(max_length=64, blank=True, editable=False)
    """The digest of the file as it was last read or written. Empty while the file is missing."""
    updated_at = models.DateTimeField(auto_now=True)

    class Meta:
        ordering = ["name"]
        constraints = [models.UniqueConstraint(fields=["tenant", "name"], name="one_recipe_a_name")]

    def __str__(self) -> str:
        return self.name

    @property
    def definition(self) -> Definition:
        return msgspec.convert(self, Definition, from_attributes=True)

    @definition.setter
    def definition(self, definition: Definition) -> None:
        for name, value in msgspec.to_builtins(definition).items():
            setattr(self, name, value)


class Job(Leased):
    """A plan that is executed independently of the call that started it."""

    EXECUTOR = "recipes.jobs.execute"

    class Status(models.TextChoices):
        PENDING = "pending"
        CONSENT_PENDING = "consent_pending"
        COMPLETED = "completed"
        FAILED = "failed"

    ENDED = (Status.COMPLETED, Status.FAILED)
    UNFINISHED = (Status.PENDING, Status.CONSENT_PENDING)

    tenant = models.CharField(max_length=64)
    key = models.CharField(max_length=64)
    idempotency_key = models.CharField(max_length=200, blank=True)
    recipe = models.CharField(max_length=64, blank=True, help_text="Its name. The job has its own copy of the plan.")
    title = models.CharField(max_length=200)
    status = models.CharField(max_length=16, choices=Status, default=Status.PENDING)
    error_code = models.CharField(max_length=64, blank=True)
    never_asks = models.BooleanField(default=False, help_text="A step that needs consent fails.")
    created_at = models.DateTimeField(default=timezone.now)
    ended_at = models.DateTimeField(null=True)

    caller: StructField[Caller] = StructField(Caller)
    plan: EncryptedField[Plan] = EncryptedField(Plan)
    progress: EncryptedField[Progress] = EncryptedField(Progress, default=Progress)

    class Meta(Leased.Meta):
        indexes = [
            *Leased.Meta.indexes,
            models.Index(fields=["tenant", "id"]),
            models.Index(fields=["tenant", "status", "id"]),
            models.Index(fields=["status", "id"]),
            models.Index(fields=["recipe", "id"]),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["key", "idempotency_key"], condition=~models.Q(idempotency_key=""), name="one_job_a_key"
            )
        ]

    def __str__(self) -> str:
        return self.id

    @property
    def folder(self) -> str:
        return self.caller.folder

    @property
    def has_ended(self) -> bool:
        return self.status in self.ENDED

    @property
    def admin_url(self) -> str:
        return f"{home.base_url()}/admin/recipes/job/{self.id}/change/"

    def results_load(self) -> None:
        """Complete `progress` with the step results, which an unfinished job stores in separate rows."""
        if not self.has_ended:
            results = dict(self.step_results.order_by("id").values_list("key", "value"))
            self.progress = msgspec.structs.replace(self.progress, results=self.progress.results | results)


class StepResult(models.Model):
    """Stored separately until its job ends, so that a step need not rewrite the earlier steps' results."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="step_results")
    key = models.TextField()
    value: EncryptedField[Any] = EncryptedField()

    def __str__(self) -> str:
        return f"{self.key} of {self.job_id}"


class StepOutcome(models.Model):
    """For the job's page."""

    job = models.ForeignKey(Job, models.CASCADE, related_name="step_outcomes")
    number = models.PositiveIntegerField(help_text="From 1.")
    outcome: EncryptedField[Outcome] = EncryptedField(Outcome)

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"step {self.number} of {self.job_id}"
