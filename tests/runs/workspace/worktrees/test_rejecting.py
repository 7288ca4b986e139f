"""Undoing a part of a branch's work, checking the rest again, and discarding it."""

import shlex
from functools import partial

import pytest

from runs.services.review import UNCHECKED
from runs.services.undo import STAYS_IN_HISTORY
from tests.runs.agent.test_attempts import racing
from tests.runs.workspace.worktrees.conftest import DONE, REPOSITORY, apply, bash, continued, files_on, project
from tests.support.daemon import eventually
from tests.support.trees import sh

WRITES_BOTH = "echo wanted > kept; echo unwanted > rejected"
BOTH = bash(WRITES_BOTH)


@pytest.fixture(autouse=True)
def repository(folder):
    sh(folder, f"echo 0 > a; {REPOSITORY}")


@pytest.fixture
def attempts(daemon, model, folder):
    script = racing(model, WRITES_BOTH, WRITES_BOTH)
    return partial(daemon.run, script, workspace=folder, attempts=2, check="true")


def undo(daemon, status, *paths, **more):
    return daemon.post(f"/v1/runs/{status['run_id']}/undo", paths=paths or ["rejected"], **more)


def recheck(daemon, status, **body):
    return daemon.wait(daemon.post(f"/v1/runs/{status['run_id']}/check", **body)["run_id"])


def history(folder, branch):
    return sh(folder, f"git log -p -m {branch}")


def subjects(folder, branch):
    return sh(folder, f"git log --reverse --format=%s main..{branch}").splitlines()


def test_undone_content_leaves_every_commit_and_the_other_commits_stay(daemon, folder, run):
    commits = (
        "echo unwanted > rejected; git add .; git commit -qm Only; echo unwanted too > rejected; echo 1 > a; "
        "git commit -qam Both; git switch -qc own; echo wanted > kept; git add .; git commit -qm Other"
    )
    status = run(bash(commits))

    assert "next" not in undo(daemon, status)
    assert "unwanted" not in history(folder, "--branches")
    assert subjects(folder, status["branch"]) == ["Both", "Other"]
    assert sh(folder, f"git show {status['branch']}:a {status['branch']}:kept") == "1\nwanted"


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(
            "echo unwanted > rejected; git add .; git commit -qm Only; touch kept; git add .; git commit -qm Kept",
            id="one is dropped",
        ),
        pytest.param(
            "export GIT_COMMITTER_DATE='1700000000 +0000'; touch kept; git add .; git commit -qm Kept; "
            "echo unwanted > rejected; git add .; git commit -q --amend --no-edit",
            id="one that the agent amended comes back",
        ),
    ],
)
def test_the_diff_lists_the_commits_as_an_undo_rewrote_them(daemon, folder, run, command):
    undo(daemon, status := run(bash(command)))

    commits = daemon.get(f"/v1/runs/{status['run_id']}/diff")["commits"]
    assert commits == [{"sha": sh(folder, f"git rev-parse {status['branch']}"), "subject": "Kept"}]


def test_undone_content_leaves_a_history_with_a_merge(daemon, folder, run):
    side = "git switch -qc side; echo unwanted > rejected; echo 1 > a; git add .; git commit -qm Side; git switch -q -"
    status = run(bash(f"{side}; touch kept; git add .; git commit -qm Kept; git merge -qm Merged side"))
    undo(daemon, status)

    assert "unwanted" not in history(folder, "--branches")
    assert sorted(subjects(folder, status["branch"])) == ["Kept", "Merged", "Side"]


def test_a_merge_of_only_undone_content_is_dropped(daemon, folder, run):
    side = "git switch -qc side; echo unwanted > rejected; git add .; git commit -qm Side; git switch -q -"
    status = run(bash(f"{side}; git merge -q --no-ff -m Merged side; touch kept; git add .; git commit -qm Kept"))
    undo(daemon, status)

    assert subjects(folder, status["branch"]) == ["Kept"]


def test_a_rewritten_commit_has_no_signature(daemon, folder, run):
    signer = "#!/bin/sh\ncat > /dev/null; printf '\\n[GNUPG:] SIG_CREATED ' >&2; echo begin; echo end"
    prepare = f"echo {shlex.quote(signer)} > .git/sign; chmod +x .git/sign; {WRITES_BOTH}; git add ."
    status = run(bash(f"{prepare}; git -c gpg.program=.git/sign commit -qSkey -m Signed"))
    before = sh(folder, f"git cat-file commit {status['branch']}")

    assert undo(daemon, status)["restored"] == ["rejected"]
    assert "gpgsig begin\n end\n" in before
    assert sh(folder, f"git cat-file commit {status['branch']}").endswith("0\n\nSigned")


