"""Steering, cancelling, questions, and runs that share a conversation."""

import secrets
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.daemon import eventually
from tests.support.model_server import Hold, call, calls, say
from tests.support.needs import only_embedded

COLOUR = {"question": "Which colour?", "header": "Colour", "options": [{"label": "Red"}, {"label": "Blue"}]}


def test_a_steer_during_the_final_reply_still_reaches_the_model(daemon, model):
    hold = Hold()
    script = model.script(say("Done.", hold=hold), say("And the docs too."))
    run_id = daemon.start_run(script)
    assert hold.reached.wait(20)
    steered = daemon.http.post(f"/v1/runs/{run_id}/steer", json={"prompt": "Update the docs."})
    hold.release()

    assert (steered.status_code, steered.json()["status"]) == (202, "accepted")
    assert daemon.wait(run_id)["output"] == "And the docs too."
    assert script.requests[-1].prompts[-1].endswith("Update the docs.")
    assert [event["message"] for event in daemon.events(run_id, "steering.received")] == ["Update the docs."]


def test_steers_that_race_with_the_end_are_delivered_or_refused(daemon, model):
    def race(number):
        script = model.script(say("One."), say("Two."))
        run_id = daemon.start_run(script)
        for _ in range(number % 4):
            daemon.http.get("/healthz")
        accepted = daemon.http.post(f"/v1/runs/{run_id}/steer", json={"prompt": "Late word."}).status_code == 202
        daemon.wait(run_id)
        return accepted, any("Late word." in prompt for prompt in script.requests[-1].prompts)

    with ThreadPoolExecutor(3) as pool:
        assert set(pool.map(race, range(24))) <= {(True, True), (False, False)}


def test_a_steer_before_a_cancel_is_kept_for_the_next_run(daemon, model):
    hold = Hold()
    script = model.script(say("Never seen.", hold=hold), say("Heard."))
    run_id = daemon.start_run(script)
    assert hold.reached.wait(20)
    daemon.post(f"/v1/runs/{run_id}/steer", prompt="Use tabs.")
    assert daemon.post(f"/v1/runs/{run_id}/cancel")["status"] == "cancelling"
    assert daemon.wait(run_id)["status"] == "cancelled"

    daemon.wait(daemon.post(f"/v1/runs/{run_id}/continue", prompt="Again.")["run_id"])
    assert "Use tabs." in " ".join(script.requests[-1].prompts)


def test_a_cancel_stops_the_command_and_leaves_a_history_that_compacts_and_continues(daemon, model):
    folder = daemon.folder()
    command = call("bash", command="echo $$ > pid; echo begun; exec sleep 300")
    script = model.script(call("ls"), calls(command, call("write", path="never", content="x")), say("Picked up."))
    run_id = daemon.start_run(script, workspace=folder)
    daemon.wait_for_event(run_id, "tool.output.delta")
    daemon.post(f"/v1/runs/{run_id}/cancel")

    status = daemon.wait(run_id)
    assert (status["status"], status["stop_reason"]) == ("cancelled", "cancelled")
    eventually(lambda: not psutil.pid_exists(int((folder / "pid").read_text())))
    _, interrupted, skipped = daemon.outputs(run_id)
    assert "may have had some effect" in interrupted
    assert "not carried out" in skipped
    assert not (folder / "never").exists()
    assert daemon.post(f"/v1/conversations/{run_id}/compact")["compacted"]
    assert daemon.wait(daemon.post(f"/v1/runs/{run_id}/continue", prompt="On.")["run_id"])["output"] == "Picked up."


def refusal(daemon, run_id, action, **body):
    response = daemon.http.post(f"/v1/runs/{run_id}/{action}", json=body)
    return response.status_code, response.json()["error"]["code"]


