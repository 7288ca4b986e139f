"""A home that release 1.0.0 filled with its own code, taken from this repository's history."""

import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.admin.conftest import Visitor
from tests.support import servers
from tests.support.daemon import Daemon, eventually
from tests.support.gateway import canary_use, step
from tests.support.model_server import call, say
from tests.support.needs import need
from tests.support.trees import repository

RELEASE = "e66e105"
PACKAGES = ("harness_site", "conversations", "runs", "recipes", "mcp_gateway")
SECRET = "the-vault-s-own-word"
FILES = {"edited.txt": "one\ntwo\n", "removed.txt": "gone\n", "by_command.txt": "before\n"}


def empty_database():
    return servers.scale_out(is_empty=True) if servers.IS_SCALED_OUT else {}


def release_unpack(folder):
    archive = subprocess.run(["git", "archive", RELEASE, *PACKAGES], cwd=Path(__file__).parents[2], capture_output=True)
    need(archive.returncode == 0, f"this repository's history, back to {RELEASE}")
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def fill(daemon, model):
    """Make one of everything."""
    made = SimpleNamespace(owner_key=daemon.key("admin"), other_key=daemon.key("runs:read", tenant="other"))
    daemon.http.headers["Authorization"] = f"Bearer {made.owner_key}"
    canary_use(daemon.http, "vault.write", key="word", value=SECRET)
    canary_use(daemon.http, "sql.execute", sql="CREATE TABLE notes (text); INSERT INTO notes VALUES ('kept')")

    def changes():
        return model.script(
            call("edit", path="edited.txt", old_text="two", new_text="2"),
            call("bash", command="rm removed.txt; echo after > by_command.txt; printf '\\0\\1' > new.bin"),
            say("Remember zanzibar."),
        )

    made.folder, made.repository = repository(daemon.folder(), FILES), repository(daemon.folder(), FILES)
    made.changed = daemon.run(changes(), workspace=made.folder)["run_id"]
    made.worktree = daemon.run(changes(), workspace=made.repository, workspace_type="worktree")["run_id"]
    made.fork = daemon.post(f"/v1/conversations/{made.changed}/fork")["conversation_id"]
    asks = model.script(call("AskUserQuestion", questions=[{"question": "Which?"}]), say("Answered."))
    made.asking = daemon.run(asks, workspace=daemon.folder())["run_id"]
    asks = model.script(
        call("bash", command="touch live"), call("AskUserQuestion", questions=[{"question": "More?"}]), say("No.")
    )
    made.live_worktree = daemon.run(asks, workspace=made.repository, workspace_type="worktree")["run_id"]
    made.guarded_folder = daemon.folder()
    writes = model.script(call("write", path="allowed.txt", content="yes"), say("Written."))
    made.guarded = daemon.run(writes, workspace=made.guarded_folder, permissions={"approval": "all"})["run_id"]

    waits = model.script(call("AskUserQuestion", questions=[{"question": "Now?"}]))
    starts = step("harness.start_run", "run", prompt=waits.prompt)
    daemon.post("/v1/recipes", name="kept", steps=[starts, step("harness.wait_for_run", run_id="$run.run_id")])
    made.job = daemon.post("/v1/recipes/kept/run")["id"]
    [jobs_run] = eventually(lambda: [run for run in daemon.get("/v1/runs")["runs"] if waits.marker in run["prompt"]])
    made.jobs_run = daemon.wait(jobs_run["id"])["run_id"]
    daemon.post("/v1/schedules", cron="0 0 1 1 *", prompt="Tidy up.", timezone="Europe/Paris")
    daemon.post("/v1/schedules", cron="0 0 1 1 *", recipe="kept")
    daemon.post("/v1/mcp/servers", name="kept", command="false", env={"TOKEN": SECRET}, enabled=False)
    made.schedule = superusers_schedule(daemon, "leaver")
    return made


def superusers_schedule(daemon, name):
    """The id of a schedule that a new superuser of that name made in the admin."""
    visitor = Visitor(daemon)
    visitor.http.get(daemon.harness("login").stdout.strip(), follow_redirects=True)
    visitor.submit("runs/schedule/add/", name=name, cron="0 0 1 1 *", timezone="UTC", prompt="Go.")
    daemon.sql("UPDATE auth_user SET username = %s WHERE username = 'owner'", name)
    return daemon.sql("SELECT id FROM runs_schedule WHERE name = %s", name)[0][0]


def read_all(daemon):
    """What the API says of all that is stored, by route."""
    routes = [
        f"/v1/{name}" for name in ("runs", "conversations", "approvals", "grants", "schedules", "recipes", "jobs")
    ]
    routes += ["/v1/recipes/kept", "/v1/mcp/servers/kept", "/v1/webhook-secret"]
    for run in daemon.get("/v1/runs")["runs"]:
        routes += [f"/v1/runs/{run['id']}{part}" for part in ("", "/summary", "/diff")]
    for each in daemon.get("/v1/conversations")["conversations"]:
        routes.append(f"/v1/conversations/{each['id']}/messages")
    routes += [f"/v1/jobs/{job['id']}" for job in daemon.get("/v1/jobs")["jobs"]]
    return {route: daemon.get(route) for route in routes}


@pytest.fixture(scope="package")
def upgraded(model, tmp_path_factory):
    """Today's daemon on that home. `made` has the ids, `before` what 1.0.0 answered, and `after` what this one does."""
    release = release_unpack(tmp_path_factory.mktemp("release"))
    daemon = Daemon(tmp_path_factory.mktemp("upgrade"), model, PYTHONPATH=release, **empty_database())
    try:
        daemon.made = fill(daemon.start(), model)
        assert not daemon.sql("SELECT 1 FROM django_migrations WHERE app = 'runs' AND name != '0001_initial'")
        daemon.before, daemon.events_before = read_all(daemon), daemon.events(daemon.made.changed)
        # After the reading, since the upgrade changes it. Deleting a user deletes their entries in the log.
        daemon.made.orphan = superusers_schedule(daemon, "deleted")
        daemon.sql("DELETE FROM django_admin_log WHERE object_id = %s", daemon.made.orphan)
        daemon.harness("backup", daemon.root / "backup.zip")
    finally:
        daemon.stop()
    del daemon.env["PYTHONPATH"]
    with daemon.serving():
        daemon.http.headers["Authorization"] = f"Bearer {daemon.made.owner_key}"
        daemon.orphan = daemon.get(path := f"/v1/schedules/{daemon.made.orphan}")
        daemon.http.delete(path)
        daemon.after = read_all(daemon)
        yield daemon
