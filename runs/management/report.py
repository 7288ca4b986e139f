"""A run's report, printed by `show` and at the end of a followed run."""

import json
import sys
from collections.abc import Iterator
from typing import IO, Any

import msgspec
from django.utils import timezone

from harness_site import home
from harness_site.config import config
from harness_site.screen import Screen, Style
from harness_site.text import gist, short_id, shorten
from harness_site.ui.markup import counted, duration, folder_name, usd
from runs import shapes
from runs.management.naming import command
from runs.models import Run
from runs.notify.notices import notices_of
from runs.notify.outcome import NOT_CHECKED, check_label, status_label
from runs.policy.approvals import approval_describe, approvals_pending
from runs.policy.hosts import NETWORK
from runs.services.reports import RunDetail, attempts_of, progress_of
from runs.services.review import needs_check
from runs.workspace.changes.work import Work

Part = tuple[str, Style]
Field = tuple[str, list[Part]]

INDENT = 10
SHOWN_FILES = 12
SHOWN_OUTPUT_LINES = 15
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
    work = Work.of(run, with_conversation=_continues_branch(run))
    files = work.names() if _continues_branch(run) else run.files_changed
    problem, _, output = home.for_this_shell(run.error).partition("\n")
    fields += [("Error", [(problem, "bad"), (_last_lines(output), "")]), *_live(run, status)]
    fields += _outcome(run, files, work.undone_names(files[:SHOWN_FILES]))
    lines = []
    for name, parts in fields:
        if parts := [part for part in parts if part[0].strip()]:
            lines += screen.field(name, parts, indent=INDENT)
    # Not wrapped, so that each can be copied.
    lines.append("")
    for purpose, line in _next(run, files):
        lines += [screen.paint(purpose, "dim"), f"  {screen.paint(line)}"]
    return "\n".join(lines).rstrip()


def _last_lines(output: str) -> str:
    lines = output.rstrip().split("\n")
    left_out = len(lines) - SHOWN_OUTPUT_LINES
    note = [f"(show --json has {counted(left_out, 'earlier line')})"] if left_out > 0 else []
    return "\n".join([*note, *lines[-SHOWN_OUTPUT_LINES:]])


def _continues_branch(run: Run) -> bool:
    """Apply and push take the whole branch, so the report of such a run lists the earlier runs' files too."""
    return bool(run.progress.follows and run.branch)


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


def _outcome(run: Run, changed: list[str], undone: set[str]) -> Iterator[Field]:
    label, style = check_part(run)
    if check := run.checked:
        ending = "" if check.passed else f" ({check_exit(check.exit_code)})"
        rounds = f", in round {check.rounds}" if check.rounds > 1 else ""
        output = "" if check.passed else _last_lines(check.output)
        yield "Check", [(f"{label}{ending}{rounds}: {check.command}", style), (output, "dim")]
    elif run.check_command and not run.has_ended:
        yield "Check", [(f"to come: {run.check_command}", style)]
    elif run.has_ended:
        yield "Check", [(NOT_CHECKED, "wait" if changed else style)]
    yield "Attempts", [_attempt(run, attempt) for attempt in attempts_of(run)]
    for notice in notices_of(run.id):
        yield "Notice", [(home.for_this_shell(notice), "wait")]

    files: list[Part] = [
        (path.replace("\n", "\\n") + " (undone)" * (path in undone), "") for path in changed[:SHOWN_FILES]
    ]
    if more := len(changed) - len(files):
        files.append((f"and {more} more", "dim"))
    if files and _continues_branch(run):
        files.append(("(with those of the conversation's earlier runs)", "dim"))
    yield "Files", files or [("none changed" if run.has_ended else "", "dim")]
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
    text = f"{short_id(attempt.run_id)} {state}, {usd(attempt.cost_usd)}"
    return (f"{text}, chosen", "good") if is_chosen else (text, "")


def _next(run: Run, changed: list[str]) -> Iterator[tuple[str, str]]:
    """The likely next actions, each with its command."""
    name = short_id(run.id)
    if has_no_worker(run):
        yield "No daemon runs. To start one and follow the run:", command("attach", name)
    if run.status == Run.Status.WAITING_FOR_USER:
        yield "To answer:", command("continue", name, "ANSWER")
    elif run.status == Run.Status.WAITING_FOR_APPROVAL:
        # By the approval's own id, so that the command cannot answer a later one that nobody has read.
        for approval in approvals_pending(run.id)[:1]:
            yield "To allow it:", command("approve", approval.id)
            if approval.grant and not approval.is_remembered:
                yield "To allow it until this run ends:", command("approve", approval.id, "--for-run")
                if approval.tool == NETWORK:
                    yield "To allow it in this workspace:", command("approve", approval.id, "--for-workspace")
                yield "To allow it from now on:", command("approve", approval.id, "--always")
            yield "To refuse:", command("deny", approval.id)
    elif not run.has_ended:
        if not has_no_worker(run):
            yield "To follow it:", command("attach", name)
    else:
        if changed:
            yield "To see the changes:", command("diff", name, *["--all"] * _continues_branch(run))
        if run.stop_reason != Run.StopReason.FINISHED or not changed:
            yield "To continue it:", command("continue", name, "PROMPT")
        elif not run.branch:
            yield "To undo them:", command("undo", name)
        elif not run.pull_request_url and run.verdict != Run.Verdict.DISCARDED:
            if needs_check(run):
                yield "To check them:", command("recheck", name)
            if run.verdict != Run.Verdict.APPLIED:
                yield "To merge them:", command("apply", name)
            if not run.pushed_to:
                yield "To push them:", command("push", name)
            if not (run.pushed_to or run.verdict == Run.Verdict.APPLIED):
                yield "To discard them:", command("discard", name)
    if run.cost_status == Run.CostStatus.UNPRICED_MODEL:
        yield "To count this model's cost:", command("price", "set", run.model, "--input", "USD", "--output", "USD")
