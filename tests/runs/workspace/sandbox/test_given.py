"""What a command is given of the user's repositories, skills and toolchains."""

import os
import time

import pytest

from runs.workspace import sandbox
from runs.workspace.sandbox import machine
from runs.workspace.sandbox.environment import for_sandbox
from runs.workspace.sandbox.layout import layout
from tests.runs.workspace.sandbox.conftest import git, repository, until, write

pytestmark = [pytest.mark.anyio, pytest.mark.django_db]

COMMIT = "echo new > b && git add b && git commit -qm Second && git log --format=%s"


def script(folder, name, text):
    write(folder, {name: f"#!/bin/sh\n{text}\n"}).joinpath(name).chmod(0o755)


def moved_git_folder(top, store):
    (repository(top, {"a": ""}) / ".git").rename(store)
    (top / ".git").symlink_to(os.path.relpath(store, top))


def separate_git_folder(top, store):
    git(repository(top, {"a": ""}), "init", f"--separate-git-dir={store}")


def moved_objects(top, store):
    store.mkdir()
    (repository(top, {"a": ""}) / ".git/objects").rename(store / "objects")
    (top / ".git/objects").symlink_to(store / "objects")


def borrowed_objects(top, store):
    git(top.parent, "clone", "--shared", repository(store.with_name("first"), {"a": ""}), store)
    git(top.parent, "clone", "--shared", store, top)


def moved_worktree(top, store):
    git(repository(store, {"a": ""}), "worktree", "add", store.with_name("earlier"))
    store.with_name("earlier").rename(top)


@pytest.mark.parametrize(
    "make", [moved_git_folder, separate_git_folder, moved_objects, borrowed_objects, moved_worktree]
)
@pytest.mark.parametrize("start", ["shop", "."])
async def test_git_works_wherever_its_folder_and_objects_are(agent, workspace, tmp_path, make, start):
    make(workspace / "shop", tmp_path / "store")
    agent.move(workspace / start)
    assert await agent.bash(f"cd {workspace}/shop && {COMMIT}") == "Second\nFirst"


@pytest.mark.parametrize(
    "command",
    [
        "ln -s {store} .git",
        "echo gitdir: {store} > .git",
        "git init -q && echo {store}/objects > .git/objects/info/alternates",
        "git init -q && rm -r .git/objects && ln -s {store}/objects .git/objects",
    ],
)
async def test_a_command_gains_nothing_by_pointing_git_elsewhere(agent, workspace, tmp_path, command):
    git(tmp_path, "init", "--bare", store := tmp_path / "store")
    await agent.bash(f"{command.format(store=store)} && touch done && sleep 60", run_in_background=True)
    await until((workspace / "done").exists)
    layout.cache_clear()
    assert await agent.refused(f"ls {store}/objects")


async def test_a_link_that_the_user_makes_after_a_command_is_followed(agent, workspace, tmp_path):
    await agent.bash("true")
    time.sleep(0.02)  # A file's time can be a tick behind the clock.
    moved_git_folder(workspace, tmp_path / "store")
    layout.cache_clear()
    assert await agent.bash(COMMIT) == "Second\nFirst"


async def test_git_reads_the_settings_that_a_repository_includes_and_no_other_file(agent, workspace, user_home):
    write(user_home, {"work.gitconfig": "# Work.\n[diff]\ncontext = 7", "bank.ini": "[bank]\naccount = 1"})
    git(repository(workspace, {"a": ""}), "config", "include.path", user_home / "work.gitconfig")
    git(workspace, "config", "includeIf.onbranch:none.path", user_home / "bank.ini")
    assert await agent.bash("git config diff.context") == "7"
    assert await agent.refused(f"cat {user_home}/bank.ini")


async def test_a_repository_that_asks_for_signatures_gets_unsigned_commits_and_tags(agent, workspace):
    git(repository(workspace, {"a": ""}), "config", "commit.gpgsign", "true")
    git(workspace, "config", "tag.gpgsign", "true")
    await agent.bash(f"{COMMIT} && git tag -m Note v1")
    assert git(workspace, "log", "-1", "--format=%G?") + git(workspace, "config", "commit.gpgsign") == "N\ntrue\n"


async def test_a_script_of_the_users_skill_runs_also_when_the_skill_is_linked_in(agent, user_home, tmp_path):
    script(user_home, ".claude/skills/own/run", "echo own")
    script(tmp_path, "elsewhere/run", "echo linked")
    write(tmp_path, {"elsewhere/.env": "hush"})
    (user_home / ".claude/skills/linked").symlink_to(tmp_path / "elsewhere")
    write(user_home, {".claude/.credentials.json": "hush"})
    assert await agent.bash(f"{user_home}/.claude/skills/own/run && ~/.claude/skills/linked/run") == "own\nlinked"
    for command in (f"cat {user_home}/.claude/.credentials.json", "cat ~/.claude/skills/linked/.env"):
        assert await agent.refused(command)
    assert await agent.refused("touch ~/.claude/skills/own/new")


