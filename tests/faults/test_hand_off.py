"""`kill -9` during a run's setup, its check and its push."""

from tests.runs.worker.test_resume import assert_log_is_whole
from tests.support.daemon import eventually
from tests.support.model_server import call, say
from tests.support.needs import only_scaled_out
from tests.support.trees import repository, sh

pytestmark = only_scaled_out  # That pass has the slower tests, in both modes.

# Each waits the first time that it runs, so that the kill finds it there. The marks are in an ignored folder.
PAUSE = "mkdir -p marks; test -e marks/{0} || {{ touch marks/{0}; echo paused in {0}; sleep 60; }}"
PROJECT = f"""
setup = "{PAUSE.format("setup")}; touch marks/ready"
check = "echo spoiled > sum; {PAUSE.format("check")}; test -e marks/ready && git show HEAD:sum | grep -x 4"
"""


def test_setup_check_and_push_finish_once_across_a_kill(new_daemon, model, mode, tmp_path):
    daemon, remote = new_daemon(HARNESS_LEASE_SECONDS=1, **mode).start(), tmp_path / "remote.git"
    shop = repository(daemon.folder(), {"sum": "3\n", ".gitignore": "marks\n", ".harness.toml": PROJECT})
    sh(shop, f"git clone -q --bare . {remote}; git remote add origin {remote}; git fetch -q")
    (hook := remote / "hooks/post-receive").write_text("#!/bin/sh\ncat >> pushes; sleep 5\n")
    hook.chmod(0o755)
    script = model.script(call("bash", command="echo 4 > sum"), say("Done."))
    run_id = daemon.start_run(script, workspace=shop, deliver="push")

    def kill_when(has_come):
        eventually(has_come)
        daemon.kill()
        daemon.start()

    def has_paused_in(stage):
        return daemon.sql("SELECT 1 FROM runs_event WHERE type = 'tool.output.delta' AND data LIKE %s", f"%in {stage}%")

    kill_when(lambda: has_paused_in("setup"))
    assert not script.requests
    kill_when(lambda: has_paused_in("check"))
    kill_when(lambda: daemon.wait(run_id)["status"] == "waiting_for_approval")
    daemon.harness("approve", run_id)
    kill_when((remote / "pushes").exists)
    status = daemon.wait(run_id)

    assert (status["status"], status["check"]["rounds"]) == ("completed", 1), status
    assert sh(remote, f"git show {status['branch']}:sum; git rev-list --count {status['branch']}") == "4\n2"
    assert len((remote / "pushes").read_text().splitlines()) == 1
    assert len(script.requests) == 2
    assert len(daemon.get("/v1/approvals")["approvals"]) == 1
    assert_log_is_whole(daemon.events(run_id))
    assert "Traceback" not in daemon.log, daemon.log
