"""What git brings in from existing commits is not the run's work."""

import subprocess

import pytest

from tests.runs.workspace.changes.helpers import REPOSITORY, bash, both, certain, diff, names, undo
from tests.support.model_server import call
from tests.support.trees import sh

COLLEAGUE = """seq 9 > both; echo 0 | tee mine theirs > gone; {setup}; {repository}
    git checkout -qb colleague; sed -i s/1/theirs/ both; echo 1 > theirs; git rm -q gone; mkdir lib; echo 1 > lib/new
    git add -A; git commit -qm Theirs; git tag theirs-tip
    git checkout -q main; echo 1 > users; git add users; git commit -qm Users"""
OWN_WORK = "sed -i s/9/mine/ both; echo 1 > mine; git commit -qam Mine"


@pytest.fixture
def repository(folder):
    return lambda setup="true": sh(folder, COLLEAGUE.format(setup=setup, repository=REPOSITORY))


def subjects(shown):
    return [commit["subject"] for commit in shown["commits"]]


def edits(shown):
    return [line for line in shown["diff"].splitlines() if line[:1] in "+-" and line[:3] not in ("+++", "---")]


@pytest.mark.parametrize(
    ("listens", "commands"),
    [
        (True, [OWN_WORK, "git rebase colleague"]),
        (False, [OWN_WORK, "git rebase colleague"]),
        (True, [f"{OWN_WORK}; git pull -q --no-rebase --no-edit . colleague"]),
        (True, [OWN_WORK, "git merge --no-commit colleague", "git commit -qm 'Merge colleague'"]),
        (True, [f"git checkout -q colleague; {OWN_WORK}"]),
    ],
    ids=["rebase", "rebase, by a scan", "pull", "merge in two steps", "checkout"],
    indirect=["listens"],
)
def test_only_the_runs_own_work_is_shown_and_undone(server, folder, run, repository, commands):
    repository()
    run_id = run(*map(bash, commands))
    shown = diff(server, run_id)
    assert names(shown["files"]) == ["both", "mine"]
    assert edits(shown) == ["-9", "+mine", "-0", "+1"]
    live = sh(folder, "git log --reverse --format=%H --grep=Mine --grep=Merge").split()
    assert [commit["sha"] for commit in shown["commits"]] == live

    assert undo(server, run_id)["skipped"] == []
    assert sh(folder, "git diff --name-only theirs-tip -- . ':!users'") == ""


def test_a_reflog_that_lies_in_a_reftable_is_followed_too(server, folder, run):
    if subprocess.run(
        ["git", "init", "-qb", "main", "--ref-format=reftable"], cwd=folder, capture_output=True
    ).returncode:
        pytest.skip("needs git 2.45")
    sh(folder, COLLEAGUE.format(setup="true", repository="git add -A; git commit -qm first"))
    shown = diff(server, run(bash(OWN_WORK), bash("git rebase colleague")))
    assert (edits(shown), subjects(shown)) == (["-9", "+mine", "-0", "+1"], ["Mine"])


def test_a_colleagues_files_are_known_through_gits_line_ending_conversion(server, folder, run, repository):
    repository("echo '* text eol=crlf' > .gitattributes")
    sh(folder, "rm both mine theirs gone users; git checkout -q .")
    shown = diff(
        server, run(call("edit", path="both", old_text="9", new_text="mine"), bash("git rebase --autostash colleague"))
    )
    assert (names(shown["files"]), edits(shown)) == (["both"], ["-9", "+mine"])


def test_a_resolved_conflict_is_the_runs_change_to_the_colleagues_version(server, folder, run, repository):
    repository()
    run_id = run(
        bash("echo 2 > theirs; git commit -qam Mine; git rebase colleague"),
        bash("echo 3 > theirs; git add theirs; GIT_EDITOR=true git rebase --continue"),
    )
    shown = diff(server, run_id)
    assert (certain(shown), edits(shown), subjects(shown)) == (["theirs"], ["-1", "+3"], ["Mine"])


def test_finishing_a_merge_that_the_user_began_is_the_runs_work(server, folder, run, repository):
    repository()
    sh(folder, "echo 2 > theirs; git commit -qam Two; ! git merge colleague")
    shown = diff(server, run(bash("echo 3 > theirs; git commit -qam Merged")))
    assert (certain(shown), edits(shown)[-1], subjects(shown)) == (["theirs"], "+3", ["Merged"])


def test_a_merge_that_is_left_open_is_not_the_runs_work(server, run, repository):
    repository()
    assert names(diff(server, run(bash("echo 1 > mine; git merge --no-commit colleague")))["files"]) == ["mine"]


@both
def test_the_users_uncommitted_work_that_git_discards_comes_back(server, listens, folder, run, repository):
    repository()
    sh(folder, "echo unsaved | tee -a both >> mine")
    run_id = run(bash("git checkout -- mine; git reset -q --hard colleague"))
    assert undo(server, run_id, include_uncertain=not listens)["restored"] == ["both", "mine"]
    assert sh(folder, "git diff -U0 | grep '^[-+][^-+]'") == "+unsaved\n+unsaved"


@pytest.mark.parametrize(
    "rewrite", ["git commit -qa --amend -m Both", "git reset -q HEAD~; git add -A; git commit -qm Both"]
)
def test_rewriting_the_users_commit_does_not_make_its_content_the_runs(server, run, repository, rewrite):
    repository()
    shown = diff(server, run(bash(f"echo 2 >> users; git commit -qam Draft; git reset -q --soft HEAD~; {rewrite}")))
    assert (edits(shown), subjects(shown)) == (["+2"], ["Both"])


def test_a_commit_that_the_user_makes_during_a_command_is_not_the_runs(server, folder, repository, paused_command):
    repository()
    finish = paused_command("echo 1 > mine", "git commit -q --allow-empty -m Mine")
    sh(folder, "git commit -qam 'By the user'")
    shown = diff(server, finish())
    assert (names(shown["files"]), subjects(shown)) == (["mine"], ["Mine"])


def test_git_is_followed_in_a_submodule_a_clone_and_a_linked_worktree(server, folder, run, repository, tmp_path):
    repository()
    allow = "-c protocol.file.allow=always"
    sh(folder, f"git worktree add -q -b linked linked; git {allow} submodule add -q ./ module; git commit -qm Module")
    merge = "git merge -q --no-edit"
    run_id = run(
        bash(f"git clone -q . copy; cd module; {merge} origin/colleague; cd ../linked; {merge} colleague; touch own")
    )
    shown = diff(server, run_id)
    assert (names(shown["files"]), names(shown["not_captured"])) == (["linked/own"], ["copy/"])
