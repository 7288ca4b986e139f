import asyncio

import pytest

from runs.toolkit.embedding import HAS_RUNTIME
from runs.toolkit.search import tool_search
from tests.mcp_gateway.capabilities.conftest import Gateway
from tests.support.model_server import call, say
from tests.support.tools import tools_of
from tests.support.web_server import web_server


def test_a_found_tool_enters_the_prompt_once(gateway, embeddings, model):
    searches = [call("find_tool", query=words) for words in ("hand work to another assistant", "spawn_agent")]
    script = model.script(*searches, say("Done."))

    run_id = gateway.daemon.run(script)["run_id"]

    before, after, last = script.requests
    assert "spawn_agent" not in before.tools
    assert (after.tools[: len(before.tools)], "spawn_agent" in after.tools) == (before.tools, True)
    assert last.tools == after.tools
    activated = [event["tool"] for event in gateway.daemon.events(run_id, "tool.activated")]
    assert activated == after.tools[len(before.tools) :]


def test_without_the_model_search_uses_keywords_and_embedding_says_why(new_daemon, tmp_path):
    with web_server() as hub:
        daemon = new_daemon(HF_HOME=tmp_path / "hub", HF_ENDPOINT=hub.url, OPENAI_BASE_URL=None, OPENAI_API_KEY=None)
        gateway = Gateway(daemon.start(), daemon.http, None)
        assert hub.requests == []

        unmatched = gateway.tool("wh_do", intent="forget that vector")["error"]
        error = gateway.error("canary.ane.embed", input="hello")

    assert (unmatched["code"], unmatched["candidates"][0]["tool"]) == ("no_match", "io.webharness.canary.vector.delete")
    assert ("could not be downloaded" if HAS_RUNTIME else "onnxruntime") in error["message"]
    assert "Traceback" not in daemon.log


@pytest.mark.parametrize("query", ["", "the", "?!", "\u0301", "x" * 100_000])
def test_an_unusual_query_or_description_does_not_make_the_search_fail(embeddings, query):
    tools = tools_of({"_": "", "a": ". . .", "b": "word " * 10_000})

    assert len(asyncio.run(tool_search(query, tools, 2))) <= 2
