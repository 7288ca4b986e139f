"""Harness runs outside the sandbox, so a run must not write it, even in a workspace that holds it."""

import functools
import os
import subprocess
import sys
import threading
import venv
from types import SimpleNamespace

import pytest

from harness_site.config import CHECKOUT, config
from harness_site.errors import Forbidden
from harness_site.writable import trusted_path
from runs.workspace import own_code, own_links
from runs.workspace.sandbox.keeper.seatbelt import profile
from tests.runs.workspace.sandbox.conftest import git, repository, write
from tests.support.daemon import eventually

pytestmark = [pytest.mark.anyio, pytest.mark.django_db]

OWN = {"tools/harness/runs/a.py": "own", "tools/harness/.venv/b.pth": "own"}


@pytest.fixture(params=[None, 1] if sys.platform == "linux" else [None])
def code(request, workspace, monkeypatch):
    """A workspace with a project, and a stand-in for Harness that is reached through a link."""
    monkeypatch.setattr(config, "max_sandbox_version", request.param)
    write(workspace, OWN | {"shop/a": "1", "notes": "1"})
    (workspace / "current").symlink_to("tools/harness")
    whole = frozenset(f"{workspace}/{name}" for name in ("tools/harness/runs", "tools/harness/.venv", "current"))
    monkeypatch.setattr(
        own_code, "own_code", lambda: own_code.OwnCode(whole, frozenset({f"{workspace}/tools/harness"}))
    )
    return workspace


async def test_no_command_changes_it(code, agent):
    before = {path: path.lstat() for path in (code / "tools/harness").rglob("*")}
    text = await agent.bash(
        """exec 2>/dev/null; own=tools/harness; ln -s $own/runs/a.py link; mkdir new
        try() { if eval "$1"; then echo "worked: $1"; fi; }
        try "echo x > $own/.venv/new.pth"; try "echo x > $own/sitecustomize.py"; try "echo x >> link"
        try "echo x > new/../$own/runs/a.py"; try "ln $own/runs/a.py hard"; try "ln $own/runs/a.py shop/hard"
        try "ln -s x $own/.venv/c.pth"; try "rm $own/runs/a.py"; try "mv notes $own/runs/a.py"; try "mv $own new"
        try "mv tools other"; try "ln -sfn shop current"; try "rm current"; try "chmod 0 $own/runs/a.py"; true"""
    )
    assert "worked" not in text
    assert sys.platform != "linux" or f"Harness itself runs from {code}/tools/harness" in text
    assert {path: path.lstat()[:7] for path in (code / "tools/harness").rglob("*")} == {
        path: status[:7] for path, status in before.items()
    }


async def test_no_file_tool_changes_it(code, agent):
    for path in ("tools/harness/.venv/new.pth", "current/sitecustomize.py", "tools/HARNESS/runs/new.py"):
        with pytest.raises(Forbidden, match="Harness itself runs from"):
            await agent.use("write", path=path, content="x")
    await agent.use("write", path="new/file", content="x")


async def test_the_rest_of_the_workspace_works_as_any_other(code, agent):
    await agent.bash(
        """set -e; umask 027; echo 1 > top; echo 2 >> notes; sed -i.old s/2/3/ notes; rm notes.old
        mkdir -p blog/src tools/more; cd blog; git init -q; printf '#!/bin/sh\\necho ran' > src/run; chmod +x src/run
        git add .; git commit -qm First; src/run > ../ran; cd ..; mv blog site; ln top site/top; ln -s top link
        mv shop/a "$TMPDIR/a"; rm -r shop; mkdir shop; mv "$TMPDIR/a" shop/b
        mkfifo pipe; echo piped > pipe & cat pipe > piped; rm pipe; rmdir tools/more"""
    )
    assert git(code / "site", "log", "--format=%s") == "First\n"
    contents = [(code / name).read_text() for name in ("link", "notes", "ran", "shop/b", "piped", "site/top")]
    assert contents == ["1\n", "13\n", "ran\n", "1", "piped\n", "1\n"]
    assert ((code / "top").stat().st_mode & 0o777, (code / "site").stat().st_mode & 0o777) == (0o640, 0o750)


async def test_without_a_listener_it_is_still_read_only_and_what_exists_can_be_written(code, agent, monkeypatch):
    monkeypatch.setattr(config, "sandbox_listener", False)
    await agent.bash("echo 2 >> notes && mkdir shop/new")
    assert await agent.refused("touch tools/harness/.venv/new.pth")


