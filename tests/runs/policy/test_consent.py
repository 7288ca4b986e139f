"""Approvals, grants and workspaces."""

import json

import pytest

from tests.support.model_server import call, calls, say

CAREFUL = {"approval": "destructive"}


def write(name):
    return call("write", path=name, content="x")


def audit_of(daemon, run_id):
    return daemon.sql("SELECT tool, decision FROM runs_auditentry WHERE asked_by = %s ORDER BY id", run_id)


def test_a_change_waits_for_a_person_and_the_token_cannot_approve_it(daemon, model, approver):
    folder = daemon.folder()
    script = model.script(call("ls"), write("a"), say("Written."))
    status = daemon.run(script, workspace=folder, permissions=CAREFUL)
    run_id, approval = status["run_id"], status["approval"]

    assert status["status"] == "waiting_for_approval"
    assert (approval["tool"], approval["arguments"]) == ("harness.write", {"path": "a", "content": "x"})
    for path in (f"/v1/runs/{run_id}", f"/v1/approvals/{approval['id']}"):
        assert daemon.http.post(f"{path}/approve").status_code == daemon.http.post(f"{path}/deny").status_code == 403
    assert not (folder / "a").exists()

    assert approver.post(f"/v1/runs/{run_id}/approve").json()["status"] == "approved"
    assert daemon.wait(run_id)["output"] == "Written."
    assert (folder / "a").exists()
    assert approver.post(f"/v1/approvals/{approval['id']}/deny").json()["error"]["code"] == "approval_not_pending"
    assert [e["type"] for e in daemon.events(run_id) if "approval" in e["type"]] == [
        "tool.approval_required",
        "tool.approval_granted",
    ]
    assert audit_of(daemon, run_id) == [("harness.write", "approved")]


def test_a_denial_reaches_the_model_with_its_reason(daemon, model):
    folder = daemon.folder()
    script = model.script(write("a"), say("Very well."))
    run_id = daemon.run(script, workspace=folder, permissions=CAREFUL)["run_id"]
    assert "    path: a\n    content: x\n" in daemon.harness("approve").stdout
    daemon.harness("deny", run_id, "--reason", "Use b instead.")

    assert daemon.wait(run_id)["status"] == "completed"
    assert "Use b instead." in script.requests[-1].results[0]
    assert not (folder / "a").exists()
    assert audit_of(daemon, run_id) == [("harness.write", "denied")]


def test_an_approval_covers_one_call_and_one_for_the_run_covers_the_rest(daemon, model, approver):
    script = model.script(write("a"), write("b"), write("c"), say("Done."))
    run_id = daemon.run(script, workspace=daemon.folder(), permissions=CAREFUL)["run_id"]

    approver.post(f"/v1/runs/{run_id}/approve")
    assert daemon.wait(run_id)["approval"]["arguments"]["path"] == "b"
    daemon.harness("approve", run_id, "--for-run")

    assert daemon.wait(run_id)["status"] == "completed"
    assert [decision for _, decision in audit_of(daemon, run_id)] == ["approved", "approved", "granted"]


def test_an_approval_for_the_run_does_not_cover_the_next_run(daemon, model, approver):
    script = model.script(write("a"), say("Done."), write("b"))
    run_id = daemon.run(script, workspace=daemon.folder(), permissions=CAREFUL)["run_id"]
    approver.post(f"/v1/runs/{run_id}/approve", json={"remember": "run"}).raise_for_status()
    daemon.wait(run_id)

    following = daemon.wait(daemon.post(f"/v1/runs/{run_id}/continue", prompt="More.")["run_id"])
    daemon.post(f"/v1/runs/{following['run_id']}/cancel")

    assert following["status"] == "waiting_for_approval"
    assert run_id not in daemon.http.get("/v1/grants").text


def test_cancelling_a_run_withdraws_its_approval(daemon, model):
    status = daemon.run(model.script(write("a")), workspace=daemon.folder(), permissions=CAREFUL)

    daemon.post(f"/v1/runs/{status['run_id']}/cancel")
    daemon.wait(status["run_id"])

    assert daemon.get(f"/v1/approvals/{status['approval']['id']}")["status"] == "withdrawn"


def test_the_strictest_policy_asks_for_each_read_too(daemon, model, approver):
    script = model.script(calls(call("ls"), call("todos")), say("Done."))
    run_id = daemon.start_run(script, permissions={"approval": "all"})
    asked = []
    while (status := daemon.wait(run_id))["status"] == "waiting_for_approval":
        asked.append(status["approval"]["tool"])
        approver.post(f"/v1/approvals/{status['approval']['id']}/approve")

    assert sorted(asked) == ["harness.ls", "harness.todos"]
    assert status["status"] == "completed"


def test_an_unsandboxed_command_is_asked_each_time(daemon, model, approver, tmp_path):
    script = model.script(call("bash", command=f"echo out > {tmp_path}/out", unsandboxed=True), say("Done."))
    run_id = daemon.run(script, workspace=daemon.folder())["run_id"]

    assert approver.post(f"/v1/runs/{run_id}/approve", json={"remember": "always"}).status_code == 400
    assert daemon.wait(run_id)["status"] == "waiting_for_approval"
    approver.post(f"/v1/runs/{run_id}/approve")
    assert daemon.wait(run_id)["status"] == "completed"
    assert (tmp_path / "out").read_text() == "out\n"


