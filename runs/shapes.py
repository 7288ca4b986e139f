"""What clients send about runs and get back, and the run tools' descriptions.

Free of Django: REST, the registry and the proxy all read these.
"""

from datetime import datetime
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from harness_site.auth.caller import Permissions
from harness_site.text import shorten
from runs.toolkit.tool import Args

# Some hosts put a larger result in a file, where the model may never look.
MAX_RESULT_BYTES = 7_600
MAX_WAIT_SECONDS = 86_400

Status = Literal["queued", "running", "waiting_for_user", "waiting_for_approval", "completed", "failed", "cancelled"]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Id = Annotated[str, Meta(min_length=1, max_length=128)]
Natural = Annotated[int, Meta(ge=0, le=2**31 - 1)]

DESCRIPTIONS = {
    "start_run": "Give a coding task to an agent that reads, edits, tests and commits in a sandbox. It sees only the "
    "prompt, so give the whole task. Returns a run_id at once; then wait for the run.",
    "get_run_status": "A run's status, output, cost, changed files, and any question or approval that it waits for.",
    "wait_for_run": "Wait until a run ends or needs a person, and return its status. If timed_out, call again.",
    "continue_run": "Follow up on a run in the same conversation, or answer a run's question. "
    "Wait on the run_id returned.",
    "list_runs": "List runs, newest first.",
    "steer_run": "Give an active run more guidance. The agent reads it before its next step.",
    "submit_user_input": "Answer the question of a run that is waiting_for_user.",
    "cancel_run": "Stop a run. Its changes so far are kept.",
}


class RunRequest(Args, omit_defaults=True):
    prompt: str
    workspace: Annotated[str, Meta(description="The project's absolute path, or a registered name.")] = ""
    workspace_type: Annotated[
        Literal["worktree"] | None, Meta(description="Work in a clone; the result arrives as a branch.")
    ] = None
    include_uncommitted: bool = False
    check: Annotated[str, Meta(max_length=10_000, description="Must pass, e.g. the tests.")] | None = None
    attempts: Annotated[int, Meta(ge=1, le=5)] = 1
    deliver: Literal["push", "pull_request"] | None = None
    conversation_id: Id | None = None
    model: Id | None = None
    system_prompt: str = ""
    max_steps: Annotated[int, Meta(gt=0, le=2**31 - 1)] | None = None
    max_cost_usd: Annotated[float, Meta(gt=0)] | None = None
    reasoning_effort: Effort | None = None
    allowed_tools: list[str] | None = None
    permissions: Permissions | None = None
    unattended: Annotated[bool, Meta(description="Deny instead of asking.")] = False
    webhook_url: str = ""
    idempotency_key: Id | None = None


class RunRef(Args):
    run_id: Id


class StatusArgs(RunRef):
    output_offset: Annotated[Natural, Meta(description="Read a long output from this position.")] = 0


class WaitArgs(RunRef):
    # The schema shows no default: a model would send that value, which may be longer than its host waits.
    timeout_seconds: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)] | None = None

    def seconds(self, cap: float | None) -> float:
        wanted = 300 if self.timeout_seconds is None else self.timeout_seconds
        return min(wanted, cap or wanted)


class ContinueArgs(RunRef):
    prompt: str


class SteerArgs(RunRef):
    message: str


class InputArgs(RunRef):
    # A plain object is accepted too. Not every host supports a union in a schema.
    input: Annotated[
        str | dict[str, str | list[str]],
        Meta(
            description="Free text, or a JSON object from each question to its answer.",
            extra_json_schema={"type": "string"},
        ),
    ]


class ListRunsArgs(Args):
    conversation_id: str = ""
    status: Status | None = None
    limit: int = 20
    cursor: str = ""


class Started(Struct):
    run_id: str
    status: str
    conversation_id: str
    workspace: str


class Acknowledged(Struct):
    status: str
    run_id: str


class Option(Struct):
    label: str
    description: str = ""


class Question(Struct):
    question: Annotated[str, Meta(min_length=1, max_length=1000)]
    header: Annotated[str, Meta(max_length=60)] = ""
    options: Annotated[list[Option], Meta(max_length=8)] = []
    multi_select: bool = msgspec.field(default=False, name="multiSelect")


