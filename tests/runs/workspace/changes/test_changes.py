"""Diff and undo, through a real daemon."""

import json
import shutil
from pathlib import Path

import pytest

from tests.runs.workspace.changes.helpers import DONE, REPOSITORY, bash, both, diff, names, undo
from tests.support.daemon import eventually
from tests.support.model_server import Hold, call, calls
from tests.support.trees import sh, tree


@pytest.mark.parametrize(("listens", "setup"), [(True, "true"), (False, REPOSITORY)], indirect=["listens"])
def test_every_kind_of_change_is_shown_and_then_undone_exactly(server, folder, run, setup):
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
    shown = diff(server, run_id)
    assert {file["path"]: file["status"] for file in shown["files"]} == {
        **dict.fromkeys(["binary", "dos", "lib/nested", "link", "script", 'é "q"'], "modified"),
        **dict.fromkeys(["secret", "was-file", "was-folder/x"], "deleted"),
        **dict.fromkeys(["new/deep/file", "was-file/y", "was-folder"], "added"),
    }
    assert "@@ -1,2 +1,3 @@\n-a\r\n+A\r\n b\r\n+c\n" in shown["diff"]
    assert (shown["commits"], shown["not_captured"]) == ([], [])
    assert server.wait(run_id)["files_changed"] == names(shown["files"])
    assert names(diff(server, run_id, path="was-file/")["files"]) == ["was-file", "was-file/y"]

    after, undone = tree(folder), undo(server, run_id)
    assert (undone["restored"], undone["skipped"]) == (names(shown["files"]), [])
    assert tree(folder) == before
    assert sh(folder, gits_own) == fingerprint
    assert tree(Path(undone["kept_in"])).items() <= after.items()
    assert (Path(undone["kept_in"]) / "new/deep/file").read_text() == "new\n"
    assert undo(server, run_id) == {"restored": [], "skipped": [], "next": "That was already undone."}


def test_the_users_edits_are_neither_charged_to_the_run_nor_undone(server, model, folder):
    sh(folder, "for name in between later mine runs; do echo 0 > $name; done")
    hold = Hold()
    script = model.script(bash("echo 1 | tee -a between later runs"), calls(bash("echo 2 >> between"), hold=hold), DONE)
    run_id = server.start_run(script, workspace=folder)
    assert hold.reached.wait(20)
    assert server.http.post(f"/v1/runs/{run_id}/undo").json()["error"]["code"] == "run_not_completed"
    sh(folder, "echo user | tee -a mine between")
    hold.release()
    assert server.wait(run_id)["files_changed"] == ["between", "later", "runs"]
    sh(folder, "echo user >> later")

    assert "+user" not in diff(server, run_id)["diff"]
    undone = undo(server, run_id)
    assert (undone["restored"], names(undone["skipped"])) == (["runs"], ["between", "later"])
    assert sh(folder, "paste -sd ' ' between later mine runs") == "0 1 user 2\n0 1 user\n0 user\n0"


@both
def test_what_is_left_out_is_named_and_never_deleted(server, folder, run):
    sh(folder, r"printf '.env\nold.log\nout/\n' > .gitignore; mkdir out; touch .env old.log out/a out/tracked grows")
    sh(folder, f"{REPOSITORY}; git add -f out/tracked")
    run_id = run(
        bash("mkdir node_modules; touch node_modules/x; echo 1 | tee .env out/a out/tracked; truncate -s 11M grows"),
        bash(r"rm .gitignore; touch $(printf 'bad\377')"),
    )
    shown = diff(server, run_id)
    assert names(shown["files"]) == [".gitignore", "out/tracked"]
    assert names(shown["not_captured"]) == [".env", "bad\ufffd", "grows", "node_modules/", "out/a"]
    assert names(undo(server, run_id)["not_captured"]) == names(shown["not_captured"])
    assert all((folder / name).exists() for name in (".env", "old.log", "out/a", "grows"))


@both
def test_undo_does_not_delete_what_was_moved_out_of_an_ignored_place(server, folder, run):
    sh(folder, r"printf '.env\ndata/\n' > .gitignore; mkdir data; echo key > .env; echo rows > data/a; echo 1 > old")
    sh(folder, "touch -t 202001010000 .env data/a old")
    run_id = run(bash("mv .env settings; mv old renamed; echo 2 > new"), bash("mv data/a a"))
    undone = undo(server, run_id)
    assert undone["restored"] == ["new", "old", "renamed"]
    assert names(undone["not_captured"]) == [".env", "a", "data/", "settings"]
    assert sh(folder, "cat settings a") == "key\nrows"


