"""Jobs, grants, the audit log and the lists show what happened."""

import base64
import html
import json
import re
import secrets

import pytest

from tests.admin.conftest import SERVER, buttons, problems, server_question, server_reply
from tests.support import upstream
from tests.support.daemon import eventually
from tests.support.model_server import Hold, call, say

HOOKED = {"prompt": "", "webhook_url": "https://hooks.example/ended?key=not-for-pages"}


def step(tool, **args):
    return {"tool": tool, "args": args}


def job_of(site, *steps, **body):
    name = secrets.token_hex(4)
    site.post("/v1/recipes", name=name, steps=steps)
    return site.post(f"/v1/recipes/{name}/run", **body)["id"]


def settled(site, job_id, after=None):
    """The job, once it has ended or asks something new."""

    def look():
        job = site.get(f"/v1/jobs/{job_id}")
        return job["status"] != "pending" and not (after and job.get("requires") == after["requires"]) and job

    return eventually(look)


def allow(owner, job, remember="once"):
    owner.submit(f"runs/approval/{job['requires']['approvalId']}/approve/", remember=remember)


def finished(site, owner, job_id):
    """The job's page, after approving each call."""
    job = settled(site, job_id)
    while job.get("requires"):
        allow(owner, job)
        job = settled(site, job_id, job)
    return html.unescape(owner.text(f"recipes/job/{job_id}/change/"))


def test_a_job_shows_each_call_with_its_variables_filled_in_and_its_result(site, owner):
    steps = [
        step("harness.bash", command="echo 'costs $5' $((6 * 7))nd") | {"resultKey": "first"},
        step("harness.bash", command="echo $((7 * 7))th ${first|shell}; exit 3"),
    ]
    page = finished(site, owner, job_of(site, *steps))

    assert [text for text in ("echo 'costs $5'", "th 'costs $5 42nd", "49th costs") if text not in page] == []
    assert "$$5" not in page


def test_a_job_links_to_its_images_and_long_results(site, owner):
    folder = site.folder()
    (folder / "dot.png").write_bytes(base64.b64decode(upstream.PNG))
    steps = [step("harness.read", path="dot.png"), step("harness.bash", command="seq 100000 104000")]
    page = finished(site, owner, job_of(site, *steps, workspace=str(folder)))

    assert owner.get(re.search(r'<img src="/admin/([^"]+)', page)[1]).content.startswith(b"\x89PNG")
    assert "104000\n" in owner.text(re.search(r'href="/admin/([^"]+)">This is only the start', page)[1]) + "\n"


def test_a_job_that_is_saved_as_a_recipe_keeps_its_workspace(site, owner):
    folder = site.folder()
    finished(site, owner, job_id := job_of(site, step("harness.bash", command="pwd"), workspace=str(folder)))
    recipe = owner.submit(f"recipes/job/{job_id}/keep/", name=folder.name)
    finished(site, owner, again := owner.submit(recipe.replace("/run/", "/start/")).split("/")[2])
    assert str(folder) in site.get(f"/v1/jobs/{again}")["result"]


def test_a_job_never_shows_what_it_would_write_to_a_vault(site, owner):
    steps = [step("vault.delete", key="old"), step("vault.write", key="new", value="$token")]
    settled(site, job_id := job_of(site, *steps, params={"token": "not-for-pages"}))
    page = owner.text(f"recipes/job/{job_id}/change/") + owner.post(f"recipes/job/{job_id}/cancel/").text

    assert "vault.write" in page
    assert "not-for-pages" not in page


def test_a_cancelled_job_is_not_shown_as_failed(site, owner):
    settled(site, job_id := job_of(site, step("vault.delete", key="old")))
    page = owner.post(f"recipes/job/{job_id}/cancel/").text
    assert (">cancelled</span>" in page, ">failed</span>" in page) == (True, False)


