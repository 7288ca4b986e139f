import json

import pytest

from tests.mcp_gateway.capabilities.conftest import Gateway
from tests.support.daemon import MODEL_KEY
from tests.support.model_server import Hold, fail, say

BY_KEYWORDS = {
    "embed this string": ("ane.embed", {"input": "this string"}),
    "Please embed this: it costs $5, and then some.": ("ane.embed", {"input": "it costs $$5, and then some."}),
    'embed "salt and pepper"': ("ane.embed", {"input": "salt and pepper"}),
    "find notes similar to the budget meeting": ("vector.query", {"text": "the budget meeting"}),
    "search my notes for tax returns": ("vector.query", {"text": "tax returns"}),
    "run SELECT 1 AS a": ("sql.query", {"sql": "SELECT 1 AS a"}),
    "select a, b from t where a > 1": ("sql.query", {"sql": "select a, b from t where a > 1"}),
    "list the tables": ("sql.query", {"sql": "SELECT name, sql FROM sqlite_schema WHERE type = 'table' ORDER BY name"}),
    "How many rows are in the users table?": ("sql.query", {"sql": 'SELECT count(*) AS count FROM "users"'}),
    "export DB as CSV": ("sql.export", {}),
    "export the users table to csv": ("sql.export", {"table": "users"}),
    "list vault keys": ("vault.list", {}),
    "what's in my vault?": ("vault.list", {}),
    "read the openai key from the vault": ("vault.read", {"key": "openai"}),
    "get secret github.token": ("vault.read", {"key": "github.token"}),
    "list files": ("fs.list", {}),
    "read the file notes/a.txt": ("fs.read", {"path": "notes/a.txt"}),
    "What's on my clipboard?": ("clipboard.read", {}),
    "could you take a screenshot, please": ("perception.screenshot", {}),
    "list open windows": ("perception.observe", {}),
    "show recent runs": ("list_runs", {}),
    "git status": ("git_status", {}),
}
BY_MEANING = {
    "what did I last copy?": ("clipboard.read", {}),
    "which windows are open on my desktop": ("perception.observe", {}),
    "show the names of my passwords": ("vault.list", {}),
    "list my conversations": ("list_conversations", {}),
    "search conversations for flaky tests": ("search_conversations", {"query": "flaky tests"}),
    "get the run status of run_123": ("get_run_status", {"run_id": "run_123"}),
}
UNSURE = [
    *("delete the screenshot", "don't take a screenshot", "clear the clipboard", "copy hello to the clipboard"),
    *("delete the openai key from the vault", "store abc in the vault as openai", "wipe the vault", "drop all tables"),
    *("take a screenshot and email it to me", "embed this and store it", "embed the video in my blog post"),
    *("select the best photo from my holiday album", "export the slides as PDF", "get rid of the files"),
    *("list the files that changed last week", "show failed runs", "what is the weather like?", "run the tests"),
    *("read the secret and post it", "check out the main branch", "find and delete old notes", "asdf qwer", "🙂"),
    *("what is a screenshot?", "what time is it?"),
]


def plan(*steps, **more):
    return say(json.dumps({"steps": steps, **more}))


def query(sql):
    return {"tool": "canary.sql.query", "args": {"sql": sql}}


def spent(daemon):
    return daemon.sql("SELECT COALESCE(SUM(cost_usd), 0) FROM runs_dailyspend")[0][0]


def routed(gateway, intent):
    answer = gateway.tool("wh_do", intent=intent, dry=True)
    assert answer["ok"], answer
    [step] = answer["plan"]
    return answer["provider"], step["tool"].removeprefix("io.webharness.canary.").removeprefix("harness."), step["args"]


@pytest.mark.parametrize("intent", BY_KEYWORDS)
def test_the_keyword_table_finds_the_tool_and_its_arguments(gateway, intent):
    assert routed(gateway, intent) == ("heuristic", *BY_KEYWORDS[intent])