def test_undoing_a_follow_up_keeps_the_earlier_runs_merge_and_empty_commit(daemon, model, folder, run):
    side = "git switch -qc side; echo 1 > a; git commit -qam Side; git switch -q -; git commit --allow-empty -qm Empty"
    first = run(bash(f"{side}; git merge -qm Merged side"))
    commit = sh(folder, f"git rev-parse {first['branch']}")
    undo(daemon, continued(daemon, model, first, bash("echo unwanted > a")), "a")

    assert sh(folder, f"git rev-parse {first['branch']}") == commit


def test_undoing_a_follow_up_keeps_earlier_runs_that_changed_the_file_back(daemon, model, folder, run):
    second = continued(daemon, model, run(bash("echo 1 > a")), bash("echo 0 > a"))
    commit = sh(folder, f"git rev-parse {second['branch']}")
    undo(daemon, continued(daemon, model, second, bash("echo unwanted > a")), "a")

    assert sh(folder, f"git rev-parse {second['branch']}") == commit


def test_undoing_a_follow_up_keeps_the_earlier_runs_commit(daemon, model, folder, run):
    first = run(bash("echo 1 > a"))
    commit = sh(folder, f"git rev-parse {first['branch']}")
    undo(daemon, continued(daemon, model, first, bash("echo unwanted > a")), "a")

    assert sh(folder, f"git rev-parse {first['branch']}") == commit


def test_an_earlier_runs_file_is_undone_with_the_conversations_scope(daemon, model, folder, run):
    second = continued(daemon, model, run(BOTH), bash("echo 1 > a"))
    assert "scope=conversation" in undo(daemon, second)["skipped"][0]["reason"]

    assert undo(daemon, second, scope="conversation")["restored"] == ["rejected"]
    assert "unwanted" not in history(folder, second["branch"])


@pytest.mark.parametrize("taken", ["applied", "pushed", "pushed by hand"])
def test_a_commit_that_was_taken_is_not_rewritten_and_the_undo_says_so(daemon, folder, run, tmp_path, taken):
    status = run(BOTH)
    branch, commit = status["branch"], sh(folder, f"git rev-parse {status['branch']}")
    sh(folder, f"git init -q --bare {tmp_path}; git remote add origin {tmp_path}")
    if taken == "applied":
        apply(daemon, status).raise_for_status()
    elif taken == "pushed":
        sh(folder, "git remote set-branches origin main")  # As in a shallow clone: git keeps no record of the push.
        daemon.harness("push", status["run_id"])
    else:
        sh(folder, f"git push -q origin {branch}")

    assert STAYS_IN_HISTORY in undo(daemon, status)["next"]
    assert (sh(folder, f"git rev-parse {branch}^"), files_on(folder, branch)) == (commit, ["a", "kept"])


def test_a_commit_that_the_user_added_is_not_rewritten(daemon, model, folder, run):
    first = run(BOTH)
    sh(folder, f"git switch -q {first['branch']}; touch mine; git add .; git commit -qm Mine; git switch -q main")
    mine = sh(folder, f"git rev-parse {first['branch']}")
    undo(daemon, continued(daemon, model, first), scope="conversation")

    assert sh(folder, f"git rev-parse {first['branch']}^") == mine


def test_the_next_run_is_told_what_was_undone(daemon, model, run):
    undo(daemon, status := run(BOTH))
    script = model.script(DONE)
    daemon.wait(daemon.post(f"/v1/runs/{status['run_id']}/continue", prompt=script.prompt)["run_id"])

    assert "were undone: rejected." in "".join(script.requests[0].prompts)


def test_after_an_undo_the_status_and_apply_say_that_the_check_is_out_of_date(daemon, run):
    undo(daemon, status := run(BOTH, check="true"))
    after = daemon.wait(status["run_id"])

    assert (after["check"]["is_outdated"], after["notices"]) == (True, [UNCHECKED])
    assert apply(daemon, status).json()["next"] == UNCHECKED


def test_the_projects_check_runs_again_after_an_undo_even_if_nothing_else_changes(daemon, model, folder, run):
    sh(folder, project(check="true"))
    undo(daemon, status := run(BOTH))

    assert continued(daemon, model, status)["check"]["passed"]


def test_a_recheck_calls_no_model_and_its_branch_applies_without_a_warning(daemon, run):
    undo(daemon, status := run(BOTH, check="ls"))
    again = recheck(daemon, status)

    assert (again["status"], again["cost_usd"], again["check"]["output"]) == ("completed", 0, "a\nkept\n")
    assert (again["branch"], again["files_changed"]) == (status["branch"], ["kept", "rejected"])
    assert "next" not in apply(daemon, again).json()


