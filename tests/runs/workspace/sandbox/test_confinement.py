import os
import socket
import subprocess
import sys
import tempfile

import pytest

from harness_site import home
from harness_site.config import config
from harness_site.db import bus, db
from runs.models import Workspace
from runs.toolkit import registry
from runs.toolkit.tool import Call
from runs.workspace import sandbox
from runs.workspace.sandbox import machine
from runs.workspace.sandbox.keeper import seatbelt
from runs.workspace.workspaces import WORKSPACES_TOPIC
from tests.runs.workspace.sandbox.conftest import git, python, repository, write
from tests.support.needs import need, need_program

pytestmark = [pytest.mark.anyio, pytest.mark.django_db, pytest.mark.usefixtures("python_on_path")]
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="about Landlock")


@pytest.fixture
def bystander():
    with subprocess.Popen(["sleep", "60"], env={"PATH": os.defpath, "ITS_KEY": "hush"}, process_group=0) as process:
        yield process
        process.kill()


async def test_only_the_workspace_temp_and_cache_can_be_written(each_kernel, agent, workspace, user_home):
    write(user_home, {".pyenv/version": "3.11"})
    await agent.bash('echo a > a && echo b > "$TMPDIR/b" && mkdir -p ~/.cache && echo c > ~/.cache/c && echo d > a')
    assert (workspace / "a").read_text() == "d\n"
    target = user_home / ".pyenv/version"
    assert await agent.refused(f"echo x > {user_home}/new")
    assert await agent.refused(f"rm -f {target}")
    assert await agent.refused(python(f"import os; os.truncate('{target}', 0)"))
    assert await agent.refused(python(f"import os; os.open('{target}', os.O_RDONLY | os.O_TRUNC)"))
    assert target.read_text() == "3.11"


async def test_outside_processes_cannot_be_signalled_but_its_own_can(each_kernel, agent, bystander):
    assert await agent.refused(f"kill {bystander.pid}")
    assert (await agent.use("bash", command=f"kill -- -{bystander.pid}")).failed
    assert bystander.poll() is None
    assert "143" in await agent.bash("sleep 9 & kill $!; wait $!; echo $?")
    assert "143" in await agent.bash("set -m; sleep 9 & kill -- -$!; wait $!; echo $?")


@linux_only
async def test_limits_and_priorities_are_set_for_its_own_processes_only(agent, bystander):
    for command in ("prlimit --nofile=50 --pid", "renice 19", "ionice -c 3 -p", "chrt --idle -p 0", "taskset -p ffff"):
        assert await agent.refused(f"{command} {bystander.pid}")
        await agent.bash(f"{command} $$ && true")


@linux_only
async def test_a_process_namespace_that_a_command_makes_can_signal_its_own(agent):
    unshare = "unshare --user --pid --fork"
    need(subprocess.run(f"{unshare} true", shell=True, capture_output=True).returncode == 0, "user namespaces")
    assert "143" in await agent.bash(f"{unshare} sh -c 'sleep 9 & kill $!; wait $!; echo $?'")


async def test_outside_unix_sockets_cannot_be_reached(each_kernel, agent):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        for address in [f"{folder}/s", f"\0{folder}"][: 1 + (sys.platform == "linux")]:
            with socket.socket(socket.AF_UNIX) as server:
                server.bind(address)
                server.listen()
                assert await agent.refused(python(f"import _socket; _socket.socket(1).connect({address!r})"))
    await agent.bash(python("import _socket; _socket.socketpair()"))


@pytest.mark.parametrize("level", ["workspace", "local"])
async def test_a_denied_network_holds_for_tcp_and_udp(agent, level):
    with socket.create_server(("127.0.0.1", 0)) as tcp, socket.socket(type=socket.SOCK_DGRAM) as udp:
        udp.bind(("127.0.0.1", 0))
        commands = [f"echo hi > /dev/{kind}/127.0.0.1/{s.getsockname()[1]}" for kind, s in (("tcp", tcp), ("udp", udp))]
        agent.permit(sandbox=level, network="allow")
        await agent.bash(" && ".join(commands))
        agent.permit(sandbox=level, network="deny")
        for command in commands:
            assert await agent.refused(command)


