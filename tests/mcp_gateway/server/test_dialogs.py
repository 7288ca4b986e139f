"""Questions and consent by elicitation."""

import json
import re
import secrets

import pytest
from mcp.types import ElicitResult

from tests.support.hosts import value
from tests.support.mcp_schemas import ERAS, STATELESS
from tests.support.model_server import call, say

pytestmark = pytest.mark.anyio

FORMS = {"elicitation": {}}
COLOURS = [{"label": "Red", "description": "Warm"}, {"label": "Blue"}]
ASK = call("AskUserQuestion", questions=[{"question": "Which colour?", "options": COLOURS}, {"question": "Why?"}])


@pytest.fixture
def asking_to_write(daemon, model):
    """The id of a run that waits for approval, and the file that it would write."""
    folder = daemon.folder()
    script = model.script(call("write", path="made.txt", content="yes"), say("Done."))
    return daemon.start_run(script, workspace=folder, permissions={"approval": "all"}), folder / "made.txt"


def waiting_for(run_id):
    return "tools/call", {"name": "wait_for_run", "arguments": {"run_id": run_id}}


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("way", ["/mcp/all", "proxy", "all bridge"])
async def test_a_question_is_answered_within_the_wait(connect, daemon, model, way, era):
    async def answer(context, params):
        assert params.requested_schema["properties"]["answer_1"]["enum"] == ["Red", "Blue"]
        return ElicitResult(action="accept", content={"answer_1": "Blue", "answer_2": "The sea."})

    script = model.script(ASK, say("Painted."))
    async with connect(way, official=True, era=era, elicitation_callback=answer) as client:
        result = await client.call_tool("wait_for_run", {"run_id": daemon.start_run(script)})
    assert result.structured_content["output"] == "Painted."
    assert "The sea." in json.dumps(script.requests[-1].messages)


@pytest.mark.parametrize("reply", [{"result": {"action": "decline"}}, {"error": {"code": -32601, "message": "No."}}])
async def test_a_declined_dialog_decides_nothing_and_is_not_repeated(connect, approver, asking_to_write, reply):
    run_id, made = asking_to_write
    async with connect("/mcp/all", key=approver, capabilities=FORMS) as host:
        waiting = await host.begin(*waiting_for(run_id))
        await host.send({"jsonrpc": "2.0", "id": (await host.next("elicitation/create"))["id"], **reply})
        approval = value((await host.response(waiting))["result"])["approval"]
        assert (approval["status"], made.exists()) == ("pending", False)
        assert (await host.call("wait_for_run", run_id=run_id))["approval"]["admin_url"] == approval["admin_url"]
        assert approver.post(f"/v1/approvals/{approval['id']}/approve").is_success
        assert (await host.call("wait_for_run", run_id=run_id))["status"] == "completed"
    assert made.exists()


@pytest.mark.parametrize(("way", "allow"), [("/mcp/all", True), ("/mcp/all", False), ("proxy", True)])
async def test_a_dialog_decides_for_a_key_that_may_approve(connect, approver, asking_to_write, way, allow):
    run_id, made = asking_to_write
    async with connect(way, key=approver, capabilities=FORMS) as host:
        waiting = await host.begin(*waiting_for(run_id))
        dialog = await host.next("elicitation/create")
        assert '"path":"made.txt"' in dialog["params"]["message"]
        await host.reply(dialog, action="accept", content={"allow": allow})
        assert value((await host.response(waiting))["result"])["status"] == "completed"
    assert made.exists() == allow


@pytest.mark.parametrize("capabilities", [FORMS, {"elicitation": {"url": {}}}])
async def test_for_any_other_key_a_dialog_only_links_to_the_admin(
    connect, daemon, approver, asking_to_write, capabilities
):
    run_id, made = asking_to_write
    async with connect("/mcp/all", capabilities=capabilities) as host:
        waiting = await host.begin(*waiting_for(run_id))
        dialog = await host.next("elicitation/create")
        await host.reply(dialog, action="accept", content={"allow": True})
        approval = daemon.wait(run_id)["approval"]
        assert approval["admin_url"] in json.dumps(dialog)
        assert approver.post(f"/v1/approvals/{approval['id']}/deny").is_success
        assert value((await host.response(waiting))["result"])["status"] == "completed"
    assert not made.exists()


