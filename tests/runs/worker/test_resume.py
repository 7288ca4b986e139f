"""Runs outlive the process that works on them."""

import random
import signal
import time
from collections import Counter

import psutil
import pytest

from runs.agent import crashes
from tests.support.daemon import SECONDS, eventually, read_events
from tests.support.model_server import Hold, call, calls, say

QUICK_LEASE = {"HARNESS_LEASE_SECONDS": 1}


def assert_log_is_whole(events):
    assert [int(event["id"].rpartition(":")[2]) for event in events] == list(range(len(events)))
    started, completed = (
        Counter(event["payload"]["call_id"] for event in events if event["type"] == f"tool.call.{stage}")
        for stage in ("started", "completed")
    )
    assert started == completed
    assert set(completed.values()) <= {1}
    assert sum(event["type"] in ("run.completed", "run.failed", "run.cancelled") for event in events) == 1


def test_after_a_kill_every_kind_of_run_continues_and_nothing_is_done_twice(new_daemon, model):
    daemon = new_daemon(**QUICK_LEASE).start()
    folder, hold, child_hold = daemon.folder(), Hold(), Hold()
    shell = model.script(
        call("bash", command="echo once >> log"),
        call("bash", command="echo $$ > pid; echo begun >> log; echo go; exec sleep 300"),
        say("Shell done."),
    )
    child = model.script(say("Child done.", hold=child_hold))
    halves = model.script(say("Cut, ", cut_off=True), say("and whole.", hold=child_hold))
    runs = {
        "Shell done.": daemon.start_run(shell, workspace=folder),
        "one two three": daemon.start_run(model.script(say("one two", hold=hold, hold_after=2), say("one two three"))),
        "Cut, and whole.": daemon.start_run(halves),
        "Asked.": daemon.start_run(
            model.script(call("AskUserQuestion", questions=[{"question": "On?"}]), say("Asked."))
        ),
        "Approved.": daemon.start_run(
            model.script(call("write", path="w", content="x", append=True), say("Approved.")),
            workspace=folder,
            permissions={"approval": "destructive"},
        ),
        "Delegated.": daemon.start_run(model.script(call("spawn_agent", prompt=child.prompt), say("Delegated."))),
    }
    runs["Queued."] = daemon.start_run(model.script(say("Queued.")), conversation_id=runs["Asked."])
    daemon.wait_for_event(runs["Shell done."], "tool.output.delta")
    daemon.wait_for_event(runs["one two three"], "assistant.message.delta")
    question, approval = daemon.wait(runs["Asked."])["question"], daemon.wait(runs["Approved."])["approval"]
    eventually(lambda: child.requests and len(halves.requests) == 2)

    daemon.kill()
    eventually(lambda: not psutil.pid_exists(int((folder / "pid").read_text())))
    daemon.harness("approve", approval["id"])
    child_hold.release()
    daemon.start()
    assert daemon.get(f"/v1/runs/{runs['Asked.']}/input") == question
    daemon.post(f"/v1/runs/{runs['Asked.']}/input", answers="Yes.")

    for output, run_id in runs.items():
        assert daemon.wait(run_id)["output"] == output
        assert_log_is_whole(daemon.events(run_id))
    assert (folder / "log").read_text() == "once\nbegun\n"
    assert (folder / "w").read_text() == "x"
    assert "outcome is unknown" in shell.requests[-1].results[-1]
    assert len(daemon.get("/v1/runs")["runs"]) == len(runs) + 1
    assert len(daemon.events(runs["Approved."], "tool.approval_required")) == 1
    deltas = daemon.events(runs["one two three"], "assistant.message.delta")
    assert "".join(delta["content"] for delta in deltas if delta["attempt"] == deltas[-1]["attempt"]) == "one two three"


@pytest.mark.parametrize(("server", "how"), [("daphne", signal.SIGTERM), ("uvicorn", signal.SIGINT)])
def test_a_clean_stop_leaves_its_runs_for_the_next_start(new_daemon, model, server, how):
    daemon = new_daemon(HARNESS_LEASE_SECONDS=600).start(server)
    hold = Hold()
    run_id = daemon.start_run(model.script(say("Done.", hold=hold)))
    assert hold.reached.wait(20)
    with daemon.http.stream("GET", f"/v1/runs/{run_id}/events") as stream:
        events = read_events(stream)
        next(events)
        daemon.process.send_signal(how)
        assert daemon.process.wait(SECONDS) == 0
    hold.release()

    assert daemon.start(server).wait(run_id)["output"] == "Done."
    assert "Traceback" not in daemon.log


