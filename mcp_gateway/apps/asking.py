"""Show a server's question (elicitation) to the calling user: as the run's question, or as an approval."""

import asyncio
from dataclasses import replace

from harness_site.auth.caller import Caller, Scope
from harness_site.db import db, transaction
from harness_site.errors import HarnessError
from harness_site.text import Json, json_decode, new_id, shorten
from runs import shapes
from runs.agent.asking import question_ask
from runs.agent.session import RunSession
from runs.models import Approval, Question
from runs.policy import approvals
from runs.services.questions import question_close
from runs.toolkit.forms import NO_ANSWER, SERVER_QUESTION, Field, form_content, form_fields
from runs.toolkit.tool import Call, Tier

ACCEPT, DECLINE, CANCEL = "accept", "decline", "cancel"
MAX_MESSAGE_CHARACTERS = 500
"""The limit for a run's question. A larger form becomes an approval, which is shown whole."""
MAX_QUESTIONS_BYTES = 5000
MAX_OPTIONS = 8


async def person_ask(call: Call, server: str, form: Json) -> Json:
    """The elicitation's result. It is `cancel` if nobody may be asked, or nobody answers."""
    if call.consent == "deny" or call.caller.unattended:
        return {"action": CANCEL}
    message = f"{server} asks: {form['message']}"
    call = replace(call, id=new_id("ask"), consent="wait", max_wait_seconds=None)
    if isinstance(session := call.session, RunSession):
        try:
            with_url = f"{message} {form.get('url', '')}".strip()
            is_small = len(with_url) <= MAX_MESSAGE_CHARACTERS and shapes.size(form) <= MAX_QUESTIONS_BYTES
            if is_small and not session.run.parent_id:
                return await _as_question(session, with_url, form)
            return await _as_approval(call, message, form)
        finally:
            session.run.progress.logged.pop(call.id, None)
    return await _as_approval(call, message, form)


async def _as_approval(call: Call, message: str, form: Json) -> Json:
    need = approvals.Need(tool=SERVER_QUESTION, tier=Tier.SENSITIVE, arguments=form, reason=message)
    try:
        return _accepted(form, json_decode((await approvals.approval_obtain(call, need)).answer))
    except HarnessError:
        denied = Approval.objects.filter(asked_by=call.session.id, call_id=call.id, status=Approval.Status.DENIED)
        return {"action": DECLINE if await db(denied.exists) else CANCEL}
    finally:
        await asyncio.shield(db(approvals.approvals_withdraw, call.session.id, call_id=call.id))


def _accepted(form: Json, content: Json) -> Json:
    return {"action": ACCEPT} if "url" in form else {"action": ACCEPT, "content": content}


async def _as_question(session: RunSession, message: str, form: Json) -> Json:
    """Asks again for each field whose answer is not valid."""
    fields = form_fields(form)
    unanswered = fields or [Field("reply", {"title": "Your reply", "enum": [ACCEPT, DECLINE]}, required=True)]
    given: dict[str, str] = {}
    problem = ""
    while unanswered:
        intro = f'{shorten(problem, 150)} {message} (To refuse, answer "{DECLINE}".)'.strip()
        questions = [_question(field, "" if index else intro) for index, field in enumerate(unanswered)]
        if not (answers := await _answers(session, questions)):
            return {"action": CANCEL}
        for field, asked in zip(unanswered, questions, strict=True):
            answer = answers.get(asked.question, "")
            if answer.strip().lower() == DECLINE and not (fields and DECLINE in map(str.lower, field.choices)):
                return {"action": DECLINE}
            given[field.name] = "" if answer == NO_ANSWER else answer
        unanswered = [field for field in unanswered if field.problem_with(given[field.name])]
        problem = " ".join(field.problem_with(given[field.name]) for field in unanswered)
    return _accepted(form, form_content(form, given) if fields else {})


def _question(field: Field, intro: str) -> shapes.Question:
    choices = list(field.choices)
    # The terminal numbers the options, so an option that is itself a number would be mistaken for another.
    is_in_text = len(choices) > MAX_OPTIONS or any(label.isdecimal() for label in choices)
    listed = f" One of: {', '.join(choices)}" if is_in_text else ""
    options = [] if is_in_text else [shapes.Option(label) for label in choices]
    text = f"{intro}\n{field.prompt}{listed}".strip()
    return shapes.Question(shorten(text, 1000), shorten(field.name, 60), options, field.is_list)


async def _answers(session: RunSession, questions: list[shapes.Question]) -> dict[str, str]:
    id = new_id("ask")

    @transaction()
    def close() -> None:
        if question := Question.objects.filter(run=session.run, call_id=id, answers__isnull=True).first():
            question_close(question, {})

    try:
        return await question_ask(session, id, questions)
    except asyncio.CancelledError:  # The server no longer waits for an answer.
        await asyncio.shield(db(close))
        raise
    finally:
        session.run.progress.logged.pop(id, None)


async def dialog_reply(caller: Caller, approval_id: str, reply: object) -> bool:
    """Store what a person replied in a host's dialog. False if that decides nothing.

    It grants no permission, so the key that made the call needs no `approve` scope.
    """

    def store() -> bool:
        if not (approval := Approval.objects.filter(id=approval_id, tool=SERVER_QUESTION).first()):
            return False
        is_own = (approval.tenant, approval.key) == (caller.tenant, caller.key)
        person = caller.replace(scopes=caller.scopes | {Scope.APPROVE}) if is_own else caller
        match reply:
            case {"action": "accept", **rest} if isinstance(content := rest.get("content") or {}, dict):
                approvals.approval_approve(caller=person, approval_id=approval_id, answers=content)
            case {"action": "decline"}:
                approvals.approval_deny(caller=person, approval_id=approval_id)
            case {"action": "cancel"} if is_own:
                approvals.approvals_withdraw(approval.asked_by, id=approval_id)
            case _:
                return False
        return True

    try:
        return await db(store)
    except HarnessError:
        return False
