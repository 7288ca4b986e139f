"""The guard of git's hooks and settings touches what a run wrote, wherever that is, and nothing of the user's."""

import os

import pytest

from harness_site.config import config
from runs.workspace import sandbox
from tests.runs.workspace.sandbox.conftest import git, repository, until, write
from tests.support.daemon import eventually
from tests.support.model_server import call, say
from tests.support.needs import need

pytestmark = pytest.mark.django_db
in_loop = pytest.mark.anyio

WAIT = "touch started; until [ -e go ]; do sleep 0.02; done"


@pytest.fixture(autouse=True)
def listener():
    need(sandbox.enforcement().listener, "a seccomp listener")


@in_loop
async def test_what_the_user_does_while_a_shell_runs_stays(agent, workspace, tmp_path):
    shop, blog = repository(workspace / "shop", {"a": ""}), repository(workspace / "blog", {"a": ""})
    await agent.bash(f"git -C shop commit -qm Second --allow-empty; {WAIT}", run_in_background=True)
    await until((workspace / "started").exists)
    git(repository(tmp_path / "outside", {"a": ""}), "worktree", "add", workspace / "tree")
    git(blog, "config", "core.sshCommand", "ssh -4")
    write(shop, {".git/hooks/pre-push": "users"})

    text = await agent.bash("git -C blog config user.name Other; echo x > shop/.git/hooks/update; touch go")

    assert text.count("was disabled") == 1
    assert git(blog, "config", "core.sshCommand") == "ssh -4\n"
    assert [(workspace / "tree/.git").exists(), (shop / ".git/hooks/pre-push").exists()] == [True, True]


@in_loop
@pytest.mark.parametrize(
    ("command", "hook"),
    [
        ("echo x > a/b/c/.git/hooks/update", "a/b/c/.git/hooks/update"),
        ("echo x > a/b/c/.git/hooks/update; mv a/b d", "d/c/.git/hooks/update"),
        ("cd $TMPDIR; git init -q d/e; echo x > d/e/.git/hooks/update; mv d $OLDPWD/a", "a/d/e/.git/hooks/update"),
        ("mkdir -p a/d/g/hooks; echo x > a/d/g/hooks/update; mv a/d/g a/d/.git", "a/d/.git/hooks/update"),
        ("mkdir -p a/g/hooks; echo x > a/g/hooks/update; git init -q --bare a/g", "a/g/hooks/update"),
        ("cd a/b/c; mkdir h; echo x > h/update; rm -r .git/hooks; mv h .git/hooks", "a/b/c/.git/hooks/update"),
        ("ln -s b/c/.git/hooks a/link; echo x > a/link/update", "a/b/c/.git/hooks/update"),
        ("ln -s /proc/self/cwd here; echo x > here/a/b/c/.git/hooks/update", "a/b/c/.git/hooks/update"),
        ("echo x > $(printf './%.0s' {1..2030})a/b/c/.git/hooks/update", "a/b/c/.git/hooks/update"),
    ],
)
async def test_a_hook_in_a_deep_repository_is_disabled(agent, workspace, command, hook):
    repository(workspace / "a/b/c", {"a": ""})
    assert "was disabled" in await agent.bash(command)
    assert (os.path.lexists(workspace / hook), os.path.lexists(workspace / f"{hook}.set-aside")) == (False, True)


@in_loop
async def test_a_folder_that_a_command_closes_hides_no_hook(agent, workspace):
    repository(workspace / "a", {"a": ""})
    await agent.bash("cd a/.git/hooks; chmod 0 ../..; echo x > update; chmod 755 $OLDPWD/a")
    assert not (workspace / "a/.git/hooks/update").exists()


@in_loop
async def test_a_hard_link_does_not_let_a_later_command_change_the_settings(agent, workspace):
    before = (repository(workspace, {"a": ""}) / ".git/config").read_text()
    await agent.bash("ln .git/config same")
    await agent.bash("echo '[core] pager = x' >> same")
    assert (workspace / ".git/config").read_text() == before


@in_loop
async def test_the_users_hooks_stay_in_a_repository_that_a_command_moves_or_copies(agent, workspace):
    git(write(repository(workspace / "shop", {"a": ""}), {".git/hooks/update": "users"}), "config", "core.pager", "x")
    commands = (
        "cp -r shop copy; mv shop store; cd store; mv .git away; mv away .git; mkdir -p src/hooks; touch src/hooks/a"
    )
    assert "was disabled" not in await agent.bash(commands)
    assert (workspace / "store/.git/hooks/update").exists()


@in_loop
async def test_without_a_listener_the_repositories_near_the_top_are_compared(agent, workspace, monkeypatch):
    monkeypatch.setattr(config, "sandbox_listener", False)
    hooks = repository(workspace / "shop", {"a": ""}) / ".git/hooks"
    assert "changed while a command ran" in await agent.bash("echo x > shop/.git/hooks/update")
    write(hooks, {"pre-push": "users"})
    await agent.bash("echo approved > shop/.git/hooks/commit-msg", unsandboxed=True)
    assert "was disabled" not in await agent.bash("true")
    assert {name for name in os.listdir(hooks) if "sample" not in name} == {
        "update.set-aside",
        "pre-push",
        "commit-msg",
    }


def test_a_hook_that_the_check_adds_is_disabled_and_named_in_the_notices(daemon, model):
    folder = repository(daemon.folder(), {"a": ""})
    script = model.script(call("write", path="test.sh", content="echo x > .git/hooks/update"), say("Done."))
    status = daemon.run(script, workspace=folder, check="sh test.sh")
    assert [each for each in status["notices"] if f"{folder}/.git/hooks/update was disabled" in each]
    assert not (folder / ".git/hooks/update").exists()


def test_a_hook_is_disabled_even_if_harness_is_killed_during_the_command(new_daemon, model):
    daemon = new_daemon(HARNESS_LEASE_SECONDS=1).start()
    folder = repository(daemon.folder(), {"a": ""})
    command = f"exec 3> .git/hooks/update; trap 'echo late >&3; exit' TERM; {WAIT}"
    run_id = daemon.start_run(model.script(call("bash", command=command), say("Done.")), workspace=folder)
    eventually((folder / "started").exists)
    daemon.kill()

    eventually((folder / ".git/hooks/update.set-aside").exists)
    daemon.start()
    eventually(lambda: "update was disabled" in str(daemon.get(f"/v1/runs/{run_id}/status")["notices"]))
    eventually(lambda: not list(daemon.home.glob("git-guard/*")))
