"""Diff and undo, through a real daemon."""

import json
import os
import shutil
import time
from pathlib import Path

import msgspec
import pytest

from harness_site.config import config
from runs.workspace.changes import stillness, versions, watches
from runs.workspace.changes.shadow import QUICKLY_SCANNED_FILES
from tests.support.daemon import eventually
from tests.support.model_server import Hold, call, calls, say
from tests.support.needs import need
from tests.support.trees import sh, tree

DONE = say("Done.")
REPOSITORY = "git init -q; git add -A; git commit -qm first"


def bash(command, **options):
    return call("bash", command=command, **options)


def diff(daemon, run_id, **query):
    return daemon.http.get(f"/v1/runs/{run_id}/diff", params=query).raise_for_status().json()


def undo(daemon, run_id):
    return daemon.post(f"/v1/runs/{run_id}/undo")


def names(entries):
    return [entry["path"] for entry in entries]


@pytest.fixture
def folder(daemon):
    return daemon.folder()


@pytest.fixture
def run(daemon, model, folder):
    def to_the_end(*turns, **request):
        status = daemon.run(model.script(*turns, DONE), **{"workspace": folder, **request})
        assert status["status"] == "completed", status
        return status["run_id"]

    return to_the_end


@pytest.fixture
def waiting_command(daemon, model, folder):
    """Starts a run whose command waits until `finish()`, and then does `then`."""

    def start(then):
        sh(folder, "echo 'signal.*' > .gitignore")
        script = model.script(bash(f"touch signal.up; until [ -e signal.go ]; do sleep 0.02; done; {then}"), DONE)
        run_id = daemon.start_run(script, workspace=folder)
        eventually((folder / "signal.up").exists)

        def finish():
            (folder / "signal.go").touch()
            return daemon.wait(run_id)["run_id"]

        return finish

    return start


@pytest.mark.parametrize("setup", ["true", REPOSITORY], ids=["plain folder", "repository"])
def test_every_kind_of_change_is_shown_and_then_undone_exactly(daemon, folder, run, setup):
    sh(
        folder,
        r"""echo '* text eol=lf' > .gitattributes; printf 'a\r\nb\r\n' > dos; echo 1 > 'é "q"'; echo key > secret
        chmod 600 secret; echo x > script; ln -s dos link; mkdir was-folder lib; touch was-folder/x was-file
        printf '\0\1' > binary; (cd lib; echo 1 > nested; git init -q; git add -A; git commit -qm lib)""",
    )
    sh(folder, f"{setup}; echo unsaved >> script")
    before, gits_own = tree(folder), "find .git lib/.git -type f -exec cksum {} + 2>/dev/null || true"
    fingerprint = sh(folder, gits_own)
    run_id = run(
        call("edit", path="dos", old_text="a", new_text="A"),
        bash(
            r"""echo c >> dos; echo 2 > 'é "q"'; rm -r secret was-*; chmod +x script; ln -sf script link
            echo x > was-folder; mkdir was-file; echo y > was-file/y; echo 2 > lib/nested; printf '\0\2' > binary"""
        ),
        call("write", path="new/deep/file", content="new\n"),
        call("write", path="gone-again", content=""),
        bash("rm gone-again"),
    )
    shown = diff(daemon, run_id)
    assert {file["path"]: file["status"] for file in shown["files"]} == {
        **dict.fromkeys(["binary", "dos", "lib/nested", "link", "script", 'é "q"'], "modified"),
        **dict.fromkeys(["secret", "was-file", "was-folder/x"], "deleted"),
        **dict.fromkeys(["new/deep/file", "was-file/y", "was-folder"], "added"),
    }
    assert "@@ -1,2 +1,3 @@\n-a\r\n+A\r\n b\r\n+c\n" in shown["diff"]
    assert (shown["commits"], shown["not_captured"]) == ([], [])
    assert daemon.wait(run_id)["files_changed"] == names(shown["files"])
    assert names(diff(daemon, run_id, path="was-file/")["files"]) == ["was-file", "was-file/y"]

    after, undone = tree(folder), undo(daemon, run_id)
    assert (undone["restored"], undone["skipped"]) == (names(shown["files"]), [])
    assert tree(folder) == before
    assert sh(folder, gits_own) == fingerprint
    assert tree(Path(undone["kept_in"])).items() <= after.items()
    assert (Path(undone["kept_in"]) / "new/deep/file").read_text() == "new\n"
    assert undo(daemon, run_id) == {"restored": [], "skipped": []}


