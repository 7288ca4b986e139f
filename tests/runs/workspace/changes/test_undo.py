"""Undoing all or a part of a run, and patches that apply."""

import shutil
from pathlib import Path

import pytest

from runs.admin.diffs import diff_files
from tests.runs.workspace.changes.helpers import REPOSITORY, bash, both, diff, names, undo
from tests.support.model_server import call
from tests.support.trees import sh, tree


@both
def test_folders_come_back_as_they_were(server, folder, run):
    sh(folder, "mkdir -p empty also-empty old/deep/hollow private; echo 1 > old/deep/a")
    sh(
        folder,
        "touch private/b; chmod 500 private",
    )
    before = tree(folder)
    run_id = run(
        call("write", path="empty/file", content=""),
        bash("touch also-empty/file; mv old new; echo 2 >> new/deep/a; chmod u+w private; rm -r private; mkdir -p n/m"),
    )
    assert not undo(server, run_id).get("incomplete")
    assert (tree(folder), sh(folder, "ls -ld private")[:10]) == (before, "dr-x------")


def test_a_change_that_was_stashed_during_an_undo_can_be_undone_afterwards(server, folder, run):
    sh(folder, f"echo 1 | tee changed > deleted; {REPOSITORY}")
    before, run_id = tree(folder), run(bash("echo 2 | tee changed > added; rm deleted"))
    sh(folder, "git stash -qu")
    undo(server, run_id)
    sh(folder, "git stash pop -q")

    assert [each["path"] for each in undo(server, run_id)["skipped"]] == ["added", "changed", "deleted"]
    assert not undo(server, run_id, include_uncertain=True).get("incomplete")
    assert tree(folder) == before


def test_undo_names_the_changes_that_the_run_left_staged(server, folder, run):
    sh(folder, f"echo 1 | tee old edited > mine; {REPOSITORY}; echo 2 > mine; git add mine")
    run_id = run(bash("git mv old new; echo 3 | tee mine > edited"))

    assert undo(server, run_id)["next"].startswith("Changes to new, old are still staged")


def test_tracked_files_that_move_to_where_they_are_ignored_are_not_left_in_both_places(server, folder, run):
    sh(folder, f"mkdir -p old/node_modules; touch old/node_modules/fixture; {REPOSITORY}")
    before = tree(folder)
    undo(server, run(bash("mv old new")))
    assert tree(folder) == before


def test_a_write_through_a_link_is_recorded_where_it_lands(server, folder, run):
    sh(folder, "mkdir real; echo 1 | tee real/a > hard; ln hard twin; ln -s real linked; ln -s real/new dangling")
    before = tree(folder)
    run_id = run(bash("echo 2 >> linked/a; echo 2 > dangling; echo 2 >> hard; ln real/a third; echo 3 >> third"))
    assert undo(server, run_id)["restored"] == ["hard", "real/a", "real/new", "third", "twin"]
    assert tree(folder) == before
    assert (folder / "hard").samefile(folder / "twin")


def test_permissions_come_back(server, folder, run):
    sh(folder, "echo 1 | tee a b > c; chmod 640 a; chmod 444 b")
    before = tree(folder)
    undo(server, run(bash("chmod 600 a; rm -f b; echo 2 > c; chmod 444 c")))
    assert tree(folder) == before


def test_a_part_is_undone_by_its_paths(server, folder, run):
    run_id = run(bash("mkdir -p src/deep srcs; touch a b src/deep/c srcs/d"))
    assert undo(server, run_id, paths=[str(folder / "a"), "./src/"])["restored"] == ["a", "src/deep/c"]
    assert sorted(tree(folder)) == ["b", "srcs", "srcs/d"]
    assert [file.get("undone", False) for file in diff(server, run_id)["files"]] == [True, False, True, False]
    assert server.http.post(f"/v1/runs/{run_id}/undo", json={"paths": []}).status_code == 400

    wrong = server.harness("undo", run_id[-8:], "--path", "b", "--path", "../typo", check=False)
    assert (wrong.returncode, "Removed b" in wrong.stdout) == (1, True)
    assert "typo: the run did not change it" in wrong.stdout
    assert server.harness("undo", run_id, "--path", "b").stdout == "That was already undone.\n"


@both
def test_an_undo_is_incomplete_only_if_something_is_lost(server, folder, run):
    sh(folder, r"printf '.env\n*.log\n' > .gitignore; echo 1 > .env")
    harmless = undo(server, run(bash("mkdir node_modules; touch a new.log node_modules/x")))
    assert (names(harmless["not_captured"]), harmless.get("incomplete")) == (["new.log", "node_modules/"], None)
    assert undo(server, run(bash("rm .env")))["incomplete"]


def test_what_an_undo_replaced_outlasts_the_conversation(server, folder, run):
    run_id = run(bash("echo work > a"))
    kept = Path(undo(server, run_id)["kept_in"])
    assert (server.home / "records" / run_id).exists()
    assert server.http.delete(f"/v1/conversations/{run_id}").is_success
    assert ((server.home / "records" / run_id).exists(), (kept / "a").read_text()) == (False, "work\n")


@pytest.mark.parametrize("listens", [False], indirect=True)
def test_a_scan_does_not_copy_what_git_stores_and_says_when_that_is_gone(server, folder, run):
    sh(folder, r"echo '*.bat eol=crlf' > .gitattributes; printf 'a\r\n' > a.bat")
    sh(
        folder,
        f"for n in $(seq 30); do echo $n > $n; done; {REPOSITORY}",
    )
    sh(folder, "echo unsaved >> 1; git update-index --assume-unchanged 2; echo 3 > 2")
    before = tree(folder)
    assert (undo(server, run(bash("rm 1 2 3 a.bat")))["restored"], tree(folder)) == (["1", "2", "3", "a.bat"], before)
    assert names(undo(server, run(bash("rm -rf .git 1 4")))["not_captured"]) == ["4"]


def test_a_patch_of_text_in_any_encoding_applies(server, folder, run, tmp_path):
    sh(folder, r"printf 'caf\351\n' > latin; printf 'a\r\n' > dos; (seq 3000; printf 'x\0y\n') > late-nul; touch z")
    shutil.copytree(folder, copy := tmp_path / "copy")
    run_id = run(bash(r"printf 'th\351\n' | tee -a latin late-nul > new; printf 'b\r\n' >> dos; echo é > z"))
    patch = diff(server, run_id)["diff"]
    assert "# +th\\xe9\n" in patch
    assert [file.added for file in diff_files(patch)] == [1] * 5  # As the admin shows it.
    sh(copy, "git apply", stdin=patch)
    assert tree(copy) == tree(folder)
