"""A run asks the user, and waits for the answer."""

from datetime import timedelta

from django.utils import timezone

from harness_site.config import config
from harness_site.db import bus, db
from runs import shapes
from runs.agent.session import RunSession
from runs.models import Question, Run
from runs.notify.announcements import question_announce
from runs.notify.events import status_topic
from runs.services.questions import question_close


async def question_ask(session: RunSession, call_id: str, questions: list[shapes.Question]) -> dict[str, str]:
    """The answers, which are empty after a timeout. After a crash, the same question is found again."""
    run = session.run
    deadline_at = timezone.now() + timedelta(seconds=config.ask_user_timeout_seconds)

    def store() -> Question:
        terms = {"questions": questions, "deadline_at": deadline_at}
        question, is_new = Question.objects.get_or_create(run=run, call_id=call_id, defaults=terms)
        if is_new:
            # A crash leaves an MCP server's question open, with no call waiting for its answer.
            abandoned = run.questions.filter(answers__isnull=True, call_id__startswith="ask_").exclude(id=question.id)
            abandoned.update(answers={})
            question_announce(run, question)
        if question.answers is None:
            Run.objects.filter(id=run.id, cancel_requested=False).update(status=Run.Status.WAITING_FOR_USER)
            bus.publish(status_topic(run.id))
        return question

    async with session.asking:
        with bus.listen(status_topic(run.id)) as listener, session.lease.idle():
            session.emit_once("run.waiting_for_user", call_id=call_id, questions=questions, deadline_at=deadline_at)
            question = await session.write(store)
            while question.answers is None:
                await listener.wait_until(question.deadline_at)
                if timezone.now() >= question.deadline_at:
                    await session.write(lambda: question_close(question, {}))
                await db(question.refresh_from_db)
        session.emit_once("run.resumed", call_id=call_id, answers=question.answers)
    return question.answers
