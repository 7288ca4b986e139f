import pytest

from tests.support.model_server import TURN_COST, Hold, call, calls, say


def spawn(script, **options):
    return call("spawn_agent", prompt=script.prompt, **options)


def test_subagents_run_side_by_side_and_count_toward_the_parents_cost(daemon, model):
    holds = Hold(), Hold()
    children = [model.script(say(f"Part {number}.", hold=hold)) for number, hold in enumerate(holds)]
    parent = model.script(calls(*map(spawn, children)), say("Both are in."))
    run_id = daemon.start_run(parent)
    assert all(hold.reached.wait(20) for hold in holds)
    for hold in holds:
        hold.release()

    assert daemon.wait(run_id)["cost_usd"] == pytest.approx(4 * TURN_COST)
    assert daemon.events(run_id, "usage.delta")[-1]["cumulative_cost_usd"] == pytest.approx(4 * TURN_COST)
    assert [result[:7] for result in parent.requests[-1].results] == ["Part 0.", "Part 1."]


def test_a_subagent_stops_at_its_parents_cap(daemon, model):
    child = model.script(*[call("todos", todos=[{"text": str(number)}]) for number in range(9)])
    parent = model.script(spawn(child, max_cost_usd=100))
    status = daemon.run(parent, max_cost_usd=2.5 * TURN_COST)

    assert (status["stop_reason"], len(parent.requests), len(child.requests)) == ("cost_limit", 1, 2)


def test_a_subagent_has_no_more_than_its_parent_and_its_approvals_show_there(daemon, model, approver):
    folder = daemon.folder()
    child = model.script(call("bash", command="touch b"), call("write", path="a", content="x"), say("Wrote it."))
    parent = model.script(spawn(child, allowed_tools=["write", "bash"]), say("Done."))
    limits = {"allowed_tools": ["spawn_agent", "write"], "permissions": {"approval": "destructive"}}
    run_id = daemon.run(parent, workspace=folder, **limits)["run_id"]
    approver.post(f"/v1/runs/{run_id}/approve")

    status = daemon.wait(run_id)
    assert (status["status"], status["approval"]["tool"]) == ("waiting_for_approval", "harness.write")
    assert status["approval"]["asked_by"] != run_id
    approver.post(f"/v1/runs/{run_id}/approve")
    assert daemon.wait(run_id)["output"] == "Done."
    assert [path.name for path in folder.iterdir()] == ["a"]


def test_an_agent_that_always_delegates_is_stopped_at_the_depth_limit(daemon, model):
    def delegate_or_report(seen):
        return say(seen.results[0]) if seen.results else call("spawn_agent", prompt=f"Pass on: {seen.prompts[0]}")

    script = model.script(*[delegate_or_report] * 20)
    status = daemon.run(script)

    assert "HARNESS_MAX_SUBAGENT_DEPTH" in status["output"]
    assert status["output"].count("[Subagent") == 3


def test_cancelling_a_run_cancels_its_subagents(daemon, model):
    hold = Hold()
    child = model.script(say("Never.", hold=hold))
    run_id = daemon.start_run(model.script(spawn(child)))
    assert hold.reached.wait(20)
    [child_id] = [
        run["id"] for run in daemon.get("/v1/runs", status="running")["runs"] if child.marker in run["prompt"]
    ]
    daemon.post(f"/v1/runs/{run_id}/cancel")

    assert daemon.wait(run_id)["status"] == daemon.wait(child_id)["status"] == "cancelled"
    assert daemon.get(f"/v1/runs/{child_id}")["parent_run_id"] == run_id


def test_a_subagents_unknown_cost_stays_unknown_in_its_parent(daemon, model):
    child = model.script(say("Done."))
    run_id = daemon.start_run(model.script(spawn(child, model="house-model"), say("Done.")))

    assert (daemon.wait(run_id)["cost_usd"], daemon.wait(run_id)["cost_status"]) == (None, "unpriced_model")
    assert daemon.events(run_id, "usage.delta")[-1]["cumulative_cost_usd"] is None


def test_a_cap_cannot_be_passed_by_delegating_to_a_model_without_a_price(daemon, model):
    child = model.script(say("Never."))
    parent = model.script(spawn(child, model="house-model"), say("Done."))
    daemon.run(parent, max_cost_usd=1)

    assert ("no known price" in parent.requests[-1].results[0], child.requests) == (True, [])
