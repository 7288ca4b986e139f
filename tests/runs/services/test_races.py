"""Two transactions meet on PostgreSQL: the second begins while the first has done its work and not yet committed."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
from django.db import connection
from django.utils import timezone

from conversations.messages import Usage
from conversations.models import Conversation
from conversations.own_prices import price_set
from harness_site.auth.caller import HOME_CALLER, owner
from harness_site.config import config
from harness_site.db import bus, lock_name, lock_rows, query, retried_transaction, transaction
from harness_site.errors import Busy, Conflict, HarnessError
from harness_site.models import Wakeup
from harness_site.text import new_id
from recipes import jobs, schedules
from recipes.execution import Execution
from recipes.models import Job, Recipe
from recipes.plans import Definition, Plan, Progress, Step
from recipes.services import recipe_save
from runs.models import Approval, FileChange, Grant, Notice, Question, Run, Schedule, Steer, Workspace
from runs.notify.notices import notice_store
from runs.policy import approvals
from runs.policy.approvals import Need, approval_approve, approval_deny
from runs.policy.budget import Spend, spend_store
from runs.policy.grants import grants_forget
from runs.services.deletion import conversations_hide
from runs.services.lifecycle import Ending, run_end_unless_steered
from runs.services.questions import question_answer, run_reply
from runs.services.runs import run_cancel, run_start, run_steer
from runs.services.spending import daily_costs
from runs.shapes import Question as Asked
from runs.shapes import RunRequest
from runs.toolkit.tool import Call, Session, Tier
from runs.workspace.changes import records
from runs.workspace.changes.versions import Version
from runs.workspace.workspaces import workspace_add
from tests.support.daemon import SECONDS, eventually
from tests.support.needs import only_scaled_out

pytestmark = [only_scaled_out, pytest.mark.django_db(transaction=True)]

OWNER = owner()


def on_own_connection(function):
    try:
        return function()
    except HarnessError as refusal:
        return refusal
    finally:
        connection.close()


def is_waiting_for_a_lock():
    query("SELECT pg_stat_clear_snapshot()")
    return query("SELECT 1 FROM pg_stat_activity WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))")


def race(first, second, then=lambda: None):
    """What each returned, or the second's refusal. `then` is the rest of the first's transaction."""
    with ThreadPoolExecutor(1) as other:
        with transaction():
            result = first()
            rival = other.submit(on_own_connection, second)
            eventually(lambda: rival.done() or is_waiting_for_a_lock())
            then()
        return result, rival.result(SECONDS)


def start(parent=None, caller=HOME_CALLER, **request):
    request = RunRequest(prompt="Hello.", model="fake", **request)
    return run_start(caller=parent.caller if parent else caller, request=request, parent_id=parent and parent.id)


def running(parent=None, **request):
    run = start(parent, **request)
    Run.objects.filter(id=run.id).update(status=Run.Status.RUNNING)
    return stored(run)


def stored(row):
    return type(row).objects.get(pk=row.pk)


@transaction()
def end(run, reason=Run.StopReason.FINISHED):
    """As its owner does."""
    lock_rows(Run, run.caller.lineage)
    run_end_unless_steered(stored(run), Ending(reason))


def cancel(run):
    run_cancel(caller=OWNER, run_id=run.id)


@transaction()
def ask_approval(run, asker=None):
    need = Need(tool="app.tool", tier=Tier.DANGEROUS, arguments={}, reason="", grant="app.tool", fingerprint="f")
    return approvals._open(Call(run.caller, Session(asker or run.id), new_id("call")), need)


def approve(approval, **terms):
    return approval_approve(caller=OWNER, approval_id=approval.id, **terms)


def ask_question(run):
    Run.objects.filter(id=run.id).update(status=Run.Status.WAITING_FOR_USER)
    return Question.objects.create(run=run, call_id="call", questions=[Asked("Why?")], deadline_at=timezone.now())


def hide(run):
    return conversations_hide(Conversation.objects.all(), [run.conversation_id])


def new_job(**fields):
    return Execution(new_id("job"), OWNER, Plan.of_call("ls", {}), Progress(), never_asks=False).as_job(**fields)


def new_schedule():
    later = timezone.now() + timedelta(days=1)
    return Schedule(id=new_id("sched"), tenant=OWNER.tenant, cron="@daily", caller=OWNER, next_at=later)


def test_work_on_unrelated_runs_does_not_wait():
    one, other = running(), running()

    def work_on(run):
        run_steer(caller=OWNER, run_id=run.id, message="Hurry.")
        approve(ask_approval(run))
        spend_store(Spend(Usage(), 0.5, Run.CostStatus.AVAILABLE), model="m")
        end(run, Run.StopReason.ERROR)
        return start(idempotency_key=run.id, conversation_id=run.conversation_id)

    connection.close()  # Two new connections have nearby process ids, and so different rows for the day's spend.
    with ThreadPoolExecutor(1) as thread, transaction():
        work_on(one)
        assert thread.submit(on_own_connection, partial(work_on, other)).result(SECONDS).due_at
    assert list(daily_costs(1).values()) == [{"m": 1}]


def test_a_subagents_spend_is_charged_beside_its_parents_step_without_a_deadlock():
    outer = running()
    inner = running(outer)
    spend = Spend(Usage(), 0.5, Run.CostStatus.AVAILABLE)
    charge = transaction()(partial(spend_store, spend, model="m", ancestors=inner.caller.lineage))
    race(partial(lock_rows, Run, [outer.id]), charge, then=charge)
    assert stored(outer).delegated_usd == stored(inner).delegated_usd == 1


def test_one_idempotency_key_starts_one_run():
    first, second = race(*[partial(start, idempotency_key="key")] * 2)
    assert first.id == second.id


@pytest.mark.parametrize("exists", [False, True])
def test_two_runs_that_start_in_one_conversation_take_turns(exists):
    if exists:
        end(running(conversation_id="c"))
    first, second = race(*[partial(start, conversation_id="c")] * 2)
    assert (second.conversation_id, second.progress.follows, second.due_at) == ("c", first.id, None)


def test_two_tenants_that_pick_one_id_get_a_conversation_each():
    first, second = race(partial(start, conversation_id="c"), partial(start, caller=owner("b"), conversation_id="c"))
    assert (first.conversation.tenant, second.conversation.tenant) == ("default", "b")


@pytest.mark.parametrize("order", [1, -1])
def test_a_run_that_starts_as_the_one_before_it_ends_becomes_due(order):
    run = running(conversation_id="c")
    race(*[partial(end, run), partial(start, conversation_id="c")][::order])
    assert Run.objects.get(ended_at=None).due_at


def test_the_turn_skips_a_queued_run_that_is_being_cancelled():
    run, cancelled, last = running(conversation_id="c"), start(conversation_id="c"), start(conversation_id="c")
    race(partial(lock_rows, Run, [cancelled.id]), partial(end, run), then=partial(cancel, cancelled))
    assert (stored(cancelled).due_at, bool(stored(last).due_at)) == (None, True)


def test_a_queued_run_that_is_cancelled_as_its_turn_comes_passes_the_turn_on():
    run, cancelled, last = running(conversation_id="c"), start(conversation_id="c"), start(conversation_id="c")
    race(partial(end, run), partial(cancel, cancelled))
    assert stored(last).due_at


def test_a_steer_that_comes_first_keeps_the_run_from_ending():
    run = running()
    race(partial(run_steer, caller=OWNER, run_id=run.id, message="Wait."), partial(end, run))
    assert not stored(run).has_ended


@pytest.mark.parametrize("direct", [run_cancel, partial(run_steer, message="Wait.")])
def test_a_steer_or_a_cancel_that_comes_second_is_refused(direct):
    run = running()
    _, refusal = race(partial(end, run), partial(direct, caller=OWNER, run_id=run.id))
    assert (refusal.code, stored(run).status, Steer.objects.count()) == ("run_not_active", "completed", 0)


def test_a_subagent_is_cancelled_beside_its_parents_end_without_a_deadlock():
    parent = running()
    child = start(parent)
    ask_approval(child)
    cancelled = partial(end, parent, Run.StopReason.CANCELLED)
    _, refusal = race(partial(lock_rows, Run, [parent.id]), partial(cancel, child), then=cancelled)
    assert refusal.code == "run_not_active"


def test_a_question_is_answered_once():
    question = ask_question(running())
    answer = partial(question_answer, caller=OWNER, run_id=question.run_id)
    _, refusal = race(partial(answer, answers="One."), partial(answer, answers="Two."))
    assert (refusal.code, stored(question).answers) == ("no_pending_input", {"Why?": "One."})


def test_the_second_of_two_replies_is_queued_as_a_run():
    run = running()
    ask_question(run)
    reply = partial(run_reply, caller=OWNER, run_id=run.id)
    _, follow_up = race(partial(reply, prompt="One."), partial(reply, prompt="Two."))
    assert (follow_up.prompt, follow_up.progress.follows) == ("Two.", run.id)


def test_an_answer_leaves_the_run_waiting_for_an_approval_that_opens_meanwhile():
    run = running()
    ask_question(run)
    race(partial(ask_approval, run), partial(question_answer, caller=OWNER, run_id=run.id, answers="So."))
    assert stored(run).status == "waiting_for_approval"


def test_an_approval_is_decided_once():
    approval = ask_approval(running())
    _, refusal = race(partial(approve, approval), partial(approval_deny, caller=OWNER, approval_id=approval.id))
    assert (refusal.message, stored(approval).status) == (f"Approval {approval.id} is already approved.", "approved")


def test_a_run_stops_waiting_when_its_two_approvals_are_answered_at_once():
    run = running()
    race(*[partial(approve, ask_approval(run)) for _ in range(2)])
    assert stored(run).status == "running"


def test_a_yes_for_the_whole_run_covers_what_its_job_asks_meanwhile():
    run = running()
    _, second = race(partial(approve, ask_approval(run), remember="run"), partial(ask_approval, run, "job_1"))
    assert stored(second).status == Approval.Status.APPROVED


def test_a_grant_that_is_given_as_its_server_changes_is_forgotten():
    approval = ask_approval(running())
    race(partial(approve, approval, remember="always"), transaction()(partial(grants_forget, fingerprint="f")))
    assert not Grant.objects.exists()


def test_a_run_gets_a_notice_once():
    race(*[partial(notice_store, running().caller, "Read this.")] * 2)
    assert Notice.objects.count() == 1


def test_a_conversation_in_which_a_run_starts_is_not_deleted():
    end(run := running(conversation_id="c"))
    assert race(partial(start, conversation_id="c"), partial(hide, run))[1] == []


def test_a_run_that_starts_during_a_delete_gets_a_new_conversation():
    end(run := running(conversation_id="c"))
    _, started = race(partial(hide, run), partial(start, conversation_id="c"))
    assert list(Conversation.objects.values_list("id", flat=True)) == [started.conversation_id] != ["c"]


def test_one_idempotency_key_starts_one_job():
    first, second = race(*[partial(jobs._queue, new_job(idempotency_key="key")) for _ in range(2)])
    assert first.id == second.id


def test_a_job_that_has_just_ended_is_not_cancelled():
    job = jobs._queue(new_job())
    completed = partial(Job.objects.filter(id=job.id).update, status=Job.Status.COMPLETED, due_at=None)
    _, refusal = race(completed, partial(jobs.job_cancel, caller=OWNER, job_id=job.id))
    assert (type(refusal), stored(job).status) == (Conflict, "completed")


def test_renaming_a_schedule_does_not_undo_a_pause():
    (schedule := new_schedule()).save()
    update = partial(schedules.schedule_update, caller=OWNER, schedule_id=schedule.id)
    race(partial(update, enabled=False), partial(update, name="New"))
    assert (stored(schedule).name, stored(schedule).next_at) == ("New", None)


def test_the_limit_on_schedules_holds():
    Schedule.objects.bulk_create(new_schedule() for _ in range(config.max_schedules - 1))
    _, refusal = race(*[partial(schedules._store, new_schedule()) for _ in range(2)])
    assert isinstance(refusal, Busy)


def test_two_saves_of_a_new_recipe_make_one():
    race(*[partial(recipe_save, caller=OWNER, definition=Definition(name="r", steps=[Step(tool="ls")]))] * 2)
    assert Recipe.objects.count() == 1


def test_a_folder_is_registered_once(tmp_path):
    first, second = race(*[partial(workspace_add, caller=OWNER, path=str(tmp_path))] * 2)
    assert first == second == Workspace.objects.get()


def record(run, *, doubt=False, scanned=False):
    """Stores a write to one file, which lasted from the first second to the second."""
    times_ns = (0 if scanned else 10**9, 2 * 10**9)
    rows = records.rows_for(run.id, "/shop/a", None, Version("digest", "100644"), doubt=doubt, times_ns=times_ns)
    return partial(records.store, run.id, list(rows), [], scanned_ns=10**9 if scanned else 0)


def test_a_file_that_two_runs_wrote_at_once_is_uncertain_for_both():
    race(record(start()), record(start()))
    assert [row.doubt for row in FileChange.objects.all()] == [True, True]


@pytest.mark.parametrize("order", [1, -1], ids=["writer first", "observer first"])
def test_a_change_that_two_scans_found_belongs_to_the_run_that_named_the_file(order):
    writer, observer = start(), start()
    race(*[record(writer, scanned=True), record(observer, scanned=True, doubt=True)][::order])
    assert [(row.run_id, row.doubt) for row in FileChange.objects.all()] == [(writer.id, False)]


def test_two_changes_of_one_price_are_both_kept():
    _, price = race(
        partial(price_set, model="m", input_usd=1, output_usd=2), partial(price_set, model="m", context_window=9000)
    )
    assert (price.input_usd, price.context_window) == (1, 9000)


def test_the_transaction_that_loses_a_deadlock_is_tried_again():
    both_hold_one, tries = threading.Barrier(2), []

    @retried_transaction
    def lock_both(one, other):
        tries.append(one)
        lock_name(one)
        if tries.count(one) == 1:
            both_hold_one.wait(SECONDS)
        lock_name(other)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(on_own_connection, [partial(lock_both, "a", "b"), partial(lock_both, "b", "a")]))
    assert len(tries) == 3


def test_a_wakeup_that_is_committed_after_a_later_one_is_heard():
    heard, topic = [], new_id("topic")
    bus.on(topic, partial(heard.append, topic))
    reader = bus._RowReader(bus.latest())

    def overtake():
        Wakeup.objects.create(origin="another process", topics="other")
        reader.read()

    race(partial(Wakeup.objects.create, origin="another process", topics=topic), overtake)
    reader.read()
    assert heard == [topic]