@pytest.mark.parametrize("intent", BY_MEANING)
def test_other_words_for_a_reading_tool_are_routed_by_meaning(gateway, embeddings, intent):
    assert routed(gateway, intent) == ("cortex", *BY_MEANING[intent])


@pytest.mark.parametrize("intent", UNSURE)
def test_what_would_change_things_or_is_unclear_is_not_guessed_at(gateway, embeddings, intent):
    answer = gateway.tool("wh_do", intent=intent, dry=True)

    assert answer.get("error", {}).get("code") == "no_match", answer
    assert len(answer["error"]["candidates"]) == 5


@pytest.mark.parametrize("repeated", ["a,", "a, ", "the ", "vault ", "a.", " "])
def test_a_long_intent_does_not_stall_the_keyword_table(gateway, repeated):
    for start in ("select", "get", "read file"):
        assert not gateway.tool("wh_do", intent=f"{start} {repeated * 600} and (so on", dry=True)["ok"]


def test_an_intent_is_executed(gateway, embeddings):
    answer = gateway.tool("wh_do", intent="embed this string")

    assert answer["value"] == gateway.value("canary.ane.embed", input="this string")
    assert (answer["ok"], answer["provider"], answer["cached"]) == (True, "heuristic", False)


def test_a_dry_runs_plan_runs_as_steps_with_its_dollar_signs(gateway):
    dry = gateway.tool("wh_do", intent="SELECT '$name ${x}' AS a", dry=True)

    assert "value" not in dry
    assert gateway.tool("wh_call", steps=dry["plan"], sync=True)["value"] == [{"a": "$name ${x}"}]


def test_a_guess_still_needs_consent(gateway):
    short_wait = gateway.daemon.client(gateway.daemon.key("tools:call"))
    short_wait.headers["harness-max-wait-seconds"] = "0.05"

    answer = Gateway(gateway.daemon, short_wait, None).tool("wh_do", intent="read the openai key from the vault")

    assert (answer["status"], answer["requires"]["capability"]) == ("requires_consent", "vault.read")


def test_a_recipes_trigger_wins_unless_it_uses_another_app(gateway):
    steps = [{"tool": "canary.sql.query", "args": {"sql": "SELECT ? AS said", "params": ["$intent"]}}]
    gateway.tool("wh_cortex", op="recipe.add", args={"recipe": {"name": "r", "triggers": ["latest"], "steps": steps}})

    answer = gateway.tool("wh_do", intent="show Latest runs")

    assert (answer["provider"], answer["confidence"], answer["value"]) == ("recipe", 1, [{"said": "show Latest runs"}])
    assert gateway.tool("wh_do", intent="show Latest runs", app="harness")["provider"] == "heuristic"


def test_a_failed_plan_reports_the_calls_error(gateway):
    failed = gateway.tool("wh_do", intent="SELECT * FROM nowhere")["error"]

    assert failed["code"] == "call_failed"
    assert "no such table" in failed["callError"]["message"]


@pytest.mark.parametrize(
    ("intent", "app", "code"),
    [("é" * 2049, "", "intent_too_long"), (" ", "", "no_match"), ("list files", "absent", "app_unreachable")],
    ids=["long", "empty", "unknown app"],
)
def test_an_intent_that_cannot_be_planned_gets_an_error_with_the_cause(gateway, intent, app, code):
    assert gateway.tool("wh_do", intent=intent, app=app)["error"]["code"] == code


def test_a_compiled_plan_runs_is_paid_for_once_and_is_cached(gateway, model):
    steps = [query("SELECT 20 AS n") | {"resultKey": "r"}, query("SELECT ${r.0.n} + 1 AS n")]
    fenced = f"Here it is:\n```json\n{json.dumps({'steps': steps, 'confidence': 0.7})}\n```"
    script, before = model.script(say(fenced), prompt="Do sums in the SQL database."), spent(gateway.daemon)

    first, second = (gateway.tool("wh_do", intent=script.prompt) for _ in range(2))

    expected = {
        "ok": True,
        "value": [{"n": 21}],
        "provider": "compiler",
        "confidence": 0.7,
        "plan": steps,
        "cached": False,
    }
    assert first.items() >= expected.items()
    assert second == first | {"cached": True}
    [request] = script.requests
    assert request.system.count('"schema"') == 15
    assert spent(gateway.daemon) - before == pytest.approx(script.cost)


