"""What a server sends reaches the caller: results, progress and changed lists. Too much output is limited."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.daemon import eventually
from tests.support.hosts import connect_to
from tests.support.mcp_schemas import ERAS
from tests.support.model_server import call, say
from tests.support.upstream import PNG, stdio
from tests.support.upstream_http import upstream_http

MODES = ["", "stateless"]
IMAGE = {"type": "image", "mimeType": "image/png", "data": PNG, "annotations": {"priority": 0.5}}
LINK = {"type": "resource_link", "uri": "file:///report.pdf", "name": "Report", "description": "Last year's"}
BLOCKS = [
    {"type": "text", "text": "For your eyes.", "annotations": {"audience": ["user"]}},
    IMAGE,
    {"type": "audio", "mimeType": "audio/wav", "data": "UklGRg==", "_meta": {"seconds": 1}},
    {"type": "resource", "resource": {"uri": "note://1", "text": "A note."}},
    LINK,
]


def text(words):
    return {"type": "text", "text": words}


def saying(**result):
    return {"json": json.dumps(result)}


@pytest.fixture
def say_server(gateway):
    """A server whose tool `say` returns the result that it is given."""
    gateway.add(stdio("up", tools=["say"]))


@pytest.mark.parametrize(
    ("texts", "structured", "extra"),
    [
        (["Cut short."], {"rows": [1]}, {"text": "Cut short."}),
        (['{ "a": 1, "b": 2 }'], {"a": 1, "b": 2}, {}),
        (["hi"], {"result": "hi"}, {}),
        (["a", "2"], {"result": ["a", 2]}, {}),
    ],
)
def test_text_beside_structured_content_arrives_unless_it_repeats_it(gateway, say_server, texts, structured, extra):
    answer = gateway.call("up.say", **saying(content=list(map(text, texts)), structuredContent=structured))
    assert answer == {"ok": True, "value": structured, **extra}


def test_long_text_beside_structured_content_is_cut_and_can_be_read_whole(gateway, say_server):
    answer = gateway.call("up.say", **saying(content=[text("x" * 50_000)], structuredContent={"n": 1}))

    assert (answer["value"], answer["omitted"]) == ({"n": 1}, ["text"])
    assert 4000 < len(answer["text"]) < len(json.dumps(answer)) < 8192
    whole = gateway.tool("wh_cortex", op="job.wait", args={"id": answer["jobId"], "part": "text", "maxBytes": 99_000})
    assert whole["data"]["result"] == "x" * 50_000


@pytest.mark.parametrize("is_error", [False, True])
def test_every_kind_of_block_arrives_as_it_was_sent(gateway, say_server, is_error):
    result = gateway.raw("wh_call", {"tool": "up.say", "args": saying(content=BLOCKS, isError=is_error)})
    assert (result["content"][1:], result["isError"]) == (BLOCKS, is_error)


def test_an_error_keeps_all_its_text_and_its_structured_content(gateway, say_server):
    sent = saying(content=[text("x" * 5000)], structuredContent={"retry": 7}, isError=True)
    job_id = gateway.call("up.say", **sent)["jobId"]
    job = gateway.tool("wh_cortex", op="job.wait", args={"id": job_id, "maxBytes": 99_000})["data"]
    assert job["error"]["body"] == "x" * 5000 + '\n{"retry":7}'


def test_a_run_is_given_text_structure_and_links_of_results_and_errors(gateway, say_server, model):
    good = saying(content=[text("Cut short."), LINK], structuredContent={"n": 1})
    bad = saying(content=[text("No."), LINK], isError=True)
    run = gateway.daemon.run(model.script(call("mcp_up_say", **good), call("mcp_up_say", **bad), say("Done.")))
    link = '[resource_link {"uri":"file:///report.pdf","name":"Report","description":"Last year\'s"}]'
    assert gateway.daemon.outputs(run["run_id"]) == [
        f'{{"n":1}}\nCut short.\n{link}',
        f"Error: up reported an error: No.\n{link}",
    ]


@pytest.fixture
def say_recipe(gateway, say_server):
    """The recipe `speak`, whose result has text, structured content and a damaged image."""
    sent = saying(content=[text("Cut short."), IMAGE | {"data": "AAAA"}], structuredContent={"n": 1})
    gateway.admin.put("/v1/recipes/speak", json={"steps": [{"tool": "up.say", "args": sent}]}).raise_for_status()
    yield
    gateway.admin.delete("/v1/recipes/speak")


def test_a_recipes_job_has_the_servers_text(gateway, say_recipe):
    job_id = gateway.daemon.post("/v1/recipes/speak/run")["id"]
    assert gateway.tool("wh_cortex", op="job.wait", args={"id": job_id})["data"]["status"] == "completed"
    assert gateway.daemon.get(f"/v1/jobs/{job_id}")["text"] == "Cut short."


def test_a_recipe_gives_a_run_the_servers_text_but_no_damaged_image(gateway, say_recipe, model):
    run = gateway.daemon.run(model.script(call("run_recipe", name="speak"), say("Done.")))
    assert gateway.daemon.outputs(run["run_id"]) == [
        '{"n":1}\nCut short.\n[An image that is damaged or too large was left out.]'
    ]


@pytest.mark.anyio
@pytest.mark.parametrize(("mode", "era"), list(zip(MODES, ERAS, strict=True)))
async def test_progress_is_forwarded_to_the_host(gateway, mode, era):
    reports = []

    async def record(*report):
        reports.append(report)

    gateway.add(stdio("up", mode=mode, tools=["work"]))
    async with connect_to(gateway.daemon, "/mcp/gateway", official=True, era=era) as client:
        arguments = {"tool": "up.work", "args": {"steps": 3}}
        result = await client.call_tool("wh_call", arguments, progress_callback=record)
    assert result.structured_content == {"ok": True, "value": "work was called"}
    assert reports == [(step, 3, f"Step {step}") for step in range(3)]


def test_progress_is_a_runs_tool_output(gateway, model):
    gateway.add(stdio("up", tools=["work"]))
    run = gateway.daemon.run(model.script(call("mcp_up_work", steps=2), say("Done.")))
    assert "[1/2] Step 1" in json.dumps(gateway.daemon.events(run["run_id"], "tool.output.delta"))


@pytest.mark.parametrize("mode", MODES)
def test_a_changed_tool_list_is_read_again(gateway, mode):
    gateway.add(stdio("up", mode=mode))
    gateway.value("up.echo", text="Connect first.")
    gateway.value("up.grow")
    eventually(lambda: "grown" in [tool["name"] for tool in gateway.server("up")["tools"]])


@pytest.mark.parametrize("about", ["message", "progress", "tools/list_changed"])
def test_a_flood_of_notifications_is_read_slowly_and_calls_still_work(gateway, about):
    gateway.add(stdio("up", tools=["echo", "chatter", "chattered"]))
    gateway.value("up.echo", text="Connect first.")
    daemon, started = psutil.Process(gateway.daemon.process.pid), time.monotonic()
    memory = daemon.memory_info().rss
    gateway.value("up.chatter", about=about)

    per_second = 50_000 if about == "message" else 1000
    eventually(lambda: int(gateway.value("up.chattered")) > 2 * per_second)
    assert int(gateway.value("up.chattered")) < (time.monotonic() - started + 1.5) * per_second
    assert daemon.memory_info().rss - memory < 30_000_000


@pytest.mark.parametrize("id_last", [False, True])
@pytest.mark.parametrize("transport", ["stdio", "json", "events"])
def test_a_reply_over_the_limit_fails_only_its_call(gateway, transport, id_last):
    tools = ["flood", "hold", "await_held", "release"]
    with upstream_http(mode=transport, tools=tools) as site, ThreadPoolExecutor() as pool:
        gateway.add(stdio("up", tools=tools) if transport == "stdio" else {"name": "up", "url": site.url})
        other = pool.submit(gateway.value, "up.hold")
        gateway.value("up.await_held")
        error = gateway.error("up.flood", size=3_000_000, id_last=id_last)
        gateway.value("up.release", once_held=1)

        assert error["code"] == "invalid_response"
        assert "HARNESS_MAX_BODY_BYTES" in error["message"]
        assert other.result() == "hold was called"
        assert gateway.call("up.flood", size=900_000)["ok"]
