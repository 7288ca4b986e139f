"""A run's status as a host sees it, and waiting for it to change."""

import time

import msgspec

from conversations.models import Message, conversation_name
from harness_site.auth.caller import Caller, Scope
from harness_site.db import bus, db
from harness_site.db.quick_reads import read
from harness_site.fields import StructField
from harness_site.text import json_text, shorten
from runs import shapes
from runs.models import Notice, Question, Run
from runs.notify.events import status_topic
from runs.policy.approvals import approval_view, approvals_pending
from runs.services.questions import question_view
from runs.services.reports import attempts_of, progress_of
from runs.services.runs import run_get

SHOWN_MESSAGES = 8
SHOWN_MESSAGE_CHARACTERS = 400
SHOWN_FILES = 30
SHOWN_CHECK_CHARACTERS = 1000

# Hosts poll the status, and the ORM would be 90% of the cost.
_COLUMNS = (
    *("id", "conversation_id", "status", "stop_reason", "steps", "output", "error", "progress"),
    *("own_usd", "delegated_usd", "cost_status"),
    *("workspace", "branch", "pushed_to", "pull_request_url", "checked", "attempts", "files_changed"),
)
_JSON_FIELDS = [field for field in Run._meta.fields if isinstance(field, StructField) and field.name in _COLUMNS]
_RUN_SQL = f"SELECT {', '.join(_COLUMNS)} FROM {Run._meta.db_table} WHERE id = %s AND tenant = %s"
_TEXTS_SQL = f"""
    SELECT * FROM (
        SELECT id, role, substr(content, 1, {SHOWN_MESSAGE_CHARACTERS + 1}) FROM {Message._meta.db_table}
        WHERE run_id = %s AND role IN ('user', 'assistant') AND content != ''
        ORDER BY id DESC LIMIT {SHOWN_MESSAGES + 1}
    ) AS latest
    UNION ALL SELECT id, 'notice', text FROM {Notice._meta.db_table} WHERE run_id = %s
"""


async def _run_read(caller: Caller, run_id: str) -> Run:
    """Like `run_get`, but the run has only `_COLUMNS`."""
    caller.require(Scope.RUNS_READ)
    if not (rows := await read(_RUN_SQL, run_id, caller.tenant)):
        return await db(run_get, caller=caller, run_id=run_id)  # Raises `NotFound`.
    run = Run.__new__(Run)
    values = vars(run)
    values.update(zip(_COLUMNS, rows[0], strict=True))
    for field in _JSON_FIELDS:
        values[field.name] = field.from_db_value(values[field.name])
    return run


