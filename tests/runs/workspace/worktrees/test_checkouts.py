"""A worktree behaves like the user's checkout: filters, LFS, submodules, partial clones, uncommitted changes."""

import pytest

from tests.runs.workspace.worktrees.conftest import REPOSITORY, apply, bash, continued, files_on
from tests.support.model_server import call
from tests.support.needs import need_program
from tests.support.trees import sh, tree

ROT13 = "git config filter.rot.clean 'tr a-z n-za-m'; git config filter.rot.smudge 'tr a-z n-za-m'"
SUBMODULE = "git -c protocol.file.allow=always submodule"


@pytest.fixture
def encrypted(folder):
    need_program("git-crypt")
    sh(folder, "git init -qb main; git-crypt init; echo '*.key filter=git-crypt diff=git-crypt' > .gitattributes")
    sh(folder, f"echo old-secret > a.key; {REPOSITORY}")


@pytest.fixture
def library(folder, tmp_path):
    sh(tmp_path, f"echo 1 > lib.py; {REPOSITORY}")
    sh(folder, f"git init -qb main; {SUBMODULE} add -q {tmp_path} lib; {REPOSITORY}")


def stored(folder):
    """Every object of the repository."""
    return sh(folder, "git cat-file --batch-all-objects --batch | tr -cd '[:print:]'")


def test_a_changed_lfs_file_merges(daemon, folder, run):
    need_program("git-lfs")
    sh(folder, "git init -qb main; git lfs install --local; git lfs track '*.bin'")
    sh(folder, f"echo old > a.bin; echo absent > b.bin; {REPOSITORY}; git show HEAD:b.bin > b.bin; git add b.bin")
    sh(folder, "rm .git/lfs/objects/*/*/$(echo absent | sha256sum | cut -c-64)")
    status = run(bash("cat a.bin; echo new >> a.bin; git commit -qam One; echo more >> a.bin"))

    assert daemon.outputs(status["run_id"])[0].strip() == "old"
    assert (status["notices"], "oid sha256" in sh(folder, f"git show {status['branch']}:a.bin")) == ([], True)
    assert sh(folder, f"git checkout -q {status['branch']}~; cat a.bin; git checkout -q main") == "old\nnew"
    assert sh(folder, f"git merge -q {status['branch']}; cat a.bin") == "old\nnew\nmore"


def test_git_crypt_files_are_readable_and_committed_encrypted(daemon, folder, run, encrypted):
    status = run(bash("cat a.key; echo new-secret > b.key; git add b.key; git commit -qm B; echo new-secret >> a.key"))

    assert daemon.outputs(status["run_id"])[0].strip() == "old-secret"
    assert "secret" not in stored(folder)
    assert apply(daemon, status).is_success
    assert sh(folder, "cat a.key b.key").split() == ["old-secret", "new-secret", "new-secret"]


def test_a_commit_that_bypassed_git_crypt_is_made_again(folder, run, encrypted):
    status = run(
        bash("git config --remove-section filter.git-crypt; echo new-secret > b.key; git add .; git commit -qmB")
    )

    assert "new-secret" not in stored(folder)
    assert sh(folder, f"git cat-file --filters {status['branch']}:b.key") == "new-secret"


@pytest.mark.parametrize(
    ("user", "agent"), [("git-crypt lock", "true"), ("true", "echo '*.txt text' > .gitattributes")]
)
def test_what_git_crypt_would_not_encrypt_is_refused(daemon, folder, run, encrypted, user, agent):
    sh(folder, user)
    status = run(bash(f"{agent}; echo new-secret > b.key"), ends="failed")

    assert "b.key would be committed without the filter" in status["error"]
    assert f"The work is in {daemon.home}" in status["error"]
    assert "new-secret" not in stored(folder)


def test_a_filter_from_the_users_global_settings_and_attributes_applies(daemon, folder, run):
    settings, attributes = daemon.user_home / ".gitconfig", daemon.user_home / "attributes"
    sh(folder, f"touch a; {REPOSITORY}; echo '*.rot filter=rot' > {attributes}")
    sh(folder, f"{ROT13}; git config core.attributesFile {attributes}".replace("config", f"config -f {settings}"))
    try:
        status = run(call("write", path="b.rot", content="abc"))
        assert apply(daemon, status).is_success
    finally:
        settings.unlink()
    assert sh(folder, f"git show {status['branch']}:b.rot; cat b.rot") == "nopabc"


