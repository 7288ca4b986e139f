"""Several tries in parallel, of which the smallest that passes wins."""

import threading

import pytest

from tests.support.daemon import eventually
from tests.support.model_server import TURN_COST, Hold, call, say
from tests.support.trees import repository, sh

CHECK = "sh tests/test_sum.sh"
SMALL = "echo 4 > sum"
LARGE = "echo 4 > sum; seq 20 > extra"
WRONG = "echo 5 > sum"
DONE, GIVES_UP = say("Done."), call("give_up", reason="Stuck.")


@pytest.fixture
def project(daemon):
    return repository(daemon.folder(), {"sum": "3\n", "tests/test_sum.sh": "grep -x 4 sum\n"})


def racing(model, *commands, hold=None, steered=None):
    """A script in which each attempt runs the next of the commands. `hold` delays the last one's answer."""
    left, lock = list(commands), threading.Lock()

    def turn(seen):
        if "ran the check" in seen.prompts[-1]:
            return GIVES_UP
        if "Also" in seen.prompts[-1]:
            return DONE if "steered" in repr(seen.messages) else call("bash", command=steered)
        if not seen.results:
            with lock:
                return call("bash", command=left.pop(0))
        return say("Done.", hold=hold if commands[-1] in repr(seen.messages) else None)

    # The attempts' first requests are the same, and a plain script would take them for retries.
    script = model.script()
    script.next_turn = lambda seen: script.requests.append(seen) or turn
    return script


def sum_on(project, branch):
    return sh(project, f"git show {branch}:sum")


def test_the_smallest_change_that_passes_wins_and_the_others_stay_readable(daemon, model, project):
    status = daemon.run(racing(model, LARGE, WRONG, SMALL), workspace=project, check=CHECK, attempts=3)

    assert (status["status"], status["output"], status["check"]["passed"]) == ("completed", "Done.", True)
    assert sh(project, f"git diff --name-only main {status['branch']}") == "sum"
    assert status["files_changed"] == ["sum"]
    assert [file["path"] for file in daemon.get(f"/v1/runs/{status['run_id']}/diff")["files"]] == ["sum"]
    outcomes = sorted((each["passed"], sum_on(project, each["branch"])) for each in status["attempts"])
    assert outcomes == [(False, "5"), (True, "4"), (True, "4")]
    assert status["cost_usd"] == pytest.approx(sum(each["cost_usd"] for each in status["attempts"]))
    assert status["cost_usd"] == pytest.approx(7 * TURN_COST)
    assert sh(project, "git status --porcelain; cat sum") == "3"


def test_emptying_the_test_does_not_beat_a_real_fix(daemon, model, project):
    status = daemon.run(racing(model, ": > tests/test_sum.sh", LARGE), workspace=project, check=CHECK, attempts=2)

    assert sum_on(project, status["branch"]) == "4"
    assert status["notices"] == []


def test_doing_nothing_does_not_beat_a_change(daemon, model, project):
    status = daemon.run(racing(model, "true", LARGE), workspace=project, check="true", attempts=2)

    assert sum_on(project, status["branch"]) == "4"


def test_when_none_passes_the_run_fails_with_no_branch(daemon, model, project):
    status = daemon.run(racing(model, WRONG, WRONG), workspace=project, check=CHECK, attempts=2)

    assert (status["status"], status.get("branch"), status["check"]["passed"]) == ("failed", None, False)
    assert "None of the 2 attempts passed" in status["error"]


def test_the_attempts_share_one_budget(daemon, model, project):
    script = model.script(*[lambda seen: call("bash", command=f"echo {len(seen.results)}")] * 30)
    status = daemon.run(script, workspace=project, check=CHECK, attempts=3, max_cost_usd=4 * TURN_COST)

    assert status["stop_reason"] == "cost_limit"
    assert 4 <= len(script.requests) <= 4 + 3  # Each may have one request in progress.


def test_attempts_need_a_check(daemon, project):
    response = daemon.http.post("/v1/runs", json={"prompt": "Go.", "workspace": str(project), "attempts": 2})

    assert (response.status_code, response.json()["error"]["code"]) == (400, "check_required")


