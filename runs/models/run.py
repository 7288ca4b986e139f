import msgspec
from django.db import models
from django.utils import timezone

from conversations.models import Conversation
from harness_site import home
from harness_site.auth.caller import Caller
from harness_site.config import config
from harness_site.fields import StructField
from runs import shapes
from runs.models.leased import Leased


class Progress(msgspec.Struct, omit_defaults=True):
    """What the next owner needs, besides the messages, to resume where the last owner stopped."""

    follows: str = ""
    """The conversation's previous run."""
    is_recheck: bool = False
    """The run calls no model, and only runs the check on the conversation's work."""
    logged: dict[str, list[str]] = {}
    """For each unfinished call, its events that are in the log."""
    begun: set[str] = set()
    """Unfinished calls that may have had their effect."""
    attempts: int = 0
    """The attempts at the current step's model turn that have streamed something."""
    open_reply: tuple[float, str] | None = None
    """While a model's reply comes in: its estimated dollars so far, and a `Run.CostStatus`."""
    unfinished: list[str] = []
    """The latest consecutive replies that were empty or cut off. They are the start of the answer."""
    activated: list[str] = []
    """Deferred tools that the model has found."""
    todos: list[shapes.Todo] = []
    seen: dict[str, str] = {}
    """The version of each file that the model knows, by path."""
    current: str = ""
    """What the run is doing, for a person."""
    gave_up: str = ""
    """The model's reason for giving up."""
    checked_step: int = 0
    """The step whose answer `Run.checked` is about."""
    has_changed_tests: bool = False
    """Whether the run changed existing tests, or the files that the check runs."""
    crashes: int = 0
    """How many owners in a row have died at the current step."""


class Run(Leased):
    EXECUTOR = "runs.agent.loop.execute"

    class Status(models.TextChoices):
        QUEUED = "queued"
        RUNNING = "running"
        WAITING_FOR_USER = "waiting_for_user"
        WAITING_FOR_APPROVAL = "waiting_for_approval"
        COMPLETED = "completed"
        FAILED = "failed"
        CANCELLED = "cancelled"

    class StopReason(models.TextChoices):
        FINISHED = "finished"
        COST_LIMIT = "cost_limit"
        MAX_STEPS_REACHED = "max_steps_reached"
        LOOP_DETECTED = "loop_detected"
        CHECK_FAILED = "check_failed"
        GAVE_UP = "gave_up"
        ERROR = "error"
        CANCELLED = "cancelled"

    class CostStatus(models.TextChoices):
        PENDING = "pending"
        AVAILABLE = "available"
        UNPRICED_MODEL = "unpriced_model"
        PROVIDER_UNREPORTED = "provider_unreported"

    class Verdict(models.TextChoices):
        APPLIED = "applied"
        KEPT = "kept"
        DISCARDED = "discarded"

    ENDED = (Status.COMPLETED, Status.FAILED, Status.CANCELLED)
    WAITING = (Status.WAITING_FOR_USER, Status.WAITING_FOR_APPROVAL)
    UNFINISHED = (Status.QUEUED, Status.RUNNING, *WAITING)

    conversation = models.ForeignKey(Conversation, models.CASCADE, related_name="runs", db_index=False)
    parent = models.ForeignKey("self", models.SET_NULL, null=True, related_name="subagents")
    tenant = models.CharField(max_length=64)
    idempotency_key = models.CharField(max_length=200, blank=True)
    status = models.CharField(max_length=24, choices=Status, default=Status.QUEUED)
    stop_reason = models.CharField(max_length=24, choices=StopReason, blank=True)
    cancel_requested = models.BooleanField(default=False)
    model = models.CharField(max_length=200)
    provider = models.CharField(max_length=64)
    max_steps = models.PositiveIntegerField()
    max_cost_usd = models.FloatField()

    steps = models.PositiveIntegerField(default=0)
    event_count = models.PositiveIntegerField(default=0)
    prompt_tokens = models.PositiveBigIntegerField(default=0)
    completion_tokens = models.PositiveBigIntegerField(default=0)
    cache_read_tokens = models.PositiveBigIntegerField(default=0)
    last_turn_tokens = models.PositiveIntegerField(default=0)
    last_turn_usd = models.FloatField(default=0)
    own_usd = models.FloatField(default=0)
    delegated_usd = models.FloatField(default=0, help_text="Spent by the runs that this one started.")
    cost_status = models.CharField(max_length=24, choices=CostStatus, default=CostStatus.PENDING)

    created_at = models.DateTimeField(default=timezone.now)
    updated_at = models.DateTimeField(default=timezone.now)
    started_at = models.DateTimeField(null=True)
    ended_at = models.DateTimeField(null=True)

    workspace = models.TextField()
    branch = models.TextField(blank=True)
    pushed_to = models.TextField(blank=True)
    pull_request_url = models.TextField(blank=True)
    verdict = models.CharField(
        max_length=16, choices=Verdict, blank=True, db_default="", help_text="What a person did with its work."
    )
    project: StructField[shapes.Project | None] = StructField(shapes.Project, null=True)
    """The project's settings at the time when the conversation began to work in this folder."""
    checked: StructField[shapes.Check | None] = StructField(shapes.Check, null=True)
    attempts: StructField[list[str]] = StructField(list[str], default=list)
    """The latest run of each attempt."""
    winner = models.CharField(max_length=40, blank=True, help_text="The attempt whose work is this run's.")
    job_id = models.CharField(max_length=40, blank=True, db_index=True, help_text="The job whose step started it.")
    files_changed: StructField[list[str]] = StructField(list[str], default=list)
    caller: StructField[Caller] = StructField(Caller)
    request: StructField[shapes.RunRequest] = StructField(shapes.RunRequest)
    """The request as it was sent, without the prompt."""
    progress: StructField[Progress] = StructField(Progress, default=Progress)
    prompt = models.TextField()
    output = models.TextField(blank=True)
    error = models.TextField(blank=True)

    class Meta(Leased.Meta):
        indexes = [
            *Leased.Meta.indexes,
            models.Index(fields=["conversation", "id"]),
            models.Index(fields=["tenant", "id"]),
            models.Index(fields=["status", "id"]),
            models.Index(fields=["model", "id"]),
            models.Index(fields=["caller_name", "status"], name="run_unfinished", condition=models.Q(ended_at=None)),
        ]
        constraints = [
            # A conversation's later runs are not due until this one has ended.
            models.UniqueConstraint(
                fields=["conversation"], condition=models.Q(due_at__isnull=False), name="runs_take_turns"
            ),
            models.UniqueConstraint(
                fields=["tenant", "idempotency_key"], condition=~models.Q(idempotency_key=""), name="one_run_a_key"
            ),
        ]

    def __str__(self) -> str:
        return self.id

    @classmethod
    def slots(cls) -> int:
        return config.max_concurrent_runs

    @property
    def folder(self) -> str:
        return self.caller.folder

    @property
    def has_ended(self) -> bool:
        return self.status in self.ENDED

    @property
    def check_command(self) -> str:
        """The request's check, or else the project's. Empty if there is none."""
        if self.request.check is not None:
            return self.request.check.strip()
        return self.project.check if self.project else ""

    @property
    def delivers(self) -> bool:
        """Whether it pushes its branch when it ends."""
        return bool(self.request.deliver) and not self.progress.is_recheck

    @property
    def has_passed(self) -> bool:
        return self.stop_reason == self.StopReason.FINISHED and bool(self.checked and self.checked.passed)

    @property
    def cost_usd(self) -> float | None:
        """Includes the cost of its subagents. An unknown cost is not reported as 0."""
        return round(self.own_usd + self.delegated_usd, 10) if self.cost_status == self.CostStatus.AVAILABLE else None

    @property
    def admin_url(self) -> str:
        return f"{home.base_url()}/admin/runs/run/{self.id}/change/"


