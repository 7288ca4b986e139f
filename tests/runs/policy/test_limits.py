"""Caps on cost, slots, waiting and context."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.support.daemon import Daemon, eventually
from tests.support.model_server import TURN_COST, Hold, call, calls, overflow, say

ASK = call("AskUserQuestion", questions=[{"question": "Go on?"}])


def steps(count):
    return [call("todos", todos=[{"text": f"Step {number}"}]) for number in range(count)]


def test_a_run_stops_at_its_cost_cap(daemon, model):
    script = model.script(*steps(10))
    status = daemon.run(script, max_cost_usd=2.5 * TURN_COST)

    assert (status["status"], status["stop_reason"], len(script.requests)) == ("completed", "cost_limit", 3)
    assert status["cost_usd"] == pytest.approx(3 * TURN_COST)
    assert "max_cost_usd" in status["output"]
    assert len(daemon.events(status["run_id"], "run.cost_limit_reached")) == 1


def test_an_unknown_price_is_not_free_and_cannot_be_capped(daemon):
    status = daemon.run("Hello.", model="house-model")
    refused = daemon.http.post("/v1/runs", json={"prompt": "Hello.", "model": "house-model", "max_cost_usd": 0.01})

    assert (status["status"], status["cost_usd"], status["cost_status"]) == ("completed", None, "unpriced_model")
    assert refused.json()["error"]["code"] == "unpriced_model"
    assert "/admin/conversations/price/" in refused.json()["error"]["message"]


def test_unreported_usage_is_an_unknown_cost_that_still_meets_the_cap(daemon, model):
    script = model.script(*[calls(step, usage=False) for step in steps(5)], prompt="word " * 4000)
    status = daemon.run(script, max_cost_usd=0.02)

    assert (status["cost_usd"], status["cost_status"]) == (None, "provider_unreported")
    assert (status["stop_reason"], len(script.requests)) == ("cost_limit", 2)


def test_a_long_run_is_compacted_before_the_window_fills_and_the_summaries_are_paid_for(daemon, model):
    script = model.script(*steps(3), calls(call("ls"), prompt_tokens=900_000), say("Done."))
    status = daemon.run(script, workspace=daemon.folder())

    assert (status["output"], len(script.summary_requests)) == ("Done.", 1)
    assert len(script.requests[-1].messages) < len(script.requests[-2].messages)
    assert status["cost_usd"] == pytest.approx(script.cost + 1.8001)  # So long a prompt costs more for each token.
    assert daemon.events(status["run_id"], "auto_compact.started")
    assert daemon.events(status["run_id"], "auto_compact.completed")[0]["changed"]
    assert daemon.get(f"/v1/runs/{status['run_id']}/context")["is_compacted"]


def test_the_summary_of_a_conversation_that_is_deleted_meanwhile_is_charged(daemon, model):
    def tokens_spent():
        return daemon.sql("SELECT SUM(tokens) FROM runs_dailyspend")[0][0]

    hold = Hold()
    script = model.script(*steps(3), say("Done."), summary=say("Summary.", hold=hold, completion_tokens=50_000))
    run_id, before = daemon.run(script)["run_id"], tokens_spent()
    with ThreadPoolExecutor() as threads:
        threads.submit(daemon.post, f"/v1/conversations/{run_id}/compact")
        assert hold.reached.wait(20)
        assert daemon.http.delete(f"/v1/conversations/{run_id}").is_success
        hold.release()

    assert tokens_spent() - before >= 50_000


def test_an_overflow_is_compacted_and_tried_again(daemon, model):
    script = model.script(*steps(4), overflow(), say("Done."))

    assert daemon.run(script)["output"] == "Done."
    assert len(script.summary_requests) == 1


def test_an_active_run_takes_up_a_compaction(daemon, model):
    hold = Hold()
    script = model.script(*steps(3), calls(call("context_status"), hold=hold), say("Done."))
    run_id = daemon.start_run(script)
    assert hold.reached.wait(20)
    assert daemon.post(f"/v1/runs/{run_id}/compact", summary=f"Three steps are done. {script.marker}")["compacted"]
    hold.release()

    assert daemon.wait(run_id)["output"] == "Done."
    assert "Three steps are done." in script.requests[-1].prompts[0]
    assert "Step 4 of 500" in script.requests[-1].results[-1]


def test_the_agent_can_compact_its_own_history(daemon, model):
    script = model.script(*steps(3), call("compact_history"), say("Done."))

    assert daemon.run(script)["output"] == "Done."
    assert len(script.summary_requests) == 1


@pytest.fixture(scope="module")
def small(model, tmp_path_factory):
    limits = {"HARNESS_MAX_CONCURRENT_RUNS": 1, "HARNESS_MAX_QUEUED_RUNS": 1, "HARNESS_MAX_OPEN_STREAMS": 2}
    with Daemon(
        tmp_path_factory.mktemp("small"), model, HARNESS_SSE_KEEPALIVE_SECONDS=0.05, **limits
    ).serving() as made:
        yield made


@contextmanager
def slot_taken(daemon, model):
    hold = Hold()
    run_id = daemon.start_run(model.script(say("Held.", hold=hold)))
    assert hold.reached.wait(20)
    try:
        yield run_id
    finally:
        hold.release()
        daemon.wait(run_id)


def test_a_run_is_refused_when_the_queue_is_full(small, model):
    with slot_taken(small, model):
        queued = small.start_run("Waits for the slot.")
        refused = small.http.post("/v1/runs", json={"prompt": "One too many."})
        assert small.get(f"/v1/runs/{queued}")["status"] == "queued"

    assert (refused.status_code, "HARNESS_MAX_QUEUED_RUNS" in refused.text) == (429, True)
    assert small.wait(queued)["status"] == "completed"


def test_a_run_that_waits_for_a_person_holds_no_slot(small, model):
    asker = small.run(model.script(ASK))["run_id"]

    assert small.run("Hello.")["status"] == "completed"
    small.post(f"/v1/runs/{asker}/cancel")
    assert small.wait(asker)["status"] == "cancelled"


def test_a_run_goes_on_when_nobody_answers_its_desktop_notifications(new_daemon, model, tmp_path):
    (tmp_path / "notify-send").write_text(f'#!/bin/sh\necho "$3" >> {tmp_path}/notified\n')
    (tmp_path / "notify-send").chmod(0o755)
    daemon = new_daemon(HARNESS_ASK_USER_TIMEOUT_SECONDS=1, DISPLAY=":none", PATH=f"{tmp_path}:/usr/bin:/bin").start()
    script = model.script(calls(ASK, call("write", path="a", content="x")), say("Gave up."))
    run_id = daemon.start_run(script, permissions={"approval": "destructive"})

    assert daemon.events(run_id)[-1]["payload"]["output"] == "Gave up."
    assert ["unanswered" in result for result in script.requests[-1].results] == [True, True]
    expected = {"Harness needs your approval", "Harness has a question", "Harness run completed"}
    eventually(lambda: set((tmp_path / "notified").read_text().splitlines()) == expected)


def test_streams_are_limited_and_freed_when_their_readers_leave(small, model):
    ended = small.run("Hello.")["run_id"]
    with slot_taken(small, model) as run_id:
        path = f"/v1/runs/{run_id}/events"
        with small.http.stream("GET", path) as first, small.http.stream("GET", path):
            pings = (line for line in first.iter_lines() if line == ": ping")
            assert [next(pings) for _ in range(3)]
            assert small.http.get(path).status_code == 429
        eventually(lambda: small.http.get(f"/v1/runs/{ended}/events").status_code == 200)


def test_the_days_cap_stops_runs_and_summaries_even_after_conversations_are_deleted(new_daemon, model):
    daemon = new_daemon(HARNESS_MAX_COST_PER_DAY_USD=3.5 * TURN_COST).start()
    daemon.run(model.script(*steps(2), say("Three turns.")))
    assert daemon.post("/v1/conversations/cleanup", max_age_days=1e-9) == {"deleted": 1}
    script = model.script(*steps(5))
    status = daemon.run(script)
    summarized = daemon.http.post(f"/v1/runs/{status['run_id']}/compact", json={"keep_from_step": 3})

    assert (status["stop_reason"], len(script.requests)) == ("cost_limit", 1)
    assert "HARNESS_MAX_COST_PER_DAY_USD" in status["output"]
    assert ("HARNESS_MAX_COST_PER_DAY_USD" in summarized.text, script.summary_requests) == (True, [])
