"""`setup` and `copy` in `.harness.toml`."""

import re
import sys

import pytest

from tests.runs.workspace.worktrees.conftest import DONE, REPOSITORY, bash, continued, files_on, project
from tests.support.daemon import eventually
from tests.support.trees import sh


def test_setup_runs_once_at_the_top_and_what_it_leaves_is_not_delivered(daemon, model, folder, run):
    setup = "echo ran >> log; mkdir out; touch out/made 'a [b]*' edited $HOME/tool; echo changed >> app/a"
    sh(folder, f"mkdir app; touch app/a; {project(setup=f'{setup}; mv out edited app')}; {REPOSITORY}")
    work = bash("ls ~/tool; touch out/mine; echo mine > edited; git add -A .; git commit -qm Mine")
    first = run(work, workspace=folder / "app")
    second = continued(daemon, model, first, bash("cat ../log a"))

    assert daemon.outputs(first["run_id"])[0].strip().endswith("/tool")
    assert daemon.outputs(second["run_id"])[0].strip() == "ran"
    assert sh(folder, f"git diff --name-only HEAD {second['branch']}").split() == ["app/edited", "app/out/mine"]
    assert first["notices"][0] == "setup changed app/a, which git tracks. That was reverted."
    assert "app/out/made" not in first["files_changed"]


def test_a_failed_setup_ends_the_run_with_its_output_before_any_model_is_asked(folder, run, tmp_path):
    sh(folder, f"{project(setup=f'touch left; echo no such package; touch {tmp_path}/outside')}; {REPOSITORY}")
    status = run(ends="failed")

    assert "exited with 1. Correct it in .harness.toml" in status["error"]
    assert "\nno such package\n" in status["error"]
    assert (status["cost_usd"], status.get("branch"), list(tmp_path.iterdir())) == (0, None, [])
    assert [message["role"] for message in status["messages"]] in ([], ["user"])


def test_continuing_after_a_failed_setup_uses_the_corrected_file_and_commit(daemon, model, folder, run):
    sh(folder, f"{project(setup='false')}; {REPOSITORY}")
    failed = run(bash("cat made"), ends="failed")
    sh(folder, f"{project(setup='cp lock made')}; echo pinned > lock; git add -A; git commit -qm fix")

    status = daemon.wait(daemon.post(f"/v1/runs/{failed['run_id']}/continue", prompt="Again.")["run_id"])
    assert (status["status"], daemon.outputs(status["run_id"])[0].strip()) == ("completed", "pinned")


def test_the_report_of_a_failed_setup_has_the_start_and_the_end_of_its_output(daemon, folder, run):
    sh(folder, f"{project(setup='seq 100; false')}; {REPOSITORY}")
    lines = [line.strip() for line in daemon.harness("show", run(ends="failed")["run_id"]).stdout.splitlines()]

    assert [int(line) for line in lines if line.isdecimal()] == [*range(1, 6), *range(89, 101)]


def test_after_a_failed_setup_the_commit_and_the_branch_are_named_for_the_task(daemon, folder, run):
    sh(folder, f"{project(setup='false')}; {REPOSITORY}")
    run(bash("touch new"), ends="failed")
    sh(folder, project(setup="true"))
    status = daemon.wait(daemon.harness("continue", "last", "--detach", cwd=folder).stdout.strip())

    assert sh(folder, f"git log -1 --format=%s {status['branch']}").startswith("Do the task")
    assert re.fullmatch(f"harness/do-the-task.*-{status['run_id'][-8:]}", status["branch"])


def test_a_setup_that_a_kill_interrupted_is_repeated(new_daemon, model):
    daemon = new_daemon().start()
    setup = "echo began >> log; test $(wc -l < log) = 2 || sleep 600"
    sh(daemon.workspace, f"{project(setup=setup)}; {REPOSITORY}")
    run_id = daemon.start_run(model.script(bash("cat log"), DONE), workspace_type="worktree")
    eventually(lambda: [log for log in daemon.home.glob("conversations/*/clone-*/log") if log.read_text()])
    daemon.kill()
    daemon.start()

    assert files_on(daemon.workspace, daemon.wait(run_id)["branch"]) == [".harness.toml"]
    assert daemon.outputs(run_id)[0].split() == ["began", "began"]


