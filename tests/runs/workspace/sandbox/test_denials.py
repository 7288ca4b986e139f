"""What the model is told when the sandbox refuses something, and when it does not."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness_site.config import config
from runs.workspace import sandbox
from runs.workspace.sandbox.enforcement import _enforcement
from runs.workspace.sandbox.keeper import seccomp
from tests.runs.workspace.sandbox.conftest import python, write

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.django_db,
    pytest.mark.usefixtures("python_on_path"),
    pytest.mark.skipif(sys.platform != "linux", reason="about seccomp"),
]


@pytest.mark.parametrize(
    ("command", "told"),
    [
        ("cat '{home}/my notes' | head", "refused to open {home}/my notes."),
        ("ls ../user", "refused to open {home}."),
        ("cat {home}/.profile 2> /dev/null", "refused to open {home}/.profile."),
        ("cat ~/'my notes'", "temporary folders, without {home}/my notes."),
        ("(cd {home}; echo a > new) 2> /dev/null || (echo Not saved; false)", "refused to write {home}/new."),
        ("mkdir -p {home}/a/b", "refused to write {home}/a."),
        ("ln -s {home}/.pyenv/version link; echo a > link", "refused to write {home}/.pyenv/version."),
        ("chmod 666 {home}/.profile", "mode, owner, times or attributes of {home}/.profile."),
        ("kill -CONT {pid}", "refused to signal process {pid},"),
    ],
)
async def test_a_refusal_is_named_with_what_to_do(agent, user_home, command, told):
    facts = {"home": write(user_home, {"my notes": "", ".pyenv/version": ""}), "pid": os.getpid()}
    note = (await agent.text("bash", command=command.format(**facts))).splitlines()[-1]
    assert note.startswith("[The sandbox")
    assert told.format(**facts) in note
    assert "unsandboxed: true" in note


async def test_a_refused_socket_is_named(agent, tmp_path):
    with socket.socket(socket.AF_UNIX) as users:
        users.bind(str(tmp_path / "s"))
        users.listen()
        text = await agent.text("bash", command=python("import _socket; _socket.socket(1).connect('../s')"))
    assert f"The sandbox refused the socket {tmp_path}/s" in text


async def test_a_denied_network_is_named(agent):
    agent.permit(network="deny")
    assert "refused the network" in await agent.text("bash", command="(: > /dev/tcp/127.0.0.1/9) 2> /dev/null")


@pytest.mark.parametrize(
    "command",
    [
        "echo > script; ./script",
        "echo 'http://host.test/ and etc/new: Permission denied'; false",
        "echo 'git@host: Permission denied (publickey).'; /usr/bin/false",
        "cat {home}/missing ~/missing; mkdir {home} {home}/missing/a; false",
    ],
)
async def test_a_failure_with_another_cause_gets_no_hint(agent, user_home, command):
    agent.permit(network="deny")
    assert "sandbox" not in (await agent.text("bash", command=command.format(home=user_home))).replace(
        str(user_home), ""
    )


async def test_without_a_listener_refusals_are_still_named(agent, user_home, monkeypatch):
    monkeypatch.setattr(config, "sandbox_listener", False)
    assert f"refused to write {user_home}/new" in await agent.text("bash", command=f"touch {user_home}/new")
    agent.permit(network="deny")
    assert "refused the network" in await agent.text("bash", command=": > /dev/tcp/127.0.0.1/9")


def test_without_a_listener_the_missing_protections_are_reported(monkeypatch):
    monkeypatch.setattr(config, "sandbox_listener", False)
    assert {"metadata", "terminals"} <= {each.name for each in sandbox.enforcement().protections if not each.holds}


def test_a_listener_that_is_already_held_is_given_as_the_cause():
    def under_a_listener():  # The filter binds only this thread and those that it starts.
        with open(seccomp.install([], listen=True, is_guard=False), "rb", 0):
            return _enforcement.__wrapped__(3, True)

    with ThreadPoolExecutor(1) as thread:
        summary = thread.submit(under_a_listener).result().summary
    assert "what started Harness holds it" in summary
    assert "so bash asks" in summary
