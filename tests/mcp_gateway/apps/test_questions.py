"""A server's question reaches the person who made the call that it belongs to, and nobody else."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from mcp.types import ElicitResult

from harness_site.errors import Invalid
from runs.toolkit.forms import form_content
from tests.admin.conftest import Visitor
from tests.support.daemon import BIN, eventually
from tests.support.hosts import connect_to
from tests.support.mcp_schemas import ERAS
from tests.support.model_server import call, say
from tests.support.terminal import Terminal
from tests.support.upstream import stdio

TOOLS = ["ask", "hold", "await_held", "await_asked", "release", "withdraw"]
SCHEMA = {
    "type": "object",
    "properties": {"seats": {"type": "integer", "minimum": 1}, "window": {"type": "boolean", "default": False}},
    "required": ["seats"],
}
FORM = {"message": "How many seats?", "requestedSchema": SCHEMA}
FILLED = {"action": "accept", "content": {"seats": 2, "window": True}}


def pending(gateway):
    return gateway.admin.get("/v1/approvals", params={"status": "pending"}).json()["approvals"]


def reply_of(gateway, job_id, client=None):
    return json.loads(gateway.tool("wh_cortex", client, op="job.wait", args={"id": job_id})["data"]["result"])


def ask(gateway, client=None, **args):
    return gateway.tool("wh_call", client, tool="up.ask", args={"form": FORM} | args, consent="prompt")


@pytest.mark.anyio
@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("mode", ["", "stateless"])
async def test_the_hosts_dialog_is_shown_and_the_server_gets_each_kind_of_reply(gateway, mode, era):
    async def show(context, params):
        assert (params.message, params.requested_schema) == ("up asks: How many seats?", SCHEMA)
        return ElicitResult(**reply)

    gateway.add(stdio("up", mode=mode, tools=TOOLS))
    async with connect_to(gateway.daemon, "/mcp/gateway", official=True, era=era, elicitation_callback=show) as client:
        for reply in (FILLED, {"action": "decline"}, {"action": "cancel"}):
            result = await client.call_tool("wh_call", {"tool": "up.ask", "args": {"form": FORM}})
            assert json.loads(result.structured_content["value"]) == reply


@pytest.mark.anyio
@pytest.mark.parametrize("era", ERAS)
async def test_a_host_of_the_catalog_is_shown_the_dialog(gateway, era):
    async def show(context, params):
        return ElicitResult(**FILLED)

    gateway.add(stdio("up", tools=TOOLS))
    folder = gateway.daemon.folder()
    async with connect_to(
        gateway.daemon, "catalog", official=True, era=era, cwd=folder, elicitation_callback=show
    ) as client:
        assert json.loads((await client.call_tool("mcp_up_ask", {"form": FORM})).content[0].text) == FILLED


@pytest.mark.anyio
async def test_a_page_to_visit_is_shown_as_a_link(gateway):
    async def show(context, params):
        return ElicitResult(action="accept" if params.url == form["url"] else "decline")

    form = {"mode": "url", "message": "Pay.", "url": "https://pay.example/1", "elicitationId": "1"}
    gateway.add(stdio("up", tools=TOOLS))
    async with connect_to(gateway.daemon, "/mcp/gateway", official=True, elicitation_callback=show) as client:
        result = await client.call_tool("wh_call", {"tool": "up.ask", "args": {"form": form}})
    assert json.loads(result.structured_content["value"]) == {"action": "accept"}


def test_without_a_dialog_the_question_is_an_approval_that_a_command_answers(gateway):
    gateway.add(stdio("up", tools=TOOLS))
    asked = ask(gateway)

    assert (asked["status"], asked["requires"]["reason"]) == ("requires_consent", "up asks: How many seats?")
    gateway.daemon.harness("approve", asked["jobId"], "--answer", "seats=2", "--answer", "window=yes")
    assert reply_of(gateway, asked["jobId"]) == FILLED


@pytest.mark.parametrize(("client", "seats", "status"), [("http", 2, 403), ("admin", 0, 400)])
def test_a_question_stays_open_after_an_answer_from_the_wrong_key_or_out_of_range(gateway, client, seats, status):
    gateway.add(stdio("up", tools=TOOLS))
    job_id = ask(gateway)["jobId"]

    response = getattr(gateway, client).post(f"/v1/approvals/{job_id}/approve", json={"answers": {"seats": seats}})

    assert (response.status_code, len(pending(gateway))) == (status, 1)
    gateway.tool("wh_cortex", op="job.cancel", args={"id": job_id})


def test_the_admin_shows_the_form_and_takes_its_answers(gateway):
    owner = Visitor(gateway.daemon)
    owner.http.get(gateway.daemon.harness("login").stdout.strip(), follow_redirects=True)
    gateway.add(stdio("up", tools=TOOLS))
    asked = ask(gateway)
    page = f"runs/approval/{asked['requires']['approvalId']}"

    assert 'name="field-seats"' in owner.text(f"{page}/change/")
    owner.post(f"{page}/approve/", **{"field-seats": "2", "field-window": "yes"})
    assert reply_of(gateway, asked["jobId"]) == FILLED


def test_a_caller_that_may_not_ask_cancels_the_question(gateway):
    gateway.add(stdio("up", tools=TOOLS))
    assert json.loads(gateway.value("up.ask", form=FORM)) == {"action": "cancel"}


def test_a_question_that_the_server_withdraws_is_closed(gateway):
    gateway.add(stdio("up", tools=TOOLS))
    job_id = ask(gateway)["jobId"]
    gateway.value("up.withdraw")

    assert reply_of(gateway, job_id) == {"error": "The question was withdrawn."}
    assert pending(gateway) == []


def run_that_asks(gateway, model, message="How many seats?", **fields):
    """Its id. The server's form has `seats`, `window` and those fields."""
    form = {"message": message, "requestedSchema": SCHEMA | {"properties": SCHEMA["properties"] | fields}}
    gateway.add(stdio("up", tools=TOOLS))
    return gateway.daemon.start_run(model.script(call("mcp_up_ask", form=form), say("Done.")))


