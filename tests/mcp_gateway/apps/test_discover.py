import json

import pytest

from tests.support.upstream import stdio

CANARY = "io.webharness.canary"
RECIPE = {"name": "greet", "triggers": ["hello"], "steps": [{"tool": "canary.vault.read", "args": {"key": "$who"}}]}


@pytest.fixture
def recipe(gateway):
    gateway.tool("wh_cortex", op="recipe.add", args={"recipe": RECIPE})
    yield
    gateway.tool("wh_cortex", op="recipe.delete", args={"name": "greet"})


def test_the_default_result_is_small_and_names_everything(gateway, recipe):
    tools = [f"tool_number_{number}" for number in range(150)]
    gateway.add(stdio("big", tools=tools))
    text = gateway.raw("wh_discover", {})["content"][0]["text"]
    found = json.loads(text)

    assert len(text.encode()) < 8000
    apps = {app["bundleId"]: app for app in found["apps"]}
    assert (len(apps[CANARY]["capabilities"]), apps["big"]["capabilities"]) == (22, tools)
    assert {"bash", "start_run"} <= set(apps["harness"]["capabilities"])
    assert not [name for name in apps["harness"]["capabilities"] if name.startswith("wh_")]
    assert found["recipes"] == [{"name": "greet", "description": "", "triggers": ["hello"], "params": {"who": None}}]


def test_following_the_hints_offsets_lists_every_capability_once(gateway):
    gateway.add(stdio("big", tools=[f"tool_number_{number}" for number in range(150)]))
    found = gateway.discover()
    names = [name for app in found["apps"] for name in app["capabilities"]]

    assert len(found["capabilities"]) < len(names)
    entries = found["capabilities"]
    while f"offset {len(entries)}." in found.get("hint", ""):
        entries = entries + (found := gateway.discover(scope="capabilities", offset=len(entries)))["capabilities"]
    assert [entry["name"] for entry in entries] == names


@pytest.mark.parametrize("scope", ["apps", "capabilities", "recipes"])
def test_a_scope_fills_only_its_own_list(gateway, recipe, scope):
    found = gateway.discover(scope=scope)
    assert [name for name in ("apps", "capabilities", "recipes") if found[name]] == [scope]


@pytest.mark.parametrize(
    ("mode", "fields"),
    [
        ("method", {"description"}),
        ("code", {"signature"}),
        ("raw", {"inputSchema"}),
        ("evidence", {"recentCalls"}),
        ("full", {"description", "signature", "inputSchema", "recentCalls", "readOnly"}),
    ],
)
def test_the_mode_chooses_each_capabilitys_fields(gateway, mode, fields):
    for entry in gateway.discover(app="canary", mode=mode)["capabilities"]:
        assert entry.keys() == {"name", "tier", "apps", *fields}


def test_a_signature_shows_the_servers_schema(gateway):
    gateway.add(stdio("up"))
    echo = gateway.discover(app="up", mode="code")["capabilities"][0]
    assert echo["signature"] == "echo({text: string, times?: integer, extra?: object})"


def test_evidence_shows_recent_calls_without_their_arguments(gateway):
    gateway.add(stdio("seen"))
    gateway.value("seen.echo", text="private words")
    found = gateway.discover(app="seen", mode="full")

    assert [call["decision"] for call in found["capabilities"][0]["recentCalls"]] == ["allowed"]
    assert found["apps"][0].items() >= {"kind": "server", "status": "running"}.items()
    assert "private words" not in json.dumps(found)


def names_found(gateway, query, **more):
    return [entry["name"] for entry in gateway.discover(query=query, **more)["capabilities"]]


def test_a_query_gives_substring_matches_first(gateway):
    assert set(names_found(gateway, "VAULT.")[:4]) == {"vault.read", "vault.write", "vault.list", "vault.delete"}
    assert names_found(gateway, "read")[0] == "read"


def test_a_query_gives_twenty_matches_unless_a_limit_is_given(gateway):
    assert (len(names_found(gateway, "e")), len(names_found(gateway, "e", limit=3))) == (20, 3)


def test_a_query_that_is_not_a_substring_gives_the_nearest_matches(gateway):
    assert "perception.screenshot" in names_found(gateway, "take screenshots of the display", limit=3)


def test_a_query_also_filters_apps_and_recipes(gateway, recipe):
    assert [app["bundleId"] for app in gateway.discover(query="canary", scope="apps")["apps"]] == [CANARY]
    assert [len(gateway.discover(query=query)["recipes"]) for query in ("hello", "goodbye")] == [1, 0]


def test_bad_arguments_are_named(gateway):
    assert gateway.discover(app="nobody")["error"]["code"] == "unknown_app"
    assert "limit must be" in gateway.discover(limit=0)["error"]["message"]


def test_its_description_and_schema_are_under_700_bytes(gateway):
    listed = gateway.daemon.http.post("/mcp/gateway", json={"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
    tool = next(tool for tool in listed.json()["result"]["tools"] if tool["name"] == "wh_discover")
    assert len(json.dumps([tool["description"], tool["inputSchema"]], separators=(",", ":"))) < 700