def test_the_users_edits_are_neither_charged_to_the_run_nor_undone(daemon, model, folder):
    sh(folder, "for name in between later mine runs; do echo 0 > $name; done")
    hold = Hold()
    script = model.script(bash("echo 1 | tee -a between later runs"), calls(bash("echo 2 >> between"), hold=hold), DONE)
    run_id = daemon.start_run(script, workspace=folder)
    assert hold.reached.wait(20)
    assert daemon.http.post(f"/v1/runs/{run_id}/undo").json()["error"]["code"] == "run_not_completed"
    sh(folder, "echo user | tee -a mine between")
    hold.release()
    assert daemon.wait(run_id)["files_changed"] == ["between", "later", "runs"]
    sh(folder, "echo user >> later")

    assert "+user" not in diff(daemon, run_id)["diff"]
    undone = undo(daemon, run_id)
    assert (undone["restored"], names(undone["skipped"])) == (["runs"], ["between", "later"])
    assert sh(folder, "paste -sd ' ' between later mine runs") == "0 1 user 2\n0 1 user\n0 user\n0"


def test_what_is_left_out_is_named_and_never_deleted(daemon, folder, run):
    sh(folder, r"printf '.env\nold.log\nout/\n' > .gitignore; mkdir out; touch .env old.log out/a out/tracked grows")
    sh(folder, f"{REPOSITORY}; git add -f out/tracked")
    run_id = run(
        bash("mkdir node_modules; touch node_modules/x; echo 1 | tee .env out/a out/tracked; truncate -s 11M grows"),
        bash(r"rm .gitignore; touch $(printf 'bad\377')"),
    )
    shown = diff(daemon, run_id)
    assert names(shown["files"]) == [".gitignore", "out/tracked"]
    assert names(shown["not_captured"]) == [".env", "bad\ufffd", "grows", "node_modules/", "out/a"]
    assert names(undo(daemon, run_id)["not_captured"]) == names(shown["not_captured"])
    assert all((folder / name).exists() for name in (".env", "old.log", "out/a", "grows"))


def test_undo_does_not_delete_what_was_moved_out_of_an_ignored_place(daemon, folder, run):
    sh(folder, r"printf '.env\ndata/\n' > .gitignore; mkdir data; echo key > .env; echo rows > data/a; echo 1 > old")
    sh(folder, "touch -t 202001010000 .env data/a old")
    run_id = run(bash("mv .env settings; mv old renamed; echo 2 > new"), bash("mv data/a a"))
    undone = undo(daemon, run_id)
    assert undone["restored"] == ["new", "old", "renamed"]
    assert names(undone["not_captured"]) == [".env", "a", "data/", "settings"]
    assert sh(folder, "cat settings a") == "key\nrows"


def test_a_file_made_private_after_it_was_scanned_comes_back_private(daemon, folder, run):
    sh(folder, "echo secret > key; chmod 644 key")
    run(bash("true"))
    sh(folder, "chmod 600 key; touch -t 202001010000 key")  # Git goes by whole seconds, and none need have passed.
    undo(daemon, run(bash("rm key")))
    assert (folder / "key").stat().st_mode & 0o777 == 0o600


