"""A user with default settings connects a host, whose daemon builds and tests each project without a question."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import uv

from runs.workspace.sandbox import keeper
from tests.runs.workspace.sandbox.conftest import write
from tests.support.daemon import Daemon
from tests.support.hosts import stdio_host
from tests.support.model_server import call, say
from tests.support.needs import need
from tests.support.servers import EMBEDDED
from tests.support.settings import REAL_HOME
from tests.support.web_server import web_server
from tests.toolchains import indexes
from tests.toolchains.projects import PROJECTS

# Each with its Landlock version, and whether an ordinary user may make namespaces there.
KERNELS = {"here": ("", True), "ubuntu22": ("1", True), "debian12": ("2", True), "ubuntu24": ("4", False)}
WITHOUT_NAMESPACES = f"""import errno, os, sys
sys.path.append({os.path.dirname(keeper.__path__[0])!r})
from keeper import seccomp, syscalls
syscalls.NUMBERS["unshare"] = {{"x86_64": 272, "aarch64": 97}}[os.uname().machine]
seccomp.install(seccomp.refuse("unshare", error=errno.EPERM), listen=False, is_guard=False)
os.execv(sys.argv[1], sys.argv[1:])"""
MIRRORS = (".npmrc", ".config/pip/pip.conf", ".config/uv/uv.toml")


@pytest.fixture(scope="session")
def index():
    with web_server() as server:
        server.pages = indexes.Pages(indexes.crate_pages(server.url))
        yield server


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    """The user's own folder of programs, with links in it as installers make them."""
    prefix = tmp_path_factory.mktemp("tools")
    if shutil.which("npm"):
        subprocess.run(["npm", "install", "--global", "--prefix", prefix, "pnpm@10", "yarn@1"], check=True)
    (prefix / "bin").mkdir(exist_ok=True)
    shutil.copy(uv.find_uv_bin(), prefix / "bin")
    return prefix / "bin"


@pytest.fixture(scope="session", params=KERNELS)
def user(request, tmp_path_factory, model, index, tools):
    assert os.getuid() != 0, "Run these with: make toolchains"
    version, has_namespaces = KERNELS[request.param]
    unset = dict.fromkeys(("HARNESS_HOME", "WEBHARNESS_HOME", "HARNESS_WORKSPACE"))
    user = Daemon(tmp_path_factory.mktemp(request.param), **unset, **EMBEDDED)
    user.env["PATH"] = f"{tools}{os.pathsep}{user.env['PATH']}"
    if (REAL_HOME / ".rustup").exists():
        user.env.setdefault("RUSTUP_HOME", str(REAL_HOME / ".rustup"))
    write(user.user_home, {name: (REAL_HOME / name).read_text() for name in MIRRORS if (REAL_HOME / name).exists()})
    write(user.user_home, indexes.settings(index.url) | {".cursor/mcp.json": ""})
    with (user.user_home / ".npmrc").open("a") as npmrc:
        npmrc.write("\n//own.example/:_authToken=hush\n")
    write(user.home, {".env": f"OPENAI_BASE_URL={model.url}\nHARNESS_MAX_SANDBOX_VERSION={version}\n"})
    user.harness("init_hosts")
    entry = json.loads((user.user_home / ".cursor/mcp.json").read_text())["mcpServers"]["harness"]
    wrapper = [] if has_namespaces else [sys.executable, "-c", WITHOUT_NAMESPACES]
    user.host = lambda: stdio_host([*wrapper, entry["command"], *entry["args"]], entry["env"])
    yield user
    user.harness("stop", check=False)


@pytest.mark.anyio
@pytest.mark.parametrize("name", PROJECTS)
async def test_a_project_is_built_and_tested_with_no_question(user, model, name):
    programs, files, commands, success = PROJECTS[name]
    need(all(shutil.which(each, path=user.env["PATH"]) for each in programs.split()), programs)
    if name in ("cargo", "maven"):
        need(indexes.CRATES.exists() and indexes.newest("maven-surefire-plugin"), indexes.DEBIAN_PACKAGES)
    folder = write(user.user_home / "harness-workspace" / name, files)
    turns = [
        call("bash", command=each.removesuffix("&"), run_in_background=each.endswith("&"), timeout_seconds=600)
        for each in commands
    ]
    script = model.script(*turns, say("Done."))

    async with user.host() as host:
        status = await host.call("start_run", prompt=script.prompt, workspace=str(folder))
        while status["status"] in ("queued", "running"):
            status = await host.call("wait_for_run", run_id=status["run_id"], timeout_seconds=20)
        if status["status"] != "completed":
            await host.call("cancel_run", run_id=status["run_id"])

    outputs = script.requests[-1].results
    print(*outputs, sep="\n\n")
    assert status["status"] == "completed", status
    assert success in outputs[-1]
    assert not [output for output in outputs if re.search(r"\[Exit code [1-9]|The sandbox", output)]
    assert [notice for notice in status.get("notices", ()) if "server.js" not in notice] == []
