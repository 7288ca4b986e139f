"""Something that Harness depends on fails for a while: its process, its servers, its disk, its model's provider."""

import resource
import signal
import time

import psutil
import pytest

from harness_site.db import OUTAGE, query, transaction
from tests.faults.team import SETTINGS, busy_team
from tests.runs.worker.test_resume import assert_log_is_whole
from tests.support import servers
from tests.support.daemon import eventually, read_events
from tests.support.model_server import Hold, call, fail, say
from tests.support.needs import only_scaled_out

# Embedded mode too: these are too slow for the default suite.
pytestmark = [only_scaled_out, pytest.mark.timeout(300)]


def test_a_process_that_freezes_past_its_lease_writes_nothing_more_and_nor_does_its_shell(new_daemon, model, mode):
    first = new_daemon(HARNESS_LEASE_SECONDS=3, **mode)
    folder = first.folder()
    script = model.script(
        call("bash", command="echo $$ > pid; while :; do echo >> log; sleep 0.02; done"), say("Done.")
    )
    if mode["REDIS_URL"]:
        frozen = first.twin().work()
        run_id = first.start(None, "--web-only").start_run(script, workspace=folder)
        eventually((folder / "log").exists)
        first.twin().work()
    else:
        frozen = first.start().twin()
        frozen.launch([first.script("harness"), "run", script.prompt], b"", cwd=folder)
        eventually((folder / "log").exists)
        run_id = first.get("/v1/runs")["runs"][0]["id"]
    shell = psutil.Process(int((folder / "pid").read_text()))

    freeze(frozen, first)
    try:
        first.wait_for_event(run_id, "run.resumed")
        written = (folder / "log").read_text()
        events = first.events(run_id)
    finally:
        frozen.process.send_signal(signal.SIGCONT)
    eventually(lambda: not shell.is_running())

    assert (folder / "log").read_text() == written
    assert first.events(run_id) == events
    assert_log_is_whole(events)
    assert events[-1]["payload"]["output"] == "Done."
    assert len(script.requests) == 2
    assert "outcome is unknown" in script.requests[-1].results[-1]
    assert (frozen.stop() if mode["REDIS_URL"] else frozen.process.wait(120)) == 0
    diff = first.get(f"/v1/runs/{run_id}/diff")
    assert ([file["path"] for file in diff["files"]], diff["not_captured"]) == (["log", "pid"], [])
    assert "Traceback" not in frozen.log


def freeze(process, daemon):
    """SQLite cannot take its lock from a frozen writer, so there it freezes between transactions."""
    if "DATABASE_URL" in daemon.env:
        return process.process.send_signal(signal.SIGSTOP)
    with daemon.sqlite() as database:
        database.execute("BEGIN IMMEDIATE")
        process.process.send_signal(signal.SIGSTOP)
        return eventually(lambda: psutil.Process(process.process.pid).status() == psutil.STATUS_STOPPED)


def test_workers_that_freeze_at_any_moment_stop_nobody_and_work_again_afterwards(new_daemon, model):
    server = new_daemon(**SETTINGS).start(None, "--web-only")
    workers = [server.twin().work(), server.twin().work()]
    with busy_team([server], model):
        for worker in workers * 2:
            worker.process.send_signal(signal.SIGSTOP)
            try:
                time.sleep(6)  # Long enough for Procrastinate to give it up too.
                # Elsewhere, since it may hold the file lock of the team's workspace.
                assert server.run("Hello.", workspace=server.folder())["output"] == "Done."
            finally:
                worker.process.send_signal(signal.SIGCONT)


def test_the_database_drops_a_process_that_freezes_in_a_transaction(new_daemon):
    daemon = new_daemon(**SETTINGS).start()
    stuck = "import time, harness_site.db as d\nwith d.transaction(): print('in', flush=True); time.sleep(99)"
    frozen = daemon.twin().launch([daemon.script("harness"), "shell", "-v0", "-c", stuck], b"in\n")

    assert daemon.run("Hello.")["output"] == "Done."
    assert frozen.process.poll() is None


@pytest.mark.django_db(transaction=True)
def test_a_dropped_transaction_is_an_outage():
    def idle_in_a_transaction():
        with transaction():
            query("SELECT set_config('idle_in_transaction_session_timeout', '1', true)")
            time.sleep(0.5)
            query("SELECT 1")

    with pytest.raises(OUTAGE):
        idle_in_a_transaction()


