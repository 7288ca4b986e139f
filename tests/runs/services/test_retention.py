"""A daemon that starts on a home whose past is older than it keeps."""

import os

from tests.support.daemon import eventually, read_events
from tests.support.gateway import step
from tests.support.model_server import call, say

LONG_AGO = "2001-01-01 00:00:00"


def test_only_old_and_finished_things_are_deleted(new_daemon, model):
    daemon = new_daemon().start()

    def sql(statement, *parameters):
        return [row[0] for row in daemon.sql(statement, *parameters)]

    def job(tool, status, **args):
        name = daemon.post("/v1/recipes", name=status, steps=[step(f"io.webharness.canary.{tool}", **args)])["name"]
        job_id = daemon.post(f"/v1/recipes/{name}/run")["id"]
        eventually(lambda: daemon.get(f"/v1/jobs/{job_id}")["status"] == status)
        return job_id

    folders = [daemon.folder(), daemon.folder()]
    old, new = (
        daemon.run(model.script(call("bash", command="echo $HOME > home"), say("Done.")), workspace=folder)["run_id"]
        for folder in folders
    )
    idle, used = ((folder / "home").read_text().strip() for folder in folders)
    ended, waiting = job("vault.list", "completed"), job("vault.read", "consent_pending", key="k")
    half_deleted = daemon.run("Hello.")["run_id"]
    whole = daemon.events(old)
    daemon.stop()
    sql("UPDATE runs_run SET ended_at = %s WHERE id = %s", LONG_AGO, old)
    sql("UPDATE conversations_conversation SET delete_at = %s WHERE id = %s", LONG_AGO, half_deleted)
    sql("UPDATE runs_auditentry SET created_at = %s WHERE asked_by != %s", LONG_AGO, new)
    sql("UPDATE recipes_job SET ended_at = %s WHERE id = %s", LONG_AGO, ended)
    sql("INSERT INTO django_session VALUES ('old', '', %s), ('new', '', '2999-01-01 00:00:00')", LONG_AGO)
    columns = "id, only_for, created_at, tenant, key, tool, fingerprint, given_by"
    for only_for in ("", "conn_gone", ended, waiting):
        sql(f"INSERT INTO runs_grant ({columns}) VALUES (%s, %s, %s, '', '', '', '', '')", only_for, only_for, LONG_AGO)
    os.makedirs(f"{idle}/go/module")
    os.symlink(folders[0], f"{idle}/go/link")
    os.chmod(f"{idle}/go", 0o500)
    os.utime(idle, (0, 0))

    daemon.start()
    eventually(lambda: not list(daemon.home.glob(f"cache/{os.path.basename(idle)}*")))
    eventually(lambda: sql("SELECT id FROM recipes_job") == [waiting])

    assert daemon.events(old) == whole[-1:]
    with daemon.http.stream("GET", f"/v1/runs/{old}/events", headers={"Last-Event-ID": f"{old}:1"}) as response:
        assert list(read_events(response)) == whole[-1:]
    assert daemon.get(f"/v1/runs/{old}")["messages"][-1]["content"] == "Done."
    assert len(daemon.events(new)) == len(whole)
    assert sql("SELECT asked_by FROM runs_auditentry") == [new]
    assert sql("SELECT session_key FROM django_session") == ["new"]
    assert set(sql("SELECT only_for FROM runs_grant")) == {"", waiting}
    assert sql("SELECT status FROM runs_approval") == ["pending"]
    assert sorted(sql("SELECT id FROM conversations_conversation")) == [old, new]
    assert os.path.isdir(used)
    assert (folders[0] / "home").exists()
