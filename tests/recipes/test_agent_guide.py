"""WebHarness's guide for agents: each example and worked pattern, on a home in which nothing has ever run."""

import json
import socket

import pytest

from tests.support.gateway import Gateway
from tests.support.hosts import official_http, official_stdio, script
from tests.support.needs import need, only_embedded
from tests.support.web_server import web_server

pytestmark = pytest.mark.anyio

CANARY = "io.webharness.canary"
EMBED_AND_LOG = {
    "name": "embed_and_log",
    "description": "Embed input and log a confirmation",
    "triggers": ["embed", "log"],
    "steps": [{"tool": "canary.ane.embed", "args": {"input": "$intent"}, "resultKey": "embedding"}],
}


@only_embedded
@pytest.mark.parametrize("way", ["http", "webharness-mcp"])
async def test_every_example_runs_as_written(new_daemon, way):
    with socket.create_server(("127.0.0.1", 0)) as free:
        url = f"http://127.0.0.1:{free.getsockname()[1]}"
    no_model = {"OPENAI_BASE_URL": None, "OPENAI_API_KEY": None}
    home = new_daemon(HARNESS_ADDR=url, **no_model)
    home.home.mkdir()
    (home.home / ".env").write_text(f"HARNESS_ALLOWED_PRIVATE_HOSTS=127.0.0.1\nHF_HOME={home.env['HF_HOME']}\n")
    if way == "http":
        connection = official_http(f"{url}/mcp/gateway", home.start().token)
    else:
        connection = official_stdio([script("webharness-mcp")], home.env)
    try:
        async with connection as client:
            listed = [tool.name for tool in (await client.list_tools()).tools]
            assert listed == ["wh_discover", "wh_call", "wh_do", "wh_cortex"]
            home.url = url
            wh = Gateway(client, home.client(home.key("approve")))
            await operations(wh)
            await read_a_secret(wh)
            await prompt_and_poll(wh)
            await route_across_apps(wh)
            await dry_run(wh)
            ready = await wh.call(tool="ane.embed", args={"input": "ready"})
            need(ready["ok"], f"the embedding model: {ready.get('error')}")
            await steps_and_intents(wh)
            await index_a_note(wh)
            await recipe_file(wh, home.webharness_home / "recipes")
    finally:
        if not home.process:
            home.harness("stop")


async def operations(wh):
    health = await wh.tool("wh_cortex", op="health")
    jobs = {"pending": 0, "completed": 0, "failed": 0}
    assert health == {"op": "health", "data": {"ok": True, "uptime": health["data"]["uptime"], "jobs": jobs}}
    graph = {app["bundleId"]: app["capabilities"] for app in (await wh.cortex("graph"))["apps"]}
    assert len(graph[CANARY]) == 22
    assert (await wh.cortex("perception.warmup"))["ready"]
    assert (await wh.cortex("restart", bundleId=CANARY))["error"]["code"] == "cannot_restart"
    assert (await wh.cortex("job.wait", id="job_abc", timeoutMs=10000))["error"]["code"] == "not_found"


async def read_a_secret(wh):
    await wh.approving(wh.call(tool="canary.vault.write", args={"key": "openai", "value": "sk-example"}))
    reading = {"tool": "canary.vault.read", "args": {"key": "openai"}}
    assert (await wh.call(**reading, consent="deny"))["error"]["code"] == "consent_denied"
    assert (await wh.approving(wh.call(**reading, consent="auto")))["value"] == "sk-example"
    assert await wh.call(**reading) == {"ok": True, "value": "sk-example"}


async def prompt_and_poll(wh):
    with web_server() as site:
        site.pages["/"] = (200, {"content-type": "text/plain"}, b"Hello")
        asked = await wh.call(tool="canary.network.connect", args={"url": f"{site.url}/"}, consent="prompt")
        assert (asked["ok"], asked["status"]) == (False, "requires_consent")
        assert asked["requires"].items() >= {"bundleId": CANARY, "capability": "network.connect"}.items()
        assert (await wh.cortex("job.wait", id=asked["jobId"], timeoutMs=1))["status"] == "consent_pending"
        assert not site.requests
        wh.answer(asked["jobId"])
        ended = await wh.cortex("job.wait", id=asked["jobId"], timeoutMs=30000)
    assert (ended["id"], ended["status"], ended["result"]["body"]) == (asked["jobId"], "completed", "Hello")


async def route_across_apps(wh):
    apps = (await wh.tool("wh_discover", scope="apps"))["apps"]
    [target] = [app["bundleId"] for app in apps if "vault.read" in app["capabilities"]]
    assert (await wh.call(tool=f"{target}.vault.read", args={"key": "openai"}))["value"] == "sk-example"


async def dry_run(wh):
    await wh.approving(wh.call(tool="sql.execute", args={"sql": "CREATE TABLE notes AS SELECT 'first' AS title"}))
    plan = await wh.tool("wh_do", intent="export DB as CSV", dry=True)
    assert (plan["ok"], "value" in plan, 0 < plan["confidence"] <= 1) == (True, False, True)
    assert "first" in (await wh.call(steps=plan["plan"], sync=True))["value"]


async def steps_and_intents(wh):
    steps = [
        {"tool": "canary.ane.embed", "args": {"input": "hello"}, "resultKey": "vec"},
        {"tool": "canary.vector.store", "args": {"id": "h1", "vector": "$vec"}},
    ]
    assert len((await wh.call(steps=steps, sync=True))["results"]["vec"]) == 384
    done = await wh.tool("wh_do", intent="embed this string")
    assert (done["provider"], done["cached"], len(done["value"])) == ("heuristic", False, 384)


async def index_a_note(wh):
    steps = [
        {"tool": "canary.ane.embed", "args": {"input": "$intent"}, "resultKey": "v"},
        {"tool": "canary.vector.store", "args": {"id": "$intent", "vector": "$v"}},
    ]
    await wh.cortex("recipe.add", recipe={"name": "note_index", "triggers": ["index note"], "steps": steps})
    assert (await wh.tool("wh_do", intent="index note: meeting recap"))["provider"] == "recipe"
    found = (await wh.call(tool="canary.vector.query", args={"text": "summary of the meeting", "k": 2}))["value"]
    assert [item["id"] for item in found] == ["index note: meeting recap", "h1"]
    assert (await wh.cortex("recipe.delete", name="note_index"))["deleted"]


async def recipe_file(wh, folder):
    (folder / "embed_and_log.json").write_text(json.dumps(EMBED_AND_LOG))
    answer = await wh.call(recipe="embed_and_log", params={"intent": "hello"})
    assert (len(answer["value"]), answer["results"]) == (384, {"embedding": answer["value"]})
    assert [recipe["name"] for recipe in (await wh.cortex("recipe.list"))["recipes"]] == ["embed_and_log"]
    found = await wh.tool("wh_discover")
    assert found["apps"][0].items() >= {"bundleId": CANARY, "name": "Canary"}.items()
    [reading] = [capability for capability in found["capabilities"] if capability["name"] == "vault.read"]
    assert (reading["tier"], reading["apps"]) == ("sensitive", [CANARY])
    assert found["recipes"][0].items() >= {"name": "embed_and_log", "triggers": ["embed", "log"]}.items()
