"""A run's report, printed by `show` and at the end of a followed run."""

import json
import sys
from collections.abc import Iterator
from typing import IO, Any

import msgspec
from django.utils import timezone

from harness_site import home
from harness_site.commands import command
from harness_site.config import config
from harness_site.screen import Screen, Style
from harness_site.text import gist, short_id, shorten
from harness_site.ui.markup import counted, duration, folder_name, usd
from runs import shapes
from runs.models import Approval, Run
from runs.notify.notices import notices_of
from runs.notify.outcome import NOT_CHECKED, check_label, status_label
from runs.policy.approvals import approval_describe, approvals_pending
from runs.policy.hosts import NETWORK
from runs.services.reports import RunDetail, attempts_of, progress_of
from runs.services.review import has_earlier_work_to_review, needs_check
from runs.workspace.changes.work import Work

Part = tuple[str, Style]
Field = tuple[str, list[Part]]

INDENT = 10
SHOWN_FILES = 12
SHOWN_FIRST_LINES = 5
SHOWN_LAST_LINES = 12
SHOWN_TASK_CHARACTERS = 600
TODO_MARKS = {"pending": "[ ]", "in_progress": "[>]", "completed": "[x]"}


def json_for_terminal(value: Any) -> str:
    """In ASCII, since JSON allows some control characters unescaped."""
    return json.dumps(msgspec.to_builtins(value), indent=2 if sys.stdout.isatty() else None)


def as_json(run: Run, status: shapes.RunStatus | None = None) -> str:
    live = {name: getattr(status, name, None) for name in ("question", "approval")}
    return json_for_terminal(msgspec.structs.asdict(RunDetail.of(run)) | (live if status else {}))


def status_part(run: Run) -> Part:
    if run.status in Run.WAITING or run.stop_reason == Run.StopReason.COST_LIMIT:
        return status_label(run), "wait"
    styles: dict[str, Style] = {Run.Status.COMPLETED: "good", Run.Status.FAILED: "bad", Run.Status.RUNNING: "busy"}
    return status_label(run), styles.get(run.status, "")


def check_part(run: Run) -> Part:
    return check_label(run), _check_style(run.checked)


def _check_style(check: shapes.Check | None) -> Style:
    return "dim" if not check else "wait" if check.is_outdated else "good" if check.passed else "bad"


def check_exit(exit_code: int | None) -> str:
    return "stopped" if exit_code is None else f"exit {exit_code}"


def has_no_worker(run: Run) -> bool:
    is_held = run.owner and (not run.due_at or run.due_at > timezone.now())
    return not (run.has_ended or is_held or config.is_scaled_out or home.daemon_running())


def as_text(run: Run, stream: IO[str], status: shapes.RunStatus | None = None, *, after_following: bool = False) -> str:
    screen = Screen(stream)
    label, style = status_part(run)
    reason = f" ({run.stop_reason})" if run.stop_reason not in ("", Run.StopReason.FINISHED, run.status) else ""
    fields: list[Field] = [("Run", [(run.id, "")]), ("Status", [(f"{run.status}{reason}" if reason else label, style)])]
    if not after_following:
        fields += [("Task", [(shorten(run.prompt, SHOWN_TASK_CHARACTERS), "")])]
        fields += [("Folder", [(folder_name(run.workspace), "")]), ("Answer", [(run.output, "")])]
    is_follow_up = has_earlier_work_to_review(run)
    work = Work.of(run, with_conversation=is_follow_up)
    files = work.names() if is_follow_up else run.files_changed
    problem, _, output = home.for_this_shell(run.error).partition("\n")
    fields += [("Error", [(problem, "bad"), (_excerpt(output), "")]), *_live(run, status)]
    listed = _files(run, files, work.undone_names(files[:SHOWN_FILES]), is_follow_up=is_follow_up)
    fields += _outcome(run, listed, has_changes=bool(files))
    lines = []
    for name, parts in fields:
        if parts := [part for part in parts if part[0].strip()]:
            lines += screen.field(name, parts, indent=INDENT)
    # Not wrapped, so that each can be copied.
    lines.append("")
    for purpose, line in _next(run, has_changes=bool(files), is_follow_up=is_follow_up):
        lines += [screen.paint(purpose, "dim"), f"  {screen.paint(line)}"]
    return "\n".join(lines).rstrip()


def _excerpt(output: str) -> str:
    """Some programs give the cause of a failure first, and others last."""
    lines = output.strip("\n").split("\n")
    if (left_out := len(lines) - SHOWN_FIRST_LINES - SHOWN_LAST_LINES) > 1:
        lines[SHOWN_FIRST_LINES:-SHOWN_LAST_LINES] = [f"({left_out} more lines, which --json shows)"]
    return "\n".join(lines)


def _live(run: Run, status: shapes.RunStatus | None) -> Iterator[Field]:
    if run.has_ended:
        return
    if progress := progress_of(run):
        todos: list[Part] = [(f"{TODO_MARKS[todo.status]} {gist(todo.text, 200)}", "") for todo in progress.todos]
        yield "Progress", [("" if run.status in Run.WAITING else progress.current, "busy"), *todos]
    for asked in status.question.questions if status and status.question else ():
        options: list[Part] = [(f"- {each.label}: {each.description}".rstrip(": "), "") for each in asked.options]
        yield "Question", [(asked.question, "wait"), *options]
    for approval in approvals_pending(run.id):
        yield "Approval", [(approval_describe(approval), "wait")]