async def run_status(*, caller: Caller, run_id: str, output_offset: int = 0) -> shapes.RunStatus:
    """The result is under 8 KB."""
    run = await _run_read(caller, run_id)
    texts = sorted(await read(_TEXTS_SQL, run_id, run_id))
    notices = [text for _, kind, text in texts if kind == "notice"]
    status = shapes.RunStatus(
        run_id=run.id,
        conversation_id=conversation_name(run.conversation_id),
        status=run.status,
        stop_reason=run.stop_reason or None,
        output="",
        error=shorten(run.error, 1000) or None,
        cost_usd=run.cost_usd,
        cost_status=run.cost_status,
        messages=[],
        workspace=run.workspace,
        files_changed=run.files_changed[: shapes.fitting(run.files_changed[:SHOWN_FILES], 1500)],
        admin_url=run.admin_url,
        branch=run.branch or None,
        check=run.checked and msgspec.structs.replace(run.checked, output=run.checked.output[-SHOWN_CHECK_CHARACTERS:]),
        progress=progress_of(run),
        pushed_to=run.pushed_to or None,
        pull_request_url=run.pull_request_url or None,
        notices=notices[: shapes.fitting(notices, 1500)],
    )
    if status.progress:
        del status.progress.todos[shapes.fitting(status.progress.todos, 1000) :]
    notes = []
    if run.attempts:
        status.attempts = await db(lambda: attempts_of(run_get(caller=caller, run_id=run_id)))
    if run.status in Run.WAITING:
        notes.append(await db(_add_what_it_waits_for, status, caller))
    if more_notices := len(notices) - len(status.notices):
        notes.append(f"{more_notices} more notices are at admin_url.")
    if more_files := len(run.files_changed) - len(status.files_changed):
        notes.append(f"{more_files} more files changed; the run's diff lists them.")

    room = shapes.MAX_RESULT_BYTES - shapes.size(status) - shapes.size(notes) - 200
    status.output = shapes.head(run.output[output_offset:], room)
    if (end := output_offset + len(status.output)) < len(run.output):
        notes.append(f"There is more output: call get_run_status with output_offset {end}.")
    all_messages = [shapes.Said(role, text) for _, role, text in reversed(texts) if role != "notice"]
    long = [message for message in all_messages if len(message.content) > SHOWN_MESSAGE_CHARACTERS]
    for message in long:
        message.content = shorten(message.content, SHOWN_MESSAGE_CHARACTERS)
    messages = all_messages[: shapes.fitting(all_messages[:SHOWN_MESSAGES], room - shapes.size(status.output))]
    if long or len(messages) < len(all_messages):
        notes.append("The messages are shortened; the conversation has them in full.")
    status.messages, status.next = messages[::-1], " ".join(filter(None, notes))
    return status


def _add_what_it_waits_for(status: shapes.RunStatus, caller: Caller) -> str:
    """Returns what the host should do next."""
    unanswered = Question.objects.filter(run_id=status.run_id, answers__isnull=True)
    if status.status == Run.Status.WAITING_FOR_USER and (question := unanswered.first()):
        status.question = question_view(question)
        return "Ask the user this question, send the answer with submit_user_input or continue_run, and wait again."
    if status.status == Run.Status.WAITING_FOR_APPROVAL and (approval := approvals_pending(status.run_id).first()):
        status.approval = view = approval_view(approval, caller=caller)
        if shapes.size(view.arguments) > 2000:
            view.arguments = shapes.head(json_text(view.arguments), 2000) + "… (the admin shows the rest)"
        return "Only a person can answer this. Show them approval.admin_url or approval.command, then wait again."
    status.status = Run.Status.RUNNING.value  # It was answered after the run was read.
    return ""


async def run_wait(
    *,
    caller: Caller,
    run_id: str,
    seconds: float | None,
    until: tuple[str, ...] = (*Run.ENDED, *Run.WAITING),
    seen: str = "",
    output_offset: int = 0,
) -> shapes.RunStatus:
    """The status once it is one of `until`, or with `timed_out` after `seconds`.

    `seen` is a question or approval that the caller already knows of. It does not end the wait.
    """
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    with bus.listen(status_topic(run_id)) as listener:
        while True:
            status = await run_status(caller=caller, run_id=run_id, output_offset=output_offset)
            if status.status in until and not (seen and status.awaited == seen):
                return msgspec.structs.replace(status, timed_out=False)
            if (left := deadline - time.monotonic()) <= 0:
                return msgspec.structs.replace(status, timed_out=True, next="The run has not ended. Wait for it again.")
            await listener.wait(left)


def run_started(run: Run) -> shapes.Started:
    return shapes.Started(run.id, run.status, conversation_name(run.conversation_id), run.workspace)


def run_page(runs: list[Run], next_cursor: str | None) -> shapes.RunPage:
    briefs = [
        shapes.RunBrief(
            id=run.id,
            run_id=run.id,
            conversation_id=conversation_name(run.conversation_id),
            status=run.status,
            stop_reason=run.stop_reason or None,
            prompt=shorten(run.prompt, 500),
            model=run.model,
            workspace=run.workspace,
            cost_usd=run.cost_usd,
            created_at=run.created_at,
        )
        for run in runs
    ]
    return shapes.RunPage(briefs, next_cursor)