def test_a_file_made_private_after_it_was_scanned_comes_back_private(server, folder, run):
    sh(folder, "echo secret > key; chmod 644 key")
    run(bash("true"))
    sh(folder, "chmod 600 key; touch -t 202001010000 key")  # Git goes by whole seconds, and none need have passed.
    undo(server, run(bash("rm key")))
    assert (folder / "key").stat().st_mode & 0o777 == 0o600


def test_commits_are_listed_and_left_alone(server, folder, run):
    sh(folder, f"echo 1 > a; {REPOSITORY}")
    run_id = run(bash("echo 2 > a; git commit -qam 'Make it two'"))
    head = sh(folder, "git rev-parse HEAD")
    assert diff(server, run_id)["commits"] == [{"sha": head, "subject": "Make it two"}]
    assert undo(server, run_id)["restored"] == ["a"]
    assert sh(folder, "git rev-parse HEAD; cat a") == f"{head}\n1"


def test_a_conversations_diff_joins_its_runs_and_applies_with_git(server, folder, run, tmp_path):
    sh(folder, "echo 1 > a")
    shutil.copytree(folder, copy := tmp_path / "copy")
    first = run(call("write", path="a", content="2\n"))
    second = run(bash("echo 3 > a; echo b > b; chmod +x b"), conversation_id=first)
    assert "-2\n+3\n" in diff(server, second)["diff"]
    sh(copy, "git apply", stdin=diff(server, second, scope="conversation")["diff"])
    assert tree(copy) == tree(folder)
    assert names(undo(server, first)["skipped"]) == ["a"]
    assert (undo(server, second)["restored"], undo(server, first)["restored"]) == (["a", "b"], ["a"])
    assert sh(folder, "cat *") == "1"


def test_a_cancelled_commands_changes_are_recorded(server, model, folder):
    run_id = server.start_run(model.script(bash("touch half; sleep 60")), workspace=folder)
    eventually((folder / "half").exists)
    server.post(f"/v1/runs/{run_id}/cancel")
    assert server.wait(run_id)["files_changed"] == ["half"]


def test_a_subagents_changes_are_its_parents_too(server, model, folder, run):
    child = model.script(call("write", path="by-child", content=""), DONE)
    run_id = run(call("spawn_agent", prompt=child.prompt))
    assert server.wait(run_id)["files_changed"] == undo(server, run_id)["restored"] == ["by-child"]


def test_a_command_cannot_reach_the_store_and_reading_makes_none(server, run):
    stores = set(server.home.glob("records/*"))
    run(call("ls"))
    assert set(server.home.glob("records/*")) == stores
    assert "denied" in server.outputs(run(bash(f"ls {server.home}/records")))[0].replace("not permitted", "denied")


def test_other_tenants_and_read_only_keys_are_refused(server, run, outsider, approver):
    run_id = run()
    assert outsider.get(f"/v1/runs/{run_id}/diff").status_code == 404
    assert outsider.post(f"/v1/runs/{run_id}/undo").status_code == 404
    assert approver.post(f"/v1/runs/{run_id}/undo").status_code == 403
    assert server.http.get(f"/v1/runs/{run_id}/diff?cursor=x").status_code == 400


def test_a_hosts_results_are_small_and_their_pages_add_up_to_the_whole(server, run):
    def tool(name, **arguments):
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": name, "arguments": arguments}}
        text = server.http.post("/mcp/all", json=request).json()["result"]["content"][0]["text"]
        assert len(text.encode()) < 8000
        return json.loads(text)

    run_id = run(bash("seq 3000 > long; for n in $(seq 70); do touch $(printf %0120d $n); done"))
    pages = [tool("get_run_diff", run_id=run_id)]
    while pages[-1]["next_cursor"]:
        pages.append(tool("get_run_diff", run_id=run_id, cursor=pages[-1]["next_cursor"]))
    whole = diff(server, run_id)
    assert "".join(page["diff"] for page in pages) == whole["diff"]
    assert [file for page in pages for file in page["files"]] == whole["files"]
    assert "71 restored" in tool("undo_run", run_id=run_id)["next"]