@pytest.mark.parametrize(
    ("action", "body", "code"),
    [("continue", {"prompt": "More."}, "run_not_completed"), ("input", {"answers": "Yes."}, "no_pending_input")],
)
def test_a_run_that_is_working_cannot_be_continued_or_answered(daemon, model, action, body, code):
    run_id = daemon.start_run(model.script(say("Done.", hold=(hold := Hold()))))

    refused = refusal(daemon, run_id, action, **body)
    hold.release()

    assert refused == (409, code)


@pytest.mark.parametrize(("action", "body"), [("steer", {"prompt": "More."}), ("cancel", {})])
def test_an_ended_run_cannot_be_steered_or_cancelled(daemon, action, body):
    run_id = daemon.run("Hello.")["run_id"]

    assert refusal(daemon, run_id, action, **body) == (409, "run_not_active")
    assert daemon.get(f"/v1/runs/{run_id}")["status"] == "completed"


def test_runs_of_one_conversation_execute_one_at_a_time(daemon):
    conversation = secrets.token_hex(6)
    with ThreadPoolExecutor(5) as pool:
        run_ids = list(pool.map(lambda n: daemon.start_run(f"Task {n}", conversation_id=conversation), range(5)))
    assert {daemon.wait(run_id)["status"] for run_id in run_ids} == {"completed"}

    messages = daemon.get(f"/v1/conversations/{conversation}/messages")["messages"]
    assert [(m["run_id"], m["role"]) for m in messages] == [
        (i, r) for i in sorted(run_ids) for r in ("user", "assistant")
    ]


def test_a_queued_run_is_cancelled_at_once_and_the_next_one_still_runs(daemon, model):
    hold = Hold()
    first = daemon.start_run(model.script(say("First.", hold=hold)))
    second = daemon.start_run("Dropped.", conversation_id=first)
    third = daemon.start_run(model.script(say("Third.")), conversation_id=first)
    daemon.post(f"/v1/runs/{second}/cancel")

    assert [event["type"] for event in daemon.events(second)] == ["run.queued", "run.cancelled"]
    assert daemon.get(f"/v1/runs/{third}")["status"] == "queued"
    hold.release()
    assert daemon.wait(third)["output"] == "Third."
    assert "Dropped." not in daemon.http.get(f"/v1/conversations/{first}/export").text


def test_a_steer_for_a_later_run_does_not_reach_an_earlier_one(daemon, model):
    hold = Hold()
    script = model.script(calls(call("todos"), hold=hold), say("Done."), say("Done."))
    first = daemon.start_run(script)
    later = daemon.start_run("Later.", conversation_id=first)
    daemon.post(f"/v1/runs/{later}/steer", prompt="Only for the later one.")
    daemon.post(f"/v1/runs/{later}/cancel")
    daemon.post(f"/v1/runs/{first}/steer", prompt="For the first.")
    hold.release()

    assert [event["message"] for event in daemon.events(first, "steering.received")] == ["For the first."]


def test_an_idempotency_key_starts_one_run(daemon):
    headers = {"Idempotency-Key": secrets.token_hex(6)}

    def start(prompt):
        return daemon.http.post("/v1/runs", json={"prompt": prompt}, headers=headers)

    with ThreadPoolExecutor(4) as pool:
        assert len({response.json()["run_id"] for response in pool.map(start, ["Same."] * 4)}) == 1
    assert start("Other.").json()["error"]["code"] == "idempotency_key_reused"


@pytest.mark.parametrize(
    "answers", [{"Which colour?": "Blue"}, {"Colour": ["Blue"]}, "Blue", '{"Which colour?": "Blue"}']
)
def test_a_question_waits_for_its_answer(daemon, model, answers):
    script = model.script(call("AskUserQuestion", questions=[COLOUR]), say("Blue it is."))
    status = daemon.run(script)
    path = f"/v1/runs/{status['run_id']}/input"

    assert status["status"] == "waiting_for_user"
    assert daemon.get(path) == status["question"]
    assert status["question"]["questions"][0]["options"][1] == {"label": "Blue", "description": ""}
    assert daemon.http.post(path, json={"answers": {"Which shape?": "Round"}}).status_code == 400
    daemon.post(path, answers=answers)
    assert daemon.wait(status["run_id"])["output"] == "Blue it is."
    assert script.requests[-1].results == ["Which colour?\nAnswer: Blue"]
    for event in ("run.waiting_for_user", "run.resumed"):
        assert len(daemon.events(status["run_id"], event)) == 1


