"""End a run, and store all the effects of that in the same transaction."""

from datetime import datetime

import msgspec

from conversations.models import Conversation
from harness_site import db
from harness_site.db import bus, lock_rows, query
from harness_site.errors import internal_error
from runs.models import Question, Run, Steer
from runs.notify.announcements import end_announce
from runs.notify.events import ENDED_RUNS_TOPIC, conversation_topic, event_next, events_store, status_topic
from runs.notify.webhooks import delivery_queue
from runs.policy import budget
from runs.policy.approvals import approvals_withdraw
from runs.policy.grants import grants_end
from runs.signals import run_ended_send
from runs.worker import leases

StopReason = Run.StopReason
STATUS_AFTER = {
    StopReason.FINISHED: Run.Status.COMPLETED,
    StopReason.COST_LIMIT: Run.Status.COMPLETED,
    StopReason.CANCELLED: Run.Status.CANCELLED,
}


class Ending(msgspec.Struct, frozen=True):
    reason: StopReason
    output: str = ""
    error: str = ""


def inbox_topic(run_id: str) -> str:
    return f"inbox:{run_id}"


def run_end_unless_steered(run: Run, ending: Ending) -> None:
    """The caller has locked the run, so a steer has either arrived or will be refused."""
    steered = f"SELECT 1 FROM {Steer._meta.db_table} WHERE run_id = %s AND text != '' LIMIT 1"
    if ending.reason != StopReason.FINISHED or not query(steered, run.id):
        _end(run, ending)


def _lineage_lock(run_id: str) -> None:
    for caller in Run.objects.filter(id=run_id).values_list("caller", flat=True):
        lock_rows(Run, caller.lineage)


def run_interrupt(run_id: str) -> bool:
    """Cancel a run, unless it has ended. One that has begun is ended by its worker, which closes its calls."""
    _lineage_lock(run_id)
    unfinished = Run.objects.filter(id=run_id, status__in=Run.UNFINISHED)
    if not unfinished.update(cancel_requested=True):
        return False
    run = unfinished.get()
    if run.status == Run.Status.QUEUED:
        run.epoch += 1
        _end(run, Ending(StopReason.CANCELLED))
    else:
        # No longer waiting, so that a client that waits for the end does not return early.
        unfinished.update(status=Run.Status.RUNNING)
        bus.publish(inbox_topic(run_id))
    return True


@db.retried_transaction
def run_fail_after_bug(run_id: str, epoch: int) -> None:
    """Mark a run as failed after a bug in its worker. A retry would pay for the same step and hit the same bug.

    The next worker then only closes the run's calls and saves its work. If that fails too, the run ends at once.
    """
    _lineage_lock(run_id)
    unfinished = Run.objects.filter(id=run_id, epoch=epoch, status__in=Run.UNFINISHED)
    if (run := unfinished.first()) and run.error:
        _end(run, Ending(StopReason.ERROR, error=run.error))
    else:
        unfinished.update(error=internal_error().message)


def _end(run: Run, ending: Ending) -> None:
    was_due, now = run.due_at is not None, db.now()
    budget.delegated_load(run)
    run.status = STATUS_AFTER.get(ending.reason, Run.Status.FAILED)
    run.stop_reason, run.output, run.error = ending.reason, ending.output, ending.error
    run.due_at, run.ended_at, run.updated_at = None, now, now
    if run.cost_status == Run.CostStatus.PENDING:
        run.cost_status = Run.CostStatus.AVAILABLE  # No model ever answered, so it cost nothing.
    outcome = {name: getattr(run, name) for name in ("status", "stop_reason", "output", "cost_usd", "cost_status")}
    last = event_next(run, f"run.{run.status}", error=run.error or None, **outcome)
    events_store([last])
    run.save(
        update_fields=(
            *("status", "stop_reason", "output", "error", "cost_status"),
            *("event_count", "epoch", "due_at", "ended_at", "updated_at"),
        )
    )
    bus.publish(status_topic(run.id), conversation_topic(run.conversation_id))

    if ending.reason == StopReason.CANCELLED and run.parent_id:
        bus.publish(ENDED_RUNS_TOPIC)  # Its parent may have ended first, and shows it among its attempts.
    run_ended_send(run)

    grants_end(run.id)
    end_announce(run)
    if run.request.webhook_url:
        delivery_queue(run, last.data)
    if ending.reason != StopReason.FINISHED:
        approvals_withdraw(run.id)
        Question.objects.filter(run=run, answers__isnull=True).update(answers={})
        for child_id in run.subagents.filter(status__in=Run.UNFINISHED).values_list("id", flat=True):
            run_interrupt(child_id)
    # A run that was only queued must not lock the conversation: that could deadlock with the run before it.
    if was_due:
        _next_run_offer(run.conversation_id, now)


def _next_run_offer(conversation_id: str, now: datetime) -> None:
    # This locks the conversation, so a run that is being started is either seen here or sees that this one has ended.
    Conversation.objects.filter(id=conversation_id).update(updated_at=now)
    queued = f"SELECT id FROM {Run._meta.db_table} WHERE conversation_id = %s AND ended_at IS NULL ORDER BY id LIMIT 1"
    while following := query(queued, conversation_id):
        if leases.make_due(Run, id=following[0][0], ended_at=None):  # Unless it was just cancelled.
            return
