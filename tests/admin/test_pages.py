"""What the pages show and their forms do, over HTTP."""

import base64
import json
import re
import shlex
import sys

import pytest

from tests.admin.conftest import SERVER, problems
from tests.support import upstream
from tests.support.daemon import eventually
from tests.support.model_server import Hold, call, say
from tests.support.needs import only_embedded
from tests.support.trees import repository


def test_a_refused_run_comes_back_as_typed_with_the_services_error(owner):
    refused = owner.post("runs/run/add/", prompt="A long task, typed with care.", folder="nowhere")
    assert "'nowhere' names no workspace" in problems(refused)
    assert "A long task, typed with care.</textarea>" in refused.text


def test_a_run_gets_the_forms_settings_and_is_continued(site, owner, model):
    script = model.script(call("ls"), say("Second."), prompt="One\r\ntwo")
    run_id = owner.submit("runs/run/add/", prompt=script.prompt, step_limit=1).split("/")[2]
    assert site.wait(run_id)["stop_reason"] == "max_steps_reached"
    assert site.get(f"/v1/runs/{run_id}")["prompt"].startswith("One\ntwo")

    following = owner.submit(f"runs/run/{run_id}/follow_up/", text="Go on.").split("/")[2]
    assert site.wait(following)["output"] == "Second."
    assert f"{following}/change/" in owner.text(f"runs/run/{run_id}/change/")


def test_the_form_passes_on_the_check_the_attempts_and_the_delivery(site, owner):
    folder = repository(site.folder(), {"a": ""})
    form = {"prompt": "Go.", "folder": folder, "check": "true", "attempt_count": 2, "deliver": "pull_request"}
    run_id = owner.submit("runs/run/add/", **form).split("/")[2]
    site.http.post(f"/v1/runs/{run_id}/cancel")

    request = json.loads(site.sql("SELECT request FROM runs_run WHERE id = %s", run_id)[0][0])
    assert (request["check"], request["attempts"], request["deliver"]) == ("true", 2, "pull_request")


def test_a_users_text_is_shown_as_typed(site, owner):
    prompt = "Only touch __init__.py and src/*.py, or tests/*.py"
    assert f'class="typed">{prompt}<' in owner.text(f"runs/run/{site.run(prompt)['run_id']}/change/")


def test_a_retried_turn_shows_only_its_latest_attempt_and_is_cancelled(site, owner, model):
    hold = Hold()
    script = model.script(say("Abandoned words here.", drop_after=3), say("Fresh words here.", hold=hold, hold_after=3))
    run_id = site.start_run(script)

    page = eventually(lambda: "Fresh" in (text := owner.text(f"runs/run/{run_id}/change/")) and text)
    assert "Abandoned" not in page
    owner.submit(f"runs/run/{run_id}/cancel/")
    assert site.wait(run_id)["status"] == "cancelled"
    hold.release()


def test_a_commands_output_shows_while_it_runs(site, owner, model):
    run_id = site.start_run(model.script(call("bash", command="echo $((6 * 7))nd; sleep 60")))
    eventually(lambda: "42nd" in owner.text(f"runs/run/{run_id}/change/"))
    owner.submit(f"runs/run/{run_id}/cancel/")


def test_a_fork_is_compacted_and_offers_its_sources_safeguards(site, owner, model):
    folder = site.folder()
    (folder / "notes.txt").write_text("A line of notes.\n" * 200)
    reads = [call("read", path="notes.txt", offset=line) for line in range(1, 13)]
    script = model.script(*reads, say("Done."), summary=say("It read the *notes*."))
    run_id = site.run(script, workspace=folder, permissions={"approval": "destructive"})["run_id"]

    fork = owner.submit(f"conversations/conversation/{run_id}/fork/")
    page = owner.post(fork.replace("change", "compact")).text
    assert "It read the <em>notes</em>." in page
    form = owner.text(re.search(r'href="/admin/(runs/run/add/[^"]+)', page)[1].replace("&amp;", "&"))
    assert f'value="{folder}"' in form
    assert 'value="destructive" selected' in form


def test_an_answer_goes_only_to_the_question_that_was_shown(site, owner, model):
    options = [{"label": "Red"}, {"label": "Blue"}]
    questions = [{"question": "Colours?", "options": options, "multiSelect": True}, {"question": "Name?"}]
    status = site.run(model.script(call("AskUserQuestion", questions=questions), say("Done.")))
    path, call_id = f"runs/run/{status['run_id']}/answer/", status["question"]["call_id"]
    answers = {"choice-0": [0, 1], "text-1": "Ada"}

    assert "came too late" in problems(owner.post(path, call_id="call_earlier", **answers))
    assert "each question" in problems(owner.post(path, call_id=call_id, **{"text-1": "Ada"}))
    owner.submit(path, call_id=call_id, **answers)
    assert site.outputs(status["run_id"]) == ["Colours?\nAnswer: Red, Blue\n\nName?\nAnswer: Ada"]


