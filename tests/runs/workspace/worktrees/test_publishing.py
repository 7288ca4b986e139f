"""Pushing a run's branch, and opening its pull request."""

import json
import os
import sys

import pytest

from runs.services.publishing import MOVED, USERS_WORK
from tests.runs.workspace.worktrees.conftest import DONE, REPOSITORY, bash, continued
from tests.support.daemon import eventually
from tests.support.model_server import Hold, call, say
from tests.support.needs import need_program
from tests.support.trees import sh

# Keeps its pull requests beside the remote. With a file named `hang` there, it waits after it has made one.
FORGE = """#!{python}
import json, os, pathlib, subprocess, sys, time
remote = pathlib.Path(subprocess.check_output(["git", "config", "test.remote"], text=True).strip())
made = remote / "requests"
if sys.argv[2] == "list":
    print(json.dumps([{{"url": "https://forge.test/pull/1"}}] * made.exists()))
elif sys.argv[2] == "create":
    with made.open("a") as file:
        print(json.dumps([*sys.argv[1:], os.environ.get("GH_TOKEN")]), file=file)
    while (remote / "hang").exists():
        time.sleep(0.05)
    print("https://forge.test/pull/1")
"""


@pytest.fixture
def remote(folder, tmp_path):
    return with_remote(folder, tmp_path)


def with_remote(folder, remote):
    sh(remote, "git init -q --bare -b main")
    sh(folder, f"touch a; {REPOSITORY}; git remote add origin {remote}; git push -qu origin main")
    sh(folder, f"git config test.remote {remote}")
    return remote


def refs(remote):
    return sh(remote, "git for-each-ref --format='%(refname:short)'").split()


def approved(daemon, approver, status, **answer):
    approver.post(f"/v1/runs/{status['run_id']}/approve", json=answer).raise_for_status()
    return daemon.wait(status["run_id"])


def test_only_the_checked_commit_is_pushed_and_only_after_approval(daemon, folder, run, remote, approver):
    sh(
        folder,
        "git tag -am Tag v1; git branch other; git config push.followTags true; git config remote.origin.mirror true",
    )
    sh(folder, "printf '#!/bin/sh\\ntouch hooked' > .git/hooks/pre-push; chmod +x .git/hooks/pre-push")
    waiting = run(bash("touch b"), deliver="push", check="test -f b; touch by-check", ends="waiting_for_approval")
    branch = waiting["branch"]
    checked = sh(folder, f"git rev-parse {branch}")
    assert (refs(remote), f"origin ({remote})" in waiting["approval"]["reason"]) == (["main"], True)
    sh(folder, f"git branch -f {branch} main")

    status = approved(daemon, approver, waiting)
    assert (status["pushed_to"], MOVED in status["notices"][-1]) == (f"origin/{branch}", True)
    assert (refs(remote), sh(remote, f"git rev-parse {branch}")) == ([branch, "main"], checked)
    assert sh(remote, f"git ls-tree --name-only {branch}").split() == ["a", "b"]
    assert not (folder / "hooked").exists()


MINE = "touch mine; git add mine; git commit -qm Mine"


@pytest.mark.parametrize(
    ("users", "agents", "request_"),
    [
        pytest.param(MINE, "true", {}, id="committed"),
        pytest.param(f"git switch -q --detach; {MINE}", "true", {}, id="on no branch"),
        pytest.param("touch mine", "true", {"include_uncommitted": True}, id="uncommitted"),
        pytest.param(f"git switch -qc draft; {MINE}; git switch -q main", "git merge -q origin/draft", {}, id="merged"),
    ],
)
def test_a_grant_does_not_publish_the_users_own_work(daemon, folder, run, remote, users, agents, request_):
    sh(folder, users)
    daemon.harness("grant", "harness.push", cwd=folder)
    status = run(bash(f"{agents} && touch b"), deliver="push", unattended=True, ends="failed", **request_)

    assert USERS_WORK in status["error"]
    assert f" push {status['run_id'][-8:]}\n" in status["error"]
    assert refs(remote) == ["main"]


def test_a_person_can_approve_a_push_of_their_own_work(daemon, folder, run, remote, approver):
    sh(folder, MINE)
    daemon.harness("grant", "harness.push", cwd=folder)
    waiting = run(bash("touch b"), deliver="push", ends="waiting_for_approval")

    assert USERS_WORK in waiting["approval"]["reason"]
    assert approved(daemon, approver, waiting)["pushed_to"]


def test_a_grant_covers_a_start_that_is_on_another_remote(daemon, folder, run, remote):
    sh(folder, f"{MINE}; git update-ref refs/remotes/upstream/main HEAD; git switch -qc draft")
    sh(folder, "git commit -q --allow-empty -m Unrelated; git switch -q main")
    daemon.harness("grant", "harness.push", cwd=folder)

    assert run(bash("touch b"), deliver="push", unattended=True)["pushed_to"]


