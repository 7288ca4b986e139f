"""Configured MCP servers, working and faulty, through `wh_call` and REST."""

import json
import shlex
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.daemon import MODEL_KEY, eventually
from tests.support.model_server import call, say
from tests.support.upstream import stdio
from tests.support.upstream_http import upstream_http


def whoami(gateway, name):
    return json.loads(gateway.value(f"{name}.whoami"))


def test_a_tools_tier_follows_what_its_server_says_of_it(gateway):
    tiers = {tool["name"]: tool["tier"] for tool in gateway.add(stdio("up"), tier=None)["tools"]}

    assert (tiers["echo"], tiers["grow"], tiers["fail"]) == ("sensitive", "sensitive", "dangerous")
    assert gateway.error("up.echo", text="hi")["code"] == "consent_denied"


def test_a_changed_tier_applies_at_once(gateway):
    gateway.add(stdio("up"), tier=None)
    gateway.change("up", tier="safe")
    assert gateway.value("up.echo", text="hi") == {"text": "hi"}


def test_a_server_is_listed_from_storage_and_starts_on_first_use(gateway):
    gateway.add(stdio("up"))

    assert "echo" in gateway.app("up")["capabilities"]
    assert gateway.app("up")["status"] == "idle"
    assert gateway.value("echo", text="hi") == {"text": "hi"}
    assert gateway.app("up")["status"] == "running"


def test_one_tools_tier_overrides_its_servers(gateway):
    gateway.add(stdio("up"))
    gateway.admin.put("/v1/mcp/servers/up/tools/echo", json={"tier": "dangerous"}).raise_for_status()

    assert gateway.error("up.echo", text="hi")["code"] == "consent_denied"


def test_a_disabled_tool_is_neither_listed_nor_called(gateway):
    gateway.add(stdio("up"))
    gateway.admin.put("/v1/mcp/servers/up/tools/fail", json={"enabled": False}).raise_for_status()

    assert gateway.error("up.fail")["code"] == "tool_disabled"
    assert "fail" not in gateway.app("up")["capabilities"]


def test_a_disabled_server_is_stopped_and_refuses_calls(gateway):
    gateway.add(stdio("up"))
    pid = whoami(gateway, "up")["pid"]

    assert gateway.change("up", enabled=False)["status"] == "off"
    assert gateway.error("up.whoami")["code"] == gateway.error("up.other")["code"] == "tool_disabled"
    eventually(lambda: not psutil.pid_exists(pid))


def test_a_failed_tool_and_a_broken_reply_have_different_codes(gateway):
    gateway.add(stdio("up"))

    expected = {"code": "server_error", "bundleId": "up", "status": 500, "body": "The disk is full."}
    assert gateway.error("up.fail").items() >= expected.items()
    assert gateway.error("up.garbage").items() >= {"code": "invalid_response", "bundleId": "up"}.items()


def test_arguments_wrapped_in_strings_or_given_as_null_are_accepted(gateway):
    gateway.add(stdio("up"))

    sent = gateway.value("up.echo", text="5", times="5", extra='{"a": 1}')
    assert sent == {"text": "5", "times": 5, "extra": {"a": 1}}
    assert gateway.value("up.echo", text="a", times=None) == {"text": "a"}


def test_invalid_arguments_are_answered_with_the_schema(gateway):
    gateway.add(stdio("up"))

    error = gateway.error("up.echo")
    assert error["code"] == "invalid_arguments"
    assert "'text' is a required property" in error["message"]
    assert error["schema"]["properties"]["extra"] == {"type": "object", "additionalProperties": True}


def test_a_silent_server_affects_no_other(gateway):
    gateway.add(stdio("up"))
    assert gateway.add(stdio("mute", mode="silent"), timeout_seconds=0.3)["status"] == "down"

    assert gateway.value("up.echo", text="hi") == {"text": "hi"}
    assert "did not answer" in gateway.app("mute")["error"]
    error = gateway.error("mute.echo")
    assert error["code"] == "timeout"
    assert error["elapsedMs"] >= 300


def test_a_server_that_keeps_crashing_is_restarted_with_backoff(gateway, tmp_path):
    starts = tmp_path / "starts"
    gateway.add(stdio("up", mode="crash", counter=starts))
    errors = [gateway.error("up.echo") for _ in range(12)]

    assert {error["code"] for error in errors} == {"app_unreachable"}
    assert all("No licence was found." in error["message"] for error in errors)
    assert any("retryAfterMs" in error for error in errors)
    assert len(starts.read_text()) <= 7


