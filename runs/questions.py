"""A run asks the user, and waits for the answer."""

from datetime import timedelta

import msgspec
from django.utils import timezone

from harness_site import bus
from harness_site.caller import Caller
from harness_site.config import config
from harness_site.db import db, transaction
from harness_site.errors import Conflict, HarnessError, Invalid
from harness_site.text import json_decode
from runs import desktop, wire
from runs.approvals import approvals_pending
from runs.events import status_topic
from runs.models import Question, Run
from runs.services import run_get_to_direct, text_check
from runs.session import RunSession

TOOL_NAME = "AskUserQuestion"


async def question_ask(session: RunSession, call_id: str, questions: list[wire.Question]) -> dict[str, str]:
    """The answers, or none if the time ran out. After a crash, it finds the same question."""
    run = session.run
    deadline_at = timezone.now() + timedelta(seconds=config.ask_user_timeout_seconds)

    def pose() -> Question:
        terms = {"questions": questions, "deadline_at": deadline_at}
        question, _ = Question.objects.get_or_create(run=run, call_id=call_id, defaults=terms)
        if question.answers is None:
            Run.objects.filter(id=run.id, cancel_requested=False).update(status=Run.Status.WAITING_FOR_USER)
            bus.publish(status_topic(run.id))
        return question

    async with session.asking:
        with bus.listen(status_topic(run.id)) as listener, session.lease.idle():
            session.emit_once("run.waiting_for_user", call_id=call_id, questions=questions, deadline_at=deadline_at)
            question = await session.write(pose)
            if question.answers is None:
                desktop.notify("Harness has a question", questions[0].question)
            while question.answers is None:
                await listener.wait_until(question.deadline_at)
                if timezone.now() >= question.deadline_at:
                    await session.write(lambda: _close(question, {}))
                await db(question.refresh_from_db)
        session.emit_once("run.resumed", call_id=call_id, answers=question.answers)
    return question.answers


def _close(question: Question, answers: dict[str, str]) -> bool:
    # With the answer, so that whoever gave it never reads the old status.
    status = Run.Status.WAITING_FOR_APPROVAL if approvals_pending(question.run_id).exists() else Run.Status.RUNNING
    Run.objects.filter(id=question.run_id, status=Run.Status.WAITING_FOR_USER).update(status=status)
    bus.publish(status_topic(question.run_id))
    return bool(Question.objects.filter(id=question.id, answers__isnull=True).update(answers=answers))


def _not_asking(run: Run) -> Conflict:
    return Conflict(f"Run {run.id} is {run.status}, and has no open question.", code="no_pending_input")


def question_pending(run: Run) -> Question:
    if not (question := run.questions.filter(answers__isnull=True).first()):
        raise _not_asking(run)
    return question


def question_view(question: Question) -> wire.PendingInput:
    return wire.PendingInput(question.run_id, question.call_id, TOOL_NAME, question.questions, question.deadline_at)


@transaction()
def question_answer(*, caller: Caller, run_id: str, answers: dict[str, str | list[str]] | str) -> None:
    """Answer by a map from each question (or its header) to the answer, by that map as JSON, or by free text."""
    run = run_get_to_direct(caller=caller, run_id=run_id)
    question = question_pending(run)
    asked = [item.question for item in question.questions]
    names = {item.header: item.question for item in question.questions if item.header} | {text: text for text in asked}
    if isinstance(answers, str):
        answers = _as_map(answers, names) or dict.fromkeys(asked, answers)
    if not answers or answers.keys() - names.keys():
        raise Invalid(f"Key each answer by its question: {', '.join(map(repr, asked))}.")
    texts = {names[name]: ", ".join(value) if isinstance(value, list) else value for name, value in answers.items()}
    text_check("".join(texts.values()), "The answer")
    if not _close(question, texts):
        raise _not_asking(run)


def _as_map(text: str, names: dict[str, str]) -> dict[str, str | list[str]] | None:
    """Free text that happens to be JSON is still free text, unless its keys are the questions."""
    try:
        answers = msgspec.convert(json_decode(text), dict[str, str | list[str]])
    except (HarnessError, msgspec.ValidationError):
        return None
    return answers if answers.keys() <= names.keys() else None
