"""A run or schedule acts with the rights that its maker has now, and a conversation keeps its settings."""

import json
import re
import secrets

import pytest

from tests.admin.conftest import YEARLY, problems, run_start
from tests.support.daemon import eventually, read_events
from tests.support.model_server import Hold, call, calls, say

RUNS = ("add_run", "view_run")


def start(visitor, script, **fields):
    return run_start(visitor, script.prompt, **fields)


def fired(site, schedule_id):
    """The schedule, after its time has come."""
    site.sql("UPDATE runs_schedule SET next_at = '2020-01-01 00:00:00' WHERE id = %s", schedule_id)
    path = f"/v1/schedules/{schedule_id}"
    return eventually(lambda: not str((now := site.get(path))["next_at"]).startswith("2020") and now)


@pytest.mark.parametrize("may_delete", [False, True])
def test_a_colleagues_run_deletes_a_schedule_only_if_they_may(site, staff_with, model, may_delete):
    schedule = site.post("/v1/schedules", prompt="Go.", **YEARLY)["id"]
    colleague = staff_with(*RUNS, *["delete_schedule"] * may_delete)

    [output] = site.outputs(start(colleague, model.script(call("cron_delete", schedule_id=schedule), say("Done."))))
    assert (f"Deleted {schedule}." if may_delete else "lacks the permission “Delete schedule”") in output
    assert site.http.get(f"/v1/schedules/{schedule}").is_success != may_delete


def test_a_colleagues_run_cannot_search_conversations_that_they_may_not_view(site, staff_with, model):
    script = model.script(call("search_conversations", query="anything"), say("Done."))
    assert "“View conversation”" in site.outputs(start(staff_with(*RUNS), script))[0]


def test_a_colleagues_commands_get_none_of_a_workspaces_variables(site, owner, staff_with, model):
    owner.submit("runs/workspace/add/", path=(folder := site.folder()), tenant="default", variables="REGION=north")
    script = model.script(call("bash", command="echo region:$REGION:"), say("Done."))
    assert "region::" in site.outputs(start(staff_with(*RUNS), script, folder=folder))[0]


def test_a_run_stops_when_its_maker_may_no_longer_start_one(site, staff_with, model):
    hold, folder = Hold(), site.folder()
    script = model.script(calls(call("write", path="late.txt", content="x"), hold=hold), say("Done."))
    run_id = start(staff_with(*RUNS), script, folder=folder)
    eventually(lambda: script.requests)
    staff_with("view_run")
    hold.release()

    status = site.wait(run_id)
    assert (status["status"], list(folder.iterdir())) == ("failed", [])
    assert "colleague, who started it, lacks the permission “Add run”" in status["error"]


@pytest.mark.parametrize("as_superuser", [False, True])
def test_a_schedule_pauses_when_its_maker_loses_their_rights(site, owner, staff_with, as_superuser):
    maker, name = staff_with(*RUNS, "*_schedule"), secrets.token_hex(4)
    site.sql("UPDATE auth_user SET is_superuser = %s WHERE username = 'colleague'", as_superuser)
    maker.submit("runs/schedule/add/", name=name, cron="0 0 1 1 *", timezone="UTC", prompt="Go.")
    [(id,)] = site.sql("SELECT id FROM runs_schedule WHERE name = %s", name)
    staff_with("view_schedule", "add_schedule")

    schedule = fired(site, id)
    assert (schedule["enabled"], schedule["last_id"]) == (False, None)
    assert ("is not a superuser" if as_superuser else "“Add run”") in schedule["note"]
    assert re.search(r">\s*colleague\s*<", owner.text(f"runs/schedule/{id}/change/"))


def test_revoking_a_key_ends_its_stream_at_once_and_then_its_run(site, owner, model):
    made = owner.post("harness_site/apikey/add/", name="leaving", allowed=["runs:read", "runs:write"], tenant="default")
    client, hold = site.client(re.search(r"hk_[\w-]+", made.text)[0]), Hold()
    script = model.script(calls(call("ls"), hold=hold), say("Done."))
    run_id = client.post("/v1/runs", json={"prompt": script.prompt}).json()["run_id"]
    eventually(lambda: script.requests)

    with client.stream("GET", f"/v1/runs/{run_id}/events", timeout=10) as response:
        owner.submit(re.search(r'href="/admin/([^"]+)history/', made.text)[1] + "revoke/")
        assert "run.failed" not in [event["type"] for event in read_events(response)]
    hold.release()
    assert "has been revoked" in site.wait(run_id)["error"]


SAFEGUARDS = {"sandbox": "workspace", "approval": "destructive", "network": "deny"}


def stored(site, run_id):
    site.wait(run_id)
    [(model, folder, cap, caller, request)] = site.sql(
        "SELECT model, workspace, max_cost_usd, caller, request FROM runs_run WHERE id = %s", run_id
    )
    return model, folder, cap, json.loads(caller)["permissions"], json.loads(request).get("system_prompt")


