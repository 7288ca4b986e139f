"""What a run sends its model, and what it does with replies that are broken, unpriced or not quite calls."""

import json
import re
from itertools import pairwise

import pytest

from runs.agent.written_calls import is_written_call
from tests.support.model_server import Hold, call, calls, fail, say

WRITE = json.dumps({"name": "write", "arguments": {"path": "a.txt", "content": "A"}})


def files(folder, count, lines):
    for number in range(count):
        text = "".join(f"file {number}, line {line}: {'word ' * 6}\n" for line in range(lines))
        (folder / f"{number}.txt").write_text(text)
    return [call("read", path=f"{number}.txt") for number in range(count)]


@pytest.mark.parametrize(
    "text",
    [
        WRITE,
        f"I will write it.\n```json\n{WRITE}\n```",
        f"<tool_call>\n{WRITE}\n</tool_call>",
        f"[TOOL_CALLS][{WRITE}]",
        WRITE[:-9],
        WRITE.replace('"', "'"),
        '{"parameters": {"path": "a"}, "name": "write"}',
        '{"type": "function", "function": {"name": "write", "arguments": "{}"}}',
        '{"name": "create_file", "arguments": {}}',
        '[write(path="a")]',
        '{"tool": "write", "path": "a"}',
        f'{{"tool_calls": [{{"function": {WRITE}}}]}}',
        "<tool_call>\n<function=write>\n<parameter=path>a</parameter>",
        '<function_calls><invoke name="write">',
        "<|channel|>commentary to=functions.write <|message|>{}",
    ],
)
def test_a_call_is_recognized_in_each_form_that_models_write(text):
    assert is_written_call(text, ["write"], has_called=True)


@pytest.mark.parametrize(
    "text",
    [
        "I used write, and then parsed each <tool_call> tag.",
        '{"name": "write", "version": "1.0.0"}',
        'The request is {"name": "get_weather", "arguments": {}}.',
        '{"name": "add", "parameters": ["a", "b"]}',
        '{"id": ' * 20_000,
    ],
    ids=range(5),
)
def test_an_answer_that_only_resembles_a_call_is_an_answer(text):
    assert not is_written_call(text, ["write"], has_called=False)


def test_a_model_that_writes_a_call_as_text_is_corrected(daemon, model):
    folder = daemon.folder()
    script = model.script(say(WRITE), call("write", path="a.txt", content="A"), say("Written."))

    assert daemon.run(script, workspace=folder)["output"] == "Written."
    assert "was not run: it was written as text" in script.requests[1].prompts[-1]
    assert (folder / "a.txt").read_text() == "A"


def test_a_model_that_keeps_writing_calls_as_text_fails_the_run(daemon, model):
    status = daemon.run(model.script(*[say(WRITE)] * 3))

    assert (status["status"], "--jinja" in status["error"]) == ("failed", True)


@pytest.mark.parametrize("text", [f"It takes {WRITE}, as I found.", "It parses `<function=write>` now."])
@pytest.mark.parametrize("has_called", [True, False])
def test_a_call_among_words_is_a_quotation_only_from_a_model_that_has_made_real_calls(text, has_called):
    assert is_written_call(text, ["write"], has_called=has_called) != has_called


def test_a_call_that_the_provider_refused_goes_back_to_the_model(daemon, model):
    refusal = {"code": "tool_use_failed", "message": "missing properties: 'path'", "failed_generation": "read()"}
    script = model.script(fail(400, error=refusal), say("Done."))

    assert daemon.run(script)["output"] == "Done."
    assert "missing properties: 'path'" in script.requests[1].prompts[-1]


def test_replies_that_end_early_reach_the_cap_and_leave_the_cost_unknown(daemon, model):
    script = model.script(*[say("one two three", drop_after=2)] * 4, prompt="word " * 12_000)
    status = daemon.run(script, max_cost_usd=0.05)

    assert (status["stop_reason"], len(script.requests)) == ("cost_limit", 2)
    assert (status["cost_usd"], status["cost_status"]) == (None, "provider_unreported")
    assert any("ended early" in notice for notice in status["notices"])


def three_large_turns(model):
    return model.script(*(calls(call("ls", offset=n), prompt_tokens=120_000) for n in range(3)), say("Done."))


def test_a_hosted_model_with_no_price_stops_at_the_default_cap(daemon, model):
    status = daemon.run(three_large_turns(model), model="new-model")

    assert (status["stop_reason"], status["cost_usd"], status["cost_status"]) == ("cost_limit", None, "unpriced_model")
    assert any("price set new-model --input USD --output USD" in notice for notice in status["notices"])