def test_a_remembered_approval_ends_when_the_tier_is_raised(site, owner, server):
    name, path = server.name, server.path
    finished(site, owner, job_of(site, step(f"{name}.echo", text="hi")))
    assert "Allowed without asking" in owner.text(f"{path}status/")

    owner.submit(f"{path}set_tool/", tool="echo", tier="dangerous", enabled="on")
    job_id = job_of(site, step(f"{name}.echo", text="hi"))
    assert settled(site, job_id)["status"] == "consent_pending"
    assert f"{name}.echo: tier dangerous (was sensitive), switched on, by owner" in owner.text("runs/auditentry/")
    owner.submit(f"recipes/job/{job_id}/cancel/")


def test_a_job_asks_again_once_its_grant_is_revoked(site, owner, server):
    name = server.name
    echo = step(f"{name}.echo", text="hi")
    first = settled(site, job_id := job_of(site, echo, step(f"{name}.whoami"), echo))
    allow(owner, first, "always")
    second = settled(site, job_id, first)
    [(id,)] = site.sql("SELECT id FROM runs_grant WHERE tool = %s AND only_for = ''", f"{name}.echo")
    owner.submit(f"runs/grant/{id}/revoke/")

    allow(owner, second)
    assert settled(site, job_id, second)["requires"]["capability"] == "echo"
    owner.submit(f"recipes/job/{job_id}/cancel/")


def test_an_approval_for_a_deleted_server_is_not_remembered(site, owner, server):
    name, path = server.name, server.path
    job = settled(site, job_of(site, step(f"{name}.echo", text="hi")))
    owner.submit(f"{path}delete/", post="yes")
    allow(owner, job)
    assert site.sql("SELECT id FROM runs_grant WHERE tool = %s", f"{name}.echo") == []


def test_a_misspelt_argument_of_a_servers_tool_is_named(owner, server):
    name = server.name
    fields = {"name": name, "tenant": "default", "enabled": "on"}
    misspelt = json.dumps([step(f"{name}.echo", text="hi", txet="ho")])
    assert "txet" in problems(owner.post("recipes/recipe/add/", steps=misspelt, **fields))


def test_a_recipe_that_is_refused_for_a_switched_off_tool_is_audited(site, owner, server):
    name, path = server.name, server.path
    site.post("/v1/recipes", name=name, steps=[step(f"{name}.echo", text="hi")])
    owner.submit(f"{path}set_tool/", tool="echo")
    assert site.http.post(f"/v1/recipes/{name}/run", json={}).status_code == 403
    assert f"tool_disabled, at step 1 of {name}" in owner.text("runs/auditentry/", q=f"{name}.echo")


def test_a_servers_question_is_answered_with_the_approve_command(site, server):
    job_id, approval_id = server_question(site, server, {"seats": {"type": "integer"}})
    site.harness("approve", approval_id, "--answer", "seats=2")
    assert server_reply(site, job_id) == {"seats": 2}


def test_a_server_that_is_down_is_not_called_a_success(owner):
    added = owner.post("mcp_gateway/server/add/", name="down", address="false", **SERVER)
    assert "could not connect" in added.text
    assert "successfully" not in added.text
    owner.submit(added.url.path.removeprefix("/admin/").replace("status", "delete"), post="yes")


@pytest.fixture
def denied(site, owner, model):
    """The id of a run whose command the owner has denied."""
    script = model.script(call("bash", command="make release"), say("Done."), prompt="Ship the release")
    status = site.run(script, permissions={"approval": "all"})
    owner.submit(f"runs/approval/{status['approval']['id']}/deny/", reason="Not on a Friday.")
    return site.wait(status["run_id"])["run_id"]


def test_the_list_of_approvals_shows_the_command_and_its_task(owner, denied):
    listed = owner.text("runs/approval/", q=denied)
    assert [text for text in ("make release", "Ship the release") if text not in listed] == []


def test_the_audit_log_says_who_denied_which_command_and_why(owner, denied):
    assert "<small>by owner: Not on a Friday. · make release</small>" in owner.text("runs/auditentry/", q=denied)