class Event(models.Model):
    pk = models.CompositePrimaryKey("run", "seq")
    run = models.ForeignKey(Run, models.CASCADE, related_name="events", db_index=False)
    seq = models.PositiveIntegerField()
    type = models.CharField(max_length=40)
    data = models.TextField(help_text="The JSON that readers are sent.")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return f"{self.run_id}:{self.seq}"


class Notice(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="notices")
    text = models.TextField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.text


class Steer(models.Model):
    """Guidance that was accepted and has not reached the model. If its run ends first, the next run takes it."""

    run = models.ForeignKey(Run, models.CASCADE)
    conversation = models.ForeignKey(Conversation, models.CASCADE)
    text = models.TextField(blank=True, help_text="Empty when it only says that the history was compacted.")

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return self.text


class Question(models.Model):
    run = models.ForeignKey(Run, models.CASCADE, related_name="questions", db_index=False)
    call_id = models.CharField(max_length=128)
    questions: StructField[list[shapes.Question]] = StructField(list[shapes.Question])
    answers: StructField[dict[str, str] | None] = StructField(dict[str, str], null=True)
    """Null while it waits; empty if nobody answered in time."""
    deadline_at = models.DateTimeField()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["run", "call_id"], name="one_question_a_call")]

    def __str__(self) -> str:
        return self.questions[0].question


class DailySpend(models.Model):
    """Totals that outlive the runs, so that deleting a conversation does not reset the day's cap."""

    day = models.DateField()
    model = models.CharField(max_length=200)
    part = models.PositiveSmallIntegerField(db_default=0)
    """A day's total is split over several rows, so that runs' steps do not all wait for one."""
    cost_usd = models.FloatField()
    tokens = models.PositiveBigIntegerField()

    class Meta:
        default_permissions = ()
        constraints = [models.UniqueConstraint(fields=["day", "model", "part"], name="one_spend_a_day")]

    def __str__(self) -> str:
        return f"{self.model} on {self.day}"