def test_commits_are_listed_and_left_alone(daemon, folder, run):
    sh(folder, f"echo 1 > a; {REPOSITORY}")
    run_id = run(bash("echo 2 > a; git commit -qam 'Make it two'"))
    head = sh(folder, "git rev-parse HEAD")
    assert diff(daemon, run_id)["commits"] == [{"sha": head, "subject": "Make it two"}]
    assert undo(daemon, run_id)["restored"] == ["a"]
    assert sh(folder, "git rev-parse HEAD; cat a") == f"{head}\n1"


def test_a_conversations_diff_joins_its_runs_and_applies_with_git(daemon, folder, run, tmp_path):
    sh(folder, "echo 1 > a")
    shutil.copytree(folder, copy := tmp_path / "copy")
    first = run(call("write", path="a", content="2\n"))
    second = run(bash("echo 3 > a; echo b > b; chmod +x b"), conversation_id=first)
    assert "-2\n+3\n" in diff(daemon, second)["diff"]
    sh(copy, "git apply", stdin=diff(daemon, second, scope="conversation")["diff"])
    assert tree(copy) == tree(folder)
    assert names(undo(daemon, first)["skipped"]) == ["a"]
    assert (undo(daemon, second)["restored"], undo(daemon, first)["restored"]) == (["a", "b"], ["a"])
    assert sh(folder, "cat *") == "1"


def test_another_runs_edit_is_not_charged_to_a_command_that_runs_meanwhile(daemon, run, waiting_command):
    finish = waiting_command("echo 1 > slow")
    quick = run(call("write", path="quick", content="1"))
    assert names(diff(daemon, finish())["files"]) == ["slow"]
    assert names(diff(daemon, quick)["files"]) == ["quick"]


def test_a_change_that_either_of_two_commands_could_have_made_is_not_undone(daemon, folder, run, waiting_command):
    finish = waiting_command("echo 1 > slow")
    quick = run(bash("touch named un$(echo told)"))
    slow = diff(daemon, finish())
    assert slow["files"] == [{"path": "slow", "status": "added"}]
    assert "untold" in names(slow["not_captured"])
    assert diff(daemon, quick)["files"] == [{"path": "named", "status": "added", "uncertain": True}]
    undone = undo(daemon, quick)
    assert (undone["restored"], names(undone["skipped"])) == ([], ["named"])


def test_runs_in_a_folder_and_its_subfolder_do_not_undo_each_other(daemon, folder, run, waiting_command):
    (folder / "inner").mkdir()
    finish = waiting_command("true")
    run(bash("touch made"), workspace=folder / "inner")
    assert names(undo(daemon, finish())["skipped"]) == ["inner/made"]


def test_what_changes_between_calls_while_a_shell_lives_on_is_named(daemon, model, folder):
    hold = Hold()
    background = bash("until [ -e go ]; do sleep 0.02; done; touch l$(echo ate); sleep 60", run_in_background=True)
    run_id = daemon.start_run(model.script(background, say("Done.", hold=hold)), workspace=folder)
    assert hold.reached.wait(20)
    sh(folder, "touch go")
    eventually((folder / "late").exists)
    hold.release()
    daemon.wait(run_id)
    assert "background" in diff(daemon, run_id, path="late")["not_captured"][0]["reason"]
    assert undo(daemon, run_id)["restored"] == []


def test_a_cancelled_commands_changes_are_recorded(daemon, model, folder):
    run_id = daemon.start_run(model.script(bash("touch half; sleep 60")), workspace=folder)
    eventually((folder / "half").exists)
    daemon.post(f"/v1/runs/{run_id}/cancel")
    assert daemon.wait(run_id)["files_changed"] == ["half"]


def test_a_subagents_changes_are_its_parents_too(daemon, model, folder, run):
    child = model.script(call("write", path="by-child", content=""), DONE)
    run_id = run(call("spawn_agent", prompt=child.prompt))
    assert daemon.wait(run_id)["files_changed"] == undo(daemon, run_id)["restored"] == ["by-child"]


