"""What the pages show and their forms do, over HTTP."""

import base64
import json
import re
import secrets
import shlex
import sys

import pytest

from tests.admin.conftest import SERVER, YEARLY, Visitor, problems, run_start
from tests.support import upstream
from tests.support.daemon import eventually
from tests.support.model_server import Hold, call, say
from tests.support.needs import only_embedded


def test_a_users_text_is_shown_as_typed(site, owner):
    prompt = "Only touch __init__.py and src/*.py, or tests/*.py"
    assert f'class="typed">{prompt}<' in owner.text(f"runs/run/{site.run(prompt)['run_id']}/change/")


def test_a_retried_turn_shows_only_its_latest_text(site, owner, model):
    hold = Hold()
    script = model.script(say("Abandoned words here.", drop_after=3), say("Fresh words here.", hold=hold, hold_after=3))
    run_id = site.start_run(script)

    page = eventually(lambda: "Fresh" in (text := owner.text(f"runs/run/{run_id}/change/")) and text)
    hold.release()
    assert "Abandoned" not in page


def test_a_commands_output_shows_while_it_runs(site, owner, model):
    run_id = site.start_run(model.script(call("bash", command="echo $((6 * 7))nd; sleep 600")))
    eventually(lambda: "42nd" in owner.text(f"runs/run/{run_id}/change/"))
    site.post(f"/v1/runs/{run_id}/cancel")


def test_a_run_is_cancelled(site, owner, model):
    run_id = site.run(model.script(call("ls")), permissions={"approval": "all"})["run_id"]
    owner.submit(f"runs/run/{run_id}/cancel/")
    assert site.events(run_id)[-1]["type"] == "run.cancelled"


def test_a_continued_run_links_to_its_follow_up(site, owner, model):
    run_id = site.run(model.script(say("First."), say("Second.")))["run_id"]
    following = owner.submit(f"runs/run/{run_id}/follow_up/", text="More.").split("/")[2]

    assert site.wait(following)["output"] == "Second."
    assert f"{following}/change/" in owner.text(f"runs/run/{run_id}/change/")


def test_home_names_the_task_that_a_follow_up_belongs_to(site, owner):
    run_id = site.run("Fix the basket's total")["run_id"]
    site.wait(site.post(f"/v1/runs/{run_id}/continue", prompt="Rename it.\n\nbasket.py:3")["run_id"])
    assert re.search(r"<span>Rename it.</span>\s*<small>Follows “Fix the basket", owner.text(""))


def test_a_compacted_conversation_shows_its_summary(site, owner, model):
    folder = site.folder()
    (folder / "notes.txt").write_text("A line of notes.\n" * 200)
    reads = [call("read", path="notes.txt", offset=line) for line in range(1, 13)]
    run_id = site.run(model.script(*reads, say("Done."), summary=say("It read the *notes*.")), workspace=folder)[
        "run_id"
    ]
    assert "It read the <em>notes</em>." in owner.post(f"conversations/conversation/{run_id}/compact/").text


def test_a_forks_next_run_is_offered_the_originals_folder_and_safeguards(site, owner):
    run_id = site.run("Go.", workspace=(folder := site.folder()), permissions={"approval": "destructive"})["run_id"]
    page = owner.text(owner.submit(f"conversations/conversation/{run_id}/fork/"))

    form = owner.text(re.search(r'href="/admin/(runs/run/add/[^"]+)', page)[1])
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


def test_long_output_and_images_are_linked(site, owner, model):
    folder = site.folder()
    (folder / "long.txt").write_text("a line of text\n" * 900 + "the last line\n")
    (folder / "dot.png").write_bytes(base64.b64decode(upstream.PNG))
    script = model.script(call("read", path="long.txt"), call("read", path="dot.png"), say("Done."))
    page = owner.text(f"runs/run/{site.run(script, workspace=folder)['run_id']}/change/")

    whole, image = re.findall(r'"/admin/([^"]+/message/[^"]+)"', page.replace("&amp;", "&"))
    assert "the last line" not in page
    assert "the last line" in owner.text(whole)
    assert owner.get(image).content.startswith(b"\x89PNG")


@pytest.fixture
def conversation(site, owner, model):
    """The id of a conversation with one answer, and the path of its pages."""
    name = f"team_2F:{secrets.token_hex(4)}"  # Django would read _2F as an escaped slash.
    site.run(model.script(say("Quokkas migrate.")), conversation_id=name)
    return name, re.search(r'href="/admin/([^"]+)change/', owner.text("conversations/conversation/", q=name))[1]


def test_a_search_marks_the_word_and_links_to_its_message(owner, conversation):
    found = owner.text("conversations/conversation/", q="quokka")
    assert "<mark>Quokkas</mark>" in found
    assert "Quokkas migrate." in owner.text(re.search(r'class="snippet" href="/admin/([^"#]+)', found)[1])


def test_a_conversation_is_exported(owner, conversation):
    assert json.loads(owner.text(f"{conversation[1]}export/").splitlines()[-1])["content"] == "Quokkas migrate."


def test_a_fork_shows_the_originals_messages(owner, conversation):
    fork = owner.submit(f"{conversation[1]}fork/")
    assert not fork.startswith(conversation[1])
    assert "Quokkas migrate." in owner.text(fork)


def test_a_short_conversation_is_not_compacted(owner, conversation):
    assert "too short to compact" in owner.post(f"{conversation[1]}compact/").text