def test_an_approval_is_remembered_until_the_remotes_address_changes(daemon, folder, run, remote, approver):
    approved(daemon, approver, run(bash("touch b"), deliver="push", ends="waiting_for_approval"), remember="always")
    assert run(bash("touch c"), deliver="push", unattended=True)["pushed_to"]

    sh(folder, f"git remote set-url origin {remote}/elsewhere")
    assert "was not pushed" in run(bash("touch d"), deliver="push", unattended=True, ends="failed")["error"]


def test_nothing_is_pushed_if_the_remote_changes_while_the_approval_waits(daemon, folder, run, remote, approver):
    sh(folder, f"git remote set-url origin {remote}/elsewhere")
    waiting = run(bash("touch b"), deliver="push", ends="waiting_for_approval")
    sh(folder, f"git remote set-url origin {remote}")

    assert "The remote changed while the approval waited" in approved(daemon, approver, waiting)["error"]
    assert refs(remote) == ["main"]


def test_a_run_that_failed_its_check_is_not_pushed(run, remote):
    assert run(bash("touch b"), deliver="push", check="no-such-program", ends="failed")["stop_reason"] == "check_failed"
    assert refs(remote) == ["main"]


def test_a_follow_up_that_names_no_check_does_not_push_work_that_failed_one(run, remote):
    gives_up = call("give_up", reason="Stuck.")
    first = run(bash("touch b"), DONE, gives_up, check="false", ends="failed")
    second = run(DONE, gives_up, conversation_id=first["conversation_id"], deliver="push", ends="failed")

    assert (second["stop_reason"], second["check"]["command"], refs(remote)) == ("gave_up", "false", ["main"])


def test_a_run_that_changed_nothing_is_not_pushed(run, remote):
    assert run(deliver="push")["notices"] == ["The run changed nothing, so nothing was pushed."]
    assert refs(remote) == ["main"]


def test_with_no_remote_it_says_so_at_once_and_the_work_stays_on_its_branch(daemon, model, folder):
    sh(folder, f"touch a; {REPOSITORY}")
    script = model.script(bash("touch b"), say("Done.", hold=(hold := Hold())))
    run_id = daemon.start_run(script, workspace=folder, deliver="push")
    early = eventually(lambda: daemon.get(f"/v1/runs/{run_id}").get("notices"))
    hold.release()
    status = daemon.wait(run_id)

    assert "git remote add origin" in early[0]
    assert status["notices"] == []
    assert status["error"].endswith(f"git remote add origin URL\nThe work is on the branch {status['branch']}.")
    assert (status["output"], sh(folder, f"git diff --name-only main {status['branch']}")) == ("Done.", "b")


def test_a_granted_push_sends_lfs_files_to_the_users_server(daemon, folder, run, remote):
    need_program("git-lfs")
    sh(
        folder,
        f"git remote set-url origin file://{remote}; git lfs install --local; "
        "git lfs track '*.bin'; git add .; git commit -qm LFS; git push -q origin main",
    )
    daemon.harness("grant", "harness.push", cwd=folder)
    work = bash(f"echo large > a.bin; git config -f .lfsconfig lfs.url file://{remote}/agents")
    run(work, deliver="push", unattended=True)

    assert [file.read_text() for file in remote.glob("**/lfs/objects/*/*/*")] == ["large\n"]
    assert not (remote / "agents").exists()


def test_a_push_is_never_forced(daemon, model, folder, run, remote):
    daemon.harness("grant", "harness.push", cwd=folder)
    first = run(bash("touch b"), deliver="push", unattended=True)
    theirs = sh(remote, f"git commit-tree -m Theirs -p {first['branch']} main^{{tree}}")
    sh(remote, f"git branch -f {first['branch']} {theirs}")
    second = continued(daemon, model, first, bash("touch c"))
    assert "[rejected]" in second["error"]
    assert f"push origin {first['branch']}\nThe work is on the branch" in second["error"]
    assert sh(remote, f"git rev-parse {first['branch']}") == theirs


def test_with_no_glab_a_notice_says_to_install_it(daemon, folder, run, remote):
    sh(folder, "git remote set-url --push origin git@gitlab.invalid:a/b.git")
    if any(os.path.exists(f"{each}/glab") for each in os.get_exec_path()):
        pytest.skip("glab is installed")
    status = run(bash("touch b"), deliver="pull_request", unattended=True, ends="failed")

    assert "needs glab, which is not on Harness's PATH. Install it" in status["notices"][0]
    assert f"grant harness.push:{folder}" in status["error"]


@pytest.fixture
def with_gh(new_daemon, tmp_path_factory):
    """A daemon that has `FORGE` as its gh, and the remote of its workspace."""
    programs = tmp_path_factory.mktemp("bin")
    (programs / "gh").write_text(FORGE.format(python=sys.executable))
    (programs / "gh").chmod(0o755)
    daemon = new_daemon(PATH=f"{programs}:{os.environ['PATH']}", GH_TOKEN="users-token").start()
    return daemon, with_remote(daemon.workspace, tmp_path_factory.mktemp("remote"))