def answer(gateway, run_id, answers):
    """Returns the questions that it answered."""
    questions = gateway.daemon.wait(run_id)["question"]["questions"]
    gateway.daemon.post(f"/v1/runs/{run_id}/input", answers=answers)
    return [each["question"] for each in questions]


def server_received(gateway, run_id):
    [output] = gateway.daemon.outputs(run_id)
    return json.loads(output)


def attached(gateway, run_id):
    return Terminal([BIN / "harness", "attach", run_id], env=gateway.daemon.env)


def test_a_run_asks_again_only_for_the_field_whose_answer_is_not_valid(gateway, model):
    run_id = run_that_asks(gateway, model)

    assert answer(gateway, run_id, {"seats": "many", "window": "Yes"})[0].startswith("up asks: How many seats?")
    [again] = answer(gateway, run_id, {"seats": "2"})

    assert again.startswith("seats must be a whole number, minimum 1.")
    assert server_received(gateway, run_id) == FILLED


def test_the_answer_decline_refuses_a_runs_form(gateway, model):
    run_id = run_that_asks(gateway, model)
    answer(gateway, run_id, "decline")
    assert server_received(gateway, run_id) == {"action": "decline"}


def test_the_answer_decline_is_a_value_where_a_field_offers_it(gateway, model):
    run_id = run_that_asks(gateway, model, dinner={"type": "string", "enum": ["attend", "decline"]})
    answer(gateway, run_id, {"seats": "2", "window": "yes", "dinner": "decline"})
    assert server_received(gateway, run_id)["content"] == FILLED["content"] | {"dinner": "decline"}


def test_at_a_terminal_an_empty_line_takes_the_default_or_leaves_an_optional_field_out(gateway, model):
    run_id = run_that_asks(gateway, model, note={"type": "string"})
    with attached(gateway, run_id) as terminal:
        terminal.answer(r"(?s)How many seats\?.*> ", "2")
        terminal.answer(r"(?s)window \[default: no\].*> ", "")
        terminal.answer(r"(?s)note \[optional\].*> ", "")
        terminal.expect("Done.")
    assert server_received(gateway, run_id)["content"] == {"seats": 2, "window": False}


def test_at_a_terminal_a_choice_that_is_a_number_is_typed_as_itself(gateway, model):
    run_id = run_that_asks(gateway, model, floor={"type": "string", "enum": ["2", "1"]})
    with attached(gateway, run_id) as terminal:
        terminal.answer(r"(?s)How many seats\?.*> ", "2")
        terminal.answer(r"(?s)1\. yes.*> ", "1")
        terminal.answer(r"(?s)floor.*> ", "1")
        terminal.expect("Done.")
    assert server_received(gateway, run_id)["content"] == FILLED["content"] | {"floor": "1"}


def test_at_a_terminal_a_form_too_large_for_a_question_is_filled_in_as_an_approval(gateway, model):
    run_id = run_that_asks(gateway, model, message="Please read this. " * 40)
    with attached(gateway, run_id) as terminal:
        terminal.answer(r"Answer it\? .*: ", "y")
        terminal.answer(r"seats.*: ", "2")
        terminal.answer(r"window.*yes/no: ", "yes")
        terminal.expect("Done.")
    assert server_received(gateway, run_id) == FILLED


