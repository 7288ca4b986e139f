from datetime import UTC, datetime

import pytest

from harness_site.auth.caller import owner
from recipes.schedules import next_time, schedule_update
from runs.models import Schedule
from tests.support.daemon import eventually
from tests.support.model_server import Hold, call, say


def firings(cron, zone, start, count):
    times = [datetime.fromisoformat(start)]
    for _ in range(count):
        times.append(next_time(cron, zone, times[-1]).astimezone(UTC))
    return [f"{time:%d %H:%M}" for time in times[1:]]


def test_a_daily_time_fires_once_on_the_days_when_the_clocks_change():
    assert firings("30 2 * * *", "Europe/Paris", "2027-03-27T00:00Z", 3) == ["27 01:30", "28 01:00", "29 00:30"]
    assert firings("30 2 * * *", "Europe/Paris", "2027-10-30T00:00Z", 3) == ["30 00:30", "31 00:30", "01 01:30"]
    assert firings("30 2 * * *", "Europe/Paris", "2027-10-31T01:10Z", 1) == ["01 01:30"]


def test_a_cron_alias_equals_its_five_fields():
    assert firings("@daily", "Asia/Tokyo", "2027-03-27T00:00Z", 2) == ["27 15:00", "28 15:00"]


@pytest.mark.parametrize(
    ("body", "told"),
    [
        ({"cron": "every day", "prompt": "x"}, "cron expression"),
        ({"cron": "0 9 * * * *", "prompt": "x"}, "6 fields"),
        ({"cron": "0 0 31 2 *", "prompt": "x"}, "cron expression"),
        ({"cron": "0 0 * * *", "prompt": "x", "timezone": "../Mars"}, "time zone"),
        ({"cron": "0 0 * * *"}, "exactly one"),
        ({"cron": "0 0 * * *", "run": {"prompt": "x", "permissions": {"sandbox": "local"}}}, "admin scope"),
        ({"cron": "0 0 * * *", "run": {"prompt": "x", "attempts": 2}}, "need a check"),
    ],
)
def test_a_schedule_that_could_not_work_is_refused(daemon, body, told):
    assert told in daemon.http.post("/v1/schedules", json=body).json()["error"]["message"]


def test_an_agent_schedules_a_task_with_consent_and_can_delete_it(daemon, model, approver):
    script = model.script(
        call("cron_create", cron="0 9 * * MON", prompt="Update the dependencies.", timezone="Asia/Tokyo"),
        call("cron_list"),
        lambda seen: call("cron_delete", schedule_id=seen.results[0].split()[1].rstrip(":")),
        say("Done."),
    )
    run_id = daemon.run(script)["run_id"]
    approver.post(f"/v1/runs/{run_id}/approve")
    daemon.wait(run_id)

    created, listed, deleted = script.requests[-1].results
    assert "00:00 UTC" in created
    assert created.removeprefix("Created ") in listed
    assert daemon.http.get(f"/v1/schedules/{deleted.split()[1].rstrip('.')}").status_code == 404


def scheduled_by_a_run(daemon, model, approver, prompt):
    """The ids of the run and of its schedule."""
    run_id = daemon.run(model.script(call("cron_create", cron="0 0 1 1 *", prompt=prompt), say("Done.")))["run_id"]
    approver.post(f"/v1/runs/{run_id}/approve")
    return run_id, daemon.outputs(run_id)[0].split()[1].rstrip(":")


def test_a_grant_for_a_scheduled_run_ends_with_that_run(daemon, model, approver):
    task = model.script(call("cron_create", cron="0 0 1 1 *", prompt="Again."), say("Done."))
    run_id, schedule_id = scheduled_by_a_run(daemon, model, approver, task.prompt)
    fired = daemon.wait(fired_now(daemon, schedule_id))["run_id"]

    approver.post(f"/v1/runs/{fired}/approve", json={"remember": "run"}).raise_for_status()

    assert daemon.wait(fired)["status"] == "completed"
    assert daemon.sql("SELECT tool FROM runs_grant WHERE only_for IN (%s, %s)", run_id, fired) == []


def test_a_schedule_pauses_when_the_run_that_made_it_is_deleted(daemon, model, approver):
    run_id, schedule_id = scheduled_by_a_run(daemon, model, approver, "Hello.")
    daemon.http.delete(f"/v1/conversations/{run_id}").raise_for_status()

    daemon.sql("UPDATE runs_schedule SET next_at = '2020-01-01 00:00:00' WHERE id = %s", schedule_id)

    assert "has been deleted" in eventually(lambda: daemon.get(f"/v1/schedules/{schedule_id}")["note"])
    assert not daemon.get(f"/v1/schedules/{schedule_id}")["enabled"]