def test_a_conversation_is_deleted_only_once_its_runs_have_ended(site, owner, model, conversation):
    (name, path), hold = conversation, Hold()
    run_id = site.start_run(model.script(say("Later.", hold=hold)), conversation_id=name)
    assert "active run" in problems(owner.post(f"{path}discard/"))
    hold.release()
    site.wait(run_id)
    owner.submit(f"{path}discard/")
    assert site.http.get(f"/v1/runs/{run_id}/status").status_code == 404


@pytest.fixture
def key(owner):
    """A new key with the scope runs:read, the path of its pages, and the response that showed it."""
    made = owner.post("harness_site/apikey/add/", name=secrets.token_hex(4), allowed="runs:read", tenant="default")
    return re.search(r"hk_[\w-]+", made.text)[0], re.search(r'href="/admin/([^"]+)history/', made.text)[1], made


def test_a_key_is_shown_only_once(owner, key):
    secret, path, made = key
    assert secret not in owner.text(f"{path}change/") + owner.text(f"{path}history/") + str(made.headers)


def test_a_key_has_only_the_chosen_scopes(site, key):
    client = site.client(key[0])
    assert client.get("/v1/runs").status_code == 200
    assert client.post("/v1/runs", json={"prompt": "Go."}).status_code == 403


def test_a_revoked_key_stops_working(site, owner, key):
    client = site.client(key[0])
    assert client.get("/v1/runs").status_code == 200
    owner.submit(f"{key[1]}revoke/")
    assert client.get("/v1/runs").status_code == 401


def test_harnesss_home_is_refused_as_a_workspace(site, owner):
    assert "cannot be a workspace" in problems(owner.post("runs/workspace/add/", path=site.home, tenant="default"))


def test_each_change_to_a_workspace_applies_to_the_next_run(site, owner, model, tmp_path):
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


def test_a_price_needs_both_rates(owner):
    assert "both the input and the output" in problems(
        owner.post("conversations/price/add/", model="half", input_usd=1)
    )


def test_a_price_is_used_for_the_next_run_and_in_homes_chart(site, owner):
    owner.submit("conversations/price/add/", model="own", input_usd=10_000, output_usd=0)
    assert site.wait(run_start(owner, model_name="own"))["cost_usd"] == 1
    assert re.search(r"<span>own</span><span>\$1.00</span>", owner.text(""))


def test_a_schedule_is_paused(site, owner):
    id = site.post("/v1/schedules", prompt="Go.", **YEARLY)["id"]
    owner.submit(f"runs/schedule/{id}/change/", **YEARLY)
    assert not site.get(f"/v1/schedules/{id}")["enabled"]


def test_a_schedule_is_deleted(site, owner):
    id = site.post("/v1/schedules", prompt="Go.", **YEARLY)["id"]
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


def test_a_recipes_name_is_unique_whatever_its_case(owner):
    steps = '[{"tool": "vault.list"}]'
    assert recipe_errors(owner, name="taken", steps=steps) == ""
    assert "recipe of that name" in recipe_errors(owner, name="TAKEN", steps=steps)


@only_embedded
def test_a_recipes_file_follows_the_changes_on_its_page(site, owner):
    absent, file = '[{"tool": "com.example.absent.read"}]', site.webharness_home / "recipes/kept.json"
    path = owner.submit("recipes/recipe/add/", name="kept", tenant="default", steps=absent, anyway="on")
    path = path.removesuffix("run/")
    words = "list keys\r\n\r\nshow keys"
    assert recipe_errors(owner, f"{path}change/", steps='[{"tool": "vault.list"}]', words=words) == ""
    assert json.loads(file.read_text())["triggers"] == ["list keys", "show keys"]
    owner.submit(f"{path}delete/", post="yes")
    assert not file.exists()


def upstream_command(**options):
    return shlex.join([sys.executable, upstream.__file__, json.dumps(options)])


def test_a_server_that_crashes_shows_its_stderr(owner, tmp_path):
    address = upstream_command(mode="crash", counter=str(tmp_path / "n"))
    path = owner.submit("mcp_gateway/server/add/", name="crashing", address=address, **SERVER).removesuffix("status/")
    page = owner.post(f"{path}restart/").text + owner.text(f"{path}status/")
    owner.submit(f"{path}delete/", post="yes")
    assert re.search("its stderr</h2><pre[^>]*>No licence was found", page)


def test_a_servers_variables_are_kept_and_never_shown(site, owner):
    fields = {"name": "tracker", "address": upstream_command(), "variables": "UPSTREAM_KEY=first-secret", **SERVER}
    path = owner.submit("mcp_gateway/server/add/", **fields).removesuffix("status/")
    form = owner.text(f"{path}change/")
    assert "first-secret" not in form

    hidden = re.search("UPSTREAM_KEY=[^<]+", form)[0]
    owner.submit(f"{path}change/", **fields | {"variables": hidden, "tier": "safe"})
    arguments = {"name": "wh_call", "arguments": {"tool": "tracker.whoami"}}
    answer = site.post("/mcp/gateway", jsonrpc="2.0", id=1, method="tools/call", params=arguments)
    owner.submit(f"{path}delete/", post="yes")
    assert "first-secret" in str(answer)


def test_malformed_addresses_cause_no_server_error(site, owner):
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


def test_home_says_that_its_costs_leave_out_a_model_with_no_price(new_daemon):
    owner = Visitor(daemon := new_daemon().start()).signed_in_as_owner()
    daemon.run("Hello.")
    assert "true cost" not in owner.text("")

    daemon.run("Hello.", model="house-model")
    assert "The true cost of some runs is unknown." in owner.text("")