def test_a_run_continues_when_the_server_withdraws_its_question(gateway, model):
    daemon = gateway.daemon
    gateway.add(stdio("up", tools=TOOLS))
    run_id = daemon.start_run(model.script(call("mcp_up_ask", form=FORM), call("mcp_up_hold"), say("Done.")))
    assert daemon.wait(run_id)["status"] == "waiting_for_user"
    gateway.value("up.withdraw")
    gateway.value("up.await_held")

    assert daemon.get(f"/v1/runs/{run_id}")["status"] == "running"
    gateway.value("up.release", once_held=1)
    assert daemon.wait(run_id)["status"] == "completed"


def test_a_question_during_another_callers_call_goes_to_the_one_who_was_asked(gateway, stranger):
    gateway.add(stdio("up", tools=TOOLS), shared=True)
    with ThreadPoolExecutor() as pool:
        other = pool.submit(gateway.tool, "wh_call", stranger, tool="up.hold", consent="prompt")
        gateway.value("up.await_held")
        asked = pool.submit(ask, gateway)
        gateway.value("up.await_asked")
        gateway.value("up.release", once_held=1)

        assert other.result() == {"ok": True, "value": "hold was called"}
        gateway.admin.post(f"/v1/approvals/{asked.result()['jobId']}/deny").raise_for_status()
    assert reply_of(gateway, asked.result()["jobId"]) == {"action": "decline"}


def test_of_two_questions_at_once_over_stdio_one_is_refused_and_none_is_misdirected(gateway):
    gateway.add(stdio("up", tools=TOOLS))
    with ThreadPoolExecutor() as pool:
        calls = {name: pool.submit(ask, gateway, form=FORM | {"message": name}, held=True) for name in ("A", "B")}
        gateway.value("up.release", once_held=2)
    answers = {name: each.result() for name, each in calls.items()}

    [refused] = [answer for answer in answers.values() if answer["ok"]]
    [(name, asked)] = [item for item in answers.items() if not item[1]["ok"]]
    assert "unknown which one sent this question" in refused["value"]
    assert asked["requires"]["reason"] == f"up asks: {name}"
    gateway.tool("wh_cortex", op="job.cancel", args={"id": asked["jobId"]})


def test_a_late_question_about_a_cancelled_call_is_not_shown_to_another_caller(gateway, stranger):
    gateway.add(stdio("up", tools=TOOLS), shared=True)
    job_id = gateway.tool("wh_call", tool="up.ask", args={"form": FORM, "held": True}, sync=False)["jobId"]
    gateway.value("up.await_held")
    gateway.tool("wh_cortex", op="job.cancel", args={"id": job_id})
    eventually(lambda: "A call was cancelled." in gateway.server("up")["stderr_tail"])

    assert "another caller abandoned" in ask(gateway, stranger, held=False)["value"]


def test_a_caller_is_asked_after_it_has_cancelled_a_call_of_another_trace(gateway):
    gateway.add(stdio("up", tools=TOOLS))
    arguments = {"tool": "up.ask", "args": {"form": FORM, "held": True}, "sync": False}
    params = {"name": "wh_call", "arguments": arguments, "_meta": {"traceparent": f"00-{'a' * 32}-{'1' * 16}-01"}}
    sent = gateway.http.post("/mcp/gateway", json={"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    gateway.value("up.await_held")
    gateway.tool("wh_cortex", op="job.cancel", args={"id": sent.json()["result"]["structuredContent"]["jobId"]})
    eventually(lambda: "A call was cancelled." in gateway.server("up")["stderr_tail"])

    asked = ask(gateway, held=False)
    assert asked["status"] == "requires_consent"
    gateway.tool("wh_cortex", op="job.cancel", args={"id": asked["jobId"]})


@pytest.mark.parametrize(
    ("field", "typed", "expected"),
    [
        ({"type": "number"}, "2.5", 2.5),
        ({"type": "boolean"}, "false", False),
        ({"type": "string", "default": "x"}, "", "x"),
        ({"type": "string", "oneOf": [{"const": "r", "title": "Red"}]}, "red", "r"),
        ({"type": "string", "enum": ["r"], "enumNames": ["Red"]}, "Red", "r"),
        ({"type": "array", "items": {"enum": ["a", "b", "c"]}}, "a, c", ["a", "c"]),
    ],
)
def test_typed_text_becomes_the_value_that_the_form_asks_for(field, typed, expected):
    assert form_content({"requestedSchema": {"properties": {"it": field}}}, {"it": typed}) == {"it": expected}


@pytest.mark.parametrize("answers", [{}, {"seats": "1", "aisle": "yes"}, {"seats": "1", "window": "maybe"}])
def test_an_answer_that_does_not_fit_the_form_is_refused(answers):
    with pytest.raises(Invalid):
        form_content(FORM, answers)
