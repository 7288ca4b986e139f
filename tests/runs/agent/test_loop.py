"""A run from start to end, through REST, against the scripted model."""

import json

import pytest

from tests.support.daemon import MODEL_KEY, read_events
from tests.support.model_server import TURN_COST, Hold, call, calls, fail, say


class TestAFinishedRun:
    @pytest.fixture(scope="class")
    @staticmethod
    def folder(daemon):
        return daemon.folder()

    @pytest.fixture(scope="class")
    @staticmethod
    def started(daemon, model, folder):
        script = model.script(
            call("write", path="a.txt", content="one\n"), call("read", path="a.txt"), say("It says one.")
        )
        return daemon.http.post("/v1/runs", json={"prompt": script.prompt, "workspace": str(folder)})

    @pytest.fixture(scope="class")
    @staticmethod
    def run(daemon, started):
        daemon.wait(run_id := started.json()["run_id"])
        return daemon.get(f"/v1/runs/{run_id}") | {"run_id": run_id}

    def test_it_was_accepted_as_queued(self, started, folder):
        run_id = started.json()["run_id"]
        assert started.status_code == 202
        assert started.json() == {
            "run_id": run_id,
            "status": "queued",
            "conversation_id": run_id,
            "workspace": str(folder),
        }

    def test_it_reports_its_answer(self, daemon, run):
        assert daemon.wait(run["run_id"])["output"] == "It says one."
        assert (run["status"], run["stop_reason"], run["error"]) == ("completed", "finished", None)
        assert [message["role"] for message in run["messages"]] == ["user", *["assistant", "tool"] * 2, "assistant"]

    def test_it_reports_its_tokens_and_cost(self, run):
        assert run["cost_usd"] == run["cost_totals"]["cost_usd_total"] == pytest.approx(3 * TURN_COST)
        assert run["usage_totals"] == {
            "prompt_tokens_total": 300,
            "completion_tokens_total": 60,
            "total_tokens": 360,
            "last_turn_tokens": 120,
        }
        assert run["cost_totals"]["last_turn_cost_usd"] == pytest.approx(TURN_COST)

    def test_it_used_the_default_model(self, daemon, run):
        assert (run["model"], run["provider_name"], run["tenant_id"]) == ("gpt-6.2-sol", "openai", "default")
        assert [each["id"] for each in daemon.get("/v1/models")["models"] if each["default"]] == [run["model"]]

    def test_its_calls_took_effect_and_are_in_its_summary(self, daemon, run, folder):
        summary = daemon.get(f"/v1/runs/{run['run_id']}/summary")
        assert summary["steps_taken"] == 3
        assert summary["tool_calls"] == [{"tool_name": "write", "step": 1}, {"tool_name": "read", "step": 2}]
        assert (folder / "a.txt").read_text() == "one\n"


def test_thinking_is_streamed_separately_from_the_answer(daemon, model):
    status = daemon.run(model.script(say("Yes.", thinking="Hm.")))

    assert status["output"] == "Yes."
    assert [each["content"] for each in daemon.events(status["run_id"], "assistant.thinking.delta")] == ["Hm."]


def test_the_summary_has_the_cache_hit_rate(daemon, model):
    status = daemon.run(model.script(say("Yes.", cached_tokens=60)))

    assert daemon.get(f"/v1/runs/{status['run_id']}/summary")["cache_hit_rate"] == 0.6


def test_events_are_numbered_in_order_and_hold_what_the_model_got(daemon, model):
    script = model.script(call("ls"), say("All of it, in several words."))
    run_id = daemon.start_run(script, workspace=daemon.folder())
    events = daemon.events(run_id)

    assert [event["id"] for event in events] == [f"{run_id}:{seq}" for seq in range(len(events))]
    turn = ["run.step.started", "llm.turn.requested", "llm.turn.completed", "usage.delta"]
    assert [event["type"] for event in events if event["type"] != "assistant.message.delta"] == [
        *["run.queued", "run.started"],
        *[*turn, "tool.call.started", "tool.call.completed", "run.step.completed"],
        *[*turn, "assistant.message", "run.step.completed", "run.completed"],
    ]
    assert all(event["payload"].keys() >= {"schema_version", "conversation_id", "step"} for event in events)
    assert (
        "".join(p["content"] for p in daemon.events(run_id, "assistant.message.delta"))
        == "All of it, in several words."
    )
    assert daemon.outputs(run_id) == script.requests[-1].results


