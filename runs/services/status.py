"""A run's status as a host sees it, and waiting for it to change."""

import time

import msgspec

from conversations.models import Message
from harness_site.auth.caller import Caller
from harness_site.db import bus
from harness_site.db.memo import Memo
from harness_site.text import json_text, shorten
from runs import shapes
from runs.models import Run
from runs.notify.events import ENDED_RUNS_TOPIC, status_topic
from runs.notify.notices import notices_of
from runs.policy.approvals import approval_view, approvals_pending
from runs.services.questions import question_view
from runs.services.reports import attempts_of, progress_of
from runs.services.runs import run_get

SHOWN_MESSAGES = 8
SHOWN_FILES = 30
SHOWN_CHECK_CHARACTERS = 1000


def _status(asked: tuple[Caller, str, int]) -> shapes.RunStatus:
    caller, run_id, offset = asked
    run = run_get(caller=caller, run_id=run_id)
    status = shapes.RunStatus(
        run_id=run.id,
        conversation_id=run.conversation_id,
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
        attempts=attempts_of(run),
        progress=progress_of(run),
        pushed_to=run.pushed_to or None,
        pull_request_url=run.pull_request_url or None,
        notices=(notices := notices_of(run.id))[: shapes.fitting(notices, 1500)],
    )
    if status.progress:
        del status.progress.todos[shapes.fitting(status.progress.todos, 1000) :]
    notes = [_add_what_it_waits_for(status, run, caller)]
    if more_notices := len(notices) - len(status.notices):
        notes.append(f"{more_notices} more notices are at admin_url.")
    if status.status in Run.WAITING and not status.awaited:
        status.status = Run.Status.RUNNING.value  # The answer came between the two queries.
    if more_files := len(run.files_changed) - len(status.files_changed):
        notes.append(f"{more_files} more files changed; the run's diff lists them.")

    room = shapes.MAX_RESULT_BYTES - shapes.size(status) - shapes.size(notes) - 200
    status.output = shapes.head(run.output[offset:], room)
    if (end := offset + len(status.output)) < len(run.output):
        notes.append(f"The output goes on: call get_run_status with output_offset {end}.")
    said = Message.objects.filter(run_id=run.id, role__in=("user", "assistant")).exclude(content="")
    latest = list(said.order_by("-id").values_list("role", "content")[: SHOWN_MESSAGES + 1])
    messages = [shapes.Said(role, shorten(content, 400)) for role, content in latest[:SHOWN_MESSAGES]]
    status.messages = messages[: shapes.fitting(messages, room - shapes.size(status.output))][::-1]
    if [(message.role, message.content) for message in status.messages] != latest[::-1]:
        notes.append("The messages are shortened; the conversation has them whole.")
    status.next = " ".join(filter(None, notes))
    return status


def _add_what_it_waits_for(status: shapes.RunStatus, run: Run, caller: Caller) -> str:
    if run.status == Run.Status.WAITING_FOR_USER and (question := run.questions.filter(answers__isnull=True).first()):
        status.question = question_view(question)
        return "Put the question to the user, send the answer with submit_user_input or continue_run, and wait again."
    if run.status == Run.Status.WAITING_FOR_APPROVAL and (approval := approvals_pending(run.id).first()):
        status.approval = view = approval_view(approval, caller=caller)
        if shapes.size(view.arguments) > 2000:
            view.arguments = shapes.head(json_text(view.arguments), 2000) + "… (whole in the admin)"
        return "Only a person can answer this. Show them approval.admin_url or approval.command, then wait again."
    return ""


_statuses = Memo(_status, topic=ENDED_RUNS_TOPIC, keep=lambda status: status.status in Run.ENDED)


async def run_status(*, caller: Caller, run_id: str, output_offset: int = 0) -> shapes.RunStatus:
    """Under 8 KB. The answer may be shared with other callers, so do not change it."""
    return await _statuses.aget((caller, run_id, output_offset))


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

    `seen` is a question or approval that the caller knows of, and waits past.
    """
    deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
    with bus.listen(status_topic(run_id)) as listener:
        while True:
            status = await run_status(caller=caller, run_id=run_id, output_offset=output_offset)
            if status.status in until and not (seen and status.awaited == seen):
                return msgspec.structs.replace(status, timed_out=False)
            if (left := deadline - time.monotonic()) <= 0:
                return msgspec.structs.replace(status, timed_out=True, next="The run goes on. Wait for it again.")
            await listener.wait(left)


def run_started(run: Run) -> shapes.Started:
    return shapes.Started(run.id, run.status, run.conversation_id, run.workspace)


def run_page(runs: list[Run], next_cursor: str | None) -> shapes.RunPage:
    briefs = [
        shapes.RunBrief(
            id=run.id,
            run_id=run.id,
            conversation_id=run.conversation_id,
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