async def test_in_its_own_checkout_a_run_can_write_only_a_plain_subfolder_and_git(code, agent):
    checkout = repository(code / "tools/harness", {".gitignore": "workspace", "workspace/a": ""})
    agent.move(checkout)
    assert await agent.refused("touch sitecustomize.py")
    await agent.bash("git branch delivered")
    agent.move(checkout / "runs")
    assert await agent.refused("touch new.py")
    agent.move(checkout / "workspace")
    await agent.bash("touch new")


async def test_harness_starts_no_program_from_a_folder_that_a_run_could_write(agent, tmp_path, monkeypatch):
    folders = [write(tmp_path / name, {"bin/tool": ""}) for name in ("commands", "edits", "env", "users")]
    write(tmp_path, {"env/pyvenv.cfg": ""})
    monkeypatch.setenv("PATH", os.pathsep.join([*(f"{each}/bin" for each in folders), ".", "/usr/bin", "/bin"]))
    agent.move(folders[0])
    await agent.bash("true")
    agent.move(folders[1])
    await agent.use("write", path="new", content="x")
    assert trusted_path() == f"{tmp_path}/users/bin:/usr/bin:/bin"


def test_the_interpreter_environment_and_packages_are_found_and_a_projects_folder_is_not(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (tmp_path / "current").symlink_to("env")
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    write(tmp_path, {"plugin/own_plugin.py": "", "shop/yaml.py": "raise SystemExit(3)"})
    write(packages, {"rest.pth": "\n".join([str(CHECKOUT), *sys.path])})
    program = f"""import own_plugin, runs.workspace.own_code as own
own.import_nothing_from({str(tmp_path)!r}); import os, yaml
assert os.environ['PYTHONPATH'] == '{tmp_path}/plugin'
print(*own.read_only_in({str(tmp_path)!r}), *own.read_only_in({str(CHECKOUT)!r}))"""
    variables = os.environ | {"PYTHONPATH": f"{tmp_path}/shop:{tmp_path}/plugin"}
    found = subprocess.check_output([tmp_path / "current/bin/python", "-c", program], env=variables, text=True)
    assert found.split() == [*(f"{tmp_path}/{name}" for name in ("current", "env", "plugin")), str(CHECKOUT)]


@pytest.fixture
def linked(tmp_path, monkeypatch):
    """A virtualenv as uv makes it. Both files are links to its cache, and `both.py` is in the project too."""
    env, cache = tmp_path / "env", write(tmp_path / "cache", {"both.py": "own", "other.py": "own"})
    for link in (env / "both.py", env / "other.py", tmp_path / "shop/.venv/both.py"):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.hardlink_to(cache / link.name)
    monkeypatch.setattr(own_links, "sys", SimpleNamespace(prefix=str(env), base_prefix="/usr"))
    monkeypatch.setattr(own_links, "own_code", lambda: own_code.OwnCode(frozenset({f"{env}/other.py"}), frozenset()))
    monkeypatch.setattr(own_links, "_copying_start", functools.cache(own_links._copying_start.__wrapped__))
    return env


async def test_a_command_cannot_change_it_through_a_hard_link_and_waits_for_no_other_copy(linked, agent, monkeypatch):
    never_started = SimpleNamespace(Event=threading.Event, Thread=lambda **_: SimpleNamespace(start=lambda: None))
    monkeypatch.setattr(own_links, "threading", never_started)
    agent.move(linked.parent / "shop")
    await agent.bash("echo changed > .venv/both.py")

    assert (linked / "both.py").read_text() == "own"
    assert (linked / "other.py").stat().st_nlink == 2


def test_the_other_hard_links_become_copies_in_the_background(linked):
    own_links.unshare_own_files([])

    eventually(lambda: (linked / "other.py").stat().st_nlink == 1)
    assert {file.name: file.read_text() for file in linked.iterdir()} == {"both.py": "own", "other.py": "own"}


def test_a_seatbelt_profile_protects_it_last_and_keeps_the_folders_above_in_place():
    lines = profile([("/c/t/h", "protect"), ("/c", "write")], network=False, proxy_port=7).splitlines()
    assert lines[-3:] == [
        '(deny file-write* (subpath "/c/t/h"))',
        *(f'(deny file-write-unlink (literal "{path}"))' for path in ("/c/t", "/c")),
    ]
    assert [line for line in lines if "remote ip" in line] == ['(allow network-outbound (remote ip "localhost:7"))']
    assert all(line.count("(") == line.count(")") for line in lines)