def test_a_run_whose_step_can_never_be_stored_fails_and_is_not_paid_for_again(new_daemon, model):
    daemon = new_daemon(**QUICK_LEASE).start()
    script = model.script(say("Done.", prompt_tokens=2**63 - 1))
    run_id = daemon.start_run(script)

    assert (daemon.wait(run_id)["stop_reason"], len(script.requests)) == ("error", 1)
    assert_log_is_whole(daemon.events(run_id))
    assert daemon.run(model.script(say("Done.")), conversation_id=run_id)["status"] == "completed"


def test_a_long_run_with_two_compactions_and_a_kill_ends_with_the_right_cost(new_daemon, model):
    daemon = new_daemon(**QUICK_LEASE, HARNESS_CONTEXT_WINDOW=100_000).start()
    folder, hold = daemon.folder(), Hold()
    turns = [call("write", path="log", content=f"{number}\n", append=True) for number in range(199)]
    for step in (60, 150):
        turns[step] = calls(turns[step], prompt_tokens=90_000)
    turns[100] = calls(turns[100], hold=hold)
    script = model.script(*turns, say("All done."))
    run_id = daemon.start_run(script, workspace=folder)
    assert hold.reached.wait(60)
    daemon.kill()
    script.usage.pop()  # That answer never arrived.
    hold.release()

    status = daemon.start().wait(run_id)
    assert (status["output"], len(script.summary_requests)) == ("All done.", 2)
    assert status["cost_usd"] == pytest.approx(script.cost)
    assert daemon.get(f"/v1/runs/{run_id}/summary")["steps_taken"] == 200
    assert (folder / "log").read_text().split() == [str(number) for number in range(199)]
    assert_log_is_whole(daemon.events(run_id))


def test_after_random_interruptions_each_provider_gets_a_valid_history(new_daemon, model):
    """The scripted server refuses what the real ones do, so a broken history shows as a failed run."""
    chance = random.Random(7)
    daemon = new_daemon(**QUICK_LEASE, ANTHROPIC_API_KEY="k", ANTHROPIC_BASE_URL=model.anthropic_url).start()
    models = ["qwen3", "anthropic/claude-sonnet-4-5", "openai-responses/gpt-5-mini"]

    def turn():
        tools = [
            call("ls"),
            call("write", path="a", content="x"),
            call("bash", command="sleep 0.02"),
            call("read", "{"),
        ]
        if chance.random() < 0.2:
            return say("Done.", thinking="Hm.")
        return calls(*chance.choices(tools, k=chance.randint(1, 3)), thinking=chance.choice(["", "Hm."]))

    scripts = {f"talk{number}": model.script(*[turn() for _ in range(1500)]) for number in range(4)}
    folders = {name: daemon.folder() for name in scripts}
    latest, steers = {}, []
    for number in range(150):
        name = chance.choice(list(scripts))
        action = chance.choice(["start", "cancel", "steer", "steer", "compact"]) if name in latest else "start"
        if action == "start":
            settings = {"conversation_id": name, "model": chance.choice(models), "workspace": folders[name]}
            latest[name] = daemon.start_run(scripts[name], **settings)
        else:
            body = {"prompt": f"Steer {number}."} if action == "steer" else {}
            response = daemon.http.post(f"/v1/runs/{latest[name]}/{action}", json=body)
            assert response.is_success or response.status_code == 409, response.text
            steers += [(name, body.get("prompt"))] * (action == "steer" and response.is_success)
        time.sleep(chance.random() / 50)
        if number in (50, 100):
            daemon.kill()
            daemon.start()

    for name, script in scripts.items():
        assert daemon.run(script, conversation_id=name, model=models[0])["status"] == "completed"
        assert script.refusals == []
    for run in daemon.get("/v1/runs", limit=200)["runs"]:
        assert run["status"] in ("completed", "cancelled")
        assert_log_is_whole(daemon.events(run["id"]))
    assert steers
    for name, steer in steers:
        assert daemon.http.get(f"/v1/conversations/{name}/export").text.count(f'"{steer}"') == 1


def test_a_run_at_whose_step_the_process_keeps_dying_fails_and_a_waiting_one_does_not(new_daemon, model):
    daemon = new_daemon(HARNESS_LEASE_SECONDS=0.5).start()
    asking = daemon.run(model.script(call("AskUserQuestion", questions=[{"question": "On?"}])))["run_id"]
    holds = [Hold() for _ in range(crashes.FAIL_AT)]
    stuck = daemon.start_run(model.script(*(say("Never sent.", hold=hold, hold_after=1) for hold in holds)))
    for hold in holds:
        assert hold.reached.wait(30)
        daemon.kill()
        daemon.start()

    assert (daemon.wait(stuck)["status"], daemon.wait(stuck)["error"]) == ("failed", crashes.PROBLEM)
    assert daemon.wait(asking)["status"] == "waiting_for_user"
