"""A process that has another copy of a workspace, at the same path, leaves it alone."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest

from tests.support.daemon import Daemon, eventually
from tests.support.gateway import step
from tests.support.model_server import call, say
from tests.support.needs import need, only_scaled_out
from tests.support.trees import repository

pytestmark = only_scaled_out

OWN_MOUNTS = ["unshare", "--map-root-user", "--mount"]


def with_copy(server, copy):
    """A process of the same home, which sees `copy` in the workspace's place."""
    twin = server.twin()
    mounted = [*OWN_MOUNTS, "sh", "-c", 'mount --bind "$1" "$2" && shift 2 && exec "$@"', "sh", copy, server.workspace]
    launch = twin.launch
    twin.launch = lambda command, greeting: launch([*mounted, *command], greeting)
    return twin


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def cluster(model, tmp_path_factory):
    """A server, and a worker that has a copy. Two runs ended before the copy was made."""
    need(shutil.which("unshare") and subprocess.run([*OWN_MOUNTS, "true"]).returncode == 0, "mount namespaces")
    server = Daemon(tmp_path_factory.mktemp("folders"), model, HARNESS_LEASE_SECONDS=2)
    try:
        worker = server.start(None, "--web-only").twin().work()
        folder, copy = repository(server.folder(), {"a": "one\n"}), server.root / "copy"
        ended = [
            server.run(model.script(call("write", path=path, content="x"), say("Done.")), workspace=folder, **how)
            for path, how in (("branch", {"workspace_type": "worktree"}), ("direct", {}))
        ]
        worker.stop()
        subprocess.run(["cp", "-a", server.workspace, copy], check=True)
        before = files_in(copy)
        with_copy(server, copy).work()
        yield SimpleNamespace(server=server, folder=folder, copy=copy, ended=[run["run_id"] for run in ended])
        assert files_in(copy) == before
    finally:
        server.stop_all()


def start_all(cluster, model, name):
    """A run, a job, and a run that a worker starts for a schedule. Each writes a file."""
    server, folder = cluster.server, str(cluster.folder)

    def script(path):
        return model.script(call("write", path=path, content="x"), say("Done."))

    run_id = server.start_run(script(f"{name}-run"), workspace=folder)
    server.post("/v1/recipes", name=name, steps=[step("harness.write", path=f"{name}-job", content="x")])
    owner = server.client(server.key("admin"))
    job_id = owner.post(f"/v1/recipes/{name}/run", json={"workspace": folder}).json()["id"]
    schedule = server.post("/v1/schedules", cron="0 0 1 1 *", prompt=script(f"{name}-timed").prompt, workspace=folder)
    server.sql("UPDATE runs_schedule SET next_at = '2001-01-01' WHERE id = %s", schedule["id"])
    timed_id = eventually(lambda: server.get(f"/v1/schedules/{schedule['id']}")["last_id"])
    return owner, [run_id, timed_id], job_id


def test_work_that_no_worker_shares_the_folder_of_fails_and_says_why(cluster, model):
    owner, run_ids, job_id = start_all(cluster, model, "alone")

    for run_id in run_ids:
        assert "is not the folder that" in cluster.server.wait(run_id)["error"]
    error = eventually(lambda: owner.get(f"/v1/jobs/{job_id}").json().get("error"))
    assert error["code"] == "workspace_not_shared"


def test_a_worker_that_shares_the_folder_gets_the_work(cluster, model):
    worker = cluster.server.twin().work()
    owner, run_ids, job_id = start_all(cluster, model, "shared")
    approvals = eventually(lambda: owner.get("/v1/approvals?status=pending").json()["approvals"])
    owner.post(f"/v1/approvals/{approvals[0]['id']}/approve")

    assert [cluster.server.wait(run_id)["output"] for run_id in run_ids] == ["Done."] * 2
    eventually(lambda: owner.get(f"/v1/jobs/{job_id}").json()["status"] == "completed")
    assert {path.name for path in cluster.folder.glob("shared-*")} == {"shared-run", "shared-job", "shared-timed"}
    worker.stop()


def test_a_server_with_a_copy_refuses_diff_undo_and_apply(cluster):
    server, (on_branch, direct) = with_copy(cluster.server, cluster.copy).start(None, "--web-only"), cluster.ended
    answers = [
        server.http.get(f"/v1/runs/{direct}/diff"),
        server.http.post(f"/v1/runs/{direct}/undo"),
        server.http.post(f"/v1/runs/{on_branch}/apply"),
    ]
    server.stop()

    assert [answer.json()["error"]["code"] for answer in answers] == ["workspace_not_shared"] * 3
    assert cluster.server.post(f"/v1/runs/{direct}/undo")["restored"] == ["direct"]
