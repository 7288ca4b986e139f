import asyncio

import pytest

from tests.support.hosts import ENDPOINTS, connect_to
from tests.support.mcp_schemas import STATELESS
from tests.support.model_server import Hold, say

pytestmark = pytest.mark.anyio

PING = {"jsonrpc": "2.0", "id": 1, "method": "ping"}


def call_message(tool, **arguments):
    return {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}


@pytest.mark.parametrize("path", [*ENDPOINTS, "/mcp/", "/mcp/all/"])
def test_each_path_answers_directly_in_a_type_that_the_client_accepts(daemon, path):
    for accept in (None, "*/*", "application/json", "application/json, text/event-stream", "text/event-stream"):
        request = daemon.http.build_request("POST", path, json=PING, headers={"accept": accept or ""})
        if not accept:
            del request.headers["accept"]
        response = daemon.http.send(request)
        assert response.status_code == 200
        assert response.headers["content-type"] == (accept if accept == "text/event-stream" else "application/json")
        assert '{"jsonrpc":"2.0","id":1,"result":{}}' in response.text


@pytest.mark.parametrize("path", ENDPOINTS)
def test_a_request_needs_a_key_and_no_foreign_origin(daemon, path):
    keyless = daemon.client()
    for response in (keyless.post(path, json=PING), keyless.get(path)):
        assert response.status_code == 401
        assert str(daemon.home / "token") in response.json()["error"]["message"]
    for headers in ({"origin": "https://example.com"}, {"origin": "null"}, {"host": "example.com"}):
        assert daemon.http.post(path, json=PING, headers=headers).status_code == 403
    assert daemon.http.put(path, json=PING).status_code == 405


def test_http_statuses_follow_the_specification(daemon):
    def status(message, **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return daemon.http.post("/mcp", json=message, headers=named).status_code

    assert daemon.http.post("/mcp", content=b"{").status_code == 400
    assert status({"jsonrpc": "2.0", "method": "notifications/initialized"}) == 202
    assert status(PING, mcp_protocol_version="2099-01-01") == 400
    hello = PING | {"method": "initialize", "params": {"protocolVersion": "2099-01-01"}}
    assert status(hello, mcp_protocol_version="2099-01-01", mcp_session_id="stale") == 200
    assert status(PING, mcp_session_id="from.elsewhere") == 200
    assert status(PING, harness_max_wait_seconds="soon") == 400


async def test_a_sessions_id_is_refused_once_it_is_deleted_and_its_stream_ends(connect):
    async with connect("/mcp") as host:
        stream = await host.listen()
        assert (await host.http.delete(host.url)).status_code == 200
        await asyncio.wait_for(stream, 10)
        assert (await host.http.post(host.url, json=PING)).status_code == 404


async def test_overlapping_requests_with_one_id_get_their_own_answers(connect, daemon, model):
    hold = Hold()
    run_id = daemon.start_run(model.script(say("Slow.", hold=hold)))
    async with connect("/mcp/all") as host:
        message = call_message("wait_for_run", run_id=run_id)
        message["params"]["_meta"] = {"progressToken": 0}
        async with host.http.stream("POST", host.url, json=message) as slow:
            assert (await host.http.post(host.url, json=PING)).json()["result"] == {}
            hold.release()
            assert b'"output":"Slow."' in await slow.aread()


async def test_streams_ping_free_their_place_when_closed_and_end_with_their_key(new_daemon, model):
    daemon = new_daemon(HARNESS_SSE_KEEPALIVE_SECONDS=0.05, HARNESS_MAX_OPEN_STREAMS=2).start()
    run_id = daemon.start_run(model.script(say("Never.", hold=Hold())))
    accept = {"accept": "application/json, text/event-stream"}
    slow = daemon.http.post(
        "/mcp/all", json=call_message("wait_for_run", run_id=run_id, timeout_seconds=0.3), headers=accept
    )
    assert slow.text.count(": ping") > 1
    assert '"timed_out":true' in slow.text

    async with connect_to(daemon, "/mcp") as old, connect_to(daemon, "/mcp", era=STATELESS) as new:
        first = await old.listen()
        listening = await new.begin("subscriptions/listen", {"notifications": {"toolsListChanged": True}})
        await new.next("notifications/subscriptions/acknowledged")
        assert (await old.http.get(old.url)).status_code == 429
        first.cancel()
        async with asyncio.timeout(10):
            while not (second := await old.listen(refusable=True)):
                await asyncio.sleep(0.02)
            await asyncio.to_thread(daemon.harness, "key", "revoke", "home")
            await asyncio.gather(second, new.exchanges[listening])
    assert "Traceback" not in daemon.log