def test_a_follow_up_starts_from_a_branch_that_the_user_amended(daemon, model, folder, run):
    branch = (status := run(BOTH))["branch"]
    sh(folder, f"git switch -q {branch}; echo mine > kept; git commit -qa --amend -m Mine; git switch -q main")

    assert continued(daemon, model, status, bash("cp kept copy"))["branch"] == branch
    assert sh(folder, f"git show {branch}:copy") == "mine"


def test_a_recheck_checks_a_branch_that_the_user_amended(daemon, folder, run):
    branch = (status := run(BOTH, check="test -f kept"))["branch"]
    sh(folder, f"git switch -q {branch}; git rm -q kept; git commit -q --amend -m Mine; git switch -q main")
    again = recheck(daemon, status)

    assert (again["stop_reason"], again["branch"]) == ("check_failed", branch)


def test_apply_says_that_a_commit_added_after_the_check_is_unchecked(daemon, folder, run):
    branch = (status := run(BOTH, check="test -f kept"))["branch"]
    sh(folder, f"git switch -q {branch}; git rm -q kept; git commit -qm Mine; git switch -q main")

    assert apply(daemon, status).json()["next"] == UNCHECKED


def test_show_says_that_the_check_is_out_of_date_while_the_branch_has_another_commit(daemon, folder, run):
    branch = (status := run(BOTH, check="test -f kept"))["branch"]
    sh(folder, f"git switch -q {branch}; git rm -q kept; git commit -qm Mine; git switch -q main")
    moved = daemon.harness("show", status["run_id"]).stdout
    sh(folder, f"git branch -f {branch} {branch}^")

    assert "out of date: test -f kept" in moved
    assert " recheck " in moved
    assert "passed: test -f kept" in daemon.harness("show", status["run_id"]).stdout


def test_an_undo_of_applied_work_says_that_the_checkout_lacks_it_until_the_next_apply(daemon, folder, run):
    apply(daemon, status := run(BOTH)).raise_for_status()
    assert "Your checkout lacks the undo" in undo(daemon, status)["next"]
    assert (folder / "rejected").exists()

    apply(daemon, status).raise_for_status()
    assert not (folder / "rejected").exists()


def test_an_undo_of_an_earlier_applied_run_says_that_the_checkout_lacks_it(daemon, model, run):
    apply(daemon, first := run(BOTH)).raise_for_status()
    second = continued(daemon, model, first, bash("touch b"))

    assert "Your checkout" not in undo(daemon, second, "b").get("next", "")
    assert "Your checkout lacks the undo" in undo(daemon, second, scope="conversation")["next"]


@pytest.mark.parametrize("is_follow_up", [False, True])
def test_a_second_apply_onto_uncommitted_changes_takes_out_what_was_rejected(daemon, model, folder, run, is_follow_up):
    sh(folder, "echo mine > a")
    apply(daemon, status := run(BOTH, include_uncommitted=True)).raise_for_status()
    if is_follow_up:
        status = continued(daemon, model, status, bash("rm rejected"))
    else:
        undo(daemon, status)

    assert apply(daemon, status).json()["files"] == ["rejected"]
    assert sh(folder, "ls; cat a").split() == ["a", "kept", "mine"]


def test_an_undo_names_its_new_branch_if_the_old_one_is_checked_out(daemon, folder, run):
    sh(folder, f"git switch -q {(status := run(BOTH))['branch']}")
    said, branch = undo(daemon, status)["next"], daemon.get(f"/v1/runs/{status['run_id']}")["branch"]

    assert f"on the new branch {branch}, since you have checked out or changed {status['branch']}." in said


def test_undo_says_that_the_work_has_been_discarded(daemon, run):
    daemon.harness("discard", run_id := run(BOTH)["run_id"])

    assert "has been discarded" in daemon.harness("undo", run_id, check=False).stderr


def test_apply_says_that_the_repository_has_been_moved(daemon, folder, run):
    status = run(BOTH)
    (folder / ".git").rename(f"{folder}-moved")

    assert f"no longer at {folder}." in apply(daemon, status).json()["error"]["message"]


def test_show_lists_the_earlier_runs_files_that_are_still_to_be_applied(daemon, model, run):
    apply(daemon, first := run(bash("touch applied"))).raise_for_status()
    second = continued(daemon, model, first, bash("touch waiting"))
    assert "--all" not in daemon.harness("show", second["run_id"]).stdout

    assert "waiting" in daemon.harness("show", continued(daemon, model, second, bash("touch last"))["run_id"]).stdout


def test_show_does_not_list_discarded_files_as_part_of_the_next_branch(daemon, model, run):
    daemon.harness("discard", (first := run(BOTH))["run_id"])

    assert "rejected" not in daemon.harness("show", continued(daemon, model, first, bash("touch b"))["run_id"]).stdout


