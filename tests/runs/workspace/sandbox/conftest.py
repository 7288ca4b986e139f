import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import anyio
import psutil
import pytest

from harness_site.auth.caller import HOME_CALLER, Permissions
from harness_site.config import config
from runs.toolkit import registry
from runs.toolkit.tool import Call, Result, Session
from runs.workspace import sandbox
from tests.support.needs import need


class Agent(Session):
    """Calls tools as one run would."""

    def __init__(self, workspace):
        super().__init__()
        self.caller = HOME_CALLER.replace(workspace=str(workspace))
        self.streamed = []

    def move(self, workspace, **changes):
        self.caller = self.caller.replace(workspace=str(workspace), **changes)

    def permit(self, **permissions):
        self.caller = self.caller.replace(permissions=Permissions(**permissions))

    async def use(self, name, /, max_wait_seconds=None, **arguments):
        tool = registry.get(name)
        call = Call(self.caller, self, max_wait_seconds=max_wait_seconds, output=self.streamed.append)
        answer = await tool.handler(call, tool.parse(arguments))
        return answer if isinstance(answer, Result) else Result(answer)

    async def text(self, name, /, **arguments):
        return (await self.use(name, **arguments)).text

    async def bash(self, command, **arguments):
        result = await self.use("bash", command=command, **arguments)
        assert not result.failed, result.text
        return result.text

    async def refused(self, command):
        result = await self.use("bash", command=command)
        return result.failed and ("denied" in result.text or "not permitted" in result.text)


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def git(folder, *arguments):
    identity = ["-c", "user.name=Setup", "-c", "user.email=setup@example.com", "-c", "protocol.file.allow=always"]
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def repository(folder, files):
    write(folder, files)
    git(folder, "init", "-b", "main")
    git(folder, "add", ".")
    git(folder, "commit", "-m", "First")
    return folder


async def until(condition):
    with anyio.fail_after(15):
        while not (value := condition()):
            await anyio.sleep(0.01)
    return value


async def process_in(file):
    return psutil.Process(int(await until(lambda: file.exists() and file.read_text().strip())))


def shell_id(text):
    return re.search(r"sh_\w+", text)[0]


def python(code):
    return f"{shlex.quote(os.path.realpath(sys.executable))} -S -c {shlex.quote(code)}"


@pytest.fixture
def python_on_path(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).resolve().parent}:{os.environ['PATH']}")


@pytest.fixture(params=[None, 6, 1] if sys.platform == "linux" else [None])
def each_kernel(request, monkeypatch):
    monkeypatch.setattr(config, "max_sandbox_version", request.param)


@pytest.fixture
def user_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(write(tmp_path / "user", {".profile": ""})))
    return tmp_path / "user"


@pytest.fixture
def workspace(tmp_path):
    os.mkdir(tmp_path / "work")
    return tmp_path / "work"


@pytest.fixture
async def agent(workspace, user_home):
    need(not sandbox.enforcement().gaps, "a kernel sandbox")
    agent = Agent(workspace)
    async with agent.exits:
        yield agent