def test_an_approval_that_waited_behind_a_question_is_shown_after_the_answer(daemon, model, approver):
    asking = calls(call("AskUserQuestion", questions=[{"question": "On?"}]), call("ls"))
    run_id = daemon.start_run(model.script(asking, say("Done.")), permissions={"approval": "all"})

    def pending():
        approvals = daemon.get("/v1/approvals", status="pending")["approvals"]
        return {each["tool"]: each["id"] for each in approvals if each["asked_by"] == run_id}

    eventually(lambda: len(pending()) == 2)
    approver.post(f"/v1/approvals/{pending()['harness.AskUserQuestion']}/approve")
    daemon.wait_for_event(run_id, "run.waiting_for_user")
    daemon.post(f"/v1/runs/{run_id}/input", answers="Yes.")

    assert daemon.get(f"/v1/runs/{run_id}/status")["approval"]["tool"] == "harness.ls"
    approver.post(f"/v1/runs/{run_id}/approve")
    assert daemon.wait(run_id)["output"] == "Done."


def test_an_unattended_run_asks_nobody(daemon, model):
    script = model.script(call("AskUserQuestion", questions=[COLOUR]), say("Red, I assumed."))

    assert daemon.run(script, unattended=True)["status"] == "completed"
    assert "Nobody can answer" in script.requests[-1].results[0]


def test_a_run_that_waits_for_an_answer_can_be_cancelled(daemon, model):
    run_id = daemon.run(model.script(call("AskUserQuestion", questions=[COLOUR])))["run_id"]
    daemon.post(f"/v1/runs/{run_id}/cancel")

    assert daemon.wait(run_id)["status"] == "cancelled"
    assert daemon.http.get(f"/v1/runs/{run_id}/input").status_code == 409


def test_the_plan_is_kept_for_the_conversation(daemon, model):
    plan = [{"text": "Read", "status": "completed"}, {"text": "Fix", "status": "pending"}]
    script = model.script(call("todos", todos=plan), say("Later."), call("todos"), say("Done."))
    run_id = daemon.run(script)["run_id"]
    daemon.wait(daemon.post(f"/v1/runs/{run_id}/continue", prompt="Go on.")["run_id"])

    assert daemon.get(f"/v1/runs/{run_id}/todos") == {"todos": plan}
    assert script.requests[-1].results[-1] == "[x] Read\n[ ] Fix"


def test_a_long_output_comes_in_parts_that_each_fit_a_host(daemon, model):
    answer = "".join(f'"{number}" é\n' for number in range(3000))
    status = daemon.run(model.script(say(answer)))
    text = ""
    while "output_offset" in status.get("next", "") or not text:
        response = daemon.http.get(f"/v1/runs/{status['run_id']}/status", params={"output_offset": len(text)})
        assert len(response.content) < 8000
        status = response.json()
        text += status["output"]

    assert text == answer


@only_embedded
def test_a_waiter_whose_wake_up_was_deleted_unread_still_learns_of_its_answer(daemon, model):
    run_id = daemon.run(model.script(call("ls"), say("Done.")), permissions={"approval": "all"})["run_id"]
    daemon.wait_for_event(run_id, "tool.approval_required")
    daemon.sql("UPDATE runs_approval SET status = 'approved' WHERE asked_by = %s", run_id)
    daemon.sql(
        "INSERT INTO harness_site_wakeup (id, origin, topics) SELECT max(id) + 2, '', '' FROM harness_site_wakeup"
    )
    assert daemon.events(run_id)[-1]["type"] == "run.completed"