def test_apply_of_attempts_says_that_a_follow_ups_work_is_unchecked(daemon, model, attempts):
    status, script = attempts(), model.script(bash("echo 1 > a"), DONE)
    daemon.wait(daemon.post(f"/v1/runs/{status['run_id']}/continue", prompt=script.prompt, check="missing")["run_id"])

    assert apply(daemon, status).json()["next"] == UNCHECKED


def test_a_failed_recheck_reaches_the_next_runs_model(daemon, model, run):
    undo(daemon, status := run(BOTH, check="cat rejected"))
    failed, script = recheck(daemon, status), model.script(BOTH, DONE)
    daemon.wait(daemon.post(f"/v1/runs/{failed['run_id']}/continue", prompt=script.prompt)["run_id"])

    assert failed["stop_reason"] == "check_failed"
    assert "rejected: No such file" in "".join(script.requests[0].prompts)


def test_a_recheck_needs_a_branch_and_a_check(daemon, run):
    def refusal(status):
        return daemon.http.post(f"/v1/runs/{status['run_id']}/check").json()["error"]["code"]

    assert refusal(run(workspace_type=None, check="true")) == "no_branch"
    assert refusal(run()) == "check_required"


def test_a_recheck_does_not_push(daemon, folder, run):
    failed = run(BOTH, check="no-such-program", deliver="push", ends="failed")
    again = recheck(daemon, failed, check="true")

    assert (again["status"], again["notices"]) == ("completed", [])


def test_the_winning_attempt_is_undone_before_and_after_a_recheck(daemon, folder, attempts):
    undo(daemon, status := attempts())
    again = recheck(daemon, status)

    refused = daemon.http.post(f"/v1/runs/{status['run_id']}/undo", json={"paths": ["kept"]})
    assert refused.json()["error"]["code"] == "run_continued"
    assert undo(daemon, again, "kept")["restored"] == ["kept"]
    assert (again["branch"], subjects(folder, status["branch"])) == (status["branch"], [])


def test_discard_after_a_recheck_deletes_the_branches_of_all_attempts(daemon, folder, attempts):
    daemon.harness("discard", recheck(daemon, attempts())["run_id"])

    assert sh(folder, "git branch --format='%(refname:short)'") == "main"


def test_the_winning_attempt_is_not_undone_while_its_push_waits_for_approval(daemon, folder, attempts, tmp_path):
    sh(folder, f"git remote add origin {tmp_path}")
    waiting = attempts(deliver="push")
    [winner] = (each["run_id"] for each in waiting["attempts"] if each["branch"] == waiting["branch"])
    response = daemon.http.post(f"/v1/runs/{winner}/undo")
    daemon.post(f"/v1/runs/{waiting['run_id']}/cancel")

    assert "Approve or deny its request first" in response.json()["error"]["message"]


def test_a_recheck_takes_no_steer(daemon, run):
    run_id = daemon.post(f"/v1/runs/{run(BOTH)['run_id']}/check", check="sleep 600")["run_id"]
    response = daemon.http.post(f"/v1/runs/{run_id}/steer", json={"prompt": "More."})
    daemon.post(f"/v1/runs/{run_id}/cancel")

    assert "only runs the check" in response.json()["error"]["message"]


def test_a_recheck_is_repeated_after_a_kill(new_daemon, model):
    daemon = new_daemon().start()
    sh(daemon.workspace, f"echo 'go' > .gitignore; {REPOSITORY}")
    status = daemon.run(model.script(BOTH, DONE), workspace_type="worktree")
    check = "test -e go || { touch go; sleep 600; }"
    run_id = daemon.post(f"/v1/runs/{status['run_id']}/check", check=check)["run_id"]
    eventually(lambda: list(daemon.home.glob("conversations/*/clone-*/go")))
    daemon.kill()
    after = daemon.start().wait(run_id)

    assert (after["check"]["passed"], after["cost_usd"]) == (True, 0)


def test_the_terminal_undoes_a_file_and_checks_the_rest(daemon, folder, run):
    status = run(BOTH, check="test -f kept")
    undone = daemon.harness("undo", "last", "--path", "rejected", cwd=folder).stdout

    assert undone.endswith(f" recheck {status['run_id'][-8:]}\n")
    assert "Check     out of date: test -f kept" in daemon.harness("show", "last", cwd=folder).stdout
    assert "Check     passed: test -f kept" in daemon.harness("recheck", "last", cwd=folder).stderr


def test_discard_deletes_the_branch_and_prints_the_command_that_restores_it(daemon, folder, run):
    branch = run(BOTH)["branch"]
    restore = daemon.harness("discard", "last", cwd=folder).stdout.partition(": ")[2]

    assert sh(folder, "git branch --format='%(refname:short)'") == "main"
    sh(folder, restore)
    assert files_on(folder, branch) == ["a", "kept", "rejected"]
