"""Show a run in a terminal, and ask the person there its questions and approvals."""

import asyncio
import sys
import termios
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from harness_site.auth.caller import Caller
from harness_site.commands import command
from harness_site.db import bus, db
from harness_site.errors import Conflict
from harness_site.screen import Screen, Style
from harness_site.text import Json, clean, first_argument, gist, short_id, shorten
from runs import shapes
from runs.management.report import check_exit
from runs.models import Approval, Run
from runs.notify.events import events_follow
from runs.policy import approvals
from runs.policy.hosts import NETWORK
from runs.services.questions import question_answer
from runs.services.status import run_wait
from runs.services.undo import UNDO_NOTE
from runs.toolkit.forms import NO_ANSWER, SERVER_QUESTION, form_fields

Remember = approvals.Remember
DECIDED_BY = "terminal"

_at_line_start = True
_asking = asyncio.Lock()
"""Held while a question is on the screen, so that other calls' output cannot push it away."""


def has_person() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def show(text: str, *, dim: bool = False, style: Style = "") -> None:
    """On stderr, which leaves stdout to the result."""
    global _at_line_start
    if text:
        _at_line_start = text.endswith("\n")
        sys.stderr.write(Screen(sys.stderr).paint(text.replace("\r\n", "\n"), "dim" if dim else style))
        sys.stderr.flush()


def show_line(text: str, *, dim: bool = False, style: Style = "") -> None:
    show(("" if _at_line_start else "\n") + text + "\n", dim=dim, style=style)


async def _read_line(prompt: str, *unless: str) -> str | None:
    """The line typed, or None if one of the topics is published first: it was answered elsewhere.

    End of input does not count as an answer, since closing the terminal causes it too.
    """
    global _at_line_start
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # Discard what was typed before the question.
    show(prompt)
    loop = asyncio.get_running_loop()
    with bus.listen(*unless) as listener:
        loop.add_reader(sys.stdin, listener.wake, "typed")
        try:
            is_typed = "typed" in await listener.wait()
        finally:
            loop.remove_reader(sys.stdin)
        if is_typed and (line := sys.stdin.readline()):
            _at_line_start = True
            return clean(line)
        show_line("(Left open. It can be answered elsewhere.)" if is_typed else "", dim=True)
        if is_typed:
            await listener.wait()
    return None


async def approval_ask(caller: Caller, approval_id: str) -> None:
    approval = await db(approvals.approval_get, caller=caller, approval_id=approval_id)
    choices = {"y": Remember.ONCE} | ({"r": Remember.RUN, "a": Remember.ALWAYS} if approval.grant else {})
    hint = "[y]es, for this [r]un, [a]lways, " if approval.grant else "[y]es, "
    if approval.tool == NETWORK:
        choices["w"], hint = Remember.WORKSPACE, "[y]es, for this [r]un, this [w]orkspace, [a]lways, "
    if is_form := approval.tool == SERVER_QUESTION:
        show_line(f"{approval.reason} {approval.arguments.get('url', '')}".strip(), style="wait")
    else:
        show_line(approvals.approval_describe(approval), style="wait")
    question = "Answer it?" if is_form else "Allow it?"
    line = await _read_line(f"{question} {hint}[n]o, or a reason why not: ", approvals.approval_topic(approval.id))
    if line is None:
        return
    word = line.strip().lower()
    answer: dict[str, Any] = {"caller": caller, "approval_id": approval.id, "by": DECIDED_BY}
    with suppress(Conflict):
        if remember := choices.get({"yes": "y", "run": "r", "workspace": "w", "always": "a"}.get(word, word)):
            if (filled := await _form_fill(approval) if is_form else {}) is not None:
                await db(approvals.approval_approve, remember=remember, answers=filled, **answer)
        else:
            await db(approvals.approval_deny, reason="" if word in ("n", "no") else line.strip(), **answer)


async def _form_fill(approval: Approval) -> dict[str, str] | None:
    """None if it was answered elsewhere."""
    filled: dict[str, str] = {}
    for field in form_fields(approval.arguments):
        prompt = f"{field.prompt} {'/'.join(field.choices)}".strip() + ": "
        while field.name not in filled:
            if (line := await _read_line(prompt, approvals.approval_topic(approval.id))) is None:
                return None
            if problem := field.problem_with(line.strip()):
                show_line(problem)
            else:
                filled[field.name] = line.strip()
    return filled