def test_a_setup_that_hangs_is_stopped(new_daemon):
    daemon = new_daemon(HARNESS_MAX_CHECK_SECONDS=1).start()
    sh(daemon.workspace, f"{project(setup='sleep 600')}; {REPOSITORY}")

    assert "timed out after 1 s" in daemon.run("Go", workspace_type="worktree")["error"]


def test_a_second_worktree_gets_its_own_copy_of_the_installed_packages(daemon, folder, run):
    setup = f'{sys._base_executable} -m venv --without-pip env && echo "$PWD" > $(echo env/lib/*/site-packages)/app.pth'
    sh(folder, f"touch app.py; {project(setup=f'{setup} && ln -s $PWD/app.py ~/link')}; {REPOSITORY}")
    look = "pwd; . env/bin/activate; cd /; python -c 'import app; print(app.__file__)'; readlink ~/link; which python"
    first = run(bash("rm -r env/bin"))
    second = run(bash(look))

    assert [daemon.events(each["run_id"], "setup.completed")[0]["reused"] for each in (first, second)] == [False, True]
    clone, *found = daemon.outputs(second["run_id"])[0].split()
    assert found == [f"{clone}/app.py", f"{clone}/app.py", f"{clone}/env/bin/python"]
    assert files_on(folder, second["branch"]) == [".harness.toml", "app.py"]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux reports what setup opens.")
def test_an_install_serves_later_commits_until_one_changes_what_setup_used(daemon, folder, run):
    def after(change):
        sh(folder, f"{change}; git add -A; git commit -qm Later")
        status = run(bash("cat env/built src/a.py"))
        is_reused = daemon.events(status["run_id"], "setup.completed")[0]["reused"]
        return is_reused, *daemon.outputs(status["run_id"])[0].split()

    setup = "mkdir env; touch env/pyvenv.cfg; cat lib/*.js > env/built"
    sh(folder, f"git init -q; mkdir src lib; echo one > lib/a.js; {project(setup=setup)}")

    assert after("echo old > src/a.py") == (False, "one", "old")
    assert after("echo new > src/a.py; touch src/b.py") == (True, "one", "new")
    assert after("echo two > lib/a.js") == (False, "two", "new")


def test_copied_files_are_there_for_setup_and_are_never_delivered(daemon, folder, run, tmp_path):
    copy = [".env.*", "certs", "outside", "linked/*", "missing"]
    sh(
        folder,
        f"printf '.env.test\\noutside\\nlinked' > .gitignore; "
        f"{project(copy=copy, setup='cat .env.test')}; {REPOSITORY}",
    )
    sh(tmp_path, "echo private > key")
    sh(
        folder,
        f"echo A=1 > .env.test; mkdir certs; echo pem > certs/a; ln -s {tmp_path}/key outside; ln -s {tmp_path} linked",
    )
    status = run(bash("ls; cat certs/a; touch a; rm .gitignore; git add -f a .env.test; git commit -qm Mine; touch b"))

    assert daemon.outputs(status["run_id"])[0].split() == ["certs", "pem"]
    assert set(sh(folder, f"git log --format= --name-only main..{status['branch']}").split()) == {
        ".gitignore",
        "a",
        "b",
    }
    assert [notice.split()[0] for notice in status["notices"]] == ["outside", "linked/key", "missing", "The"]


def test_deleting_the_conversations_leaves_no_clone_and_no_cache(daemon, folder, run):
    def kept():
        return {*daemon.home.glob("conversations/*"), *daemon.home.glob("cache/*")}

    sh(folder, f"mkdir app; touch app/a; {project(setup='mkdir -p ~/go/mod/x; chmod -R a-w ~/go')}; {REPOSITORY}")
    run(bash("true"), workspace=folder / "app", workspace_type=None)
    before = kept()
    for status in [run(bash("touch b"), workspace=folder / "app") for _ in range(2)]:
        assert daemon.http.delete(f"/v1/conversations/{status['conversation_id']}").is_success

    assert kept() - before == set()
