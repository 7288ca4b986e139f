"""The forms that start a run, now or on a schedule."""

import json

import pytest

from tests.admin.conftest import YEARLY, problems, run_start
from tests.support.trees import repository


def is_workspace(site, folder):
    return bool(site.sql("SELECT 1 FROM runs_workspace WHERE path = %s", str(folder)))


def test_a_refused_run_is_shown_as_typed_with_the_services_error(owner):
    refused = owner.post("runs/run/add/", prompt="A long task, typed with care.", folder="nowhere")
    assert "'nowhere' names no workspace" in problems(refused)
    assert "A long task, typed with care.</textarea>" in refused.text


def test_a_prompts_line_ends_are_stored_as_newlines(site, owner):
    run_id = run_start(owner, "One\r\ntwo")
    assert site.get(f"/v1/runs/{run_id}")["prompt"] == "One\ntwo"


def test_the_run_gets_the_forms_settings(site, owner):
    folder = repository(site.folder(), {"a": ""})
    run_id = run_start(owner, folder=folder, check="true", attempt_count=2, deliver="pull_request", step_limit=7)
    site.http.post(f"/v1/runs/{run_id}/cancel")

    request = json.loads(site.sql("SELECT request FROM runs_run WHERE id = %s", run_id)[0][0])
    wanted = {"check": "true", "attempts": 2, "deliver": "pull_request", "max_steps": 7}
    assert {name: request[name] for name in wanted} == wanted


def test_the_owner_is_not_asked_about_a_folder_that_they_typed(site, owner, tmp_path):
    assert site.wait(run_start(owner, folder=tmp_path))["status"] == "completed"
    assert is_workspace(site, tmp_path)


def test_a_colleagues_new_folder_needs_approval(site, staff_with, tmp_path):
    status = site.wait(run_start(staff_with("add_run"), folder=tmp_path))
    site.post(f"/v1/runs/{status['run_id']}/cancel")
    assert (status["status"], is_workspace(site, tmp_path)) == ("waiting_for_approval", False)


@pytest.mark.parametrize("wrong", [{"attempt_count": 2}, {"model_name": "unpriced", "cost_limit": 1}])
def test_a_refused_form_adds_no_workspace(site, owner, tmp_path, wrong):
    assert problems(owner.post("runs/run/add/", prompt="Go.", folder=repository(tmp_path, {"a": ""}), **wrong))
    assert not is_workspace(site, tmp_path)


def test_the_form_makes_a_new_conversation_whatever_id_is_sent(site, owner):
    run_id = run_start(owner, conversation_id=site.run("Go.")["run_id"])
    assert site.get(f"/v1/runs/{run_id}")["conversation_id"] == run_id


def test_the_form_that_a_conversation_links_to_continues_it(site, owner):
    first = site.run("Go.")["run_id"]
    assert site.get(f"/v1/runs/{run_start(owner, query=f'?conversation_id={first}')}")["conversation_id"] == first


def test_a_deleted_conversation_is_not_continued(owner):
    assert "has been deleted" in problems(owner.post("runs/run/add/?conversation_id=gone", prompt="More."))


def test_a_schedules_run_gets_the_forms_check_and_worktree(site, owner):
    folder = repository(site.folder(), {"a": ""})
    owner.submit(
        "runs/schedule/add/", name=folder.name, prompt="Go.", folder=folder, check="true", in_a_worktree="on", **YEARLY
    )
    [run] = [each["run"] for each in site.get("/v1/schedules")["schedules"] if each["name"] == folder.name]
    assert (run["workspace"], run["check"], run["workspace_type"]) == (str(folder), "true", "worktree")


def test_the_folder_of_the_owners_schedule_becomes_a_workspace(site, owner, tmp_path):
    owner.submit("runs/schedule/add/", prompt="Go.", folder=tmp_path, **YEARLY)
    assert is_workspace(site, tmp_path)