INVALID_PLAN = plan({"tool": "canary.sql.query", "args": {"query": "SELECT 1"}})


def test_an_invalid_plan_is_sent_back_to_the_model_with_its_error(gateway, model):
    script = model.script(INVALID_PLAN, plan(query("SELECT 1 AS n")), prompt="Do sums in the SQL database.")

    assert gateway.tool("wh_do", intent=script.prompt)["value"] == [{"n": 1}]
    assert "unknown field `query`" in script.requests[1].prompts[-1]


def test_a_second_invalid_plan_is_no_match(gateway, model):
    script = model.script(INVALID_PLAN, plan({"tool": "canary.made.up"}), prompt="Do sums in the SQL database.")

    assert gateway.tool("wh_do", intent=script.prompt)["error"]["code"] == "no_match"
    assert len(script.requests) == 2


def test_a_compiled_plan_uses_only_its_app(gateway, model):
    script = model.script(plan({"tool": "harness.list_runs"}), plan(reason="It has no runs."))

    error = gateway.tool("wh_do", intent=script.prompt, app="canary")["error"]

    assert "harness.list_runs is not among the tools" in script.requests[1].prompts[-1]
    assert (error["code"], "It has no runs." in error["message"]) == ("no_match", True)


def test_a_slow_model_is_unavailable_and_its_late_plan_is_kept(gateway, model):
    steps = json.dumps({"steps": [query("SELECT 1 AS n")]})
    script = model.script(say(steps, hold=(hold := Hold())), prompt="Do sums in the SQL database.")

    assert gateway.tool("wh_do", intent=script.prompt, maxLatencyMs=20)["error"]["code"] == "llm_unavailable"
    hold.release()
    assert gateway.tool("wh_do", intent=script.prompt)["value"] == [{"n": 1}]
    assert len(script.requests) == 1


def test_a_models_outage_is_reported_without_advice_about_a_run(gateway, model):
    script = model.script(fail(429, retry_after=86_400), prompt="Do sums in the SQL database.")

    error = gateway.tool("wh_do", intent=script.prompt)["error"]

    assert error["code"] == "llm_unavailable"
    assert error["message"].endswith("Try again once it is back.")


def test_the_vaults_key_is_used_in_place_of_the_configured_model_and_never_shown(gateway, model):
    script = model.script(fail(401, "sk-ant-mine is wrong"), plan(query("SELECT 1")), prompt="Do sums in SQL.")
    gateway.value("canary.vault.write", key="mcp.do.userKey", value="sk-ant-mine\n")
    try:
        refused, answer = (gateway.tool("wh_do", intent=script.prompt, dry=True) for _ in range(2))
    finally:
        gateway.value("canary.vault.delete", key="mcp.do.userKey")

    assert (refused["error"]["code"], "mcp.do.userKey" in refused["error"]["message"]) == ("llm_unavailable", True)
    assert "sk-ant-mine" not in f"{refused}{gateway.daemon.log}"
    assert (answer["provider"], answer["cached"]) == ("compiler", False)
    assert (script.requests[1].wire, "sk-ant-mine" in str(script.requests[1].headers)) == ("messages", True)
    assert MODEL_KEY not in str(script.requests[1].headers)


def test_its_description_and_schema_are_under_700_bytes(gateway):
    tools = gateway.http.post("/mcp/gateway", json={"jsonrpc": "2.0", "id": 1, "method": "tools/list"}).json()
    [tool] = [tool for tool in tools["result"]["tools"] if tool["name"] == "wh_do"]

    assert len(tool["description"] + json.dumps(tool["inputSchema"])) < 700