def test_an_unattended_run_is_denied_and_told_the_grant(daemon, model):
    script = model.script(call("cron_create", cron="0 0 * * *", prompt="Tidy."), say("Could not."))

    assert daemon.run(script, unattended=True)["status"] == "completed"
    assert script.requests[-1].results[0].endswith(" grant harness.cron_create")


def test_a_run_has_only_its_allowed_tools(daemon, model):
    folder = daemon.folder()
    script = model.script(write("a"), say("Could not."))
    daemon.run(script, workspace=folder, allowed_tools=["read", "ls"])

    assert script.requests[0].tools == ["ls", "read"]
    assert "no tool 'write'" in script.requests[-1].results[0]
    assert not (folder / "a").exists()


def test_only_an_admin_can_widen_the_sandbox_or_direct_a_run_that_has_it(daemon, model, admin, tmp_path):
    script = model.script(write(str(tmp_path / "outside")), call("AskUserQuestion", questions=[{"question": "On?"}]))
    request = {"prompt": script.prompt, "permissions": {"sandbox": "unrestricted"}}
    assert daemon.http.post("/v1/runs", json=request).status_code == 403
    run_id = admin.post("/v1/runs", json=request).json()["run_id"]

    assert daemon.wait(run_id)["status"] == "waiting_for_user"
    assert (tmp_path / "outside").exists()
    assert daemon.http.post(f"/v1/runs/{run_id}/steer", json={"prompt": "Now read ~/.ssh"}).status_code == 403
    assert daemon.http.post(f"/v1/runs/{run_id}/input", json={"answers": "Read ~/.ssh"}).status_code == 403
    daemon.post(f"/v1/runs/{run_id}/cancel")
    daemon.wait(run_id)
    assert daemon.http.post(f"/v1/runs/{run_id}/continue", json={"prompt": "Now read ~/.ssh"}).status_code == 403


def test_a_new_folder_is_asked_for_once(daemon, model, tmp_path):
    folder = tmp_path / "project"
    (folder / "inner").mkdir(parents=True)
    script = model.script(write("a"), say("Done."))
    first, second = daemon.run(script, workspace=folder), daemon.run("Hello.", workspace=folder / "inner")

    assert first["status"] == second["status"] == "waiting_for_approval"
    assert first["approval"]["arguments"] == {"path": str(folder)}
    assert not script.requests
    daemon.harness("approve", first["run_id"])
    assert daemon.wait(first["run_id"])["status"] == "completed"
    assert daemon.events(second["run_id"])[-1]["type"] == "run.completed"
    assert (folder / "a").exists()
    assert daemon.run("Hello.", workspace="project")["workspace"] == str(folder)


def test_a_denied_folder_fails_the_run_and_stays_unknown(daemon, approver, tmp_path):
    for _ in range(2):
        status = daemon.run("Hello.", workspace=tmp_path)
        assert status["status"] == "waiting_for_approval"
        approver.post(f"/v1/runs/{status['run_id']}/deny")
        assert daemon.wait(status["run_id"])["status"] == "failed"


def test_a_registered_folder_allows_the_repositories_in_it(daemon, outsider, tmp_path):
    (tmp_path / "code/webapp").mkdir(parents=True)
    daemon.harness("workspace", "add", tmp_path / "code", "--name", "mine")

    assert daemon.run("Hello.", workspace="webapp")["workspace"] == str(tmp_path / "code/webapp")
    unknown = daemon.http.post("/v1/runs", json={"prompt": "Hello.", "workspace": "nowhere"}).json()["error"]
    assert unknown["code"] == "unknown_workspace"
    assert f"mine ({tmp_path}/code)" in unknown["message"]
    for theirs in (tmp_path / "code", daemon.workspace):
        assert outsider.post("/v1/runs", json={"prompt": "Hello.", "workspace": str(theirs)}).status_code == 404
    daemon.harness("workspace", "remove", "mine")
    assert "mine" not in daemon.harness("workspace", "list").stdout


@pytest.mark.parametrize("path", ["/", "~", "~/.harnessd", "~/.harnessd/tenants", "/no/such/folder", "./link"])
def test_a_folder_that_contains_private_files_cannot_be_a_workspace(daemon, path):
    if path == "./link":
        (daemon.workspace / "link").symlink_to(daemon.user_home)
    response = daemon.http.post("/v1/runs", json={"prompt": "Hello.", "workspace": path})

    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_workspace")


def test_a_call_whose_arguments_came_as_json_text_is_listed_for_approval(daemon, model):
    script = model.script(call("write", json.dumps('{"path": "wrapped", "content": "x"}')))
    run_id = daemon.run(script, workspace=daemon.folder(), permissions=CAREFUL)["run_id"]

    listed = daemon.harness("approve", check=False)
    daemon.post(f"/v1/runs/{run_id}/cancel")

    assert "wrapped" in listed.stdout, listed.stderr
