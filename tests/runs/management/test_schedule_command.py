"""`harness schedule`."""

from tests.support.daemon import eventually
from tests.support.model_server import call, say
from tests.support.trees import repository, sh

RARELY = "0 0 29 2 *"


def test_a_schedule_takes_the_options_of_run_with_the_terminals_rights(daemon, model):
    script, folder = model.script(call("write", path="a", content="x"), say("Wrote it.")), daemon.folder()
    options = ("--prompt", script.prompt, "--check", "test -f a", "--sandbox", "local")
    schedule_id = daemon.harness("schedule", "add", "@monthly", *options, cwd=folder).stdout.split()[0]
    daemon.sql("UPDATE runs_schedule SET next_at = '2001-01-01 00:00:00' WHERE id = %s", schedule_id)
    daemon.wait(eventually(lambda: daemon.get(f"/v1/schedules/{schedule_id}")["last_id"]))
    daemon.http.delete(f"/v1/schedules/{schedule_id}")

    assert "Check     passed: test -f a" in daemon.harness("show", "last", cwd=folder).stdout


def test_scheduling_a_push_names_the_grant_that_it_needs(daemon):
    folder = repository(daemon.folder(), {"a": ""})
    sh(folder, f"git remote add origin {folder}")
    said = daemon.harness("schedule", "add", RARELY, "--prompt", "Go", "--push", cwd=folder).stdout
    daemon.http.delete(f"/v1/schedules/{said.split()[0]}")

    assert f"grant harness.push:{folder}" in said


def test_a_schedule_is_paused_resumed_and_removed_by_a_part_of_its_id(daemon):
    schedule_id = daemon.post("/v1/schedules", cron=RARELY, prompt="Go")["id"]

    def after(action):
        daemon.harness("schedule", action, schedule_id[-8:])
        return daemon.http.get(f"/v1/schedules/{schedule_id}")

    assert after("pause").json()["enabled"] is False
    assert after("resume").json()["enabled"] is True
    assert after("remove").status_code == 404
