import json
import secrets

import pytest

from tests.support.mcp_schemas import ERAS, STATELESS

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("way", ["/mcp/gateway", "all bridge"])
async def test_a_new_recipe_is_announced_and_is_a_prompt_and_a_resource(connect, way, era):
    name = f"echo_{secrets.token_hex(4)}"
    step = {"tool": "canary.sql.query", "args": {"sql": "SELECT ? AS word, ? AS n", "params": ["$word", "$n"]}}
    recipe = {"name": name, "description": "Echoes.", "params": {"n": 1}, "steps": [step]}
    async with connect(way, era=era) as host:
        await host.result("tools/list")
        if era == STATELESS:
            await host.begin("subscriptions/listen", {"notifications": {"promptsListChanged": True}})
            await host.next("notifications/subscriptions/acknowledged")
        else:
            await host.listen()
        await host.call("wh_cortex", op="recipe.add", args={"recipe": recipe})
        await host.next("notifications/prompts/list_changed")

        (prompt,) = [prompt for prompt in (await host.result("prompts/list"))["prompts"] if prompt["name"] == name]
        assert {argument["name"]: argument["required"] for argument in prompt["arguments"]} == {
            "n": False,
            "word": True,
        }
        got = await host.result("prompts/get", {"name": name, "arguments": {"word": 'say "7"', "n": "7"}})
        told = json.loads(got["messages"][0]["content"]["text"].partition("Call wh_call with: ")[2].splitlines()[0])
        assert (await host.call("wh_call", **told))["value"] == [{"word": 'say "7"', "n": 7}]
        for params in ({"name": name}, {"name": name, "arguments": {"word": "a", "typo": "b"}}, {"name": "none"}):
            assert (await host.request("prompts/get", params))["error"]["code"] == -32602
        mistyped = await host.request("prompts/get", {"name": name, "arguments": {"word": "a", "n": "seven"}})
        assert mistyped["error"]["message"] == "The parameter n takes JSON, such as 1."

        uri = f"harness://recipes/{name}"
        assert uri in [entry["uri"] for entry in (await host.result("resources/list"))["resources"]]
        read = await host.result("resources/read", {"uri": uri})
        assert json.loads(read["contents"][0]["text"])["steps"][0]["args"] == step["args"]
        await host.call("wh_cortex", op="recipe.delete", args={"name": name})
