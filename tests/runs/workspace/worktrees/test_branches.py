"""How a worktree's work reaches the user's repository."""

from pathlib import Path

import pytest

from tests.runs.workspace.worktrees.conftest import DONE, REPOSITORY, bash, continued, files_on
from tests.support.daemon import eventually
from tests.support.model_server import call, say
from tests.support.trees import sh, tree


def undo(daemon, run_id):
    return daemon.post(f"/v1/runs/{run_id}/undo")


def test_a_worktree_run_leaves_the_users_files_alone_and_arrives_as_a_branch(folder, run):
    sh(folder, f"echo 1 > a; {REPOSITORY}; echo unsaved >> a")
    before = tree(folder), sh(folder, "git status --porcelain --branch")
    work = bash("echo 2 >> a; git commit -qam Two; touch left-over; mkdir node_modules; touch node_modules/x")
    branch = run(work)["branch"]

    assert (tree(folder), sh(folder, "git status --porcelain --branch")) == before
    assert (sh(folder, f"git show {branch}:a"), files_on(folder, branch)) == ("1\n2", ["a", "left-over"])


def test_a_branch_outlives_its_conversation_and_clone(daemon, folder, run):
    sh(folder, f"touch a; {REPOSITORY}")
    status = run(bash("pwd; echo 1 > a"))
    clone = Path(daemon.outputs(status["run_id"])[0].strip())
    daemon.http.delete(f"/v1/conversations/{status['conversation_id']}").raise_for_status()

    assert not clone.exists()
    assert sh(folder, f"git fsck && git show {status['branch']}:a") == "1"


def test_a_secret_in_the_task_is_not_in_the_branchs_name(daemon, folder):
    sh(folder, f"echo .env > .gitignore; echo API_KEY=zk9181hdab77qq02 > .env; {REPOSITORY}")
    branch = daemon.run("Rotate zk9181hdab77qq02", workspace=folder, workspace_type="worktree")["branch"]

    assert branch.startswith("harness/rotate-")
    assert "zk91" not in branch


def test_a_branch_that_the_user_has_taken_over_is_not_overwritten(daemon, folder, run):
    sh(folder, f"mkdir app; touch app/a; {REPOSITORY}")
    first = run(call("write", path="b", content=""), workspace=folder / "app")["run_id"]
    branch = daemon.wait(first)["branch"]
    theirs = sh(folder, f"git checkout -q {branch}; git commit -q --allow-empty -m Mine; git rev-parse HEAD")
    other = run(bash("touch c"), workspace="", workspace_type=None, conversation_id=first)["branch"]
    assert sh(folder, f"git rev-parse {branch}") == theirs
    assert sh(folder, f"git ls-tree -r --name-only {other}").split() == ["app/a", "app/b", "app/c"]


def test_a_worktree_conversation_stays_in_its_clone_when_a_request_names_its_folder(daemon, folder, run):
    sh(folder, f"touch a; {REPOSITORY}; git config user.email only@this.repository")
    first = run()["run_id"]
    second = run(call("write", path="b", content=""), workspace_type=None, conversation_id=first)
    assert not (folder / "b").exists()
    assert sh(folder, f"git ls-tree --name-only {second['branch']}").split() == ["a", "b"]
    assert sh(folder, f"git log -1 --format=%ae {second['branch']}") == "only@this.repository"


def test_a_worktree_delivers_source_named_like_dependencies_even_beside_a_branch_named_harness(daemon, folder, run):
    sh(folder, f"mkdir -p src/venv; touch src/venv/a; {REPOSITORY}; git branch harness")
    made = "src/venv/b src/venv/sub/c src/venv/__pycache__/d web/node_modules/e"
    branch = run(bash(f"for f in {made}; do mkdir -p $(dirname $f); touch $f; done"))["branch"]
    assert sh(folder, f"git diff --name-only HEAD {branch}") == "src/venv/b\nsrc/venv/sub/c"


def test_a_repository_made_in_a_worktree_arrives_with_its_files(daemon, folder, run):
    sh(folder, f"touch a; {REPOSITORY}")
    made = bash(
        "git init -q app; git init -q app/inner; touch app/main.py app/inner/lib.py; "
        "git -C app add main.py; git -C app commit -qm Main; git add app"
    )
    branch = run(made)["branch"]

    assert sh(folder, f"git ls-tree -r --name-only {branch}").split() == ["a", "app/inner/lib.py", "app/main.py"]