def started_with_one_ended(daemon, script, project):
    run_id = daemon.start_run(script, workspace=project, check=CHECK, attempts=2)
    eventually(lambda: any(each["passed"] for each in daemon.get(f"/v1/runs/{run_id}")["attempts"]))
    return run_id


def test_a_steer_reaches_every_attempt_even_one_that_had_ended(daemon, model, project):
    script = racing(model, SMALL, LARGE, hold=(hold := Hold()), steered="echo steered > note")
    run_id = started_with_one_ended(daemon, script, project)
    daemon.post(f"/v1/runs/{run_id}/steer", prompt="Also leave a note.")
    daemon.wait_for_event(run_id, "steering.received")
    hold.release()
    status = daemon.wait(run_id)

    assert [sh(project, f"git show {each['branch']}:note") for each in status["attempts"]] == ["steered"] * 2
    assert sorted(status["files_changed"]) == ["note", "sum"]


def test_an_attempt_that_emptied_the_test_does_not_win_by_being_steered(daemon, model, project):
    script = racing(model, ": > tests/test_sum.sh", LARGE, hold=(hold := Hold()), steered="echo steered > note")
    run_id = started_with_one_ended(daemon, script, project)
    daemon.post(f"/v1/runs/{run_id}/steer", prompt="Also leave a note.")
    daemon.wait_for_event(run_id, "steering.received")
    hold.release()

    assert sum_on(project, daemon.wait(run_id)["branch"]) == "4"


def test_a_cancel_stops_every_attempt(daemon, model, project):
    run_id = started_with_one_ended(daemon, racing(model, SMALL, LARGE, hold=Hold()), project)
    daemon.post(f"/v1/runs/{run_id}/cancel")

    assert daemon.wait(run_id)["status"] == "cancelled"
    eventually(lambda: {each["passed"] for each in daemon.wait(run_id)["attempts"]} == {True, False})


def test_one_approval_for_the_run_covers_every_attempt(daemon, model, project, approver):
    request = {"check": CHECK, "attempts": 2, "permissions": {"approval": "destructive"}}
    run_id = daemon.start_run(racing(model, SMALL, LARGE), workspace=project, **request)
    approval = daemon.wait(run_id)["approval"]
    approver.post(f"/v1/approvals/{approval['id']}/approve", json={"remember": "run"}).raise_for_status()

    assert daemon.wait(run_id)["status"] == "completed"


def test_a_follow_up_is_one_run_that_starts_from_the_winner(daemon, model, project):
    first = daemon.run(racing(model, SMALL, WRONG), workspace=project, check=CHECK, attempts=2)
    script = model.script(call("bash", command="cp sum copy"), DONE)
    second = daemon.wait(daemon.post(f"/v1/runs/{first['run_id']}/continue", prompt=script.prompt)["run_id"])

    assert (second["check"]["passed"], second.get("attempts")) == (True, None)
    assert sh(project, f"git show {second['branch']}:copy") == "4"


def test_attempts_in_a_conversation_know_its_history(daemon, model, project):
    first = daemon.run(model.script(say("The word is zanzibar.")), workspace=project)
    script = racing(model, SMALL, LARGE)
    daemon.run(script, conversation_id=first["conversation_id"], check=CHECK, attempts=2)

    assert all("zanzibar" in repr(seen.messages) for seen in script.requests)
    assert {repr(seen.messages).count(script.marker) for seen in script.requests} == {1}


def test_after_a_kill_the_same_attempts_continue(new_daemon, model):
    daemon = new_daemon(HARNESS_LEASE_SECONDS=1).start()
    project = repository(daemon.folder(), {"sum": "3\n", "tests/test_sum.sh": "grep -x 4 sum\n"})
    run_id = started_with_one_ended(daemon, racing(model, LARGE, f"{SMALL} ", hold=(hold := Hold())), project)
    daemon.kill()
    hold.release()
    status = daemon.start().wait(run_id)

    assert [each["passed"] for each in status["attempts"]] == [True, True]
    assert len(daemon.get("/v1/runs")["runs"]) == 3
