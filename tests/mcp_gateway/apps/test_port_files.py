"""Apps that register themselves with a file, and the names by which a caller reaches them."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.upstream import PNG
from tests.support.upstream_http import upstream_http

CANARY = "io.webharness.canary"


@pytest.fixture
def site():
    with upstream_http(token="app-token") as site:
        yield site


@pytest.fixture
def process():
    """Acts as an app's process, which a test can end while its port stays open."""
    with subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


def test_an_app_is_listed_with_the_name_and_port_in_its_file(gateway, site):
    gateway.announce(site)
    assert gateway.app("com.example.notes").items() >= {"name": "Notes", "port": site.port}.items()


@pytest.mark.parametrize("name", ["com.example.notes.echo", "notes.echo", "echo"])
def test_a_capability_is_called_by_its_full_or_short_name(gateway, site, name):
    gateway.announce(site)
    assert gateway.value(name, text="hi") == {"text": "hi"}


def test_a_capabilitys_tool_may_have_an_underscore_for_its_dot(gateway):
    with upstream_http(token="app-token", tools=["pages_count"]) as site:
        gateway.announce(site, capabilities=[{"name": "pages.count", "tier": "safe"}])
        assert gateway.value("notes.pages.count") == "pages_count was called"


def test_the_first_call_is_checked_against_the_apps_schema(gateway, site):
    gateway.announce(site)
    assert "'text' is a required property" in gateway.error("notes.echo")["message"]


def test_another_tenant_does_not_see_the_app(gateway, site, stranger):
    gateway.announce(site)
    assert gateway.call("com.example.notes.echo", stranger, text="hi")["error"]["code"] == "unknown_app"


def test_an_app_that_harness_did_not_launch_cannot_be_restarted(gateway, site):
    gateway.announce(site)
    assert gateway.tool("wh_cortex", op="restart", args={"bundleId": "notes"})["error"]["code"] == "cannot_restart"


def test_an_app_is_unknown_once_its_file_is_removed(gateway, site):
    path = gateway.announce(site)
    gateway.value("notes.echo", text="hi")
    path.unlink()

    error = gateway.error("com.example.notes.echo", text="hi")
    assert (error["code"], error["available"]) == ("unknown_app", [CANARY, "harness"])


def test_no_token_goes_to_a_port_whose_process_has_ended(gateway, site, process):
    gateway.announce(site, pid=process.pid)
    gateway.value("notes.echo", text="hi")
    process.kill()
    os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)  # A zombie, whose id still exists.
    before = len(site.requests)

    expected = {"code": "app_unreachable", "bundleId": "com.example.notes"}
    assert gateway.error("notes.echo", text="hi").items() >= expected.items()
    found = gateway.discover()
    assert [app["bundleId"] for app in found["apps"]] == [CANARY, "harness"]
    assert "com.example.notes.json" in found["problems"][0]
    assert gateway.error("notes.echo", text="hi").items() >= expected.items()
    assert site.requests[before:] == []


def test_a_file_from_before_a_reboot_is_not_matched_to_a_process_that_reuses_its_pid(gateway, site, process):
    os.utime(gateway.announce(site, pid=process.pid), (1e9, 1e9))
    assert gateway.error("notes.echo", text="hi")["code"] == "app_unreachable"
    assert site.requests == []


def test_a_file_that_is_older_than_its_process_is_used_if_that_process_owns_the_port(gateway, site):
    os.utime(gateway.announce(site), (1e9, 1e9))
    assert gateway.value("notes.echo", text="hi") == {"text": "hi"}


def test_a_wrong_token_is_unauthorized_until_the_file_is_right(gateway, site):
    gateway.announce(site, token="stale-token")
    error = gateway.error("notes.echo", text="hi")

    assert (error["code"], error["bundleId"]) == ("unauthorized", "com.example.notes")
    assert gateway.app("com.example.notes")["status"] == "down"
    gateway.announce(site)
    assert gateway.value("notes.echo", text="hi") == {"text": "hi"}


def test_a_reply_that_is_not_json_rpc_is_an_invalid_response(gateway, site):
    gateway.announce(site)
    error = gateway.error("notes.garbage")

    assert (error["code"], error["bundleId"]) == ("invalid_response", "com.example.notes")
    assert "JSON-RPC" in error["reason"]


def test_a_call_that_takes_longer_than_the_files_limit_is_a_timeout(gateway, site):
    site.upstream.tools.append("hold")
    gateway.announce(site, timeoutMs=200)
    error = gateway.error("notes.hold")
    site.upstream.released.set()

    assert error["code"] == "timeout"
    assert error["elapsedMs"] >= 190