def test_a_fork_of_a_fork_keeps_the_settings_even_when_the_original_is_gone(site, model):
    settings = {"model": "gpt-4o-mini", "max_cost_usd": 0.5, "system_prompt": "Be brief.", "permissions": SAFEGUARDS}
    first = site.start_run("Go.", workspace=site.folder(), **settings)
    wanted = stored(site, first)
    fork = site.post(f"/v1/conversations/{first}/fork")["conversation_id"]
    second = site.post(f"/v1/conversations/{fork}/fork")["conversation_id"]
    for gone in (first, fork):
        assert site.http.delete(f"/v1/conversations/{gone}").is_success

    again = {"conversation_id": second, "idempotency_key": second}
    assert stored(site, run_id := site.start_run("More.", **again)) == wanted
    assert site.start_run("More.", **again) == run_id


def test_a_fork_is_compacted_by_its_own_model(site, model):
    folder = site.folder()
    (folder / "notes.txt").write_text("A line of notes.\n" * 200)
    reads = [call("read", path="notes.txt", offset=line) for line in range(1, 13)]
    script = model.script(*reads, say("Done."), summary=say("It read the notes."))
    run_id = site.run(script, workspace=folder, model="kept-here")["run_id"]

    fork = site.post(f"/v1/conversations/{run_id}/fork")["conversation_id"]
    assert site.post(f"/v1/conversations/{fork}/compact")["compacted"]
    [(details,)] = site.sql(
        "SELECT details FROM conversations_message WHERE conversation_id = %s AND role = 'summary'", fork
    )
    assert json.loads(details)["model"].endswith("kept-here")


def test_the_form_for_a_next_run_shows_the_limits_and_safeguards_with_the_sandbox_on(site, owner):
    settings = {"model_name": "gpt-4o-mini", "cost_limit": 0.5, "system_prompt": "Be brief.", "network": "deny"}
    site.wait(first := run_start(owner, sandbox="local", approval="destructive", **settings))

    form = owner.text("runs/run/add/", conversation_id=first)
    assert [text for text in ('value="0.5"', "Be brief.</textarea>") if text not in form] == []
    assert {"destructive", "deny", "local"} & set(re.findall(r'"(\w+)" selected', form)) == {"destructive", "deny"}


def test_the_form_for_a_next_run_is_only_for_those_who_may_view_the_conversation(site, staff_with):
    assert staff_with(*RUNS).get("runs/run/add/", conversation_id=site.run("Go.")["run_id"]).status_code == 403


def test_whoever_may_start_a_run_can_see_and_answer_their_own_and_no_other(site, staff_with, model):
    asking = call("AskUserQuestion", questions=[{"question": "Name?"}])
    other, colleague = site.run(model.script(asking)), staff_with("add_run")
    own = site.wait(start(colleague, model.script(asking, say("Done."))))

    def answer(status):
        return colleague.post(
            f"runs/run/{status['run_id']}/answer/", call_id=status["question"]["call_id"], **{"text-0": "A"}
        )

    assert ">Answer</button>" in colleague.text(f"runs/run/{own['run_id']}/change/")
    assert (answer(own).status_code, site.wait(own["run_id"])["status"]) == (200, "completed")
    refused = answer(other)
    assert (refused.status_code, 'href="/admin/"' in refused.text) == (403, True)
    assert "A superuser can give it to you" in problems(refused)
    site.post(f"/v1/runs/{other['run_id']}/cancel")


@pytest.mark.parametrize("permissions", [RUNS, ["add_run"]])
def test_home_lets_a_colleague_answer_only_their_own_question(site, staff_with, model, permissions):
    asking, colleague = call("AskUserQuestion", questions=[{"question": "Name?"}]), staff_with(*permissions)
    other, own = site.start_run(model.script(asking)), start(colleague, model.script(asking))
    for run_id in (other, own):
        site.wait(run_id)
    home = colleague.text("")
    for run_id in (other, own):
        site.post(f"/v1/runs/{run_id}/cancel")

    forms = re.findall(r'(?s)action="/admin/runs/run/(\w+)/answer/"(.*?)</form>', home)
    assert [run_id for run_id, form in forms if ">Answer</button>" in form] == [own]
    assert (other in home) == ("view_run" in permissions)


@pytest.mark.parametrize("permissions", [RUNS, ["add_run"]])
def test_a_colleague_can_follow_every_link_of_their_run(site, staff_with, model, permissions):
    colleague = staff_with(*permissions)
    site.wait(run_id := start(colleague, model.script(say("Done."))))
    links = set(re.findall(r'<a [^>]*href="/admin/([^"]*)"', colleague.text(f"runs/run/{run_id}/change/")))

    assert f"runs/run/{run_id}/changes/" in links
    assert [link for link in links if not colleague.get(link).is_success] == []


def test_the_user_form_warns_of_a_permission_that_allows_nothing_alone(site, owner):
    path = owner.submit("auth/user/add/", username="partial", usable_password="false")
    [(id,)] = site.sql("SELECT id FROM auth_permission WHERE codename = 'add_job'")
    saved = owner.post(path, username="partial", is_active="on", user_permissions=id)
    assert "“Add job” allows nothing without “View recipe”." in saved.text


def test_only_permissions_that_allow_something_are_offered(site, owner, staff_with):
    [(id,)] = site.sql("SELECT id FROM auth_user WHERE username = 'colleague'")
    form = owner.text(f"auth/user/{id}/change/")
    assert "Add job (with View recipe)" in form
    assert not re.search("(?i)add (workspace|approval|session)", form)
