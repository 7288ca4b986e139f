"""A reply that is cut short counts toward the caps."""

from tests.support.model_server import OUTPUT_USD, Hold, chunk, raw, say

TOKENS = 10_000
OUTPUT_COST = TOKENS * OUTPUT_USD / 1e6


def unfinished():
    return raw(chunk(content="word" * TOKENS), chunk("stop"), hold=Hold(), hold_after=1)


def test_a_cancelled_reply_is_charged_at_an_estimate(daemon, model):
    spent = "SELECT COALESCE(SUM(cost_usd), 0) FROM runs_dailyspend"
    [(before,)] = daemon.sql(spent)
    daemon.wait_for_event(run_id := daemon.start_run(model.script(unfinished())), "assistant.message.delta")
    daemon.post(f"/v1/runs/{run_id}/cancel")
    status = daemon.wait(run_id)

    assert status["status"] == "cancelled"
    assert OUTPUT_COST < status["cost_usd"] < 1.1 * OUTPUT_COST
    assert "includes an estimate" in status["notices"][0]
    assert daemon.sql(spent)[0][0] - before > OUTPUT_COST


def test_a_request_that_is_cancelled_before_any_reply_is_free(daemon, model):
    run_id = daemon.start_run(model.script(say("Never sent.", hold=(hold := Hold()))))
    assert hold.reached.wait(30)
    daemon.post(f"/v1/runs/{run_id}/cancel")

    assert daemon.wait(run_id)["cost_usd"] == 0


def test_a_reply_that_a_crash_cut_short_can_reach_the_cap(new_daemon, model):
    daemon = new_daemon(HARNESS_LEASE_SECONDS=0.5).start()
    script = model.script(unfinished())
    daemon.wait_for_event(run_id := daemon.start_run(script, max_cost_usd=OUTPUT_COST), "assistant.message.delta")
    daemon.kill()
    status = daemon.start().wait(run_id)

    assert (status["stop_reason"], len(script.requests)) == ("cost_limit", 1)
    assert OUTPUT_COST < status["cost_usd"] < 1.1 * OUTPUT_COST