async def test_a_stateless_client_cannot_approve_by_sending_a_reply(connect, daemon, asking_to_write):
    run_id, made = asking_to_write
    replies = {daemon.wait(run_id)["approval"]["id"]: {"action": "accept", "content": {"allow": True}}}
    params = {
        "name": "wait_for_run",
        "arguments": {"run_id": run_id, "timeout_seconds": 0.1},
        "inputResponses": replies,
    }
    async with connect("/mcp/all", era=STATELESS, capabilities=FORMS) as host:
        assert value(await host.result("tools/call", params))["status"] == "waiting_for_approval"
    assert not made.exists()
    daemon.post(f"/v1/runs/{run_id}/cancel")


async def test_a_dialog_closes_when_its_question_is_answered_elsewhere(connect, daemon, model):
    run_id = daemon.start_run(model.script(ASK, say("Painted.")))
    async with connect("/mcp/all", capabilities=FORMS) as host:
        await host.listen()
        waiting = await host.begin(*waiting_for(run_id))
        dialog = await host.next("elicitation/create")
        daemon.post(f"/v1/runs/{run_id}/input", answers="Green.")
        assert value((await host.response(waiting))["result"])["output"] == "Painted."
        assert (await host.next("notifications/cancelled"))["params"]["requestId"] == dialog["id"]


async def test_an_answer_counts_after_the_wait_has_returned(connect, daemon, model):
    run_id = daemon.start_run(model.script(ASK, say("Painted.")))
    daemon.wait(run_id)
    async with connect("/mcp/all", capabilities=FORMS) as host:
        assert (await host.call("wait_for_run", run_id=run_id, timeout_seconds=0.1))["question"]
        await host.reply(await host.next("elicitation/create"), action="accept", content={"answer_1": "Red"})
        assert (await host.call("wait_for_run", run_id=run_id))["output"] == "Painted."


def plan_that_asks(note):
    """A plan whose first step needs no consent and may not be repeated, and whose second needs it each time."""
    steps = [
        {"tool": "harness.start_run", "args": {"prompt": note, "conversation_id": note}},
        {"tool": "canary.vault.delete", "args": {"key": note}},
    ]
    return {"steps": steps}


@pytest.mark.parametrize("era", ERAS)
async def test_a_gateway_call_continues_from_the_step_that_asked(connect, daemon, admin, era):
    async def allow(context, params):
        assert note in params.message
        return ElicitResult(action="accept", content={"allow": True})

    note = secrets.token_hex(6)
    async with connect("gateway bridge", official=True, era=era, key=admin, elicitation_callback=allow) as client:
        result = await client.call_tool("wh_call", plan_that_asks(note))
    assert result.structured_content["ok"], result
    assert len(daemon.get("/v1/runs", conversation_id=note)["runs"]) == 1


@pytest.mark.parametrize("era", ERAS)
async def test_a_declined_gateway_call_returns_its_job_for_a_person_to_approve(connect, approver, admin, era):
    async def decline(context, params):
        return ElicitResult(action="decline")

    async with connect("/mcp/gateway", official=True, era=era, key=admin, elicitation_callback=decline) as client:
        pending = (await client.call_tool("wh_call", plan_that_asks(secrets.token_hex(6)))).structured_content
        assert pending["status"] == "requires_consent"
        assert approver.post(f"/v1/approvals/{pending['requires']['approvalId']}/approve").is_success
        job = await client.call_tool("wh_cortex", {"op": "job.wait", "args": {"id": pending["jobId"]}})
    assert job.structured_content["data"]["status"] == "completed"


@pytest.mark.parametrize("way", ["/mcp/gateway", "gateway bridge"])
@pytest.mark.parametrize("era", ERAS)
async def test_cancelling_a_gateway_call_cancels_its_job(connect, daemon, way, era):
    params = {"name": "wh_call", "arguments": plan_that_asks(secrets.token_hex(6)), "_meta": {"progressToken": 1}}
    async with connect(way, era=era) as host:
        calling = await host.begin("tools/call", params)
        link = (await host.next("notifications/progress"))["params"]["message"]
        job_id = daemon.get("/v1/approvals/" + re.search(r"appr_\w+", link)[0])["asked_by"]
        await host.cancel(calling)
        job = await host.call("wh_cortex", op="job.wait", args={"id": job_id, "timeoutMs": 25_000})
    assert job["data"]["error"]["code"] == "cancelled"
    assert calling not in [message.get("id") for message in host.received]