def _files(run: Run, changed: list[str], undone: set[str], *, is_follow_up: bool) -> list[Part]:
    shown = changed[:SHOWN_FILES]
    files: list[Part] = [(path.replace("\n", "\\n") + " (undone)" * (path in undone), "") for path in shown]
    if more := len(changed) - len(files):
        files.append((f"and {more} more", "dim"))
    if files and is_follow_up:
        files.append(("(with those of the conversation's earlier runs)", "dim"))
    return files or [("none changed" if run.has_ended else "", "dim")]


def _outcome(run: Run, files: list[Part], *, has_changes: bool) -> Iterator[Field]:
    label, style = check_part(run)
    if check := run.checked:
        ending = "" if check.passed else f" ({check_exit(check.exit_code)})"
        rounds = f", in round {check.rounds}" if check.rounds > 1 else ""
        output = "" if check.passed else _excerpt(check.output)
        yield "Check", [(f"{label}{ending}{rounds}: {check.command}", style), (output, "dim")]
    elif run.check_command and not run.has_ended:
        yield "Check", [(f"not run yet: {run.check_command}", style)]
    elif run.has_ended:
        yield "Check", [(NOT_CHECKED, "wait" if has_changes else style)]
    yield "Attempts", [_attempt(run, attempt) for attempt in attempts_of(run)]
    for notice in notices_of(run.id):
        yield "Notice", [(home.for_this_shell(notice), "wait")]
    yield "Files", files
    yield "Branch", [(run.branch and run.branch + f" ({run.verdict})" * bool(run.verdict), "")]
    yield "Pushed", [(run.pushed_to, "good"), (run.pull_request_url, "good")]
    cost = usd(run.cost_usd) if run.cost_usd is not None else f"unknown ({run.cost_status.replace('_', ' ')})"
    took = run.started_at and duration(((run.ended_at or timezone.now()) - run.started_at).total_seconds() * 1000)
    if run.cost_status != Run.CostStatus.PENDING:
        facts = [cost, run.steps and counted(run.steps, "step"), took, run.model]
        yield "Cost", [(", ".join(str(fact) for fact in facts if fact), "")]


def _attempt(run: Run, attempt: shapes.Attempt) -> Part:
    state = {True: "passed", False: "failed", None: "stopped" if run.has_ended else "working"}[attempt.passed]
    is_chosen = attempt.run_id == run.winner
    text = f"{short_id(attempt.run_id)} {state}" + ("" if attempt.cost_usd is None else f", {usd(attempt.cost_usd)}")
    return (f"{text}, chosen", "good") if is_chosen else (text, "")


def _next(run: Run, *, has_changes: bool, is_follow_up: bool) -> Iterator[tuple[str, str]]:
    """The likely next actions, each with its command."""
    name = short_id(run.id)
    if has_no_worker(run):
        yield "No daemon runs. To start one and follow the run:", command("attach", name)
    elif not (run.has_ended or run.status in Run.WAITING):
        yield "To follow it:", command("attach", name)
    if has_changes and (run.has_ended or run.status in Run.WAITING):
        yield "To see the changes:", command("diff", name, *["--all"] * is_follow_up)
    if run.winner and not run.verdict:
        yield "To review another attempt, which you can then apply or push:", command("show", "ATTEMPT")
    if run.status == Run.Status.WAITING_FOR_USER:
        yield "To answer:", command("continue", name, "ANSWER")
    elif run.status == Run.Status.WAITING_FOR_APPROVAL:
        for approval in approvals_pending(run.id)[:1]:
            yield from _approval_actions(approval)
    elif run.has_ended:
        if run.stop_reason != Run.StopReason.FINISHED:
            yield "To continue it, with a further prompt or without:", command("continue", name)
        elif not has_changes:
            yield "To continue it:", command("continue", name, "PROMPT")
        if has_changes:
            yield from ((purpose, command(action, name)) for purpose, action in _work_actions(run))
    if run.cost_status == Run.CostStatus.UNPRICED_MODEL:
        yield "To count this model's cost:", command("price", "set", run.model, "--input", "USD", "--output", "USD")


def _approval_actions(approval: Approval) -> Iterator[tuple[str, str]]:
    """By the approval's own id, so that a command cannot answer a later one that nobody has read."""
    yield "To allow it:", command("approve", approval.id)
    if approval.grant and not approval.is_remembered:
        yield "To allow it until this run ends:", command("approve", approval.id, "--for-run")
        if approval.tool == NETWORK:
            yield "To allow it in this workspace:", command("approve", approval.id, "--for-workspace")
        yield "To allow it from now on:", command("approve", approval.id, "--always")
    yield "To refuse:", command("deny", approval.id)


def _work_actions(run: Run) -> Iterator[tuple[str, str]]:
    if run.pull_request_url or run.verdict == Run.Verdict.DISCARDED:
        return
    if not run.branch:
        yield "To undo the changes:", "undo"
        return
    is_applied = run.verdict == Run.Verdict.APPLIED
    if run.stop_reason == Run.StopReason.FINISHED:
        if needs_check(run):
            yield "To check the branch:", "recheck"
        if not is_applied:
            yield "To merge it:", "apply"
        if not run.pushed_to:
            yield "To push it:", "push"
    if not (run.pushed_to or is_applied):
        yield "To discard the branch:", "discard"
