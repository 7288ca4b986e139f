"""`wh_call`'s three forms, and the `harness` app in a plan."""

import base64
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness_site.text import new_id
from mcp_gateway.envelopes import fit
from runs.shapes import MAX_RESULT_BYTES, size
from tests.support import model_server as turns
from tests.support.gateway import Gateway, step, unique
from tests.support.hosts import connect_to

pytestmark = pytest.mark.anyio

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def echo(value, result_key=""):
    return step("canary.sql.query", result_key, sql="SELECT ? AS said", params=[value])


async def test_a_quick_plan_that_needs_no_consent_makes_no_job(own, wh):
    before = [job["id"] for job in own.get("/v1/jobs")["jobs"]]

    assert (await wh.call(**echo(1)))["ok"]
    assert (await wh.call(steps=[echo(1), echo(2)]))["ok"]

    assert [job["id"] for job in own.get("/v1/jobs")["jobs"]] == before


async def test_a_single_call_has_no_variables(wh):
    assert await wh.call(**echo("$x ${y} $$")) == {"ok": True, "value": [{"said": "$x ${y} $$"}]}


async def test_a_step_can_use_an_earlier_steps_result(wh):
    answer = await wh.call(steps=[echo('say "hi", costs $5', "first"), echo("${first.0.said}!")])

    assert answer["value"] == [{"said": 'say "hi", costs $5!'}]
    assert answer["results"] == {"first": [{"said": 'say "hi", costs $5'}]}


async def test_the_gateway_tools_have_small_schemas_that_take_any_arguments(wh):
    listed = {tool["name"]: tool for tool in (await wh.host.result("tools/list"))["tools"]}
    for name in ("wh_call", "wh_cortex"):
        assert listed[name]["inputSchema"]["properties"]["args"]["additionalProperties"] is True
        assert len(json.dumps([listed[name]["description"], listed[name]["inputSchema"]])) < 1000


async def test_arguments_may_arrive_as_json_text(wh):
    assert (await wh.call(tool="sql.query", args=json.dumps(echo(1)["args"])))["value"] == [{"said": 1}]
    assert (await wh.call(steps=json.dumps([echo(2)])))["value"] == [{"said": 2}]


async def test_a_missing_argument_is_answered_with_the_schema(wh):
    error = (await wh.call(tool="sql.query", args={}))["error"]
    assert (error["code"], error["schema"]["required"]) == ("invalid_arguments", ["sql"])
    assert (await wh.cortex("job.wait"))["error"]["schema"]["required"] == ["id"]


@pytest.mark.parametrize("arguments", [{}, {"tool": "a", "recipe": "b"}, {"recipe": "b", "args": {"x": 1}}])
async def test_a_call_has_exactly_one_form(wh, arguments):
    assert "Give one of" in (await wh.call(**arguments))["error"]["message"]


@pytest.mark.parametrize(
    ("bad", "code"),
    [
        (step("canary.no.such"), "capability_not_declared"),
        (step("no.such.app"), "unknown_app"),
        (step("harness.wh_call"), "capability_not_declared"),
        (step("harness.run_recipe"), "invalid_request"),
        (echo("$typo"), "unknown_variable"),
        (step("sql.query", sql=5), "invalid_arguments"),
        (step("sql.query", sql="$stored", parms=[]), "invalid_arguments"),
        (step("sql.query", params=["$stored"]), "invalid_arguments"),
    ],
)
async def test_a_plan_with_a_bad_step_runs_none(wh, bad, code):
    id = unique()
    error = (await wh.call(steps=[step("vector.store", "stored", id=id, vector=[1, 0]), bad]))["error"]
    assert (error["code"], error["step"]) == (code, 2)
    assert not (await wh.call(**step("vector.delete", id=id)))["value"]["deleted"]