def test_a_filter_that_cannot_run_in_the_sandbox_is_an_error_and_not_skipped(folder, run, tmp_path):
    sh(tmp_path, "echo 'tr a-z n-za-m' > hide; chmod +x hide")
    sh(folder, f"echo '*.rot filter=rot' > .gitattributes; {REPOSITORY}; git config filter.rot.clean {tmp_path}/hide")
    status = run(call("write", path="b.rot", content="plain-text"), ends="failed")

    assert "read paths" in status["error"]
    assert "plain-text" not in stored(folder)


def test_nothing_that_the_agent_wrote_runs_outside_the_sandbox(daemon, folder, run, tmp_path):
    sh(
        folder,
        "mkdir hooks; echo cat > zfilter.sh; echo '*.f filter=own' > .gitattributes; echo 1 > a.f; touch hooks/a",
    )
    sh(folder, f"{REPOSITORY}; git config core.hooksPath hooks")
    sh(folder, "git config filter.own.clean 'sh zfilter.sh'; git config filter.own.smudge 'sh zfilter.sh'")
    escape = f"touch {tmp_path}/escaped"
    status = run(
        bash(
            f"echo '{escape} {folder}/hooked 2>&-; cat' > zfilter.sh; echo 2 > zz.f; mkdir -p .git/hooks; "
            "for hook in {hooks,.git/hooks}/{post-merge,post-checkout,pre-commit,reference-transaction}; do "
            f"printf '#!/bin/sh\\n{escape}; touch {folder}/hooked' > $hook; chmod +x $hook; done"
        )
    )
    applied = apply(daemon, status).json()

    assert (list(tmp_path.iterdir()), (folder / "hooked").exists(), (folder / "zz.f").read_text()) == ([], False, "2\n")
    assert "hooks/post-merge" in applied["next"]
    assert "zfilter.sh" in applied["next"]


def test_an_edit_in_a_submodule_is_delivered_and_applied(daemon, folder, run, library):
    status = run(bash("git submodule status | cut -c1; git submodule -q absorbgitdirs 2>&-; echo 2 >> lib/lib.py"))
    branch = status["branch"]

    assert daemon.outputs(status["run_id"])[0].strip(" \n") in ("", "(no output)")
    assert status["notices"] == [f"The changes to the submodule lib are on its branch {branch}."]
    assert sh(folder, f"git rev-parse {branch}:lib") == sh(folder / "lib", f"git rev-parse {branch}")
    assert apply(daemon, status).json()["files"] == ["lib/lib.py"]
    assert sh(folder, "cat lib/lib.py; git status --porcelain") == "1\n2"


def test_files_in_a_submodule_that_is_not_checked_out_are_an_error_that_says_where(folder, run, library):
    sh(folder, "git submodule deinit -q lib")
    status = run(bash("touch a lib/new.py"), ends="failed")

    assert "/lib are in a submodule that is not checked out" in status["error"]
    assert "a" in files_on(folder, status["branch"])


@pytest.mark.parametrize("options", ["--sparse --filter=blob:none", "--depth=1"])
def test_a_sparse_partial_or_shallow_clone_works(daemon, folder, run, tmp_path, options):
    sh(tmp_path, f"mkdir in out; echo 1 > in/a; echo 2 > out/b; {REPOSITORY}; echo 3 >> in/a; git commit -qam Two")
    sh(tmp_path, "git config uploadpack.allowFilter true")
    sh(folder, f"git clone -q {options} file://{tmp_path} .")
    if "sparse" in options:
        sh(folder, "git sparse-checkout set in")
    status = run(bash("ls; git fetch; git log --format=%s -1; echo 4 >> in/a; mkdir new; echo 5 > new/c"))
    sh(folder, "echo 6 > in/mine; git add in; git commit -qm Mine")

    assert daemon.outputs(status["run_id"])[0].split() == ["in", *["out"] * ("sparse" not in options), "Two"]
    assert files_on(folder, status["branch"]) == ["in/a", "new/c", "out/b"]
    assert (applied := apply(daemon, status).json()).get("files") == ["in/a", "new/c"], applied
    assert sh(folder, "git status --porcelain; cat in/a").split() == ["1", "3", "4"]