def test_each_time_fires_once_across_a_restart_and_never_while_its_last_run_is_active(new_daemon, model):
    daemon = new_daemon(HARNESS_LEASE_SECONDS=1).start()
    hold = Hold()
    slow = model.script(say("Slow.", hold=hold))
    once = daemon.post("/v1/schedules", cron="0 0 1 1 *", prompt="Once.")
    often = daemon.post("/v1/schedules", cron="0 0 1 1 *", run={"prompt": slow.prompt, "max_steps": 3})
    daemon.kill()
    daemon.sql("UPDATE runs_schedule SET next_at = '2020-01-01 00:00:00'")
    # Every second: 1.0.0 stored a sixth field.
    daemon.sql("UPDATE runs_schedule SET cron = '* * * * * *' WHERE id = %s", often["id"])
    daemon.start()

    assert "has not ended" in eventually(lambda: daemon.get(f"/v1/schedules/{often['id']}")["note"])
    assert not daemon.http.patch(f"/v1/schedules/{often['id']}", json={"enabled": False}).json()["enabled"]
    assert sorted(run["prompt"] for run in daemon.get("/v1/runs")["runs"]) == [slow.prompt, "Once."]
    fired = daemon.get(f"/v1/schedules/{once['id']}")
    assert fired["next_at"] == once["next_at"]
    assert daemon.wait(fired["last_id"])["status"] == "completed"


def updated(change, **stored):
    Schedule.objects.create(id="s", tenant="default", cron="@daily", caller=owner(), **stored)
    return schedule_update(caller=owner(), schedule_id="s", **change)


@pytest.mark.parametrize(("change", "is_still_due"), [({"name": "New"}, True), ({"cron": "@weekly"}, False)])
def test_a_time_that_is_due_is_dropped_only_if_the_times_change(db, change, is_still_due):
    due = datetime(2020, 1, 1, tzinfo=UTC)

    assert (updated(change, next_at=due).next_at == due) is is_still_due


def test_a_resumed_schedule_no_longer_says_that_it_is_paused(db):
    resumed = updated({"enabled": True}, note="Paused. Its key has been revoked.")

    assert (resumed.next_at > datetime.now(UTC), resumed.note) == (True, "")


def test_the_list_of_schedules_cannot_control_a_terminal(daemon):
    schedule_id = daemon.post("/v1/schedules", cron="0 0 1 1 *", prompt="Hello.", name="two\nlines")["id"]
    daemon.sql("UPDATE runs_schedule SET note = %s WHERE id = %s", "Skipped.\x1b[2J", schedule_id)

    [line] = [line for line in daemon.harness("schedule", "list").stdout.splitlines() if schedule_id in line]

    assert line.endswith(r"Skipped.\x1b[2J")


def fired_now(daemon, schedule_id):
    daemon.sql("UPDATE runs_schedule SET next_at = '2020-01-01 00:00:00' WHERE id = %s", schedule_id)
    return eventually(lambda: daemon.get(f"/v1/schedules/{schedule_id}")["last_id"])


def test_a_recipe_can_be_scheduled(daemon):
    steps = [{"tool": "harness.list_runs", "args": {"limit": "$count"}}]
    daemon.post("/v1/recipes", name="scheduled", steps=steps)
    assert daemon.http.post("/v1/schedules", json={"cron": "* * * * *", "recipe": "unheard_of"}).status_code == 404
    schedule = daemon.post("/v1/schedules", cron="@monthly", recipe="scheduled", params={"count": 1})
    path = f"/v1/schedules/{schedule['id']}"

    job_id = fired_now(daemon, schedule["id"])
    assert daemon.http.delete(path).status_code == 204
    eventually(lambda: daemon.get(f"/v1/jobs/{job_id}")["status"] == "completed")


def test_from_a_terminal_a_recipe_is_scheduled_in_the_current_folder(daemon, tmp_path):
    (tmp_path / "here.txt").touch()
    daemon.post("/v1/recipes", name="look", steps=[{"tool": "harness.ls"}])

    said = daemon.harness("schedule", "add", "@monthly", "--recipe", "look", cwd=tmp_path).stdout
    path = f"/v1/schedules/{said.split()[0]}"
    job_id = fired_now(daemon, said.split()[0])
    daemon.harness("schedule", "remove", said.split()[0])

    assert "now a workspace" in said
    assert "here.txt" in eventually(lambda: daemon.get(f"/v1/jobs/{job_id}").get("result"))
    assert daemon.http.get(path).status_code == 404
