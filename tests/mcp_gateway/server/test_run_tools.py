"""The run tools, as a host calls them."""

import asyncio
import json

import pytest

from mcp_gateway.server.connection import Channel, Client, Request
from runs.shapes import WaitArgs
from tests.support.daemon import eventually
from tests.support.hosts import value
from tests.support.mcp_schemas import ERAS, STATELESS
from tests.support.model_server import TURN_COST, Hold, call, calls, say

pytestmark = pytest.mark.anyio

ASK = call("AskUserQuestion", questions=[{"question": "Which one?"}])
TASKS = {"extensions": {"io.modelcontextprotocol/tasks": {}}}


async def test_all_ten_tools_work_with_no_handshake(connect, daemon, model):
    script = model.script(ASK, say("The marmalade is done."))
    async with connect("/mcp", greet=False) as host:
        started = await host.call("start_run", prompt=script.prompt)
        run, conversation = {"run_id": started["run_id"]}, {"conversation_id": started["conversation_id"]}
        assert started["workspace"] == str(daemon.workspace)
        daemon.wait(run["run_id"])
        assert (await host.call("get_run_status", **run))["question"]["questions"][0]["question"] == "Which one?"
        await host.listen()
        assert (await host.call("subscribe_run", **run))["sse_endpoint"] == "/mcp"
        await host.call("steer_run", message="Be brief.", **run)
        await host.call("submit_user_input", input={"Which one?": "The second."}, **run)

        ended = (await host.next("run/completed"))["params"]
        assert (ended["status"], ended["cost_usd"], ended["error"]) == ("completed", pytest.approx(2 * TURN_COST), None)
        assert "The second." in json.dumps(script.requests[-1].messages)
        assert "Be brief." in json.dumps(script.requests[-1].messages)
        assert (await host.call("subscribe_run", **run))["already_completed"]
        assert [item["run_id"] for item in (await host.call("list_runs", **conversation))["runs"]] == [run["run_id"]]
        assert (await host.call("list_conversations"))["conversations"]
        assert (await host.call("get_conversation", **conversation))["messages"][0]["content"] == script.prompt
        found = (await host.call("search_conversations", query="marmalade"))["results"]
        assert found[0]["conversation_id"] == conversation["conversation_id"]
        assert "compacted" in await host.call("compact_conversation", **conversation)


async def test_a_slow_compaction_continues_when_the_host_cannot_wait_and_is_paid_for_once(connect, daemon, model):
    hold = Hold()
    script = model.script(call("ls"), call("todos"), say("Done."), summary=say("In short.", hold=hold))
    run = daemon.run(script)
    async with connect("/mcp") as host:
        host.http.headers["harness-max-wait-seconds"] = "0.05"
        for span in "12":  # A host that traces sends another span with each call.
            params = {"name": "compact_conversation", "arguments": {"conversation_id": run["conversation_id"]}}
            meta = {"traceparent": f"00-{'a' * 32}-{span * 16}-01"}
            assert (await host.result("tools/call", params | {"_meta": meta}))["structuredContent"]["timed_out"]
    hold.release()
    eventually(lambda: daemon.get(f"/v1/runs/{run['run_id']}/context")["is_compacted"])
    assert len(script.summary_requests) == 1


async def test_notifications_reach_only_the_session_that_subscribed_even_if_it_listens_late(connect, daemon, model):
    hold = Hold()
    run_id = daemon.start_run(model.script(calls(ASK, hold=hold), say("Done.")))
    async with connect("/mcp") as host, connect("/mcp") as other:
        await other.listen()
        await host.call("subscribe_run", run_id=run_id)
        hold.release()
        daemon.wait(run_id)
        await host.listen()
        change = await host.next(where=lambda message: message.get("params", {}).get("status") == "waiting_for_user")
        assert change["method"] == "run/event"
        assert change["params"] == {"run_id": run_id, "event_type": "status_changed", "status": "waiting_for_user"}
        daemon.post(f"/v1/runs/{run_id}/cancel")
        assert (await host.next("run/completed"))["params"]["status"] == "cancelled"
        await other.result("ping")
        assert not [message for message in other.received if message.get("method", "").startswith("run/")]


