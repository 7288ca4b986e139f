import asyncio
import secrets

import pytest

from tests.support.daemon import SECONDS, Daemon
from tests.support.hosts import ENDPOINTS, connect_to
from tests.support.mcp_schemas import ERAS, STATELESS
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
def test_a_request_without_a_key_is_told_where_the_token_is(daemon, path):
    keyless = daemon.client()
    for response in (keyless.post(path, json=PING), keyless.get(path)):
        assert response.status_code == 401
        assert str(daemon.home / "token") in response.json()["error"]["message"]


@pytest.mark.parametrize("path", ENDPOINTS)
def test_a_request_from_another_origin_or_for_another_host_is_refused(daemon, path):
    for headers in ({"origin": "https://example.com"}, {"origin": "null"}, {"host": "example.com"}):
        assert daemon.http.post(path, json=PING, headers=headers).status_code == 403


def test_http_statuses_follow_the_specification(daemon):
    def status(message, **headers):
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        return daemon.http.post("/mcp", json=message, headers=named).status_code

    assert daemon.http.put("/mcp", json=PING).status_code == 405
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
        await asyncio.wait_for(stream, SECONDS)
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


@pytest.fixture(scope="module")
def pinging(model, tmp_path_factory):
    """A daemon that pings often, and allows one stream."""
    variables = {"HARNESS_SSE_KEEPALIVE_SECONDS": 0.05, "HARNESS_MAX_OPEN_STREAMS": 1}
    with Daemon(tmp_path_factory.mktemp("pinging"), model, **variables).serving() as daemon:
        yield daemon


async def listen_once_allowed(host):
    """The daemon notices a moment later that an earlier stream was closed."""
    async with asyncio.timeout(SECONDS):
        while not (stream := await host.listen(refusable=True)):
            await asyncio.sleep(0.02)
    return stream


def test_a_slow_call_becomes_a_stream_with_pings(pinging, model):
    run_id = pinging.start_run(model.script(say("Slow.", hold=(hold := Hold()))))
    message, accept = call_message("wait_for_run", run_id=run_id), {"accept": "application/json, text/event-stream"}
    with pinging.http.stream("POST", "/mcp/all", json=message, headers=accept) as response:
        lines = filter(None, response.iter_lines())
        assert [next(lines), next(lines)] == [": ping", ": ping"]
        hold.release()
        assert '"output":"Slow."' in "".join(lines)


async def test_a_stream_over_the_limit_is_refused_until_another_is_closed(pinging):
    async with connect_to(pinging, "/mcp") as host:
        first = await listen_once_allowed(host)
        assert (await host.http.get(host.url)).status_code == 429
        first.cancel()
        await listen_once_allowed(host)


@pytest.mark.parametrize("era", ERAS)
async def test_revoking_a_key_ends_its_stream(connect, daemon, era):
    key = daemon.harness("key", "create", name := secrets.token_hex(6)).stdout.strip()
    async with connect("/mcp", era=era, key=key) as host:
        if era == STATELESS:
            stream = host.exchanges[await host.begin("subscriptions/listen", {"notifications": {}})]
            await host.next("notifications/subscriptions/acknowledged")
        else:
            stream = await host.listen()
        await asyncio.to_thread(daemon.harness, "key", "revoke", name)
        await asyncio.wait_for(stream, SECONDS)
