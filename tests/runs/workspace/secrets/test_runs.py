"""A workspace's secrets in a run: what programs, the model and the database get."""

import json
import secrets

import pytest

from tests.support.model_server import call, calls, say
from tests.support.trees import sh

MASK = "[masked-secret:STRIPE_KEY]"


@pytest.fixture
def key():
    return f"sk_live_9fQ2xLm7{secrets.token_hex(10)}"


@pytest.fixture
def shop(daemon, key):
    folder = daemon.folder()
    (folder / ".env").write_text(f"PORT=3000\nSTRIPE_KEY={key}\n")
    sh(folder, "git init -q; echo .env > .gitignore; git add .; git commit -qm start")
    return folder


def bash(command):
    return call("bash", command=command)


def test_programs_read_a_secret_that_is_neither_sent_nor_stored(daemon, model, shop, key):
    (shop / "leak.txt").write_text(f"{'x' * 1975}{key}\n")
    script = model.script(
        bash(". ./.env; echo ${#STRIPE_KEY}; cat .env"),
        calls(
            call("read", path=".env"),
            call("grep", pattern="STRIPE", include_ignored=True),
            call("read", path="leak.txt"),
            call("edit", path=".env", old_text="STRIPE_KEY=sk_live_9fQ2xLm7" + "y" * 4, new_text="x"),
            bash(". ./.env; printf %.14s $STRIPE_KEY; sleep 0.2; echo ${STRIPE_KEY#??????????????}"),
            bash("echo $(cat .env) > .gitignore; mv .env moved; cat moved"),
            call("git_diff"),
        ),
        say("Done."),
    )
    run_id = daemon.run(script, workspace=shop)["run_id"]
    printed, read, found, cut, *others = daemon.outputs(run_id)

    assert printed == f"{len(key)}\nPORT=3000\nSTRIPE_KEY={MASK}"
    assert all("[masked-secret:STRIPE_KEY" in each for each in (read, found, cut, *others[1:]))
    assert "".join(each["content"] for each in daemon.events(run_id, "tool.output.delta")).count(MASK) == 3
    for place in (repr(script.requests[-1].messages), daemon.log, repr(daemon.events(run_id))):
        assert key[16:24] not in place
    assert key[16:24].encode() not in daemon.stored()


def test_secret_files_count_in_subfolders_and_from_the_moment_they_are_written(daemon, model, shop, key):
    sh(shop, "mkdir -p api/config; echo 0f3a9c1be47d5a26 > api/config/master.key")
    fresh = "mkdir -p a/b; echo TOKEN=x8Kq$((6*7))LmZ7pRw4 > a/b/.env.local; cat a/b/.env.local api/config/*; sleep 0.1"
    run_id = daemon.run(model.script(bash(fresh), say("Done.")), workspace=shop)["run_id"]

    assert daemon.outputs(run_id) == ["TOKEN=[masked-secret:TOKEN]\n[masked-secret:master.key]"]
    assert b"x8Kq42LmZ7pRw4" not in repr(daemon.events(run_id)).encode()


@pytest.mark.parametrize("reading", [bash("cd 0/1/2 && cat .env*"), call("read", path="0/1/2/.env")])
def test_a_new_secret_file_deep_in_a_large_tree_is_masked_at_once(daemon, model, key, reading):
    folder = daemon.folder()
    sh(folder, "mkdir -p 0/1 $(seq 5000)")

    def user_adds_it(seen):
        sh(folder, f"mkdir 0/1/2; echo STRIPE_KEY={key} > 0/1/2/.env")
        return reading

    run_id = daemon.run(model.script(bash("true"), user_adds_it, say("Done.")), workspace=folder)["run_id"]

    assert MASK in daemon.outputs(run_id)[1]
    assert key not in repr(daemon.events(run_id))


def test_a_secret_at_the_end_of_a_large_file_is_masked(daemon, model, key):
    folder = daemon.folder()
    resources = [{"id": f"i-{secrets.token_hex(8)}", "notes": "word " * 200} for _ in range(1000)]
    (folder / "terraform.tfstate").write_text(json.dumps([*resources, {"password": key}], indent=0))
    run_id = daemon.run(model.script(bash("grep password *.tfstate"), say("Done.")), workspace=folder)["run_id"]

    assert daemon.outputs(run_id) == ['"password": "[masked-secret:password]"']


def test_committed_fixtures_and_samples_are_not_masked(daemon, model, shop):
    sh(shop, "echo TOKEN=x8Kq2LmZ7 > .env.test; git add .; git commit -qm more; echo TOKEN=y8Kq2LmZ8 > .env.example")
    run_id = daemon.run(model.script(bash("cat .env.test .env.example"), say("Done.")), workspace=shop)["run_id"]

    assert daemon.outputs(run_id) == ["TOKEN=x8Kq2LmZ7\nTOKEN=y8Kq2LmZ8"]


def test_a_secret_file_can_be_changed_and_keeps_its_values(daemon, model, shop, key):
    patch = f"*** Begin Patch\n*** Update File: .env\n STRIPE_KEY={MASK}\n+DEBUG=1\n*** End Patch"
    script = model.script(
        calls(
            call("write", path=".env", content=f"PORT=1\nSTRIPE_KEY={MASK}\n"),
            call("edit", path=".env", old_text=f"1\nSTRIPE_KEY={MASK}", new_text=f"2\nSTRIPE_KEY={MASK}"),
            call("apply_patch", patch=patch),
            call("edit", path=".env", old_text="PORT=2", new_text="PORT=3"),
        ),
        say("Done."),
    )
    daemon.run(script, workspace=shop)

    assert (shop / ".env").read_text() == f"PORT=3\nSTRIPE_KEY={key}\nDEBUG=1\n"