@pytest.mark.parametrize("way", ["/mcp/all", "proxy"])
async def test_a_run_is_started_answered_read_and_continued(connect, model, way):
    long_output = "line\u2028Đ " * 5_000
    script = model.script(ASK, say(long_output), say("Again."))
    async with connect(way) as host:
        # Hosts wrap objects and numbers in strings.
        run = await host.call("start_run", prompt=script.prompt, max_steps="5", permissions='{"network": "deny"}')
        run_id = run["run_id"]
        assert (await host.call("wait_for_run", run_id=run_id))["status"] == "waiting_for_user"
        assert (await host.call("continue_run", run_id=run_id, prompt="This one."))["run_id"] == run_id

        status = await host.call("wait_for_run", run_id=run_id)
        assert len(host.received[-1]["result"]["content"][0]["text"].encode()) < 8000
        assert f"output_offset {len(status['output'])}" in status["next"]
        rest = await host.call("get_run_status", run_id=run_id, output_offset=len(status["output"]))
        assert long_output.startswith(status["output"] + rest["output"])

        following = await host.call("continue_run", run_id=run_id, prompt="Once more.")
        assert (await host.call("wait_for_run", run_id=following["run_id"]))["output"] == "Again."
        page = await host.call("list_runs", conversation_id=run["conversation_id"], limit="1")
        assert [item["run_id"] for item in page["runs"]] == [following["run_id"]]


@pytest.mark.parametrize("way", ["/mcp/all", "proxy"])
async def test_a_run_tool_refuses_an_unknown_run_and_invalid_arguments(connect, way):
    async with connect(way) as host:
        for run_id in ("none", "../conversations", "..", "a?b#c"):
            assert (await host.failure("get_run_status", run_id=run_id))["code"] == "not_found"
        assert "prompt" in (await host.failure("start_run"))["message"]
        assert (await host.failure("list_runs", limit=0))["code"] == "invalid_request"


async def test_another_tenant_sees_neither_a_run_nor_its_resources(connect, daemon, outsider):
    run_id = daemon.run("Hello.")["run_id"]
    async with connect("/mcp/all", key=outsider) as host:
        for tool in ("get_run_status", "wait_for_run", "subscribe_run", "cancel_run"):
            assert (await host.failure(tool, run_id=run_id))["code"] == "not_found"
        for method in ("resources/read", "resources/subscribe"):
            assert "error" in await host.request(method, {"uri": f"harness://runs/{run_id}"})
        assert "error" in await host.request("tasks/get", {"taskId": run_id})
        assert run_id not in json.dumps(await host.result("resources/list"))


@pytest.mark.parametrize("way", ["proxy", "all bridge"])
async def test_a_wait_returns_in_time_for_the_host_and_the_run_continues(connect, daemon, model, way):
    hold = Hold()
    run_id = daemon.start_run(model.script(say("Late.", hold=hold)))
    async with connect(way, variables={"HARNESS_MAX_WAIT_SECONDS": "0.1"}) as host:
        assert (await host.call("wait_for_run", run_id=run_id))["timed_out"]
        hold.release()
        daemon.wait(run_id)
        assert (await host.call("wait_for_run", run_id=run_id))["output"] == "Late."


@pytest.mark.parametrize(
    ("names", "by_default", "when_asked"),
    [
        (["claude-ai", "cursor-vscode", "Zed", "codex-mcp-client"], 45, 45),
        (["Visual Studio Code", "optimized", ""], 45, 600),
        (["claude-code"], 300, 600),
    ],
)
def test_how_long_a_wait_blocks_depends_on_the_host_and_on_what_it_asks(names, by_default, when_asked):
    def seconds(name, **arguments):
        request = Request(1, "tools/call", {"arguments": arguments}, Client(name=name), Channel(None, None, None))
        return WaitArgs(run_id="run", **arguments).seconds(request.max_wait_seconds)

    assert {(seconds(name), seconds(name, timeout_seconds=600)) for name in names} == {(by_default, when_asked)}


