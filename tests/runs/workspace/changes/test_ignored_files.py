"""Ignored files are no part of the diff, but a command must not destroy their only copy."""

import os

import pytest

from tests.runs.workspace.changes.helpers import DONE, bash
from tests.support.daemon import eventually
from tests.support.model_server import Hold, calls
from tests.support.trees import sh

FILES = {".env": "PORT=1\n", "data/notes.db": "rows", "node_modules/left/index.js": "code"}


@pytest.fixture
def folder(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    sh(folder, "printf '.env\\ndata\\nnode_modules\\n' > .gitignore; git init -q; git add .; git commit -qm First")
    return folder


def copies(server, run_id):
    kept = server.home / "undone" / run_id
    return {str(path.relative_to(kept)): path.read_text() for path in kept.rglob("*") if path.is_file()}


def test_what_git_clean_deletes_is_copied_and_named(server, run):
    run_id = run(bash("git clean -qfdx"))

    assert copies(server, run_id) == {".env": "PORT=1\n", "data/notes.db": "rows"}
    [notice] = server.wait(run_id)["notices"]
    assert notice.endswith(f": .env, data. Copies of those that were small enough are in {server.home}/undone/{run_id}")


@pytest.mark.parametrize("command", ["echo 2 > .env", "sed -i s/1/2/ .env"])
def test_the_first_content_of_a_file_that_is_replaced_is_copied(server, run, command):
    run_id = run(bash(command), bash("echo 3 > .env"))

    assert copies(server, run_id) == {".env": "PORT=1\n"}
    assert server.wait(run_id)["notices"] == []


def test_what_the_user_writes_after_the_first_copy_is_copied_too(server, model, folder):
    hold = Hold()
    script = model.script(bash("echo 2 > .env"), calls(bash("rm .env"), hold=hold), DONE)
    run_id = server.start_run(script, workspace=folder)
    assert hold.reached.wait(20)
    written = (folder / ".env").stat().st_ctime_ns
    eventually(lambda: (folder / ".env").write_text("PORT=3\n") and (folder / ".env").stat().st_ctime_ns > written)
    hold.release()

    [notice] = server.wait(run_id)["notices"]
    assert ": .env." in notice
    assert copies(server, run_id) == {".env": "PORT=1\n", ".env.~2~": "PORT=3\n"}


def test_what_the_user_writes_while_the_command_runs_is_copied(server, folder, paused_command):
    finish = paused_command(then="rm data/new")
    (folder / "data/new").write_text("mine")

    assert copies(server, finish()) == {"data/new": "mine"}


@pytest.mark.parametrize("command", ["chmod u+x .env; rm .env", "mv .env data/old; rm data/old"])
def test_a_file_that_the_command_changed_or_moved_before_deleting_it_is_copied(server, run, command):
    assert copies(server, run(bash(command))) == {".env": "PORT=1\n"}


def test_a_deleted_file_that_is_too_large_to_copy_is_named(server, folder, run):
    os.truncate(folder / ".env", 11 * 2**20)
    run_id = run(bash("rm .env"))

    [notice] = server.wait(run_id)["notices"]
    assert (": .env." in notice, copies(server, run_id)) == (True, {})


@pytest.mark.parametrize(
    "command",
    ["echo 1 > data/new; rm data/new", "mkdir data/a; sleep 0.02; echo 1 > data/a/new; mv data/a data/b; rm -r data/b"],
)
def test_a_commands_own_files_are_not_copied(server, run, command):
    assert copies(server, run(bash(command))) == {}