def test_commits_left_on_another_branch_of_a_worktree_arrive_too(daemon, folder, run):
    sh(folder, f"touch a; {REPOSITORY}")
    first = run(bash("git switch -qc try/b; touch b; git add b; git commit -qm B; git switch -q -"))["run_id"]
    run(conversation_id=first)

    assert sh(folder, "git branch --format='%(refname:short)' --list 'harness-*'") == f"harness-{first}/try/b"
    assert sh(folder, f"git ls-tree --name-only harness-{first}/try/b").split() == ["a", "b"]


def test_undoing_a_worktree_runs_subagent_reaches_the_branch(daemon, model, folder, run):
    sh(folder, f"touch a; {REPOSITORY}")
    child = model.script(call("write", path="by-child", content=""), DONE)
    parent = run(call("spawn_agent", prompt=child.prompt))["run_id"]
    child_id = daemon.outputs(parent)[0].split("[Subagent ")[1].split()[0]

    assert undo(daemon, child_id)["restored"] == ["by-child"]
    assert sh(folder, f"git ls-tree --name-only {daemon.wait(parent)['branch']}") == "a"
    assert parent in daemon.http.post(f"/v1/runs/{child_id}/continue", json={"prompt": "More."}).text


def test_what_a_subagent_writes_after_its_worktree_run_has_ended_reaches_the_branch(daemon, model, folder):
    sh(folder, f"touch a; {REPOSITORY}")
    child = model.script(bash("trap 'touch last-words; exit' TERM; echo up; sleep 60 & wait"))
    delegating = model.script(call("spawn_agent", prompt=child.prompt))
    parent = daemon.start_run(delegating, workspace=folder, workspace_type="worktree")
    [(child_id,)] = eventually(lambda: daemon.sql("SELECT id FROM runs_run WHERE parent_id = %s", parent))
    daemon.wait_for_event(child_id, "tool.output.delta")
    daemon.post(f"/v1/runs/{parent}/cancel")
    daemon.wait(child_id)

    assert sh(folder, f"git ls-tree --name-only {daemon.wait(parent)['branch']}").split() == ["a", "last-words"]


def test_what_a_worktree_run_schedules_arrives_as_a_branch_of_its_own(daemon, model, folder, approver):
    sh(folder, f"touch a; {REPOSITORY}")
    task = model.script(call("write", path="b", content=""), DONE)
    maker = model.script(call("cron_create", cron="0 0 1 1 *", prompt=task.prompt), DONE)
    run_id = daemon.run(maker, workspace=folder, workspace_type="worktree")["run_id"]
    approver.post(f"/v1/runs/{run_id}/approve")
    schedule_id = daemon.outputs(run_id)[0].split()[1].rstrip(":")
    daemon.sql("UPDATE runs_schedule SET next_at = '2020-01-01 00:00:00' WHERE id = %s RETURNING 1", schedule_id)

    fired = daemon.wait(eventually(lambda: daemon.get(f"/v1/schedules/{schedule_id}")["last_id"]))
    daemon.http.delete(f"/v1/schedules/{schedule_id}")
    assert (fired["workspace"], (folder / "b").exists()) == (str(folder), False)
    assert sh(folder, f"git ls-tree --name-only {fired['branch']}").split() == ["a", "b"]
    undo(daemon, fired["run_id"])
    assert sh(folder, f"git ls-tree --name-only {fired['branch']}") == "a"


@pytest.mark.parametrize("setup", ["true", "git init -q"])
def test_a_worktree_needs_a_commit(daemon, folder, setup):
    sh(folder, setup)
    assert (
        "needs a git repository with a commit" in daemon.run("Go", workspace=folder, workspace_type="worktree")["error"]
    )


def test_a_later_run_includes_the_users_commits_and_names_the_agents_own_branch(daemon, model, folder, run):
    sh(folder, f"touch a; {REPOSITORY}")
    first = run(bash("touch b .git/index.lock"))
    sh(folder, f"git switch -q {first['branch']}; touch mine; git add .; git commit -qm Mine; git switch -q main")
    second = continued(daemon, model, first, bash("git switch -qc own; touch c"))

    assert files_on(folder, first["branch"]) == ["a", "b", "c", "mine"]
    assert second["notices"] == [f"The work on the agent's branch own arrived as {first['branch']}."]


def test_the_answer_names_the_new_branch_when_the_user_takes_the_old_one_meanwhile(daemon, model, folder, run):
    sh(folder, f"touch a; {REPOSITORY}")
    first = run(bash("touch b"))

    def answer(request):
        sh(folder, f"git switch -q {first['branch']}")
        return say(f"It is on {first['branch']}.")

    second = daemon.run(model.script(bash("touch c"), answer), conversation_id=first["conversation_id"])
    assert second["branch"] != first["branch"]
    assert second["output"] == f"It is on {second['branch']}."