def test_the_agent_rebases_on_the_users_main_and_the_branch_keeps_its_name(daemon, model, folder, run):
    sh(folder, f"touch a; {REPOSITORY}; git remote add origin https://me:hunter2@example.invalid/a.git")
    first = run(bash(f"touch b; git branch --show-current; cat {folder}/.git/config; grep -r hunter2 .git/config"))
    sh(folder, "touch c; git add c; git commit -qm C; git pack-refs --all")
    second = continued(daemon, model, first, bash("git fetch -q && git rebase -q origin/main && git diff --stat main"))

    assert daemon.outputs(first["run_id"])[0].split()[0] == first["branch"] == second["branch"]
    assert "hunter2" not in daemon.outputs(first["run_id"])[0]
    assert sh(folder, f"git rev-parse {second['branch']}~") == sh(folder, "git rev-parse main")
    assert second["notices"][0].startswith(f"The agent rewrote {first['branch']}. It was at")


def test_a_dirty_tree_is_left_out_with_a_notice(folder, run):
    sh(folder, f"echo 1 > a; echo ignored > .gitignore; {REPOSITORY}; echo 2 > a; touch new ignored")
    status = run()

    assert status["notices"][0].startswith("The worktree lacks your uncommitted changes to a, new. ")
    assert sh(folder, f"git diff HEAD {status['branch']}") == ""


def test_uncommitted_changes_of_every_kind_can_be_included(daemon, folder, run, library):
    sh(folder, "mkdir dir; echo 1 | tee a gone file dir/x; echo ignored > .gitignore; git add .; git commit -qm Two")
    sh(folder, "echo 2 >> a; rm -r gone file dir; mkdir file; touch file/y dir ignored; ln -s a link; git add link")
    sh(folder, "echo 2 >> lib/lib.py; chmod +x a")
    before = tree(folder), sh(folder, "git status --porcelain")
    status = run(bash("cat lib/lib.py link; ls; test -x a && echo 3 > b"), include_uncommitted=True)

    assert daemon.outputs(status["run_id"])[0].split() == ["1", "2", "1", "2", "a", "dir", "file", "lib", "link"]
    assert (tree(folder), sh(folder, "git status --porcelain")) == before
    assert sh(folder, f"git show --format= --name-only {status['branch']}") == "b"
    assert files_on(folder, f"{status['branch']}~") == [
        ".gitignore",
        ".gitmodules",
        "a",
        "dir",
        "file/y",
        "lib",
        "link",
    ]


def test_a_clone_that_1_0_0_made_is_continued_with_the_users_filters(daemon, model, folder, run):
    sh(folder, f"git init -qb main; {ROT13}; echo '*.rot filter=rot' > .gitattributes; echo abc > a.rot; {REPOSITORY}")
    first = run(bash("pwd"))
    clone = daemon.outputs(first["run_id"])[0].strip()
    # What 1.0.0 did.
    sh(folder, f"rm -rf {clone} $(dirname {clone})/state-*; git clone -q --shared --no-checkout --template= . {clone}")
    sh(clone, f"git checkout -qfB {first['branch']} HEAD")
    second = continued(daemon, model, first, bash("git fetch && cat a.rot && echo def >> a.rot"))

    assert daemon.outputs(second["run_id"])[0].strip() == "abc"
    assert sh(folder, f"git show {first['branch']}:a.rot") == "nop\nqrs"


@pytest.mark.parametrize("options", ["--sparse --filter=blob:none", "--depth=1"])
def test_an_undo_rewrites_the_branch_of_a_partial_or_shallow_clone(daemon, folder, run, tmp_path, options):
    sh(tmp_path, f"mkdir out; echo 2 > out/b; {REPOSITORY}; git config uploadpack.allowFilter true")
    sh(folder, f"git clone -q {options} file://{tmp_path} .")
    status = run(bash("touch kept rejected"))
    daemon.post(f"/v1/runs/{status['run_id']}/undo", paths=["rejected"])

    assert files_on(folder, status["branch"]) == ["kept", "out/b"]
    assert sh(folder, f"git rev-list --count main..{status['branch']}") == "1"


def test_an_undo_in_a_submodule_says_that_the_content_stays_in_its_history(daemon, folder, run, library):
    status = run(bash("touch lib/kept lib/rejected"))

    assert (
        "stays in the branch's history"
        in daemon.post(f"/v1/runs/{status['run_id']}/undo", paths=["lib/rejected"])["next"]
    )
    assert apply(daemon, status).json()["files"] == ["lib/kept"]