def test_long_output_and_images_are_a_link_away(site, owner, model):
    folder = site.folder()
    (folder / "long.txt").write_text("a line of text\n" * 900 + "the last line\n")
    (folder / "dot.png").write_bytes(base64.b64decode(upstream.PNG))
    script = model.script(call("read", path="long.txt"), call("read", path="dot.png"), say("Done."))
    page = owner.text(f"runs/run/{site.run(script, workspace=folder)['run_id']}/change/")

    whole, image = re.findall(r'"/admin/([^"]+/message/[^"]+)"', page.replace("&amp;", "&"))
    assert "the last line" not in page
    assert "the last line" in owner.text(whole)
    assert owner.get(image).content.startswith(b"\x89PNG")


def test_a_conversation_is_found_exported_forked_compacted_and_deleted_once_idle(site, owner, model):
    hold = Hold()
    script = model.script(say("Quokkas migrate."), say("Later.", hold=hold))
    site.run(script, conversation_id="team_2F:1")  # Django would read _2F as an escaped slash.
    found = owner.text("conversations/conversation/", q="quokka")
    assert "<mark>Quokkas</mark>" in found
    path = re.search(r'class="snippet" href="/admin/([^"]+)change/', found)[1]

    assert json.loads(owner.text(f"{path}export/").splitlines()[-1])["content"] == "Quokkas migrate."
    assert "Quokkas migrate." in owner.text(owner.submit(f"{path}fork/"))
    assert "too short to compact" in owner.post(f"{path}compact/").text
    run_id = site.start_run("More.", conversation_id="team_2F:1")
    assert "active run" in problems(owner.post(f"{path}discard/"))
    hold.release()
    site.wait(run_id)
    owner.submit(f"{path}discard/")
    assert site.http.get(f"/v1/runs/{run_id}/status").status_code == 404


def test_a_key_is_shown_once_and_stops_working_when_revoked(site, owner):
    made = owner.post("harness_site/apikey/add/", name="ci", allowed="runs:read", tenant="default")
    secret = re.search(r"hk_[\w-]+", made.text)[0]
    path = re.search(r'href="/admin/([^"]+)history/', made.text)[1]
    client = site.client(secret)

    assert secret not in owner.text(f"{path}change/") + owner.text(f"{path}history/") + str(made.headers)
    assert (client.get("/v1/runs").status_code, client.post("/v1/runs", json={"prompt": "Go."}).status_code) == (
        200,
        403,
    )
    owner.submit(f"{path}revoke/")
    assert client.get("/v1/runs").status_code == 401


def test_a_workspace_is_checked_and_takes_effect_at_once(site, owner, model, tmp_path):
    assert "cannot be a workspace" in problems(owner.post("runs/workspace/add/", path=site.home, tenant="default"))
    owner.submit("runs/workspace/add/", path=tmp_path, name="shop", tenant="default", variables="MODE=first")
    [(id,)] = site.sql("SELECT id FROM runs_workspace WHERE name = 'shop'")

    def mode():
        script = model.script(call("bash", command="echo $MODE"), say("Done."))
        return site.outputs(site.start_run(script, workspace="shop"))[0]

    assert "first" in mode()
    owner.submit(f"runs/workspace/{id}/change/", name="shop", tenant="default", variables="MODE=second")
    assert "second" in mode()
    owner.submit(f"runs/workspace/{id}/delete/", post="yes")
    assert site.http.post("/v1/runs", json={"prompt": "Go.", "workspace": "shop"}).status_code == 400


def test_a_price_needs_both_rates_and_is_used(site, owner):
    assert "both the input and the output" in problems(owner.post("conversations/price/add/", model="own", input_usd=1))
    owner.submit("conversations/price/add/", model="own", input_usd=10_000, output_usd=0)
    assert site.run("Go.", model="own")["cost_usd"] == 1
    assert re.search(r"<span>own</span><span>\$1.00</span>", owner.text(""))