async def test_a_program_that_is_linked_onto_path_runs_with_its_libraries(agent, user_home, monkeypatch):
    script(user_home, "tools/lint/bin/lint", 'cat "$(dirname "$(readlink -f "$0")")/../lib/rules"')
    write(user_home, {"tools/lint/lib/rules": "clean", "tools/lint/notes": "hush", ".local/bin/.keep": ""})
    (user_home / ".local/bin/lint").symlink_to(user_home / "tools/lint/bin/lint")
    monkeypatch.setenv("PATH", f"{user_home}/.local/bin:{os.environ['PATH']}")
    assert await agent.bash("lint") == "clean"
    assert await agent.refused(f"cat {user_home}/tools/lint/notes")


async def test_shared_settings_are_hidden_only_for_a_login_and_then_replaced(agent, tmp_path, monkeypatch):
    helper = '[credential "https://git.example"]\n\thelper = store\n\tuseHttpPath = true\n'
    etc = write(tmp_path / "etc", {"gitconfig": helper, "pip.conf": "[global]\nindex-url=https://me:hush@own.example/"})
    monkeypatch.setattr(machine, "SYSTEM_SETTINGS", str(etc))
    assert await agent.bash(f"cat {etc}/gitconfig") == helper.strip()
    assert await agent.refused(f"cat {etc}/pip.conf")
    assert await agent.bash("cat $XDG_CONFIG_DIRS/pip/pip.conf") == "[global]\nindex-url=https://own.example/"


async def test_tools_that_look_in_the_folders_above_can_read_their_files_without_logins(agent, user_home):
    files = {".cargo/config.toml": "plain", ".npmrc": "_authToken=hush\nfund=false", "code/package.json": "{}"}
    agent.move(write(user_home, files | {"code/notes": "hush", "code/shop/yarn.lock": ""}) / "code/shop")
    assert await agent.bash(f"cat {user_home}/.cargo/config.toml ../package.json") == "plain{}"
    assert await agent.refused("cat ../notes")
    assert await agent.refused("cat ../../.npmrc")
    if sandbox.enforcement().listener:
        assert await agent.bash(f"cat {user_home}/.npmrc") == "\nfund=false"


async def test_rusts_built_in_git_gets_the_systems_settings_without_their_logins(agent, tmp_path, monkeypatch):
    etc = write(tmp_path / "etc", {"gitconfig": "[http]\nextraHeader = hush\n[core]\neol = lf"})
    monkeypatch.setattr(machine, "SYSTEM_SETTINGS", str(etc))
    assert await agent.refused(f"cat {etc}/gitconfig")
    if sandbox.enforcement().listener:
        assert await agent.bash(f"cat {etc}/gitconfig # as cargo does") == "[http]\n\n[core]\neol = lf"


async def test_toolchain_variables_arrive_without_logins_and_unwritable_places(agent, user_home, monkeypatch):
    kept = {"COREPACK_INTEGRITY_KEYS": "0", "COREPACK_ENABLE_STRICT": "0", "CARGO_BUILD_JOBS": "2", "UV_OFFLINE": "1"}
    secret = ("COREPACK_NPM_TOKEN", "CARGO_REGISTRIES_OWN_TOKEN", "POETRY_HTTP_BASIC_OWN_PASSWORD", "UV_CACHE_DIR")
    write(user_home, {"cargo/config.toml": "[net]\nretry = 7", "pins.txt": "six==1"})
    others = {"MAVEN_OPTS": "-Xmx1g -Dhttps.proxyPassword=hush", "CARGO_HOME": user_home / "cargo"}
    for name, value in (
        kept | dict.fromkeys(secret, "hush") | others | {"PIP_CONSTRAINT": user_home / "pins.txt"}
    ).items():
        monkeypatch.setenv(name, str(value))
    shown = await agent.bash("env; cat ~/.cargo/config.toml $PIP_CONSTRAINT")
    assert "hush" not in shown
    assert all(each in shown for each in (*map("=".join, kept.items()), "-Xmx1g", "retry = 7", "six==1"))


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        (
            "//own.example/:_authToken=hush\r\nalways-auth=true\r\ninit-author-name=Me",
            "always-auth=true\r\ninit-author",
        ),
        ('npmRegistryServer: "https://own.example"\nnpmAuthToken: hush', "own.example"),
        ('[registries]\nown = { index = "x", token = "hush" }\nother = 1', "other = 1"),
        ("[http]\n\textraHeader = X-Own: hush\n\tsslVerify = true", "sslVerify"),
        ('"//own.example/:_authToken" "hush"\nregistry "https://auth.example:443"', "auth.example:443"),
        ("<settings><servers><server><privateKey>hush</privateKey></server></servers><mirrors/>", "<mirrors/>"),
        ("channels: [https://own.example/t/hush-0123456789ab/main]\nx: /t/a-plain-long-folder/", "/t/a-plain"),
        ("cache=/home/me/hush\nregistry=x", "registry=x"),
    ],
)
def test_a_settings_file_loses_its_logins_and_keeps_the_rest(settings, kept):
    assert "hush" not in for_sandbox(settings)
    assert kept in for_sandbox(settings)