def test_changes_survive_a_crash_in_the_middle_of_a_command(new_daemon, model):
    daemon = new_daemon(HARNESS_LEASE_SECONDS=1).start()
    sh(daemon.workspace, "echo 1 > a")
    run_id = daemon.start_run(model.script(bash("echo 2 > a; touch b; sleep 60"), DONE))
    eventually((daemon.workspace / "b").exists)
    daemon.kill()
    # As if the time that a dead daemon's shells are given had just run out.
    [watch] = daemon.home.glob("changes/*/watches/*")
    os.utime(watch, ns=(0, time.time_ns() - watches.LAST_WORDS_NS))
    sh(daemon.workspace, "sleep 0.05; touch users")

    assert daemon.start().wait(run_id)["files_changed"] == ["a", "b"]
    assert names(undo(daemon, run_id)["not_captured"]) == ["users"]
    assert sh(daemon.workspace, "ls; cat a") == "a\nusers\n1"


def test_an_edit_that_a_crash_left_unrecorded_is_recorded_by_the_next_run(daemon, folder, run):
    crashed = run(call("write", path="other", content=""))
    sh(folder, "echo 1 > a")
    left = watches.Watch(crashed, before={bytes(folder / "a"): versions.read(folder / "a")})
    store = daemon.home / watches.folder_for(str(folder)).relative_to(config.home)
    (store / "watches/left").write_bytes(msgspec.msgpack.encode(left))
    sh(folder, "echo 2 > a")
    run()
    assert "-1\n+2\n" in diff(daemon, crashed)["diff"]


def test_a_lost_shadow_is_reported_and_made_again(daemon, folder, run, waiting_command):
    finish = waiting_command("touch unseen")
    shutil.rmtree(daemon.home / watches.folder_for(str(folder)).relative_to(config.home) / "git/objects")
    assert names(diff(daemon, finish())["not_captured"]) == ["."]
    assert names(diff(daemon, run(bash("touch seen")))["files"]) == ["seen"]


def test_old_changes_clones_and_shadows_are_deleted(new_daemon, model):
    daemon = new_daemon(HARNESS_KEEP_CHANGES_DAYS=1e-9).start()
    sh(daemon.workspace, f"touch a; {REPOSITORY}")
    status = daemon.run(model.script(bash("touch b"), DONE), workspace_type="worktree")
    daemon.stop()
    [state] = daemon.home.glob("changes/*/state")
    os.utime(state, (0, 0))
    daemon.start()
    eventually(lambda: not state.exists())
    assert [*daemon.home.glob("conversations/*"), *daemon.home.glob("changes/*/git")] == []
    shown = diff(daemon, status["run_id"])
    assert (shown["files"], names(shown["not_captured"])) == ([], ["."])
    resumed = daemon.run(model.script(call("ls"), DONE), conversation_id=status["run_id"])
    assert "b (0 bytes)" in daemon.outputs(resumed["run_id"])[0]


def test_a_command_cannot_reach_the_store_and_reading_makes_none(daemon, run):
    stores = set(daemon.home.glob("changes/*"))
    run(call("ls"))
    assert set(daemon.home.glob("changes/*")) == stores
    assert "denied" in daemon.outputs(run(bash(f"ls {daemon.home}/changes")))[0].replace("not permitted", "denied")


def test_strangers_and_readers_are_refused(daemon, run, outsider, approver):
    run_id = run()
    assert outsider.get(f"/v1/runs/{run_id}/diff").status_code == 404
    assert outsider.post(f"/v1/runs/{run_id}/undo").status_code == 404
    assert approver.post(f"/v1/runs/{run_id}/undo").status_code == 403
    assert daemon.http.get(f"/v1/runs/{run_id}/diff?cursor=x").status_code == 400