class PendingInput(Struct):
    run_id: str
    call_id: str
    tool: str
    questions: list[Question]
    deadline_at: datetime


class ApprovalView(Struct):
    id: str
    status: str
    tool: str
    tier: str
    arguments: Any
    reason: str
    key: str
    asked_by: str
    """The run, job or connection that waits."""
    created_at: datetime
    expires_at: datetime
    admin_url: str
    command: str
    can_answer: bool
    """Whether the key that reads this may approve or deny it."""


class Said(Struct):
    role: str
    content: str


class Todo(Struct):
    text: Annotated[str, Meta(min_length=1, max_length=500)]
    status: Literal["pending", "in_progress", "completed"] = "pending"


class Project(Struct, frozen=True, omit_defaults=True):
    """A repository's `.harness.toml`."""

    setup: str = ""
    check: str = ""
    copy: tuple[str, ...] = ()


class Check(Struct, omit_defaults=True):
    """The latest time that Harness ran the check."""

    command: str
    passed: bool
    exit_code: int | None
    """None if it was stopped."""
    rounds: int
    output: str
    is_outdated: bool = False
    """The work has changed since, as after an undo."""


class Attempt(Struct):
    run_id: str
    passed: bool | None = None
    """None while it works."""
    cost_usd: float | None = None
    branch: str | None = None


class RunProgress(Struct):
    steps: int
    current: str
    todos: list[Todo]


class RunStatus(Struct, kw_only=True, omit_defaults=True):
    run_id: str
    conversation_id: str
    status: str
    stop_reason: str | None
    output: str
    error: str | None
    cost_usd: float | None
    cost_status: str
    messages: list[Said]
    workspace: str
    files_changed: list[str]
    admin_url: str
    check: Check | None
    notices: list[str]
    branch: str | None = None
    attempts: list[Attempt] = []
    pushed_to: str | None = None
    pull_request_url: str | None = None
    progress: RunProgress | None = None
    question: PendingInput | None = None
    approval: ApprovalView | None = None
    timed_out: bool | None = None
    next: str = ""
    """What to do now, and how to get whatever was left out."""

    @property
    def awaited(self) -> str:
        """The id of the approval, or of the question's call, that it waits for."""
        return self.approval.id if self.approval else self.question.call_id if self.question else ""


class RunBrief(Struct):
    id: str
    run_id: str
    conversation_id: str
    status: str
    stop_reason: str | None
    prompt: str
    model: str
    workspace: str
    cost_usd: float | None
    created_at: datetime


class RunPage(Struct):
    runs: list[RunBrief]
    next_cursor: str | None


class Compacted(Struct, omit_defaults=True):
    conversation_id: str
    compacted: bool
    """False when the conversation was too short for it, or with `timed_out`."""
    messages_before: int | None
    messages_after: int | None
    cost_usd: float | None
    timed_out: bool = False
    next: str = ""


class Context(Struct):
    message_count: int
    estimated_tokens: int
    context_window: int
    percent_used: float
    is_compacted: bool


def size(value: Any) -> int:
    return len(msgspec.json.encode(value))


def fitting(items: list[Any], room: int = MAX_RESULT_BYTES) -> int:
    """How many of the items, from the first, fit in `room` bytes of JSON."""
    if not items or size(items) <= room:
        return len(items)
    for count, item in enumerate(items):
        if (room := room - size(item) - 1) < 0:
            return count
    return len(items)


def head(text: str, room: int) -> str:
    """As much of the text's start as fits in `room` bytes of JSON."""
    text = text[: max(room, 0)]
    while text and (used := size(text)) > room:
        text = text[: len(text) * room // used]
    return text


def run_page_fit(page: RunPage) -> RunPage:
    runs = [msgspec.structs.replace(run, prompt=shorten(run.prompt, 80)) for run in page.runs]
    kept = runs[: fitting(runs)]
    return RunPage(kept, page.next_cursor if len(kept) == len(runs) else kept[-1].id)
