"""Slow requests, and many of them, do not hold up other requests or other callers."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from itertools import islice

import pytest

from tests.admin.conftest import Visitor
from tests.support.daemon import SECONDS, Daemon, eventually
from tests.support.model_server import Hold, call, say

WAITING, OPEN = 12, 16
"""One caller's shares of the limits below."""
BODY_BYTES = 2**20


@pytest.fixture(scope="module", params=["daphne", "uvicorn"])
def small(request, model, tmp_path_factory):
    limits = {"WAITING_REQUESTS": 15, "OPEN_REQUESTS": 20, "OPEN_STREAMS": 20, "BODY_BYTES": BODY_BYTES}
    variables = {f"HARNESS_MAX_{name}": value for name, value in limits.items()}
    with Daemon(tmp_path_factory.mktemp("floods"), model, **variables).serving(request.param) as daemon:
        daemon.other = daemon.client(daemon.key())
        yield daemon


@pytest.fixture
def held_run(small, model):
    hold = Hold()
    yield small.start_run(model.script(say("Done.", hold=hold)))
    hold.release()


def tool_call(client, name, **arguments):
    message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
    return client.post("/mcp/all", json=message, headers={"accept": "application/json"})


@contextmanager
def raw_request(daemon, line, *headers, body=b""):
    """A connection that has sent that much, and reads nothing by itself."""
    host, _, port = daemon.url.removeprefix("http://").partition(":")
    head = [f"{line} HTTP/1.1", f"Host: {host}", f"Authorization: Bearer {daemon.token}", *headers, "", ""]
    with socket.create_connection((host, port), timeout=SECONDS) as connection:
        connection.sendall("\r\n".join(head).encode() + body)
        yield connection


def test_compactions_that_wait_for_a_model_delay_no_other_request(small, model, held_run):
    folder, hold = small.folder(), Hold()
    (folder / "notes.txt").write_text("A line of notes.\n" * 200)
    reads = [call("read", path="notes.txt", offset=line) for line in range(1, 13)]
    script = model.script(*reads, say("Done."), summary=say("It read the notes.", hold=hold))
    run_id = small.run(script, workspace=folder)["run_id"]
    forks = [small.post(f"/v1/conversations/{run_id}/fork")["conversation_id"] for _ in range(WAITING + 2)]
    owner = Visitor(small)
    owner.http.get(small.harness("login").stdout.strip(), follow_redirects=True)

    with ThreadPoolExecutor(len(forks)) as pool, ExitStack() as stack:
        stack.callback(hold.release)
        waiting = [pool.submit(small.http.post, f"/v1/conversations/{fork}/compact") for fork in forks[:WAITING]]
        eventually(lambda: len(script.summary_requests) == WAITING)
        waiting.append(pool.submit(owner.post, f"conversations/conversation/{forks[-1]}/compact/"))
        eventually(lambda: len(script.summary_requests) == WAITING + 1)

        refused = small.http.post(f"/v1/conversations/{forks[-2]}/compact")
        assert (refused.status_code, "HARNESS_MAX_WAITING_REQUESTS" in refused.text) == (429, True)
        assert small.other.get(f"/v1/runs/{run_id}/context").status_code == 200
        assert run_id in owner.text("runs/run/")
        assert small.post(f"/v1/runs/{held_run}/cancel")["status"] == "cancelling"

    assert [each.result().json()["compacted"] for each in waiting[:WAITING]] == [True] * WAITING
    assert "It read the notes." in waiting[-1].result().text


def test_compactions_that_continue_after_their_calls_are_limited(small, model):
    def compact(conversation_id):
        return tool_call(hasty, "compact_conversation", conversation_id=conversation_id).text

    hold, hasty = Hold(), small.client(small.key())
    hasty.headers["harness-max-wait-seconds"] = "0.01"
    script = model.script(call("ls"), call("todos"), say("Done."), summary=say("Short.", hold=hold))
    run_id = small.run(script)["run_id"]
    forks = [small.post(f"/v1/conversations/{run_id}/fork")["conversation_id"] for _ in range(WAITING + 1)]
    try:
        assert all("timed_out" in compact(fork) for fork in forks[:WAITING])
        assert "Too many compactions" in compact(forks[-1])
    finally:
        hold.release()


def test_one_callers_mcp_waits_leave_room_for_another_caller_and_for_a_cancel(small, held_run):
    with ThreadPoolExecutor(OPEN + 2) as pool:
        waits = [pool.submit(tool_call, small.http, "wait_for_run", run_id=held_run) for _ in range(OPEN + 2)]
        assert [each.result().status_code for each in islice(as_completed(waits, SECONDS), 2)] == [429, 429]

        assert tool_call(small.other, "get_run_status", run_id=held_run).status_code == 200
        assert tool_call(small.http, "cancel_run", run_id=held_run).status_code == 200

    assert sum('"status":"cancelled"' in each.result().text for each in waits) == OPEN


def test_one_callers_streams_leave_room_for_another_caller(small, held_run):
    path = f"/v1/runs/{held_run}/events"
    with ExitStack() as streams:
        codes = [streams.enter_context(small.http.stream("GET", path)).status_code for _ in range(OPEN + 1)]

        assert codes == [200] * OPEN + [429]
        assert streams.enter_context(small.other.stream("GET", path)).status_code == 200


def test_one_callers_unfinished_uploads_leave_room_for_another_caller(small):
    large = json.dumps({"prompt": " " * (BODY_BYTES - 100)})
    with ExitStack() as uploads:
        for _ in range(32):
            uploads.enter_context(
                raw_request(small, "POST /v1/runs", f"Content-Length: {BODY_BYTES}", body=bytes(70_000))
            )
        eventually(lambda: small.http.post("/v1/runs", content=large).status_code == 429)

        assert "prompt is empty" in small.other.post("/v1/runs", content=large).text
    eventually(lambda: "prompt is empty" in small.http.post("/v1/runs", content=large).text)


def test_a_large_answer_arrives_whole_while_another_client_does_not_read_it(small):
    run_id = small.run("word " * 150_000, model="gpt-4.1")["run_id"]
    for _ in range(3):  # Together more than the kernel buffers for one connection.
        small.sql(
            "INSERT INTO conversations_message (conversation_id, run_id, role, content, details, created_at) "
            "SELECT conversation_id, run_id, role, content, details, created_at FROM conversations_message "
            "WHERE run_id = %s RETURNING 1",
            run_id,
        )
    path = f"/v1/conversations/{run_id}/export"
    with raw_request(small, f"GET {path}") as stalled:
        assert stalled.recv(12) == b"HTTP/1.1 200"

        assert small.http.get(path).text.count("word ") >= 8 * 149_999


def test_an_mcp_wait_is_refused_as_soon_as_its_key_is_revoked(small, held_run):
    client = small.client(small.harness("key", "create", "leaked").stdout.strip())
    with ThreadPoolExecutor(OPEN + 1) as pool:
        waits = [pool.submit(tool_call, client, "wait_for_run", run_id=held_run) for _ in range(OPEN + 1)]
        assert next(as_completed(waits, SECONDS)).result().status_code == 429  # So the others are all waiting.
        small.harness("key", "revoke", "leaked")

    assert sorted(each.result().status_code for each in waits) == [401] * OPEN + [429]
