"""What the record costs and keeps, and what happens when it cannot be made."""

import os
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from runs.workspace.sandbox.keeper.contents import MIB
from tests.runs.workspace.changes.helpers import DONE, REPOSITORY, bash, both, diff, names, undo
from tests.support.daemon import eventually
from tests.support.model_server import call
from tests.support.needs import need
from tests.support.trees import sh


def stored_bytes(daemon, run_id):
    return sum(file.stat().st_size for file in (daemon.home / "records" / run_id).rglob("*") if file.is_file())


def test_large_new_files_are_undone_without_being_stored_or_held_in_memory(server, folder, run):
    process = psutil.Process(server.process.pid)
    run(bash("touch warm"))
    before = process.memory_info().rss
    run_id = run(bash("for n in $(seq 25); do (printf '\\0'; head -c 4000000 /dev/urandom) > part$n; done"))
    assert diff(server, run_id)["diff"].count("Binary files") == 25
    assert (stored_bytes(server, run_id), process.memory_info().rss - before < 50 * MIB) == (0, True)
    assert len(undo(server, run_id)["restored"]) == 25


@both
def test_only_a_files_first_and_last_contents_are_kept(server, folder, run):
    sh(folder, "seq 1000 > untouched; echo 0 > a")
    run_id = run(bash("for n in $(seq 30); do echo $n >> a; echo $n > b; done; rm b"), bash("echo last > a"))
    assert stored_bytes(server, run_id) == len("0\nlast\n")


def test_a_page_of_a_diff_compares_only_so_much(server, run):
    run_id = run(bash("for n in 1 2 3; do yes $(printf %0999d $n) | head -c 5000000 > $n; done"))
    first = diff(server, run_id)
    assert (names(first["files"]), first["total_files"]) == (["1", "2"], 3)


def test_a_file_too_large_to_keep_is_named_in_the_notices(server, folder, run):
    sh(folder, "truncate -s 11M large")
    run_id = run(bash("mv large moved; touch small"))
    assert "The change to large was not recorded" in server.wait(run_id)["notices"][0]
    undone = undo(server, run_id)
    assert (undone["restored"], names(undone["not_captured"])) == (["small"], ["large", "moved"])


@contextmanager
def small_disk(folder, megabytes):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", folder]
    if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
        need(os.geteuid() != 0, "to mount a small disk")
        pytest.skip("needs root, to mount a small disk")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_home_that_is_short_of_room_does_not_fill_up_and_says_what_it_could_not_keep(new_daemon, model):
    daemon = new_daemon()
    sh(daemon.workspace, "echo 0 > a; for n in $(seq 20); do yes $n | head -c 5000000 > data$n; done")
    with small_disk(daemon.home, 64):
        daemon.start()
        daemon.http = daemon.client(daemon.key("admin"))
        assert daemon.run(model.script(bash("echo hi"), DONE))["notices"] == []
        # The first command is heard, and round the second the workspace is scanned.
        for half, permissions in (("data1*", {}), ("data*", {"sandbox": "local", "network": "allow"})):
            script = model.script(bash(f"rm {half}; echo 1 >> a"), DONE)
            status = daemon.run(script, permissions=permissions)
            assert (status["status"], "no room" in status["notices"][0]) == ("completed", True)
            assert "a" in status["files_changed"]
        assert daemon.client().get("/healthz").status_code == 200

        sh(daemon.home, "cat /dev/zero > filler || true")
        assert "No space left" in eventually(lambda: daemon.client().get("/healthz").json().get("error"))["message"]
        sh(daemon.home, "rm filler")
        eventually(lambda: daemon.client().get("/healthz").is_success)
        daemon.stop()


def test_a_record_that_cannot_be_made_is_named_and_old_ones_are_deleted(new_daemon, model):
    daemon = new_daemon(HARNESS_KEEP_CHANGES_DAYS=1e-9).start()
    (daemon.home / "records").touch()
    status = daemon.run(model.script(bash("touch a"), call("write", path="b", content=""), DONE))
    assert (status["status"], sh(daemon.workspace, "ls")) == ("completed", "a\nb")
    assert "recording failed" in status["notices"][0]

    (daemon.home / "records").unlink()
    sh(daemon.workspace, REPOSITORY)
    run_id = daemon.run(model.script(bash("echo 1 > c"), DONE), workspace_type="worktree")["run_id"]
    undo(daemon, daemon.run(model.script(bash("echo 1 > a"), DONE))["run_id"])
    daemon.stop()
    sh(daemon.home, "mkdir -p changes/0123456789abcdef/git")  # As 1.0.0 left it.
    daemon.start()
    left = ("records/*", "undone/*", "changes", "conversations/*")
    eventually(lambda: not any(path for pattern in left for path in daemon.home.glob(pattern)))
    shown = diff(daemon, run_id)
    assert (shown["files"], names(shown["not_captured"])) == ([], ["."])
    resumed = daemon.run(model.script(call("ls"), DONE), conversation_id=run_id)
    assert "c (2 bytes)" in daemon.outputs(resumed["run_id"])[0]