def test_the_audit_log_links_only_to_askers_that_have_a_page(site, owner, denied):
    direct = {"name": "wh_call", "arguments": {"tool": "vault.delete", "args": {"key": "a"}, "consent": "deny"}}
    site.post("/mcp/gateway", jsonrpc="2.0", id=1, method="tools/call", params=direct)

    page = owner.text("runs/auditentry/")
    assert "nobody could be asked" in page
    links = set(re.findall(r'class="link" href="/admin/([^"]+)"', page))
    assert f"runs/run/{denied}/change/" in links
    assert [link for link in links if owner.get(link).url.path != f"/admin/{link}"] == []


def test_a_cancelled_call_that_had_started_is_not_said_to_have_done_nothing(site, model):
    child = model.script(call("AskUserQuestion", questions=[{"question": "Name?"}]), call("bash", command="sleep 60"))
    run_id = site.start_run(model.script(call("spawn_agent", prompt=child.prompt)))
    eventually(lambda: child.requests)
    site.post(f"/v1/runs/{run_id}/cancel")
    assert "may have had some effect" in site.outputs(run_id)[0]


def test_an_old_conversation_is_found_behind_many_newer_matches(site, owner):
    old, new = (site.run(f"A wombat, {which}.")["run_id"] for which in ("old", "new"))
    site.sql(
        "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 600) "
        "INSERT INTO conversations_message (conversation_id, run_id, role, content, details, created_at) "
        "SELECT conversation_id, run_id, role, content, details, created_at FROM conversations_message, n "
        "WHERE run_id = %s AND role = 'user'",
        new,
    )
    for path in ("runs/run/", "conversations/conversation/"):
        assert list(dict.fromkeys(re.findall(r"/(run_\w+)/change/", owner.text(path, q="womb")))) == [new, old]


def test_all_of_a_conversations_runs_can_be_reached(site, owner):
    name = secrets.token_hex(4)
    ids = [site.start_run("Go.", conversation_id=name) for _ in range(31)]
    site.wait(ids[-1])
    path = f"conversations/conversation/{name}/change/"
    older = re.search(r'href="(\?runs_before=\w+)', owner.text(path))[1]
    assert f'<a href="/admin/runs/run/{ids[0]}/change/"' in owner.text(path + older)


def test_a_delivery_shows_where_it_goes_but_not_its_key(site, owner):
    run_id = site.run("Go.")["run_id"]
    site.sql("UPDATE runs_run SET request = %s WHERE id = %s", json.dumps(HOOKED), run_id)
    site.sql(
        "INSERT INTO runs_delivery (id, run_id, status, body, attempts, error, created_at, owner, epoch) "
        "VALUES ('dlv_shown', %s, 'failed', '{}', 1, '', '2026-01-01 00:00:00', '', 0)",
        run_id,
    )
    page = owner.text("runs/delivery/")
    assert "https://hooks.example/ended" in page
    assert "not-for-pages" not in page + owner.text("runs/delivery/dlv_shown/change/")


def test_the_button_for_a_new_folder_says_that_it_is_remembered(site, owner, tmp_path):
    status = site.run("Go.", workspace=tmp_path)
    page = owner.text(f"runs/approval/{status['approval']['id']}/change/")
    site.post(f"/v1/runs/{status['run_id']}/cancel")

    assert buttons(page) == ["Allow and remember", "Deny"]


def test_home_links_to_the_live_runs_that_it_does_not_list(site, owner, model):
    hold, name = Hold(), secrets.token_hex(4)
    ids = [site.start_run(model.script(say("Done.", hold=hold)), conversation_id=name) for _ in range(14)]
    home = owner.text("")
    listed = owner.text(re.search(r'Live runs<a class="link" href="/admin/([^"]+)', home)[1])
    hold.release()
    site.wait(ids[-1])

    assert (sum(id in home for id in ids), sum(id in listed for id in ids)) == (12, 14)


def test_the_list_of_users_shows_who_is_active(owner):
    owner.submit("auth/user/add/", username="inactive", usable_password="false")
    path = re.search(r'href="/admin/(auth/user/\d+/change/)', owner.text("auth/user/", q="inactive"))[1]

    def cell():
        return re.search(r"field-is_active.*?</td>", owner.text("auth/user/", q="inactive"), re.DOTALL)[0]

    assert "True" in cell()
    owner.submit(path, username="inactive")
    assert "False" in cell()