def test_a_run_uses_the_price_and_window_that_the_owner_set(daemon, model):
    daemon.harness("price", "set", "newer-model", "--input", "0.5", "--output", "0", "--window", "500000")

    status = daemon.run(three_large_turns(model), model="newer-model")

    assert (status["output"], status["cost_usd"]) == ("Done.", pytest.approx(360_100 * 0.5 / 1e6))
    assert daemon.get(f"/v1/runs/{status['run_id']}/context")["context_window"] == 500_000


def test_an_effort_that_the_model_lacks_is_named_in_the_notices(daemon):
    status = daemon.run("Hello.", model="gpt-4.1-mini", reasoning_effort="high")

    assert (status["output"], any("reasoning_effort" in notice for notice in status["notices"])) == ("Done.", True)


def test_large_outputs_reach_a_model_whose_window_is_known_only_from_its_refusal(daemon, model):
    folder = daemon.folder()
    script = model.script(calls(*files(folder, 3, 900)), call("ls"), say("Done."), context_window=12_000)

    assert daemon.run(script, workspace=folder)["output"] == "Done."
    assert (script.overflows, script.summary_requests) == (1, [])
    for number, result in enumerate(script.requests[1].results):
        assert f"file {number}, line 0:" in result
        assert "does not fit in your window" in result


def test_an_output_that_takes_more_tokens_than_estimated_is_cut_further_with_no_summary(daemon, model, monkeypatch):
    def count(seen):
        if len(seen.results[0]) > 2000:
            return fail(400, "request (9000 tokens) exceeds the available context size (4096 tokens)")
        return say("Done.")

    monkeypatch.setitem(model.pages, "/v1/models", {"data": [{"id": "dense", "max_model_len": 4096}]})
    script = model.script(*files(folder := daemon.folder(), 1, 900), *[count] * 3)
    status = daemon.run(script, workspace=folder, model="dense", allowed_tools=["read"])

    assert (status["output"], script.summary_requests) == ("Done.", [])


def test_a_request_that_ollama_would_silently_shorten_fails_the_run(daemon, model, monkeypatch):
    def load(seen):
        monkeypatch.setitem(model.pages, "/api/ps", {"models": [{"name": "small:1b", "context_length": 4096}]})
        return say("An answer to a part of it.")

    monkeypatch.setitem(model.pages, "/v1/models", {"data": [{"id": "small:1b", "owned_by": "library"}]})
    status = daemon.run(model.script(load, prompt="word " * 4000), model="small:1b")

    assert (status["status"], "OLLAMA_CONTEXT_LENGTH" in status["error"]) == ("failed", True)


def test_a_long_run_under_claude_keeps_its_start_through_found_tools_masking_a_restart_and_a_later_run(
    new_daemon, model
):
    daemon, hold = new_daemon(ANTHROPIC_BASE_URL=model.anthropic_url, HARNESS_MODEL="claude-sonnet-5-6").start(), Hold()
    steps = [call("find_tool", query="context_status"), call("bash", command="seq 1000 | tee -a log")]
    steps += files(daemon.workspace, 12, 500)
    steps = [calls(step, thinking=f"Thought {number}.") for number, step in enumerate(steps)]

    def recall(seen):
        return call("read", path=re.search(r"output:\w+", seen.results[1])[0], offset=1000)

    script = model.script(*steps, say("Held.", hold=hold, hold_after=1), recall, say("Done."), say("Again."))
    run_id = daemon.start_run(script)
    assert hold.reached.wait(60)
    daemon.stop()
    assert daemon.start().wait(run_id)["output"] == "Done."
    assert daemon.run("Go on.", conversation_id=run_id)["output"] == "Again."

    first, last = script.requests[0], script.requests[-1]
    assert (script.refusals, script.summary_requests) == ([], [])
    assert (last.system, last.tools) == (first.system, [*first.tools, "context_status"])
    assert [tool for tool in last.body["tools"] if "defer_loading" not in tool] == first.body["tools"]
    assert sum(a.messages != b.messages[: len(a.messages)] for a, b in pairwise(script.requests)) == 1
    assert (last.thoughts[0], last.thoughts[-1]) == ("Thought 0.", "Thought 13.")
    assert last.results[2].startswith("[Old output left out: read")
    assert last.results[-1].endswith("1000")
    assert (daemon.workspace / "log").read_text().count("1000") == 1
    assert "file 0, line 499:" in str(daemon.get(f"/v1/conversations/{run_id}/messages"))
