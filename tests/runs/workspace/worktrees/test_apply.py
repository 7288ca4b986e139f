"""Merging a run's branch into the user's checkout."""

import sys

import pytest

from tests.runs.workspace.worktrees.conftest import REPOSITORY, apply, bash, continued
from tests.support.trees import sh, tree

EDIT = "sed -i.bak s/^{}$/{}/ {file}; rm {file}.bak"


def edit(old, new, file="a"):
    return EDIT.format(old, new, file=file)


def state(folder):
    return tree(folder), sh(folder, "git rev-parse HEAD; git status --porcelain; git stash list; ls .git")


@pytest.fixture(autouse=True)
def repository(folder):
    sh(folder, f"seq 20 > a; seq 30 50 > b; echo '*.log' > .gitignore; {REPOSITORY}")


def test_the_command_merges_beside_new_commits_and_keeps_uncommitted_work(daemon, folder, run):
    status = run(bash(f"{edit(1, 'agent')}; touch new"))
    sh(folder, f"git mv a moved; {edit(20, 'user', 'moved')}; git commit -qam Mine")
    sh(folder, "echo staged >> b; git add b; echo unsaved >> b; git config branch.main.mergeOptions --squash")

    assert daemon.harness("apply", status["run_id"][-8:]).stdout.split()[-2:] == ["moved", "new"]
    assert sh(folder, "head -1 moved; tail -1 moved; git status --porcelain").split() == ["agent", "user", "MM", "b"]
    assert sh(folder, "git rev-parse HEAD^2") == sh(folder, f"git rev-parse {status['branch']}")
    assert apply(daemon, status).json()["result"] == "already_applied"


@pytest.mark.parametrize(
    ("user", "message"),
    [
        (f"{edit(1, 'user')}; git commit -qam Mine", "conflicts with your commits in a."),
        ("git rm -q b; git commit -qm Mine", "conflicts with your commits in b."),
        ("echo mine | tee -a a new x.log", "your uncommitted changes to a, new, x.log."),
        ("mkdir new; touch new/mine", "your uncommitted changes to new/mine."),
        ("git rev-parse HEAD > .git/MERGE_HEAD", "A merge is in progress"),
    ],
)
def test_a_conflict_changes_nothing_and_says_what_it_is(daemon, folder, run, user, message):
    status = run(bash(f"{edit(1, 'agent')}; {edit(30, 'agent', 'b')}; touch new; touch x.log; git add -f x.log"))
    sh(folder, user)
    before, response = state(folder), apply(daemon, status)

    assert (response.status_code, state(folder)) == (409, before)
    assert message in response.json()["error"]["message"]


def test_work_on_uncommitted_changes_is_added_to_them(daemon, model, folder, run):
    sh(folder, f"{edit(1, 'draft')}; echo draft > new")
    first = run(bash(f"{edit('draft', 'agent')}; echo agent >> new; rm b"), include_uncommitted=True)
    sh(folder, edit(20, "later"))

    assert apply(daemon, first).json()["result"] == "uncommitted"
    assert sh(folder, "head -1 a; tail -1 a; cat new; ls").split() == ["agent", "later", "draft", "agent", "a", "new"]
    assert sh(folder, "git log --format=%s; git diff --cached") == "first"
    assert apply(daemon, first).json()["result"] == "already_applied"

    second = continued(daemon, model, first, bash(edit("agent", "again")))
    assert apply(daemon, second).json()["files"] == ["a"]
    assert sh(folder, "head -1 a; tail -1 a").split() == ["again", "later"]


def test_work_on_changes_that_were_committed_since_is_merged(daemon, folder, run):
    sh(folder, edit(1, "draft"))
    status = run(bash(edit("draft", "agent")), include_uncommitted=True)
    sh(folder, "git commit -qam Draft")

    assert apply(daemon, status).json()["result"] == "merged"
    assert sh(folder, "head -1 a; git status --porcelain") == "agent"


def test_a_filter_that_fails_changes_nothing(daemon, folder, run):
    status = run(bash("echo '*.f filter=own' > .gitattributes; echo 2 | tee -a a z.f"))
    sh(folder, "git config filter.own.smudge false")
    before = state(folder)

    assert "Nothing was changed" in apply(daemon, status).json()["error"]["message"]
    assert state(folder) == before


def test_a_run_in_a_subfolder_cannot_change_the_rest_through_its_branch(daemon, folder, run):
    sh(folder, "mkdir app; touch app/x; git add .; git commit -qm App")
    status = run(
        bash("git rm -q --cached ../a; git commit -qm Gone; echo /a >> ../.git/info/exclude"), workspace=folder / "app"
    )

    assert apply(daemon, status).json()["error"]["paths"] == ["a"]


@pytest.mark.skipif(sys.platform == "darwin", reason="its file names must be UTF-8")
def test_odd_file_names_are_applied(daemon, run):
    status = run(bash("touch -- $'a\\n\\xe9*' ':(x)' -n"))
    assert apply(daemon, status).json()["files"] == ["-n", ":(x)", "a\n\ufffd*"]


def test_a_run_with_no_worktree_has_nothing_to_apply(daemon, run):
    assert "had no worktree" in apply(daemon, run(workspace_type=None)).json()["error"]["message"]


def test_a_deleted_branch_is_reported(daemon, folder, run):
    status = run(bash("touch new"))
    sh(folder, f"git branch -D {status['branch']}")
    assert apply(daemon, status).json()["error"]["code"] == "branch_gone"