def test_a_long_poll_reads_the_output_from_its_offset(daemon, model):
    run_id = daemon.start_run(model.script(say("First, then second.")))

    assert daemon.get(f"/v1/runs/{run_id}/status", wait_seconds=25, output_offset=7)["output"] == "then second."


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("way", ["/mcp/all", "proxy", "all bridge"])
async def test_a_wait_reports_progress_and_once_cancelled_is_never_answered(connect, daemon, model, way, era):
    hold = Hold()
    run_id = daemon.start_run(model.script(say("Done.", hold=hold)))
    params = {"name": "wait_for_run", "arguments": {"run_id": run_id}, "_meta": {"progressToken": "p"}}
    async with connect(way, era=era) as host:
        waiting = await host.begin("tools/call", params)
        assert (await host.next("notifications/progress"))["params"]["progressToken"] == "p"
        await host.cancel(waiting)
        await host.result("tools/list")
        hold.release()
        late = await host.begin("tools/call", params)
        assert value((await host.response(late))["result"])["status"] == "completed"
        await host.cancel(late)
        await host.result("tools/list")
        assert waiting not in [message.get("id") for message in host.received]


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("way", ["/mcp", "proxy"])
async def test_resources_are_listed_read_and_watched(connect, daemon, model, way, era):
    hold = Hold()
    run_id = daemon.start_run(model.script(say("Watched.", hold=hold)))
    await asyncio.to_thread(hold.reached.wait)
    uris = [f"harness://runs/{run_id}", f"harness://conversations/{run_id}"]
    async with connect(way, era=era) as host:
        assert uris[0] in [entry["uri"] for entry in (await host.result("resources/list"))["resources"]]
        asked = {
            "ref": {"type": "ref/resource", "uri": "harness://runs/{id}"},
            "argument": {"name": "id", "value": run_id},
        }
        assert (await host.result("completion/complete", asked))["completion"]["values"] == [run_id]
        if era == STATELESS:
            wanted = {"resourceSubscriptions": [*uris, "harness://runs/none"], "resourcesListChanged": True}
            await host.begin("subscriptions/listen", {"notifications": wanted})
            agreed = await host.next("notifications/subscriptions/acknowledged")
            assert agreed["params"]["notifications"] == {"resourceSubscriptions": uris}
        else:
            await host.listen()
            for uri in uris:
                await host.result("resources/subscribe", {"uri": uri})
        hold.release()
        for uri in uris:
            await host.next(where=lambda message, uri=uri: message.get("params", {}).get("uri") == uri)
        daemon.wait(run_id)
        status, conversation = [(await host.result("resources/read", {"uri": uri}))["contents"][0] for uri in uris]
        assert json.loads(status["text"])["output"] == "Watched."
        assert json.loads(conversation["text"])["messages"][-1]["content"] == "Watched."


async def task_start(host, script):
    params = {"name": "start_run", "arguments": {"prompt": script.prompt}, "task": {"ttl": 60_000}}
    return {"taskId": (await host.result("tools/call", params))["task"]["taskId"]}


@pytest.mark.parametrize("way", ["/mcp", "proxy"])
async def test_a_run_is_a_task_for_a_request_that_asks(connect, model, way):
    async with connect(way, capabilities={"elicitation": {}}) as host:
        task = await task_start(host, model.script(ASK, say("Tasked.")))
        waiting = await host.begin("tasks/result", task)
        dialog = await host.next("elicitation/create")
        assert dialog["params"]["_meta"]["io.modelcontextprotocol/related-task"] == task
        assert (await host.result("tasks/get", task))["status"] == "input_required"
        await host.reply(dialog, action="accept", content={"answer_1": "That."})
        assert value((await host.response(waiting))["result"])["output"] == "Tasked."
        assert (await host.result("tasks/get", task))["status"] == "completed"
        assert (await host.request("tasks/cancel", task))["error"]["code"] == -32602


@pytest.mark.parametrize("way", ["/mcp", "proxy"])
async def test_cancelling_a_task_cancels_its_run(connect, daemon, model, way):
    async with connect(way) as host:
        task = await task_start(host, model.script(say("Never.", hold=Hold())))
        assert (await host.result("tasks/cancel", task))["status"] == "cancelled"
    assert daemon.wait(task["taskId"])["status"] == "cancelled"


async def test_a_run_is_a_task_for_a_stateless_client_with_the_extension(connect, daemon, model):
    script = model.script(ASK, say("Tasked."))
    async with connect("/mcp", era=STATELESS, capabilities=TASKS | {"elicitation": {}}) as host:
        created = await host.result("tools/call", {"name": "start_run", "arguments": {"prompt": script.prompt}})
        assert (created["resultType"], created["status"], created["ttlMs"]) == ("task", "working", None)
        task = {"taskId": created["taskId"]}
        daemon.wait(created["taskId"])
        (key,) = (await host.result("tasks/get", task))["inputRequests"]
        reply = {"action": "accept", "content": {"answer_1": "That."}}
        await host.result("tasks/update", task | {"inputResponses": {key: reply}})
        daemon.wait(created["taskId"])
        ended = await host.result("tasks/get", task)
        assert (ended["status"], value(ended["result"])["output"]) == ("completed", "Tasked.")


async def test_a_stateless_client_without_the_extension_cannot_read_a_task(connect, daemon):
    task = {"taskId": daemon.run("Hello.")["run_id"]}
    async with connect("/mcp", era=STATELESS) as host:
        assert (await host.request("tasks/get", task))["error"]["code"] == -32021


@pytest.mark.parametrize("way", ["/mcp/all", "proxy"])
async def test_a_follow_up_to_a_working_run_is_queued(connect, model, way):
    hold = Hold()
    async with connect(way) as host:
        first = await host.call("start_run", prompt=model.script(say("One.", hold=hold), say("Two.")).prompt)
        second = await host.call("continue_run", run_id=first["run_id"], prompt="And then this.")
        assert (second["status"], second["conversation_id"]) == ("queued", first["conversation_id"])
        hold.release()
        assert (await host.call("wait_for_run", run_id=second["run_id"]))["output"] == "Two."
