"""Ignored files are no part of the diff, but a command must not destroy their only copy."""

import pytest

from tests.runs.workspace.changes.helpers import bash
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
    assert notice.endswith(f": .env, data. Copies are in {server.home}/undone/{run_id}")


@pytest.mark.parametrize("command", ["echo 2 > .env", "sed -i s/1/2/ .env"])
def test_the_first_content_of_a_file_that_is_replaced_is_copied(server, run, command):
    run_id = run(bash(command), bash("echo 3 > .env"))

    assert copies(server, run_id) == {".env": "PORT=1\n"}
    assert server.wait(run_id)["notices"] == []


def test_a_commands_own_files_are_not_copied(server, run):
    assert copies(server, run(bash("sleep 0.02; echo 1 > data/scratch; rm data/scratch"))) == {}