def test_a_hosts_results_are_small_and_their_pages_add_up_to_the_whole(daemon, run):
    def tool(name, **arguments):
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
        text = daemon.http.post("/mcp/all", json=request).json()["result"]["content"][0]["text"]
        assert len(text.encode()) < 8000
        return json.loads(text)

    run_id = run(bash("seq 3000 > long; for n in $(seq 70); do touch $(printf %0120d $n); done"))
    pages = [tool("get_run_diff", run_id=run_id)]
    while pages[-1]["next_cursor"]:
        pages.append(tool("get_run_diff", run_id=run_id, cursor=pages[-1]["next_cursor"]))
    whole = diff(daemon, run_id)
    assert "".join(page["diff"] for page in pages) == whole["diff"]
    assert [file for page in pages for file in page["files"]] == whole["files"]
    assert "71 restored" in tool("undo_run", run_id=run_id)["next"]


def test_a_worktree_run_leaves_the_users_files_alone_and_arrives_as_a_branch(daemon, model, folder, run):
    sh(folder, f"echo 1 > a; {REPOSITORY}; echo unsaved >> a")
    before = tree(folder), sh(folder, "git status --porcelain --branch")
    work = bash("echo 2 >> a; git commit -qam Two; touch left-over; mkdir node_modules; touch node_modules/x")
    first = run(work, workspace_type="worktree")
    branch = daemon.wait(first)["branch"]
    assert (tree(folder), sh(folder, "git status --porcelain --branch")) == before
    assert sh(folder, f"git show {branch}:a; git ls-tree -r --name-only {branch}").split() == [
        "1",
        "2",
        "a",
        "left-over",
    ]

    script = model.script(call("edit", path="a", old_text="2", new_text="3"), DONE)
    second = daemon.post(f"/v1/runs/{first}/continue", prompt=script.prompt)["run_id"]
    assert (daemon.wait(second)["branch"], sh(folder, f"git show {branch}:a")) == (branch, "1\n3")
    assert (undo(daemon, second)["restored"], sh(folder, f"git show {branch}:a")) == (["a"], "1\n2")

    clones = set(daemon.home.glob("conversations/*/clone-*"))
    assert daemon.http.delete(f"/v1/conversations/{first}").is_success
    assert len(clones - set(daemon.home.glob("conversations/*/clone-*"))) == 1
    sh(folder, f"git fsck; git show {branch}")


def test_a_branch_that_the_user_has_taken_over_is_not_overwritten(daemon, folder, run):
    sh(folder, f"mkdir app; touch app/a; {REPOSITORY}")
    first = run(call("write", path="b", content=""), workspace=folder / "app", workspace_type="worktree")
    branch = daemon.wait(first)["branch"]
    theirs = sh(folder, f"git checkout -q {branch}; git commit -q --allow-empty -m Mine; git rev-parse HEAD")
    other = daemon.wait(run(bash("touch c"), workspace="", conversation_id=first))["branch"]
    assert sh(folder, f"git rev-parse {branch}") == theirs
    assert sh(folder, f"git ls-tree -r --name-only {other}").split() == ["app/a", "app/b", "app/c"]


def test_a_worktree_conversation_stays_in_its_clone_when_a_request_names_its_folder(daemon, folder, run):
    sh(folder, f"touch a; {REPOSITORY}; git config user.email only@this.repository")
    first = run(workspace_type="worktree")
    second = daemon.wait(run(call("write", path="b", content=""), conversation_id=first))
    assert not (folder / "b").exists()
    assert sh(folder, f"git ls-tree --name-only {second['branch']}").split() == ["a", "b"]
    assert sh(folder, f"git log -1 --format=%ae {second['branch']}") == "only@this.repository"


def test_a_worktree_delivers_source_named_like_dependencies_even_beside_a_branch_named_harness(daemon, folder, run):
    sh(folder, f"mkdir -p src/venv; touch src/venv/a; {REPOSITORY}; git branch harness")
    made = "src/venv/b src/venv/sub/c src/venv/__pycache__/d web/node_modules/e"
    run_id = run(bash(f"for f in {made}; do mkdir -p $(dirname $f); touch $f; done"), workspace_type="worktree")
    assert sh(folder, f"git diff --name-only HEAD {daemon.wait(run_id)['branch']}") == "src/venv/b\nsrc/venv/sub/c"