async def test_a_parameters_missing_field_is_found_first_in_a_step_that_also_needs_a_result(wh):
    id = unique()
    steps = [step("vector.store", "stored", id=id, vector=[1, 0]), echo("${stored.id} ${user.nmae}")]
    error = (await wh.call(steps=steps, params={"user": {"name": "a"}}))["error"]
    assert (error["code"], error["step"]) == ("bad_variable", 2)
    assert not (await wh.call(**step("vector.delete", id=id)))["value"]["deleted"]


async def test_a_plan_of_too_many_steps_is_refused(wh):
    assert "HARNESS_MAX_PLAN_STEPS" in (await wh.call(steps=[echo(1)] * 101))["error"]["message"]


async def test_a_failure_names_its_step_and_keeps_the_results_so_far(own, wh):
    folder = own.folder()
    steps = [echo(1, "one"), step("harness.bash", command="echo broke; exit 3"), step("write", path="x", content="")]
    answer = await wh.approving(wh.call(steps=steps, workspace=str(folder)))
    assert (answer["error"]["code"], answer["error"]["step"]) == ("server_error", 2)
    assert "broke" in answer["error"]["body"]
    assert answer["results"] == {"one": [{"said": 1}]}
    assert not list(folder.iterdir())


async def test_a_large_result_is_read_in_pages_without_repeating_the_call(wh):
    text = 'é"\n' * 4000
    answer = await wh.call(steps=[echo(text, "first"), echo("${first.0.said}${first.0.said}")])
    assert answer["omitted"] == ["results.first"]
    whole, page = answer["value"], answer
    while page.get("truncated"):
        assert len(wh.last["content"][0]["text"].encode()) < 8000
        page = await wh.cortex("job.wait", id=answer["jobId"], offset=page["nextOffset"])
        whole += page["result"]
    assert json.loads(whole) == [{"said": text * 2}]
    part = await wh.cortex("job.wait", id=answer["jobId"], part="results.first", maxBytes=100_000)
    assert part["result"] == [{"said": text}]


async def test_a_large_failure_keeps_its_end(wh):
    answer = await wh.approving(wh.call(**step("bash", command="seq 100000 101500; echo the cause; exit 1")))
    assert len(wh.last["content"][0]["text"].encode()) < 8000
    assert "the cause" in answer["error"]["body"]
    assert "100700\n" in (await wh.cortex("job.wait", id=answer["jobId"], part="error.body"))["result"]


async def test_a_commands_whole_output_is_the_value(wh):
    answer = await wh.approving(wh.call(**step("harness.bash", command="seq 30000")))

    whole = await wh.cortex("job.wait", id=answer["jobId"], maxBytes=1_000_000)

    assert whole["result"].split("\n") == [str(number) for number in range(1, 30001)]


async def test_a_background_shell_is_refused_as_the_last_step(wh):
    refused = await wh.call(**step("harness.bash", command="sleep 60", run_in_background=True))

    assert "sync: false" in refused["error"]["message"]


async def test_an_image_follows_as_its_own_block_from_a_job_too(own, wh):
    (own.workspace / "dot.png").write_bytes(PNG)
    await wh.call(**step("harness.read", path="dot.png"))
    assert [block["type"] for block in wh.last["content"]] == ["text", "image"]
    assert "structuredContent" not in wh.last
    image = wh.last["content"][1]
    await wh.cortex("job.wait", id=(await wh.call(**step("harness.read", path="dot.png"), sync=False))["jobId"])
    assert wh.last["content"][1] == image


def run_and_wait(prompt, **waiting):
    return [step("start_run", "run", prompt=prompt), step("wait_for_run", "ended", run_id="$run.run_id", **waiting)]


async def test_a_recipe_starts_a_run_and_hands_its_answer_to_another_app(own, wh, model):
    script = model.script(turns.call("bash", command="true", unsandboxed=True), turns.say("All done."))
    name = await wh.add(*run_and_wait("$intent"), echo("$ended.output"))
    answer = await wh.approving(wh.call(recipe=name, params={"intent": script.prompt}))
    assert answer["value"] == [{"said": "All done."}]


