"""Show a run in a terminal, and put its questions and approvals to the person there."""

import asyncio
import sys
import termios
from contextlib import suppress
from typing import Any

import msgspec

from harness_site.auth.caller import Caller
from harness_site.db import bus, db
from harness_site.errors import Conflict, HarnessError
from harness_site.text import clean, gist, json_decode, printable, shorten
from runs import shapes
from runs.models import Run
from runs.notify.events import events_follow, status_topic
from runs.policy import approvals
from runs.services.questions import question_answer
from runs.services.status import run_wait

Remember = approvals.Remember
DECIDED_BY = "terminal"

_at_line_start = True


def has_person() -> bool:
    return sys.stdin.isatty() and sys.stderr.isatty()


def show(text: str, *, dim: bool = False) -> None:
    """On stderr, which leaves stdout to the result."""
    global _at_line_start
    if text:
        _at_line_start = text.endswith("\n")
        text = printable(text.replace("\r\n", "\n"))
        sys.stderr.write(f"\x1b[2m{text}\x1b[0m" if dim and sys.stderr.isatty() else text)
        sys.stderr.flush()


def show_line(text: str, *, dim: bool = False) -> None:
    show(("" if _at_line_start else "\n") + text + "\n", dim=dim)


async def _read_line(prompt: str, *, unless: str) -> str | None:
    """The line typed, "" at the input's end, or None if the topic is published first: it was answered elsewhere."""
    global _at_line_start
    termios.tcflush(sys.stdin, termios.TCIFLUSH)  # What was typed before the question is no answer to it.
    show(prompt)
    loop = asyncio.get_running_loop()
    with bus.listen(unless) as listener:
        loop.add_reader(sys.stdin, listener.wake, "typed")
        try:
            is_typed = "typed" in await listener.wait()
        finally:
            loop.remove_reader(sys.stdin)
    _at_line_start = is_typed
    return clean(sys.stdin.readline()) if is_typed else None


async def approval_ask(caller: Caller, approval_id: str) -> None:
    approval = await db(approvals.approval_get, caller=caller, approval_id=approval_id)
    choices = {"y": Remember.ONCE} | ({"r": Remember.RUN, "a": Remember.ALWAYS} if approval.grant else {})
    hint = "[y]es, for this [r]un, [a]lways, " if approval.grant else "[y]es, "
    show_line(approvals.approval_describe(approval))
    line = await _read_line(
        f"Allow it? {hint}[n]o, or a reason why not: ", unless=approvals.approval_topic(approval.id)
    )
    if line is None:
        return
    word = line.strip().lower()
    answer: dict[str, Any] = {"caller": caller, "approval_id": approval.id, "by": DECIDED_BY}
    with suppress(Conflict):
        if remember := choices.get({"yes": "y", "run": "r", "always": "a"}.get(word, word)):
            await db(approvals.approval_approve, remember=remember, **answer)
        else:
            await db(approvals.approval_deny, reason="" if word in ("n", "no") else line.strip(), **answer)


async def _question_ask(caller: Caller, pending: shapes.PendingInput) -> None:
    answers: dict[str, str | list[str]] = {}
    for asked in pending.questions:
        show_line(asked.question)
        labels = {str(number): option.label for number, option in enumerate(asked.options, 1)}
        for number, option in enumerate(asked.options, 1):
            show_line(f"  {number}. {option.label}" + (f": {option.description}" if option.description else ""))
        if (line := await _read_line("> ", unless=status_topic(pending.run_id))) is None:
            return
        picked = line.replace(",", " ").split()
        is_choice = picked and all(number in labels for number in picked)
        answers[asked.question] = [labels[number] for number in picked] if is_choice else line.strip() or "No answer."
    with suppress(Conflict):
        await db(question_answer, caller=caller, run_id=pending.run_id, answers=answers)


async def attend(caller: Caller, run_id: str) -> None:
    """Ask the person whatever the run and its subagents wait for, until it ends."""
    while (status := await run_wait(caller=caller, run_id=run_id, seconds=None)).status not in Run.ENDED:
        await asyncio.sleep(0.1)  # Let the events that lead up to it be shown first.
        if status.approval:
            await approval_ask(caller, status.approval.id)
        elif status.question:
            await _question_ask(caller, status.question)


async def follow(run_id: str) -> None:
    """Show a run's events as they come, to its end."""
    attempts: dict[int, int] = {}
    async for batch in events_follow(run_id):
        for event in batch:
            payload = msgspec.json.decode(event.data)["payload"]
            match event.type:
                case "assistant.message.delta":
                    if attempts.setdefault(payload["step"], payload["attempt"]) != payload["attempt"]:
                        attempts[payload["step"]] = payload["attempt"]
                        show_line("(The reply broke off. Trying again.)", dim=True)
                    show(payload["content"])
                case "tool.call.started":
                    show_line(f"> {payload['tool']} {_first_argument(payload['arguments'])}")
                case "tool.output.delta":
                    show(payload["content"], dim=True)
                case "tool.call.completed" if payload["output"].startswith("Error:"):
                    show_line(f"  {shorten(payload['output'], 1000)}")
                case "auto_compact.completed" if payload["changed"]:
                    show_line("(The history was compacted.)", dim=True)


def _first_argument(arguments: str) -> str:
    """A call's first argument says most of what it does."""
    with suppress(HarnessError, AttributeError):
        arguments = next((value for value in json_decode(arguments).values() if isinstance(value, str)), "")
    return gist(arguments, 160)