def test_a_shared_servers_log_is_not_quoted_in_errors(gateway, stranger, tmp_path):
    gateway.add(stdio("up", counter=tmp_path / "calls"), shared=True)

    assert "Dying" not in json.dumps([gateway.call("up.count_and_die", stranger), gateway.discover(stranger)])
    assert "Dying" in gateway.server("up")["stderr_tail"]


def test_noise_on_stderr_and_stdout_is_read_and_only_its_end_is_kept(gateway):
    gateway.add(stdio("up", mode="noisy"))

    assert gateway.value("up.echo", text="hi") == {"text": "hi"}
    assert 1000 < len(gateway.server("up")["stderr_tail"]) <= 4000


@pytest.mark.parametrize(("mode", "expected"), [("paged", "abcde"), ("same_cursor", "ab")])
def test_every_page_of_tools_is_read_once(gateway, mode, expected):
    added = gateway.add(stdio("up", mode=mode, tools=list("abcde")))
    assert [tool["name"] for tool in added["tools"]] == list(expected)


def test_a_malformed_tool_affects_no_other_and_works_if_it_has_a_name(gateway):
    added = gateway.add(stdio("up", mode="malformed", tools=["echo"]))

    assert [tool["name"] for tool in added["tools"]] == ["echo", "bare", "untyped"]
    assert gateway.value("up.bare", any="thing") == "bare was called"
    assert gateway.error("up.untyped", a="word")["code"] == "invalid_arguments"


def test_a_server_that_has_no_handshake_is_called_without_one(gateway):
    gateway.add(stdio("up", mode="stateless"))
    assert gateway.value("up.echo", text="hi") == {"text": "hi"}


def test_a_call_that_may_have_acted_is_not_sent_again(gateway, tmp_path):
    gateway.add(stdio("up", counter=tmp_path / "stdio"), env={"UPSTREAM_KEY": "sk-upstream-secret"})
    with upstream_http(counter=tmp_path / "http") as site:
        gateway.add({"name": "web", "url": site.url})
        errors = {name: gateway.error(f"{name}.count_and_die") for name in ("up", "web")}

        for name, error in errors.items():
            assert (error["code"], error["outcomeUnknown"]) == ("app_unreachable", True)
            assert gateway.value(f"{name}.echo", text="back") == {"text": "back"}
    assert (tmp_path / "stdio").read_text() == (tmp_path / "http").read_text() == "x"
    assert "exited with code 3" in errors["up"]["message"]
    assert "Dying, with the key [hidden]" in errors["up"]["message"]


def test_a_call_that_times_out_is_cancelled_at_the_server(gateway):
    gateway.add(stdio("up", tools=["echo", "hold"]))
    gateway.value("up.echo", text="Start it under the long timeout.")
    gateway.change("up", timeout_seconds=1)

    assert gateway.error("up.hold")["code"] == "timeout"
    eventually(lambda: "A call was cancelled." in gateway.server("up")["stderr_tail"])


def test_a_slow_call_delays_no_other(gateway):
    gateway.add(stdio("up", tools=["echo", "hold", "await_held", "release"]))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(gateway.value, "up.hold")
        gateway.value("up.await_held")
        assert gateway.value("up.echo", text="hi") == {"text": "hi"}
        gateway.value("up.release", once_held=1)
        assert slow.result() == "hold was called"


def test_a_remote_server_is_usable_again_as_soon_as_it_is_back(gateway):
    with upstream_http() as site:
        pass
    assert gateway.add({"name": "web", "url": site.url})["status"] == "down"
    with upstream_http(site.port, tools=["echo"]):
        assert gateway.value("web.echo", text="1") == {"text": "1"}
    with upstream_http(site.port, tools=["echo", "newer"]) as site:
        assert gateway.value("web.echo", text="2") == {"text": "2"}
        assert gateway.app("web")["capabilities"] == ["echo", "newer"]


def test_a_remote_servers_http_error_is_reported_with_its_status(gateway):
    with upstream_http() as site:
        gateway.add({"name": "web", "url": site.url})
        gateway.value("web.echo", text="Connect first.")
        site.status = 503
        assert gateway.error("web.echo", text="hi").items() >= {"status": 503, "body": "Out of order"}.items()


def test_a_call_to_a_remote_server_that_has_stopped_is_known_not_to_have_acted(gateway):
    with upstream_http() as site:
        gateway.add({"name": "web", "url": site.url})
        gateway.value("web.echo", text="Connect first.")
    error = gateway.error("web.echo", text="hi")

    assert error["code"] == "app_unreachable"
    assert "outcomeUnknown" not in error


