"""The commits that Harness makes on a branch."""

from tests.runs.workspace.worktrees.conftest import DONE, REPOSITORY, bash, continued, files_on
from tests.support.model_server import say
from tests.support.trees import sh


def test_a_round_that_failed_its_check_leaves_no_commit_and_a_follow_up_adds_one(daemon, model, folder, run):
    sh(folder, f"echo 3 > sum; {REPOSITORY}")
    first = run(bash("echo 5 > sum"), say("A guess."), bash("echo 4 > sum"), check="grep 4 sum")
    commit = sh(folder, f"git rev-list main..{first['branch']}")
    continued(daemon, model, first, bash("touch more"))

    assert sh(folder, f"git show {commit}:sum") == "4"
    assert "A guess." not in sh(folder, f"git log {commit}")
    assert sh(folder, f"git rev-parse {first['branch']}^") == commit


def test_a_commit_of_the_agents_is_not_replaced_after_a_failed_check(folder, run):
    sh(folder, f"echo 3 > sum; {REPOSITORY}")
    status = run(bash("echo 5 > sum; git commit -qam Mine"), DONE, bash("echo 4 > sum"), check="grep 4 sum")

    assert sh(folder, f"git log -1 --format=%s {status['branch']}^") == "Mine"


def test_a_check_that_needs_the_users_virtualenv_says_to_add_a_setup(folder, run):
    sh(folder, f"touch a; {REPOSITORY}")

    assert "put a setup in .harness.toml" in run(DONE, DONE, DONE, check=".venv/bin/pytest", ends="failed")["error"]


def test_compiled_programs_are_left_out_of_the_branch_unless_the_agent_adds_them(folder, run):
    sh(folder, f"touch a; {REPOSITORY}")
    status = run(bash("echo x > source.c; cp /bin/sh built; cp /bin/sh wanted; git add wanted"))

    assert files_on(folder, status["branch"]) == ["a", "source.c", "wanted"]
    assert status["files_changed"] == ["source.c", "wanted"]
    assert any("left out of the branch: built." in notice for notice in status["notices"])