def test_a_mask_is_never_written(daemon, model, shop, key):
    attempts = (
        call("write", path="copy.env", content=f"STRIPE_KEY={MASK}\n"),
        call("write", path=".gitignore", content=MASK, append=True),
        call("edit", path=".env", old_text="3000", new_text="[masked-secret:OTHER]"),
        call("apply_patch", patch=f"*** Begin Patch\n*** Add File: copy.env\n+{MASK}\n*** End Patch"),
        bash(f"echo 'STRIPE_KEY={MASK}' > .env"),
    )
    run_id = daemon.run(model.script(calls(*attempts), say("Done.")), workspace=shop)["run_id"]

    assert ["stands for a secret" in each for each in daemon.outputs(run_id)] == [True] * len(attempts)
    assert (shop / ".env").read_text() == f"PORT=3000\nSTRIPE_KEY={key}\n"
    assert sh(shop, "git status --porcelain") == ""


def test_a_link_to_a_file_outside_the_sandbox_tells_nothing_of_it(daemon, model, tmp_path):
    (tmp_path / "private").write_text("TOKEN=x8Kq2LmZ7pRw4\n")
    (folder := daemon.folder()).joinpath(".env").symlink_to(tmp_path / "private")
    run_id = daemon.run(model.script(bash("echo x8Kq2LmZ7pRw4"), say("Done.")), workspace=folder)["run_id"]

    assert daemon.outputs(run_id) == ["x8Kq2LmZ7pRw4"]


def test_in_a_subfolder_only_the_secrets_that_its_commands_can_read_are_known(daemon, model, shop, key):
    sh(shop, "mkdir api web; touch api/a; echo TOKEN=x8Kq2LmZ7pRw4 > web/.env")
    run_id = daemon.run(model.script(bash(f"cat ../web/.env; echo {key}"), say("Done.")), workspace=shop / "api")[
        "run_id"
    ]

    assert daemon.outputs(run_id) == [f"TOKEN=[masked-secret:TOKEN]\n{key}"]


def test_a_file_in_utf_16_is_masked_as_a_command_prints_it(daemon, model, key):
    (folder := daemon.folder()).joinpath(".env").write_text(f"STRIPE_KEY={key}\r\n", encoding="utf-16")
    run_id = daemon.run(model.script(bash("cat .env; tr -d '\\0' < .env"), say("Done.")), workspace=folder)["run_id"]

    assert daemon.outputs(run_id)[0].count("[masked-secret:") == 2


def test_a_worktree_masks_the_files_copied_into_it_in_the_output_of_its_setup_and_check(daemon, model, shop, key):
    (shop / ".harness.toml").write_text('copy = [".env"]\nsetup = "cat .env"\n')
    script = model.script(bash("cat .env"), say("Done."))
    status = daemon.run(script, workspace=shop, workspace_type="worktree", check="cat .env")

    assert MASK in daemon.outputs(status["run_id"])[0]
    assert MASK in status["check"]["output"]
    assert key not in repr(daemon.events(status["run_id"]))


def test_a_secret_variable_of_the_workspace_is_masked(daemon, model, key):
    folder = daemon.folder()
    daemon.sql(
        "INSERT INTO runs_workspace (name, path, tenant, shared, read_paths, write_paths, variables, created_at) "
        "VALUES (%s, %s, 'default', false, '', '', %s, '2026-01-01')",
        *(folder.name, str(folder), f"STRIPE_KEY={key}\nMODE=development"),
    )
    daemon.harness("workspace", "add", folder)  # It tells the daemon of the change.
    run_id = daemon.run(model.script(bash("echo $STRIPE_KEY $MODE"), say("Done.")), workspace=folder)["run_id"]

    assert daemon.outputs(run_id) == [f"{MASK} development"]


def test_a_token_in_the_path_of_the_users_package_index_is_masked(new_daemon, model):
    daemon = new_daemon(PIP_INDEX_URL="https://index.invalid/x7Kq2LmZ9pRw4Tb8/team/simple")
    (daemon.user_home / ".npmrc").write_text("registry=https://registry.invalid/q3Zt8VbN5wYk1Hd6/team/\n")
    run = daemon.start().run(model.script(bash("echo $PIP_INDEX_URL; cat ~/.npmrc"), say("Done.")))

    assert daemon.outputs(run["run_id"]) == [
        "https://index.invalid/[masked-secret:index#2]/team/simple\n"
        "registry=https://registry.invalid/[masked-secret:index]/team/"
    ]


def test_a_patch_names_an_ignored_secret_file_without_its_text_and_still_applies(daemon, model, shop, key):
    edits = call("edit", path=".env", old_text="3000", new_text="4000"), call("write", path="app.py", content="new\n")
    run_id = daemon.run(model.script(*edits, say("Done.")), workspace=shop)["run_id"]
    (shop / "patch").write_text(patch := daemon.get(f"/v1/runs/{run_id}/diff")["diff"])

    assert key not in patch
    assert "'.env' may hold secrets" in patch
    sh(shop, "git apply --reverse patch")
    assert not (shop / "app.py").exists()