def test_a_repository_made_in_a_worktree_arrives_with_its_files(daemon, folder, run):
    sh(folder, f"touch a; {REPOSITORY}")
    made = bash("git init -q app; git init -q app/inner; touch app/main.py app/inner/lib.py")
    branch = daemon.wait(run(made, workspace_type="worktree"))["branch"]

    assert sh(folder, f"git ls-tree -r --name-only {branch}").split() == ["a", "app/inner/lib.py", "app/main.py"]


def test_commits_left_on_another_branch_of_a_worktree_arrive_too(daemon, folder, run):
    sh(folder, f"touch a; {REPOSITORY}")
    first = run(
        bash("git switch -qc try/b; touch b; git add b; git commit -qm B; git switch -q -"), workspace_type="worktree"
    )
    run(conversation_id=first)

    assert sh(folder, "git branch --format='%(refname:short)' --list 'harness-*'") == f"harness-{first}/try/b"
    assert sh(folder, f"git ls-tree --name-only harness-{first}/try/b").split() == ["a", "b"]


def test_undoing_a_worktree_runs_subagent_reaches_the_branch(daemon, model, folder, run):
    sh(folder, f"touch a; {REPOSITORY}")
    child = model.script(call("write", path="by-child", content=""), DONE)
    parent = run(call("spawn_agent", prompt=child.prompt), workspace_type="worktree")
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


def test_a_large_tree_that_is_not_scanned_while_still_loses_no_change_and_takes_none_of_the_users(
    daemon, folder, run, tmp_path
):
    def meanwhile(script, then):
        return lambda _: (sh(folder, script), then)[1]

    sh(folder, f"mkdir many lib other out; (cd many; seq {QUICKLY_SCANNED_FILES + 1} | xargs touch)")
    sh(folder, "echo out/ > .gitignore; for name in mine linked lib/a other/a out/a; do echo $name > $name; done")
    sh(folder, f"{REPOSITORY}; ln linked {tmp_path}/link")
    pauses = iter(range(100))

    def pause():
        return bash(f"true {next(pauses)}")

    run_id = run(
        *(pause(), pause(), bash("mkdir -p new/deep"), pause(), bash("echo 1 > new/deep/file"), pause()),
        meanwhile("echo user >> mine", bash("echo 1 > many/1")),
        pause(),
        # File times move in ticks, and a write in the tick in which a command starts counts as the command's.
        meanwhile(f"echo user >> {tmp_path}/link; sleep 0.02", bash("echo 2 > many/2")),
        *(pause(), bash("mv lib swap; mv other lib; mv swap other")),
        *(pause(), bash("echo 1 > out/b"), bash("git -c user.name=a -c user.email=a@b commit -qm Empty --allow-empty")),
        *(bash(": > .gitignore"), pause(), bash("echo 1 > out/c")),
    )
    shown = diff(daemon, run_id)
    assert names(shown["files"]) == [".gitignore", "lib/a", "many/1", "many/2", "new/deep/file", "other/a", "out/c"]
    assert "out/" in names(shown["not_captured"])
    assert [commit["subject"] for commit in shown["commits"]] == ["Empty"]


def test_a_tree_is_still_until_anything_in_it_changes(tmp_path):
    def is_still():
        return stillness.is_still(os.fsencode(tmp_path / "above/top"), frozenset({b"ignored/"}))

    sh(tmp_path, "mkdir -p above/top/a/b above/top/ignored above/top/.git")
    assert not is_still()
    need(is_still(), "Linux, and a local disk")
    sh(tmp_path, "cd above/top; touch ignored/x .git/x; ls -R")
    assert is_still()
    for change in ("echo > a/b/x", "chmod +x a/b/x", "mkdir c", "echo > c/x", "mv c/x ..", "mv a d", "rm d/b/x"):
        sh(tmp_path / "above/top", change)
        assert (is_still(), is_still()) == (False, True), change
    sh(tmp_path, "mv above old; mkdir -p above/top")
    assert not is_still()