async def _question_ask(caller: Caller, pending: shapes.PendingInput) -> None:
    answers: dict[str, str | list[str]] = {}
    for asked in pending.questions:
        show_line(asked.question, style="wait")
        labels = {str(number): option.label for number, option in enumerate(asked.options, 1)}
        for number, option in enumerate(asked.options, 1):
            show_line(f"  {number}. {option.label}" + (f": {option.description}" if option.description else ""))
        if (line := await _read_line("> ")) is None:
            return
        picked = line.replace(",", " ").split()
        is_choice = picked and all(number in labels for number in picked)
        answers[asked.question] = [labels[number] for number in picked] if is_choice else line.strip() or NO_ANSWER
    with suppress(Conflict):
        await db(question_answer, caller=caller, run_id=pending.run_id, answers=answers)


async def attend(caller: Caller, run_id: str) -> None:
    """Ask the person each question and approval of the run and its subagents. Without a terminal, only print them."""
    wait = partial(run_wait, caller=caller, run_id=run_id, seconds=None)
    while (status := await wait()).status not in Run.ENDED:
        async with asyncio.TaskGroup() as tasks:
            asking = tasks.create_task(_ask(caller, status))
            answered_elsewhere = tasks.create_task(wait(until=tuple(Run.Status.values), seen=status.awaited))
            if has_person():
                asking.add_done_callback(answered_elsewhere.cancel)  # Ask again if it is still open.
            answered_elsewhere.add_done_callback(asking.cancel)


async def _ask(caller: Caller, status: shapes.RunStatus) -> None:
    await asyncio.sleep(0.1)  # Let the events that lead up to it be shown first.
    async with _asking:
        if not has_person():
            what = f"approval of {status.approval.tool}" if status.approval else "an answer"
            show_line(f"It waits for {what}: {command('show', short_id(status.run_id))}")
        elif status.approval:
            await approval_ask(caller, status.approval.id)
        elif status.question:
            await _question_ask(caller, status.question)


class Reply:
    """What has been shown of the model's latest reply."""

    def __init__(self) -> None:
        self.step = self.attempt = -1
        self.text = ""

    def show(self, delta: Json) -> None:
        if (delta["step"], delta["attempt"]) != (self.step, self.attempt):
            if delta["step"] == self.step:
                show_line("(The reply was interrupted. Trying again.)", dim=True)
            show("" if _at_line_start else "\n")
            self.step, self.attempt, self.text = delta["step"], delta["attempt"], ""
        self.text += delta["content"]
        show(delta["content"])


async def follow(run_id: str, start: int = 0, *, reply: Reply | None = None, label: str = "") -> None:
    """Show a run's events as they come, to its end.

    With a label it shows only whole lines, since other runs are shown beside it.
    """
    reply = reply or Reply()
    async with asyncio.TaskGroup() as tasks:
        async for batch in events_follow(run_id, start):
            async with _asking:
                for event in batch:
                    payload = msgspec.json.decode(event.data)["payload"]
                    if event.type == "attempts.started":
                        for number, attempt_id in enumerate(payload["run_ids"], 1):
                            show_line(f"[{number}] Attempt {short_id(attempt_id)}", style="bold")
                            tasks.create_task(follow(attempt_id, label=f"[{number}] "))
                    elif not event.type.endswith(".delta"):
                        _step_show(event.type, payload, label)
                    elif event.type == "tool.output.delta" and not label:
                        show(payload["content"], dim=True)
                    elif event.type == "assistant.message.delta" and not label:
                        reply.show(payload)


def _step_show(type: str, payload: Json, label: str) -> None:
    match type:
        case "tool.call.started":
            show_line(f"{label}> {payload['tool']} {first_argument(payload['arguments'])}", style="busy")
        case "tool.call.completed" if payload["output"].startswith("Error:"):
            show_line(f"{label}  {shorten(payload['output'], 1000)}")
        case "setup.started":
            show_line(f"{label}Setup: {gist(payload['command'], 160)}", style="bold")
        case "check.started":
            show_line(f"{label}Check, round {payload['round']}: {gist(payload['command'], 160)}", style="bold")
        case "check.completed" if payload["passed"]:
            show_line(f"{label}The check passed.", style="good")
        case "check.completed":
            show_line(f"{label}The check failed ({check_exit(payload['exit_code'])}).", style="bad")
        case "attempts.completed" if payload["winner"]:
            show_line(f"The attempt {short_id(payload['winner'])} was chosen.", style="good")
        case "steering.received" if not payload["message"].startswith(UNDO_NOTE):
            show_line(f"{label}(It has read your guidance.)", dim=True)
        case "auto_compact.completed" if payload["changed"]:
            show_line(f"{label}(The history was compacted.)", dim=True)