def test_a_follow_ups_pull_request_describes_the_whole_branch(with_gh, model):
    daemon, remote = with_gh
    script = model.script(bash("touch b"), say("Added b."), bash("touch c"), say("Added c."))
    first = daemon.run(script, workspace_type="worktree")
    second = daemon.wait(daemon.post(f"/v1/runs/{first['run_id']}/continue", prompt="More.")["run_id"])
    daemon.harness("push", second["run_id"], "--pull-request")

    request = json.loads((remote / "requests").read_text())
    assert request[request.index("--title") + 1].startswith("Do the task")
    assert "Added b.\n\nAdded c." in request[request.index("--body") + 1]


def test_a_push_and_its_pull_request_happen_once_across_kills(with_gh, model):
    daemon, remote = with_gh
    hook = "#!/bin/sh\\ncat >> pushes; while test -e hang-push; do sleep 0.05; done"
    sh(remote, f"touch hang hang-push; printf '{hook}' > hooks/post-receive; chmod +x hooks/post-receive")
    daemon.harness("grant", f"harness.push:{daemon.workspace}")
    script = model.script(bash("touch b; env"), say("Fixed it.\n/merge\n```\n@everyone"))
    run_id = daemon.start_run(script, deliver="pull_request", check="test -f b")
    for happened, holds in (("pushes", "hang-push"), ("requests", "hang")):
        eventually(lambda file=remote / happened: file.exists() and file.read_text())
        daemon.kill()
        (remote / holds).unlink()
        daemon.start()

    status = daemon.wait(run_id)
    assert (status["status"], status["pull_request_url"]) == ("completed", "https://forge.test/pull/1")
    assert len((remote / "pushes").read_text().splitlines()) == 1
    [request] = map(json.loads, (remote / "requests").read_text().splitlines())
    options = dict(zip(request[2:-1:2], request[3::2], strict=False))
    assert (options["--head"], options["--base"], request[-1]) == (status["branch"], "main", "users-token")
    assert "````text\nFixed it.\n /merge\n```\n@everyone\n````" in options["--body"]
    assert "Passed:\n\n```text\ntest -f b\n```" in options["--body"]
    assert "Cost: $" in options["--body"]
    assert "users-token" not in daemon.outputs(run_id)[0]


def test_the_terminal_shows_the_arguments_of_an_approval_as_lines(daemon, run, remote):
    waiting = run(bash("touch b"), deliver="push", ends="waiting_for_approval")
    shown = daemon.harness("show", waiting["run_id"]).stdout
    daemon.post(f"/v1/runs/{waiting['run_id']}/cancel")

    assert f"  branch: {waiting['branch']}\n" in shown


def test_a_push_that_the_person_denies_leaves_a_completed_run_and_its_branch(daemon, run, remote, approver):
    waiting = run(bash("touch b"), deliver="push", ends="waiting_for_approval")
    approver.post(f"/v1/runs/{waiting['run_id']}/deny").raise_for_status()
    status = daemon.wait(waiting["run_id"])

    assert (status["status"], refs(remote)) == ("completed", ["main"])
    assert status["notices"] == [f"The push was denied, so the work is only on the branch {status['branch']}."]


def test_after_rejecting_a_file_the_terminal_shows_and_pushes_the_rest(daemon, folder, run, remote):
    branch = run(bash("echo x > kept; echo y > rejected"), check="true")["branch"]
    daemon.harness("undo", "last", "--path", "rejected", cwd=folder)

    assert "rejected (undone)" in daemon.harness("show", "last", cwd=folder).stdout
    assert "rejected" not in daemon.harness("diff", "last", cwd=folder).stdout
    assert "has changed since it passed the check" in daemon.harness("push", "last", cwd=folder).stdout
    assert sh(remote, f"git ls-tree --name-only {branch}").split() == ["a", "kept"]


def test_an_undo_of_pushed_work_says_that_the_remote_lacks_it(daemon, folder, run, remote):
    branch = run(bash("touch b c"))["branch"]
    daemon.harness("push", "last", cwd=folder)

    assert f"origin/{branch} lacks the undo" in daemon.harness("undo", "last", "--path", "c", cwd=folder).stdout


def test_a_branch_that_the_user_added_to_is_pushed_whole_and_only_after_a_recheck(daemon, folder, run, remote):
    branch = run(bash("touch b"), check="true")["branch"]
    sh(folder, f"git switch -q {branch}; {MINE}; git switch -q main")
    refused = daemon.harness("push", "last", cwd=folder, check=False)
    assert (refused.returncode, MOVED in refused.stderr, refs(remote)) == (1, True, ["main"])

    daemon.harness("recheck", "last", cwd=folder)
    daemon.harness("push", "last", cwd=folder)
    assert sh(remote, f"git ls-tree --name-only {branch}").split() == ["a", "b", "mine"]