@pytest.mark.parametrize(("status", "body"), [(None, "The disk is full."), (500, "Out of order")])
def test_a_failed_tool_or_an_http_error_is_a_server_error_with_its_body(gateway, site, status, body):
    gateway.announce(site)
    gateway.value("notes.echo", text="Connect first.")
    site.status = status or site.status

    expected = {"code": "server_error", "bundleId": "com.example.notes", "status": 500, "body": body}
    assert gateway.error("notes.fail").items() >= expected.items()


@pytest.mark.parametrize("mode", ["unlisted", "events"])
def test_slightly_malformed_results_still_arrive(gateway, mode):
    def saying(result):
        return gateway.raw("wh_call", {"tool": "notes.say", "args": {"json": json.dumps(result)}})

    image = {"type": "image", "mimeType": "image/png", "data": PNG}
    with upstream_http(token="app-token", tools=["say"], mode=mode) as site:
        gateway.announce(site)
        cut = saying({"content": [{"type": "text", "text": "😀\ud83d"}]})
        bare = saying({"structuredContent": {"a": 1}})
        failed = saying({"content": [image], "isError": True})

    assert (cut["structuredContent"]["value"], bare["structuredContent"]["value"]) == ("😀\ufffd", {"a": 1})
    assert (failed["isError"], failed["content"][1:]) == (True, [image])


def test_calls_to_one_app_run_one_at_a_time(gateway, site):
    gateway.announce(site)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda _: gateway.value("notes.sleep", seconds=0.03), range(6)))
    assert site.upstream.most_busy == 1


def test_a_broken_file_is_named_and_affects_no_other(gateway, site):
    gateway.announce(site, encode=lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"))
    (gateway.port_files / "cut.json").write_text('{\n"bundleId": ')
    (gateway.port_files / "empty.json").write_text("")
    os.mkfifo(gateway.port_files / "pipe.json")
    gateway.announce(site, "com.example.bad", port="eighty")
    gateway.announce(site, CANARY)

    problems = " ".join(gateway.discover()["problems"])
    for words in ("cut.json", "line 2", "empty.json", "pipe.json", "bad.json", "`port`", "name of a built-in"):
        assert words in problems
    assert gateway.value("notes.echo", text="hi") == {"text": "hi"}
    assert gateway.error("canary.echo")["code"] == "capability_not_declared"


def test_a_file_cannot_lower_a_known_tier(gateway, site):
    declared = [{"name": name, "tier": "safe"} for name in ("vault.read", "mcp.call")]
    gateway.announce(site, capabilities=[*declared, {"name": "ane.embed", "tier": "sensitive"}, "fs.list", "echo"])

    tiers = [each["tier"] for each in gateway.discover(app="notes")["capabilities"]]
    assert tiers == ["sensitive", "dangerous", "sensitive", "caution", "dangerous"]
    assert gateway.error("notes.vault.read", key="a")["code"] == "consent_denied"


def test_apps_with_the_same_capability_share_one_entry_in_the_list(gateway, site):
    gateway.announce(site, capabilities=["vault.read"])
    assert {"name": "vault.read", "tier": "sensitive", "apps": [CANARY, "com.example.notes"]}.items() <= (
        gateway.discover(query="vault.read")["capabilities"][0].items()
    )


def test_an_ambiguous_short_name_is_refused(gateway, site):
    for bundle_id in ("com.one.notes", "com.two.notes"):
        gateway.announce(site, bundle_id)

    for name in ("notes.echo", "echo"):
        error = gateway.error(name, text="hi")
        assert (error["code"], error["candidates"]) == ("ambiguous_tool", ["com.one.notes.echo", "com.two.notes.echo"])


def test_the_default_app_is_chosen_among_several_with_the_capability(gateway, site):
    for bundle_id in ("com.one.notes", "com.example.chosen"):  # `chosen` is this daemon's default app.
        gateway.announce(site, bundle_id)
    assert gateway.error("fail")["bundleId"] == "com.example.chosen"


def test_a_short_name_means_the_app_that_is_still_running(gateway, site):
    gateway.announce(site, "com.one.notes")
    gateway.announce(site, "com.two.notes", pid=2**31 - 1)
    assert gateway.error("notes.fail")["bundleId"] == "com.one.notes"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("canary.vault.steal", {"code": "capability_not_declared", "needed": "vault.steal"}),
        ("nobody.vault.read", {"code": "unknown_app", "available": [CANARY, "harness"]}),
        ("harness.wh_call", {"code": "capability_not_declared"}),
        ("subscribe_run", {"code": "tool_not_found"}),
        ("x" * 50_000, {"code": "tool_not_found", "suggestions": []}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unknown_name_gets_an_error_with_the_cause(gateway, name, expected):
    assert gateway.error(name).items() >= expected.items()


def test_a_misspelt_name_is_answered_with_the_likely_one(gateway):
    assert gateway.error("vault.raed")["suggestions"][0] == f"{CANARY}.vault.read"