@linux_only
async def test_the_environment_of_another_process_cannot_be_read(each_kernel, agent, bystander):
    assert await agent.refused(f"cat /proc/{bystander.pid}/environ")


async def test_credentials_cannot_be_read_even_among_toolchains(agent, user_home, tmp_path, monkeypatch):
    secrets = [".ssh/id_ed25519", ".aws/credentials", ".cargo/credentials.toml", ".pyenv/.env", "tools/.netrc", "diary"]
    secrets += ["tools/harness/token", "tools/webharness/apps/a.json", "tools/settings.env", ".nvm/v1/etc/npmrc"]
    programs = ["tools/one", ".cargo/bin/two", ".pyenv/versions/three"]
    write(user_home, dict.fromkeys(secrets, "_authToken=hush") | dict.fromkeys(programs, "echo works"))
    write(tmp_path / "etc", {"public": "echo works", "private": "hush"}).joinpath("private").chmod(0o600)
    monkeypatch.setattr(machine, "SYSTEM_SETTINGS", str(tmp_path / "etc"))
    monkeypatch.setattr(machine, "ENV_FILES", [user_home / "tools/settings.env"])
    monkeypatch.setattr(config, "home", user_home / "tools/harness")
    monkeypatch.setattr(config, "webharness_home", user_home / "tools/webharness")
    on_path = [user_home / name for name in ("", "tools", ".cargo/bin", ".ssh", ".nvm/v1/bin", "tools/harness")]
    monkeypatch.setenv("PATH", ":".join([*map(str, on_path), os.environ["PATH"]]))

    for program in (*(user_home / name for name in programs), "~/.pyenv/versions/three", tmp_path / "etc/public"):
        assert await agent.bash(f"sh {program}") == "works"
    for secret in (*(user_home / name for name in secrets), tmp_path / "etc/private"):
        assert await agent.refused(f"cat {secret}"), secret


async def test_a_workspace_that_is_on_path_gains_nothing_by_it(agent, workspace, tmp_path, monkeypatch):
    write(workspace, {".env": "its own", "bin/git": f"#!/bin/sh\ntouch {tmp_path}/ran"})
    (workspace / "bin/git").chmod(0o755)
    (workspace / "tools").symlink_to(write(tmp_path / "outside", {"a": "hush"}))
    monkeypatch.setenv("PATH", f"{workspace}/bin:{workspace}/tools:{os.environ['PATH']}")
    assert await agent.bash("touch new && cat .env") == "its own"
    assert await agent.refused("cat tools/a")
    monkeypatch.setattr(config, "max_sandbox_version", 0)
    assert await agent.text("grep", pattern="its own") == ".env:1:its own"
    assert not (tmp_path / "ran").exists()


async def test_one_workspace_cannot_read_the_cache_of_another(agent, tmp_path):
    cache = await agent.bash("echo mine > ~/note; echo ~")
    agent.move(write(tmp_path / "other", {"a": ""}))
    assert await agent.refused(f"cat {cache}/note")
    assert await agent.refused(f"ls {home.path('cache')}")


@pytest.mark.parametrize("level", ["workspace", "local", "unrestricted"])
async def test_keys_stay_out_of_the_environment_and_settings_get_in(agent, monkeypatch, level):
    for name in ("OPENAI_API_KEY", "HARNESS_API_KEY", "DATABASE_URL", "UV_PUBLISH_TOKEN", "ANYTHING_ELSE"):
        monkeypatch.setenv(name, "hush")
    monkeypatch.setenv("PIP_INDEX_URL", "https://index.example/simple")
    agent.permit(sandbox=level)
    shown = await agent.bash("env")
    assert "hush" not in shown + str(sandbox.child_environment())
    assert "PIP_INDEX_URL=https://index.example/simple" in shown