@pytest.mark.parametrize("which", [0, 1], ids=["postgresql", "redis"])
def test_a_server_restarts_and_nothing_is_lost(new_daemon, model, which):
    with servers.both() as both:
        first = new_daemon(**SETTINGS, **servers.scale_out(both[0].url, both[1].url)).start()
        second = first.twin().start()
        with busy_team([first, second], model):
            for seconds in (0, 1, 4):
                both[which].stop()
                time.sleep(seconds)
                both[which].start()
                time.sleep(2)
        both[which].stop()
        if which == 0:
            assert first.http.get("/v1/runs").json()["error"]["code"] == "database_unavailable"
        for server in (first, second):
            started = time.monotonic()
            assert server.stop() == 0
            assert time.monotonic() - started < 10
            assert "Traceback" not in server.log, server.log.partition("Traceback")[2][:5000]


def test_without_redis_events_are_late_but_arrive(new_daemon, model):
    with servers.Redis() as redis:
        variables = servers.scale_out(redis_url=redis.url) | {"HARNESS_SSE_KEEPALIVE_SECONDS": 600}
        server = new_daemon(**variables).start(None, "--web-only")
        server.twin().work()
        run_id = server.start_run(model.script(say("Done.", hold=(hold := Hold()))))
        with server.http.stream("GET", f"/v1/runs/{run_id}/events") as stream:
            assert hold.reached.wait(20)
            redis.stop()
            hold.release()
            assert list(read_events(stream))[-1]["type"] == "run.completed"
        assert eventually(lambda: server.log.count("Cannot reach Redis")) == 1


def test_events_arrive_from_a_worker_and_a_command_that_cannot_reach_redis(new_daemon, model):
    server = new_daemon().start(None, "--web-only")
    cut_off = server.twin(REDIS_URL=f"redis://127.0.0.1:{servers.free_port()}").work()
    script = model.script(call("ls"), say("Done.", hold=(hold := Hold())))
    run_id = server.start_run(script, permissions={"approval": "all"})
    with server.http.stream("GET", f"/v1/runs/{run_id}/events") as stream:
        server.wait(run_id)
        server.harness("approve", run_id)
        assert hold.reached.wait(20)
        hold.release()
        assert list(read_events(stream))[-1]["type"] == "run.completed"
    cut_off.stop()

    server.twin().work()
    run_id = server.run(model.script(call("ls"), say("Done.")), permissions={"approval": "all"})["run_id"]
    time.sleep(3)  # Until the extra wake-ups after one worker's end and another's start are over.
    cut_off.harness("approve", run_id)
    assert server.events(run_id)[-1]["type"] == "run.completed"


def test_a_full_disk_refuses_new_work_clearly_and_loses_none(new_daemon, model):
    daemon = new_daemon(**SETTINGS, DATABASE_URL=None).start()
    folder, hold = daemon.folder(), Hold()
    script = model.script(call("bash", command="echo once >> log"), say("Done.", hold=hold))
    run_id = daemon.start_run(script, workspace=folder)
    assert hold.reached.wait(20)

    room = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (4096, room[1]))
    hold.release()
    refused = daemon.http.post("/v1/runs", json={"prompt": "More."})
    assert (refused.status_code, "disk space" in refused.text) == (503, True)
    time.sleep(3)  # Past the lease.
    assert daemon.get(f"/v1/runs/{run_id}")["status"] == "running"
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, room)

    assert daemon.wait(run_id)["output"] == "Done."
    assert_log_is_whole(daemon.events(run_id))
    assert (folder / "log").read_text() == "once\n"
    assert len(daemon.get("/v1/runs")["runs"]) == 1
    assert daemon.sql("PRAGMA integrity_check") == [("ok",)]


def test_a_run_completes_although_its_provider_stalls_limits_and_resets(new_daemon, model, mode):
    daemon = new_daemon(HARNESS_MODEL_IDLE_SECONDS=1, **mode).start()
    folder = daemon.folder()
    script = model.script(
        fail(429, retry_after=0.1),
        call("write", path="log", content="once", append=True),
        say("never whole", hold=Hold(), hold_after=2),
        say("nor is this", drop_after=2),
        say("Done."),
    )
    status = daemon.run(script, workspace=folder)

    assert (status["output"], (folder / "log").read_text()) == ("Done.", "once")
    assert_log_is_whole(daemon.events(status["run_id"]))
    deltas = daemon.events(status["run_id"], "assistant.message.delta")
    assert "".join(delta["content"] for delta in deltas if delta["attempt"] == deltas[-1]["attempt"]) == "Done."