def test_a_remote_server_gets_its_own_headers_and_not_the_daemons_token(gateway):
    with upstream_http(token="web-secret-1") as site:
        headers = {"Authorization": "Bearer web-secret-1"}
        gateway.add({"name": "web", "url": f"{site.url}?key=web-secret-2", "headers": headers})
        gateway.value("web.echo", text="hi")

        assert {seen["Authorization"] for _, _, seen in site.requests} == {"Bearer web-secret-1"}
        assert gateway.daemon.token not in str(site.requests)
        gateway.change("web", headers={"Authorization": "Bearer wrong"})
        assert gateway.error("web.echo", text="hi").items() >= {"code": "unauthorized", "bundleId": "web"}.items()


def test_a_local_server_gets_its_own_variables_and_none_of_the_daemons(gateway):
    gateway.add(stdio("up"), env={"UPSTREAM_KEY": "stdio-secret"})
    child = whoami(gateway, "up")

    assert child["env"]["UPSTREAM_KEY"] == "stdio-secret"
    assert child["cwd"] == str(gateway.daemon.user_home)
    assert MODEL_KEY not in str(child)
    assert not [name for name in child["env"] if name.startswith("HARNESS")]
    assert gateway.server("up")["env_names"] == ["UPSTREAM_KEY"]


def test_a_servers_secrets_are_not_stored_shown_or_logged(gateway):
    with upstream_http(token="web-secret-1") as site:
        headers = {"Authorization": "Bearer web-secret-1"}
        gateway.add({"name": "web", "url": f"{site.url}?key=web-secret-2", "headers": headers})
        gateway.add(stdio("up"), env={"UPSTREAM_KEY": "stdio-secret"})
        gateway.value("web.echo", text="hi")
        whoami(gateway, "up")
        gateway.change("web", headers={"Authorization": "Bearer wrong"})
        gateway.error("web.echo", text="hi")
    stored = gateway.daemon.stored().decode("latin-1")
    shown = gateway.admin.get("/v1/mcp/servers").text + json.dumps(gateway.discover(mode="full"))
    for secret in ("web-secret-1", "web-secret-2", "stdio-secret"):
        assert secret not in stored + shown + gateway.daemon.log


def test_restarts_and_removal_leave_no_process_behind(gateway, tmp_path):
    inner, pids = stdio("up"), tmp_path / "pids"
    wrapper = f"sleep 600 & echo $! $$ >> {pids}; {shlex.join([inner['command'], *inner['args']])}"
    for name in ("first", "second"):
        gateway.add({"name": name, "command": "sh", "args": ["-c", wrapper]})
    servers = [whoami(gateway, "first")["pid"], whoami(gateway, "second")["pid"]]
    for _ in range(3):
        assert gateway.tool("wh_cortex", op="restart", args={"bundleId": "first"})["data"]["restarted"]
        servers.append(whoami(gateway, "first")["pid"])
    gateway.admin.delete("/v1/mcp/servers/first").raise_for_status()

    assert len(set(servers)) == 5
    assert whoami(gateway, "second")["pid"] == servers[1]
    gateway.clear()
    eventually(lambda: not any(map(psutil.pid_exists, [*servers, *map(int, pids.read_text().split())])))


def test_a_grant_ends_with_the_command_but_not_with_a_new_key(gateway):
    gateway.add(stdio("up"), tier=None)
    asked = gateway.tool("wh_call", tool="up.echo", args={"text": "hi"}, consent="prompt")
    gateway.admin.post(f"/v1/approvals/{asked['jobId']}/approve").raise_for_status()

    gateway.change("up", env={"KEY": "another"})
    assert gateway.value("up.echo", text="hi") == {"text": "hi"}
    assert gateway.change("up", args=stdio("up", tools=["echo"])["args"])["tools"][0]["name"] == "echo"
    assert gateway.error("up.echo", text="hi")["code"] == "consent_denied"


def test_a_call_that_waited_for_consent_is_not_sent_to_a_changed_server(gateway):
    gateway.add(stdio("up"), tier=None)
    waiting = gateway.tool("wh_call", tool="up.whoami", consent="prompt")
    gateway.change("up", args=stdio("up", tools=["whoami"])["args"])

    gateway.admin.post(f"/v1/approvals/{waiting['jobId']}/approve").raise_for_status()
    job = gateway.tool("wh_cortex", op="job.wait", args={"id": waiting["jobId"]})["data"]
    assert "changed while this call waited" in job["error"]["message"]


def test_tools_whose_names_would_clash_get_different_names(gateway, model):
    gateway.add(stdio("a_", tools=["b"]))
    second = gateway.add(stdio("a", tools=["_b", "notes.read", "x" * 80]))
    names = [tool["catalog_name"] for server in (gateway.server("a_"), second) for tool in server["tools"]]

    assert "mcp_a__b" in second["warnings"][0]
    assert names[2] == "mcp_a_notes_read"
    assert len({*names, "mcp_a__b"}) == 5
    assert max(map(len, names)) <= 46
    run = gateway.daemon.run(model.script(call(names[0]), call(names[1]), say("Done.")))
    assert gateway.daemon.outputs(run["run_id"]) == ["b was called", "_b was called"]
    assert gateway.value("a.notes.read") == "notes.read was called"


