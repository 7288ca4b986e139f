"""A run with `attempts` calls no model. It starts that many runs, each in a clone, and takes the best one's work."""

import msgspec

from conversations.history import history_append
from conversations.messages import Turn
from conversations.services import Fork, fork_prepare
from harness_site.db import bus, db
from runs.agent.session import RunSession
from runs.models import Run, Steer
from runs.notify.events import status_topic
from runs.notify.notices import notice_add, notices_of
from runs.services.lifecycle import Ending, StopReason, inbox_topic
from runs.services.runs import run_start, steer_post
from runs.workspace import worktrees
from runs.workspace.changes.work import files_changed_of


async def attempts_run(session: RunSession) -> Ending:
    """Safe to repeat after a restart: the attempts' ids are stored in the transaction that starts them."""
    run = session.run
    if not run.attempts:
        forks = [await _fork(run) for _ in range(run.request.attempts)]
        run.attempts = await session.write(lambda: _start_all(run, forks))
        session.journal.emit("attempts.started", run_ids=run.attempts)
    async with session.awaiting_work():
        attempts = await _wait_for_all(session)
    if session.history[-1].role == "assistant":  # An earlier owner already chose the winner.
        return Ending(StopReason.FINISHED, output=session.history[-1].content)
    if passed := [attempt for attempt in attempts if attempt.has_passed]:
        ranks = {attempt.id: await _rank(attempt) for attempt in passed}
        return await _take(session, min(passed, key=lambda attempt: ranks[attempt.id]))
    return await _fail(session, attempts)


def _start(run: Run, prompt: str, conversation_id: str | None) -> str:
    request = msgspec.structs.replace(
        run.request,
        prompt=prompt,
        conversation_id=conversation_id,
        workspace=run.workspace,
        model=run.model,
        permissions=run.caller.permissions,
        attempts=1,
        deliver=None,
        webhook_url="",
        idempotency_key=None,
    )
    return run_start(caller=run.caller, request=request, parent_id=run.id).id


async def _fork(run: Run) -> Fork | None:
    if not run.progress.follows:
        return None
    return await fork_prepare(caller=run.caller, conversation_id=run.conversation_id, without_run=run.id)


def _start_all(run: Run, forks: list[Fork | None]) -> list[str]:
    ids = [_start(run, run.prompt, fork.show() if fork else None) for fork in forks]
    Run.objects.filter(id=run.id).update(attempts=ids, cost_status=Run.CostStatus.AVAILABLE)
    return ids


def _load(run: Run) -> list[Run]:
    """The run's attempts, except those whose conversation has been deleted."""
    return list(Run.objects.filter(id__in=run.attempts).order_by("id"))


def _steers_pass_on(run: Run) -> tuple[list[str], list[Turn]]:
    """Forward the run's steers to every attempt. An ended attempt gets them as a new run, unless it was cancelled."""
    steers = Steer.objects.filter(conversation_id=run.conversation_id, run__lte=run.id)
    turns = [Turn(role="user", content=steer.text) for steer in steers.exclude(text="").order_by("id")]
    steers.delete()
    if not turns:
        return run.attempts, []
    text, later = "\n\n".join(turn.content for turn in turns), {}
    for attempt in _load(run):
        if not (attempt.cancel_requested or steer_post(attempt, text)):
            later[attempt.id] = _start(run, text, attempt.conversation_id)
    ids = [later.get(run_id, run_id) for run_id in run.attempts]
    history_append(run.conversation_id, run.id, turns)
    Run.objects.filter(id=run.id).update(attempts=ids)
    return ids, turns


async def _wait_for_all(session: RunSession) -> list[Run]:
    run = session.run
    while True:
        with bus.listen(inbox_topic(run.id), *map(status_topic, run.attempts)) as listener:
            run.attempts, steers = await session.write(lambda: _steers_pass_on(run))
            session.history += steers
            for steer in steers:
                session.journal.emit("steering.received", message=steer.content)
            if steers:
                continue
            attempts = await db(_load, run)
            if not (working := sum(not attempt.has_ended for attempt in attempts)):
                return attempts
            session.doing(f"{working} of {len(attempts)} attempts are running")
            await listener.wait()


async def _rank(attempt: Run) -> tuple[bool, bool, int]:
    """Lowest wins. Changing nothing, or deleting the failing test, is the smallest way to pass, so those rank last."""
    size = await worktrees.branch_size(attempt)
    return size == 0, any(each.progress.has_changed_tests for each in await db(_runs_of, attempt)), size


def _runs_of(attempt: Run) -> list[Run]:
    """An attempt's runs: a steer continues an ended attempt as a new run. Its branch has the work of all of them."""
    return list(Run.objects.filter(conversation_id=attempt.conversation_id, parent_id=attempt.parent_id).order_by("id"))


async def _take(session: RunSession, winner: Run) -> Ending:
    run = session.run
    await _notices_copy(run, winner)
    run.winner, run.branch, run.checked = winner.id, winner.branch, winner.checked
    run.files_changed = await db(files_changed_of, run)
    session.journal.changed("winner", "branch", "checked", "files_changed")
    session.journal.emit("attempts.completed", winner=winner.id)
    session.add(Turn(role="assistant", content=winner.output))
    await session.journal.commit()
    return Ending(StopReason.FINISHED, output=winner.output)


async def _fail(session: RunSession, attempts: list[Run]) -> Ending:
    run = session.run
    for attempt in attempts:
        await _notices_copy(run, attempt)
    # Prefer an attempt that reached the check, since it gives the most information about the task.
    ranked = sorted(attempts, key=lambda each: (each.stop_reason != StopReason.CHECK_FAILED, each.cancel_requested))
    if not (best := next(iter(ranked), None)):
        return Ending(StopReason.ERROR, error="All of the attempts have been deleted.")
    run.winner, run.branch, run.checked, run.files_changed = "", "", best.checked, []
    session.journal.changed("winner", "branch", "checked", "files_changed")
    session.journal.emit("attempts.completed", winner=None)
    problem = f"None of the {len(attempts)} attempts passed. {best.id}: {best.error or best.stop_reason}"
    return Ending(StopReason(best.stop_reason), best.output, problem)


async def _notices_copy(run: Run, attempt: Run) -> None:
    for each in await db(_runs_of, attempt):
        for text in await db(notices_of, each.id):
            await notice_add(run.caller, text)
