"""The question that a run waits on, and its answer."""

from contextlib import suppress

import msgspec

from harness_site.auth.caller import Caller
from harness_site.db import bus, lock_rows, transaction
from harness_site.errors import Conflict, HarnessError, Invalid
from harness_site.text import json_decode
from runs import shapes
from runs.models import Question, Run
from runs.notify.events import status_topic
from runs.policy.approvals import approvals_pending
from runs.services.runs import run_continue, run_get_to_direct, text_check

TOOL_NAME = "AskUserQuestion"


def question_close(question: Question, answers: dict[str, str]) -> bool:
    lock_rows(Run, [question.run_id])
    # Stored together with the answer, so that the person who answered never sees the old status.
    status = Run.Status.WAITING_FOR_APPROVAL if approvals_pending(question.run_id).exists() else Run.Status.RUNNING
    Run.objects.filter(id=question.run_id, status=Run.Status.WAITING_FOR_USER).update(status=status)
    bus.publish(status_topic(question.run_id))
    return bool(Question.objects.filter(id=question.id, answers__isnull=True).update(answers=answers))


class NoOpenQuestion(Conflict):
    code = "no_pending_input"

    def __init__(self, run: Run) -> None:
        super().__init__(f"Run {run.id} is {run.status}, and has no open question.")


def question_pending(run: Run) -> Question:
    if not (question := run.questions.filter(answers__isnull=True).first()):
        raise NoOpenQuestion(run)
    return question


def question_view(question: Question) -> shapes.PendingInput:
    return shapes.PendingInput(question.run_id, question.call_id, TOOL_NAME, question.questions, question.deadline_at)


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
    if not question_close(question, texts):
        run.refresh_from_db(fields=["status"])
        raise NoOpenQuestion(run)


def run_reply(*, caller: Caller, run_id: str, prompt: str, job_id: str = "") -> Run:
    """Answer the run's question if it has one open, and else queue the conversation's next run."""
    if run_get_to_direct(caller=caller, run_id=run_id).status == Run.Status.WAITING_FOR_USER:
        with suppress(NoOpenQuestion):  # Someone else has just answered.
            question_answer(caller=caller, run_id=run_id, answers=prompt)
            return run_get_to_direct(caller=caller, run_id=run_id)
    return run_continue(caller=caller, run_id=run_id, prompt=prompt, queue=True, job_id=job_id)


def _as_map(text: str, names: dict[str, str]) -> dict[str, str | list[str]] | None:
    """Free text that happens to be JSON is still free text, unless its keys are the questions."""
    try:
        answers = msgspec.convert(json_decode(text), dict[str, str | list[str]])
    except (HarnessError, msgspec.ValidationError):
        return None
    return answers if answers.keys() <= names.keys() else None