async def test_a_failed_run_fails_the_step_that_waits_for_it(wh, model):
    error = (await wh.call(steps=run_and_wait(model.script(turns.fail(401, "No such key.")).prompt)))["error"]

    assert (error["code"], error["step"]) == ("server_error", 2)


async def test_a_wait_that_times_out_fails_its_step(wh, model):
    slow = model.script(turns.say("Late.", hold=(hold := turns.Hold())))

    error = (await wh.call(steps=run_and_wait(slow.prompt, timeout_seconds=0.05)))["error"]
    hold.release()

    assert (error["code"], error["elapsedMs"] >= 50) == ("timeout", True)


async def test_cancelling_a_job_cancels_the_run_that_it_waits_for(own, wh, model):
    script = model.script(turns.call("bash", command="true", unsandboxed=True))
    job = await wh.call(steps=run_and_wait(script.prompt), sync=False)
    run_id = (await wh.asked())["asked_by"]
    await wh.cortex("job.cancel", id=job["jobId"])
    assert own.wait(run_id)["status"] == "cancelled"


async def test_cancelling_a_job_cancels_a_run_that_it_continued(own, wh, model):
    script = model.script(turns.say("Done."), turns.call("bash", command="true", unsandboxed=True))
    continuing = step("continue_run", "run", run_id=own.run(script)["run_id"], prompt="More.")
    job = await wh.call(steps=[continuing, step("wait_for_run", run_id="$run.run_id")], sync=False)
    run_id = (await wh.asked())["asked_by"]

    await wh.cortex("job.cancel", id=job["jobId"])

    assert own.wait(run_id)["status"] == "cancelled"


async def test_a_host_that_cancels_a_plan_cancels_the_run_that_it_waits_for(own, wh, model):
    steps = run_and_wait(model.script(turns.call("bash", command="true", unsandboxed=True)).prompt)
    request = await wh.host.begin("tools/call", {"name": "wh_call", "arguments": {"steps": steps}})
    run_id = (await wh.asked())["asked_by"]
    await wh.host.cancel(request)
    assert own.events(run_id)[-1]["type"] == "run.cancelled"


sized = st.builds(
    lambda piece, times: piece * times, st.sampled_from(["x", "é", '"', "\x01", [1]]), st.integers(0, 9000)
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(sized, st.dictionaries(st.text("abc", min_size=1, max_size=9), sized, max_size=5), st.booleans())
def test_an_answer_always_fits_and_names_all_that_it_leaves_out(value, results, failed):
    whole = {"error": {"code": "server_error", "body": value}} if failed else {"value": value}
    answer = fit(whole | {"results": results}, value_name="value", job_id=new_id("job"))
    assert size(answer) <= MAX_RESULT_BYTES
    omitted = answer.get("omitted", [])
    assert answer.get("results", {}) == {
        name: item for name, item in results.items() if f"results.{name}" not in omitted
    }
    assert answer.items() >= whole.items() or "error" in omitted or 0 < answer["nextOffset"] == len(answer["value"])


@pytest.mark.parametrize("listing", [step("harness.ls"), step("mcp.call", server="harness", tool="ls")])
async def test_a_bridges_folder_is_not_read_until_a_person_allows_it(own, wh, tmp_path, listing):
    (tmp_path / "plans.txt").touch()
    async with connect_to(own, "all bridge", cwd=tmp_path) as host:
        bridged = Gateway(host, wh.approver)
        assert (await bridged.call(**echo(1)))["ok"]
        asked = await bridged.call(**listing, consent="prompt")
        assert asked["requires"]["capability"] == "workspace.add"
        wh.answer(asked["jobId"])
        assert "plans.txt" in (await bridged.cortex("job.wait", id=asked["jobId"]))["result"]


async def test_a_recipe_never_has_more_than_the_tokens_scopes(own, wh):
    name = await wh.add(step("start_run", prompt="Go.", permissions={"sandbox": "unrestricted"}))
    done = own.harness("recipe", "run", name, "--json", check=False, cwd=own.workspace)
    assert json.loads(done.stdout)["error"]["code"] == "insufficient_scope"