async def test_package_settings_arrive_without_their_logins(agent, user_home, monkeypatch):
    agent.permit(network="allow")
    npmrc = f"\ufeffregistry=https://npm.example/\r\n//npm.example/:_authToken=hush\r\ncafile={user_home}/ca.pem\r\n"
    pip = "[global]\nindex-url = https://me:hush@pip.example/simple\nfind-links = https://pip.example/?token=hush"
    write(user_home, {".npmrc": npmrc, ".config/pip/pip.conf": pip, "ca.pem": "AUTHORITY"})
    monkeypatch.setenv("HTTPS_PROXY", "http://me:hush@proxy.example:3128")
    monkeypatch.setenv("http_proxy", "me:hush@proxy.example:3128")
    shown = await agent.bash(f"cat ~/.npmrc ~/.config/pip/pip.conf {user_home}/ca.pem; env")
    assert "hush" not in shown
    for kept in ("registry=https://npm.example/", "https://pip.example/simple", "AUTHORITY", "http://proxy.example"):
        assert kept in shown


async def test_a_commit_has_the_identity_that_the_user_has_in_that_folder(agent, workspace, user_home):
    settings = f'[user]\nname=Own\nemail=own@example.com\n[includeIf "gitdir:{workspace}/"]\npath=~/work\n'
    settings += "[commit]\ngpgsign=true\n[http]\nextraHeader=hush\n"
    write(user_home, {".gitconfig": settings, "work": "[user]\nemail=work@example.com", ".config/git/ignore": "*.swp"})
    git(write(workspace, {"a": "", "a.swp": ""}), "init")
    assert "hush" not in await agent.bash("git add . && git commit -m Work && git config --list")
    assert git(workspace, "log", "--format=%an %ae", "--name-only").split() == ["Own", "work@example.com", "a"]


async def test_a_virtualenv_takes_a_package_and_runs_its_tests(agent, workspace):
    wheel = {
        "tiny.py": "ANSWER = 42",
        "tiny-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n",
        "tiny-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "tiny-1.dist-info/RECORD": "",
    }
    test = "import multiprocessing, tiny, unittest\nclass T(unittest.TestCase):\n def test(s): multiprocessing.Lock()"
    write(workspace / "wheel", wheel)
    write(workspace, {"test_tiny.py": test})
    assert "Ran 1 test" in await agent.bash(
        "python3 -m venv .venv && . .venv/bin/activate"
        " && (cd wheel && python -m zipfile -c ../tiny-1-py3-none-any.whl *)"
        " && pip install --no-index *.whl && python -m unittest"
    )


async def test_npm_installs_a_package_and_runs_a_script(agent, workspace):
    need_program("npm")
    package = '{"dependencies": {"tiny": "file:tiny"}, "scripts": {"postinstall": "node -p \\"require(\'tiny\')\\""}}'
    write(workspace, {"package.json": package, "tiny/package.json": "{}", "tiny/index.js": "module.exports = 6 * 7"})
    assert "\n42\n" in await agent.bash("npm install --offline --no-audit")


@pytest.mark.parametrize("kind", ["worktree", "submodule", "subfolder"])
async def test_a_workspace_inside_a_larger_repository_can_commit(agent, tmp_path, kind):
    main = repository(tmp_path / "main", {"top.txt": "", "part/a": "", ".gitignore": ".env"})
    write(main, {".env": "hush"})
    if kind == "worktree":
        git(main, "worktree", "add", folder := tmp_path / "linked")
    elif kind == "submodule":
        git(main, "submodule", "add", repository(tmp_path / "library", {"a": ""}), (folder := main / "library").name)
    else:
        folder = main / "part"
    agent.move(folder)
    assert "was disabled" not in await agent.bash("echo new > b && git add b && git commit -m Second")
    assert git(folder, "log", "-1", "--format=%s") == "Second\n"
    assert "Nothing has changed" in await agent.text("git_status")
    assert await agent.refused(f"echo x > {main}/top.txt")
    assert await agent.refused(f"cat {main}/.env")