def test_a_schedule_is_paused_and_deleted(site, owner):
    fields = {"name": "nightly", "cron": "0 3 * * *", "timezone": "Europe/Paris"}
    owner.submit("runs/schedule/add/", **fields, prompt="Go.")
    id = site.get("/v1/schedules")["schedules"][0]["id"]
    assert site.get(f"/v1/schedules/{id}")["enabled"]

    owner.submit(f"runs/schedule/{id}/change/", **fields)
    assert not site.get(f"/v1/schedules/{id}")["enabled"]
    owner.submit(f"runs/schedule/{id}/delete/", post="yes")
    assert site.http.get(f"/v1/schedules/{id}").status_code == 404


def recipe_errors(owner, path="recipes/recipe/add/", **fields):
    return problems(owner.post(path, **{"name": "kept", "tenant": "default", "enabled": "on", **fields}))


@pytest.mark.parametrize(
    ("steps", "cause"),
    [
        ("[{", "not valid JSON"),
        ('[{"args": {}}]', "`tool`"),
        ('[{"tool": "sql.query"}]', "`sql`"),
        ('[{"tool": "com.example.absent.read"}]', "com.example.absent"),
    ],
)
def test_a_faulty_recipe_is_refused_with_its_cause(site, owner, steps, cause):
    assert cause in recipe_errors(owner, name="faulty", steps=steps)
    assert not (site.webharness_home / "recipes/faulty.json").exists()


@only_embedded
def test_a_recipes_file_follows_the_changes_on_its_page(site, owner):
    absent, file = '[{"tool": "com.example.absent.read"}]', site.webharness_home / "recipes/kept.json"
    path = owner.submit("recipes/recipe/add/", name="kept", tenant="default", steps=absent, anyway="on")[:-4]
    assert "recipe of that name" in recipe_errors(owner, name="KEPT", steps='[{"tool": "vault.list"}]')
    words = "list keys\r\n\r\nshow keys"
    assert recipe_errors(owner, f"{path}change/", steps='[{"tool": "vault.list"}]', words=words) == ""
    assert json.loads(file.read_text())["triggers"] == ["list keys", "show keys"]
    owner.submit(f"{path}delete/", post="yes")
    assert not file.exists()


def test_a_servers_variables_are_kept_and_never_shown(site, owner, tmp_path):
    def script(mode):
        return shlex.join(
            [sys.executable, upstream.__file__, json.dumps({"mode": mode, "counter": str(tmp_path / "n")})]
        )

    fields = {"name": "tracker", "address": script("crash"), "variables": "UPSTREAM_KEY=first-secret", **SERVER}
    path = owner.submit("mcp_gateway/server/add/", **fields)[:-7]
    assert re.search(
        "its stderr</h2><pre[^>]*>No licence was found",
        owner.post(f"{path}restart/").text + owner.text(f"{path}status/"),
    )
    form = owner.text(f"{path}change/")
    assert "first-secret" not in form

    hidden = re.search("UPSTREAM_KEY=[^<]+", form)[0]
    owner.submit(f"{path}change/", **fields | {"address": script(""), "variables": hidden, "tier": "safe"})
    arguments = {"name": "wh_call", "arguments": {"tool": "tracker.whoami"}}
    answer = site.post("/mcp/gateway", jsonrpc="2.0", id=1, method="tools/call", params=arguments)
    assert "first-secret" in str(answer)
    assert "tracker" not in owner.post(f"{path}delete/", post="yes").text.partition("deleted successfully")[2]


def test_odd_addresses_get_an_answer_and_no_crash(site, owner):
    run = f"runs/run/{site.run('Go.')['run_id']}"
    queries = ['q="', "q=%00", "q=" + "a+" * 3000, "p=" + "9" * 30, "p=x", "o=99", "status__exact=%00", "model=%00"]
    paths = [f"{path}/?{query}" for path in ("runs/run", "conversations/conversation") for query in queries]
    paths += [f"{run}/{view}" for view in ("change/?start=x", "change/?before=1", "changes/?cursor=x", "message/")]
    paths += ["runs/run/none/change/", "runs/run/%00/change/", "runs/auditentry/x/change/", "recipes/recipe/x/run/"]
    assert [path for path in paths if owner.get(path).status_code not in (200, 404)] == []


def test_approvals_are_found_by_a_part_of_their_tool_or_by_an_id(site, owner, model):
    status = site.run(model.script(call("ls")), permissions={"approval": "all"})
    approval_id = status["approval"]["id"]
    site.post(f"/v1/runs/{status['run_id']}/cancel")

    for words, is_found in {"NESS.LS": True, status["run_id"]: True, approval_id: True, "harness.lsx": False}.items():
        assert (f"/{approval_id}/change/" in owner.text("runs/approval/", q=words)) == is_found, words