def test_readers_get_every_event_once_across_a_reconnect(daemon, model):
    hold = Hold()
    run_id = daemon.start_run(model.script(call("ls"), say("Done.", hold=hold)))
    path = f"/v1/runs/{run_id}/events"
    with daemon.http.stream("GET", path) as stays:
        with daemon.http.stream("GET", path) as leaves:
            stream = read_events(leaves)
            first = [next(stream) for _ in range(4)]
        hold.release()
        live = list(read_events(stays))
    with daemon.http.stream("GET", path, headers={"Last-Event-ID": first[-1]["id"]}) as returns:
        rest = list(read_events(returns))

    assert first + rest == live == daemon.events(run_id)
    assert "data:" not in daemon.http.get(path, headers={"Last-Event-ID": live[-1]["id"]}).text
    assert daemon.http.get(path, headers={"Last-Event-ID": "run_other:1"}).status_code == 400


def test_text_streams_before_the_turn_has_ended(daemon, model):
    hold = Hold()
    run_id = daemon.start_run(model.script(say("one two three four five six", hold=hold, hold_after=3)))

    assert daemon.wait_for_event(run_id, "assistant.message.delta")["content"]
    assert daemon.get(f"/v1/runs/{run_id}")["status"] == "running"
    hold.release()
    assert daemon.wait(run_id)["output"] == "one two three four five six"


def test_calls_in_one_turn_see_the_writes_before_them(daemon, model):
    folder = daemon.folder()
    (folder / "a").write_text("old")
    read = call("read", path="a")
    script = model.script(calls(read, read, call("write", path="a", content="new"), read), say("Done."))
    daemon.run(script, workspace=folder)

    first, second, _, last = script.requests[-1].results
    assert ("old" in first, "old" in second, "new" in last) == (True, True, True)


@pytest.mark.parametrize(
    ("turn", "told"),
    [
        (call("write", '{"path": "a", "content": "hal'), "cut off or broken"),
        (calls(call("write", '{"path": "a", "content": "hal'), cut_off=True), "token limit"),
        (call("write", path="a"), "content"),
        (call("write", "[]"), "object"),
        (call("wirte", path="a", content="x"), "Use one of: write"),
    ],
)
def test_a_bad_call_goes_back_to_the_model_and_the_run_continues(daemon, model, turn, told):
    folder = daemon.folder()
    script = model.script(turn, say("Understood."))

    assert daemon.run(script, workspace=folder)["output"] == "Understood."
    assert told in script.requests[-1].results[0]
    assert not list(folder.iterdir())


def test_a_lone_surrogate_or_nul_does_not_break_the_conversation(daemon, model):
    folder = daemon.folder()
    script = model.script(call("write", r'{"path": "a", "content": "x\ud800y"}'), say("Done."))
    body = json.dumps({"prompt": f"a\0b\ud800 {script.prompt}", "workspace": str(folder)})
    status = daemon.wait(daemon.http.post("/v1/runs", content=body).json()["run_id"])

    assert status["status"] == "completed"
    assert status["messages"][0]["content"].startswith("a\ufffdb\ufffd ")
    assert (folder / "a").read_text() == "x\ufffdy"


@pytest.mark.parametrize(("first", "output"), [(say("One, ", cut_off=True), "One, two."), (say(""), "two.")])
def test_a_reply_that_was_cut_off_or_empty_is_continued(daemon, model, first, output):
    assert daemon.run(model.script(first, say("two.")))["output"] == output


def test_three_cut_off_replies_in_a_row_fail_the_run(daemon, model):
    status = daemon.run(model.script(*[say("and", cut_off=True)] * 3))

    assert (status["status"], status["stop_reason"]) == ("failed", "error")
    assert "cut off" in status["error"]


def test_the_note_that_asks_the_model_to_continue_is_not_shown_as_the_users(daemon, model):
    status = daemon.run(script := model.script(say("One, ", cut_off=True), say("two.")))

    assert "reply was empty or reached the token limit" in script.requests[1].prompts[-1]
    assert [each["content"] for each in status["messages"] if each["role"] == "user"] == [script.prompt]
    assert daemon.get("/v1/conversations/search", q="reply was empty or reached the token limit")["results"] == []