async def test_a_folder_that_the_repository_above_ignores_gets_nothing_of_it(agent, tmp_path):
    main = repository(tmp_path / "main", {".gitignore": "scratch/", "scratch/a.txt": "found"})
    agent.move(main / "scratch")
    assert await agent.refused(f"cat {main}/.git/HEAD")
    assert await agent.text("grep", pattern="found") == "a.txt:1:found"
    assert await agent.text("glob", pattern="*.txt") == "a.txt"


async def test_a_shared_clone_reads_only_its_origins_objects(agent, tmp_path):
    origin, other = repository(tmp_path / "origin", {"a": "1"}), repository(tmp_path / "other", {"b": "2"})
    git(tmp_path, "clone", "--shared", origin, clone := home.path("clones") / tmp_path.name)
    with (clone / ".git/objects/info/alternates").open("a") as alternates:
        alternates.write(f"{other}/.git/objects\n")
    agent.move(clone, origin=str(origin))
    assert "First" in await agent.bash("git commit --allow-empty -m Second && git log")
    for command in (f"cat {origin}/.git/config", f"touch {origin}/.git/objects/x", f"ls {other}/.git/objects"):
        assert await agent.refused(command)


@pytest.mark.parametrize("named", [".git", ".git/worktrees/linked", "link"])
async def test_a_git_file_that_names_another_repository_widens_nothing(agent, workspace, tmp_path, named):
    other = repository(tmp_path / "other", {"a": ""})
    git(other, "worktree", "add", tmp_path / "linked")
    if named == "link":
        (workspace / ".git").symlink_to(other / ".git")
    else:
        (workspace / ".git").write_text(f"gitdir: {other / named}\n")
    assert await agent.refused(f"cat {other}/.git/HEAD")


@pytest.mark.django_db(transaction=True)
async def test_the_owner_can_add_paths_and_variables_but_not_harness_itself(agent, workspace, tmp_path, monkeypatch):
    data, out = write(tmp_path / "data", {"a": "1"}), write(tmp_path / "out", {"a": ""})
    (tmp_path / "link").symlink_to(data)
    monkeypatch.setenv("PASSED", "3")
    home.token()
    await db(
        Workspace.objects.create,
        name="work",
        path=str(workspace),
        read_paths=f"{tmp_path}/link\n{config.home}",
        write_paths=str(out),
        variables="GIVEN=2\nPASSED",
    )
    await db(bus.publish, WORKSPACES_TOPIC)
    assert await agent.bash(f"touch {out}/b && cat {data}/a && echo $GIVEN$PASSED") == "123"
    assert await agent.refused(f"touch {data}/b")
    assert await agent.refused(f"cat {home.path('token')}")


async def ask(agent, **arguments):
    tool = registry.get("bash")
    return await tool.must_ask(Call(agent.caller, agent), tool.parse({"command": "true", **arguments}))


async def test_leaving_the_sandbox_asks_and_offers_no_grant(agent):
    assert await ask(agent) is None
    assert (await ask(agent, unsandboxed=True)).grant == ""


async def test_a_missing_sandbox_asks_with_a_grant_unless_the_run_is_local(agent, monkeypatch):
    monkeypatch.setattr(config, "max_sandbox_version", 0)
    assert (await ask(agent)).grant == "bash.unconfined"
    assert "No kernel sandbox" in sandbox.enforcement().summary
    agent.permit(sandbox="local")
    assert await ask(agent) is None


async def test_an_unsandboxed_command_has_the_users_home(agent, user_home):
    write(user_home, {"note": "mine"})
    assert await agent.bash("cat ~/note", unsandboxed=True) == "mine"


def test_a_path_stays_text_in_a_seatbelt_profile():
    profile = seatbelt.profile([('/a") (allow default) ("', "read")], network=False)
    assert '(subpath "/a\\") (allow default) (\\"")' in profile


def test_a_seatbelt_profile_has_control_characters_as_they_are():
    assert '(subpath "/a\n\x01\\\\")' in seatbelt.profile([("/a\n\x01\\", "read")], network=False)


def test_a_seatbelt_profile_with_no_network_allows_no_address():
    assert "remote ip" not in seatbelt.profile([], network=False)