def test_a_run_needs_the_same_consent_as_a_host(gateway, model):
    gateway.add(stdio("up"), tier="dangerous")
    run = gateway.daemon.run(model.script(call("mcp_up_fail"), say("Done.")), unattended=True)
    assert "grant up.fail" in gateway.daemon.outputs(run["run_id"])[0]


def test_a_run_is_not_sent_a_damaged_image(gateway, model):
    gateway.add(stdio("up"))
    run = gateway.daemon.run(model.script(call("mcp_up_picture", data="bm90IGEgcG5n"), say("Done.")))
    assert gateway.daemon.outputs(run["run_id"]) == ["A dot.\n[An image that is damaged or too large was left out.]"]


def test_only_an_admin_changes_servers_or_sees_their_arguments(gateway):
    gateway.add(stdio("up"))
    http = gateway.daemon.http

    assert http.post("/v1/mcp/servers", json=stdio("mine")).status_code == 403
    assert http.patch("/v1/mcp/servers/up", json={"tier": "safe"}).status_code == 403
    assert http.put("/v1/mcp/servers/up/tools/echo", json={"tier": "safe"}).status_code == 403
    assert http.delete("/v1/mcp/servers/up").status_code == 403
    assert "args" not in http.get("/v1/mcp/servers/up").json()


def test_another_tenant_can_call_a_server_only_once_it_is_shared(gateway, stranger):
    gateway.add(stdio("up"))

    assert stranger.get("/v1/mcp/servers/up").status_code == 404
    assert gateway.call("up.echo", stranger, text="hi")["error"]["code"] == "tool_not_found"
    gateway.change("up", shared=True)
    assert gateway.call("up.echo", stranger, text="hi")["ok"]


def test_another_tenant_cannot_restart_a_shared_server(gateway, stranger):
    gateway.add(stdio("up"), shared=True)
    assert gateway.tool("wh_cortex", stranger, op="restart", args={"bundleId": "up"})["error"]["code"] == (
        "insufficient_scope"
    )


@pytest.mark.parametrize(
    ("spec", "problem"),
    [
        ({"name": "canary", "command": "sh"}, "built-in"),
        ({"name": "a b", "command": "sh"}, "cannot be a server's name"),
        ({"name": "x"}, "either a command or a url"),
        ({"name": "x", "command": "no-such-program"}, "There is no program"),
        ({"name": "x", "url": "file:///etc/passwd"}, "must be like https"),
        ({"name": "x", "url": "http://127.0.0.1:99999/"}, "must be like https"),
        ({"name": "x", "command": "sh", "env": {"A=B": "c"}}, "variable"),
        ({"name": "x", "command": "/opt/bin/harness-mcp"}, "is Harness"),
    ],
)
def test_a_server_that_could_never_work_is_refused(gateway, spec, problem):
    response = gateway.admin.post("/v1/mcp/servers", json=spec)

    assert response.status_code == 400
    assert problem in response.json()["error"]["message"]
    assert gateway.admin.get("/v1/mcp/servers").json() == {"servers": []}


def test_harness_is_refused_as_its_own_upstream(gateway):
    daemon = gateway.daemon
    env = {name: daemon.env[name] for name in ("HARNESS_HOME", "HARNESS_ADDR")}
    for way in (
        {"url": f"{daemon.url.replace('127.0.0.1', 'localhost')}/mcp/all"},
        {"command": stdio("")["command"], "args": ["-m", "harness_site", "mcp_stdio", "--all"], "env": env},
    ):
        assert gateway.admin.post("/v1/mcp/servers", json={"name": "me", **way}).json()["error"]["code"] == "is_harness"
    assert gateway.admin.get("/v1/mcp/servers").json() == {"servers": []}


def test_another_harness_is_an_upstream_and_is_told_how_deep_a_call_is(gateway, daemon):
    def list_runs(depth):
        params = {"name": "wh_call", "arguments": {"tool": "far.list_runs"}, "_meta": {"io.webharness/depth": depth}}
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        return gateway.daemon.http.post("/mcp/gateway", json=message).json()["result"]["structuredContent"]

    gateway.add({"name": "far", "url": f"{daemon.url}/mcp", "headers": {"Authorization": f"Bearer {daemon.token}"}})

    assert "runs" in list_runs(2)["value"]
    assert "too_deep" in list_runs(3)["error"]["body"]