def test_a_steer_after_a_continued_reply_begins_a_new_answer(daemon, model):
    hold = Hold()
    run_id = daemon.start_run(model.script(say("One, ", cut_off=True), say("two.", hold=hold), say("Three.")))
    assert hold.reached.wait(20)

    daemon.post(f"/v1/runs/{run_id}/steer", prompt="Say only the next.")
    hold.release()

    assert daemon.wait(run_id)["output"] == "Three."


def test_a_misspelt_allowed_tool_is_refused(daemon):
    refused = daemon.http.post("/v1/runs", json={"prompt": "Hello.", "allowed_tools": ["read", "Bash"]})

    assert (refused.status_code, "Did you mean bash?" in refused.text) == (400, True)


def test_an_allowed_tool_that_no_server_has_fails_the_run_at_no_cost(daemon):
    status = daemon.run("Hello.", allowed_tools=["harness.read", "mcp_nowhere_search"])

    assert (status["status"], status["cost_usd"]) == ("failed", 0)
    assert "'mcp_nowhere_search'" in status["error"]


def test_the_step_limit_fails_the_run_and_it_can_be_continued(daemon, model):
    script = model.script(call("ls"), call("todos"), say("Finished after all."))
    status = daemon.run(script, max_steps=2)

    assert (status["status"], status["stop_reason"]) == ("failed", "max_steps_reached")
    following = daemon.post(f"/v1/runs/{status['run_id']}/continue", prompt="Go on.")
    assert following["conversation_id"] == status["conversation_id"]
    assert daemon.wait(following["run_id"])["output"] == "Finished after all."
    assert daemon.events(following["run_id"], "conversation.continued")[0]["previous_run_id"] == status["run_id"]


def test_a_model_that_repeats_its_calls_is_warned_and_then_stopped(daemon, model):
    script = model.script(*[call("ls"), call("todos")] * 20)
    status = daemon.run(script, workspace=daemon.folder())

    assert (status["status"], status["stop_reason"]) == ("failed", "loop_detected")
    outputs = daemon.outputs(status["run_id"])
    assert len(outputs) == 20
    assert ["repeated" in output for output in outputs] == [False] * 9 + [True] * 11


@pytest.mark.parametrize(
    ("repeated", "stop_reason"),
    [(call("bash", command="sleep 0"), "finished"), (call("job_output", shell_id="none"), "loop_detected")],
)
def test_polling_is_not_a_loop_unless_there_is_nothing_to_wait_for(daemon, model, repeated, stop_reason):
    script = model.script(*[repeated] * 11, say("Over."))
    assert daemon.run(script, workspace=daemon.folder())["stop_reason"] == stop_reason


def test_a_rate_limit_is_retried(daemon, model):
    assert daemon.run(model.script(fail(429, retry_after=0), say("Through.")))["output"] == "Through."


def test_a_refused_key_fails_at_once_without_the_key_and_can_be_continued(daemon, model):
    script = model.script(fail(401, f"Incorrect API key provided: {MODEL_KEY}"), say("Better."))
    status = daemon.run(script)

    assert (status["status"], len(script.requests)) == ("failed", 1)
    assert "Incorrect API key" in status["error"]
    assert MODEL_KEY not in json.dumps(daemon.events(status["run_id"])) + daemon.log
    assert (
        daemon.wait(daemon.post(f"/v1/runs/{status['run_id']}/continue", prompt="Again.")["run_id"])["output"]
        == "Better."
    )


def test_the_system_prompt_holds_the_workspaces_instructions_and_stays_the_same(daemon, model):
    folder = daemon.folder()
    (folder / "AGENTS.md").write_bytes(b"\xef\xbb\xbfUse tabs.\r\nAlways.\r\n")
    script = model.script(call("write", path="AGENTS.md", content="Changed."), say("Done."))
    daemon.run(script, workspace=folder, system_prompt="Answer in French.")

    first, second = (request.system for request in script.requests)
    assert first == second
    assert "\n\nUse tabs.\nAlways." in first
    assert first.endswith("Answer in French.")


def test_instructions_that_link_out_of_the_workspace_are_not_read(daemon, model, tmp_path):
    folder = daemon.folder()
    (tmp_path / "secret").write_text("hunter2")
    (folder / "AGENTS.md").symlink_to(tmp_path / "secret")
    script = model.script(say("Done."))
    daemon.run(script, workspace=folder)

    assert "hunter2" not in script.requests[0].system
