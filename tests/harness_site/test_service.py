"""`harness service`, in a home of the test's and with stand-ins for the service managers."""

import plistlib
import shutil
import subprocess

import pytest

from tests.support.daemon import MODEL_KEY
from tests.support.needs import need_program


@pytest.fixture
def manager(tmp_path):
    """Makes the only program on a PATH. It records its calls."""
    folder = tmp_path / "my 100% $bin"
    folder.mkdir()

    def make(name, script=""):
        (folder / name).write_text(f'#!/bin/sh\necho "$*" >> "$0.calls"\n{script}')
        (folder / name).chmod(0o755)
        return str(folder), lambda: (folder / f"{name}.calls").read_text().splitlines()

    return make


def test_a_systemd_unit_is_valid_holds_no_secret_and_is_removed(new_daemon, manager, tmp_path):
    need_program("systemd-analyze")
    path, calls = manager("systemctl")
    home = new_daemon(PATH=path, HARNESS_HOME=tmp_path / 'a "b" $c', HARNESS_NOTIFY_URLS="json://127.0.0.1/topic")
    said = home.harness("service", "install").stdout

    [unit] = (home.user_home / ".config/systemd/user").iterdir()
    text = unit.read_text()
    assert f'Environment="PATH={tmp_path}/my 100%% $bin"' in text
    assert f'"--log-file={tmp_path}/a \\"b\\" $$c/daemon.log"' in text
    assert not any(secret in text + said for secret in (MODEL_KEY, "topic"))
    assert all(name in said for name in ("OPENAI_API_KEY", "HARNESS_NOTIFY_URLS"))
    assert {f"--user enable {unit.name}", f"--user start {unit.name}"} <= set(calls())
    verify = [shutil.which("systemd-analyze"), "verify", "--user", unit]
    verified = subprocess.run(verify, env=home.env | {"XDG_RUNTIME_DIR": str(tmp_path)}, capture_output=True, text=True)
    assert (verified.returncode, unit.name in verified.stderr) == (0, False), verified.stderr

    home.harness("service", "remove")
    assert f"--user disable --now {unit.name}" in calls()
    assert not unit.exists()


def test_a_refusal_by_the_manager_is_named_and_leaves_no_file(new_daemon, manager):
    home = new_daemon(PATH=manager("systemctl", "echo 'Failed to connect to bus' >&2; exit 1")[0])
    done = home.harness("service", "install", check=False)

    assert (done.returncode, "Failed to connect to bus" in done.stderr) == (1, True)
    assert not list(home.user_home.rglob("*.service"))


def test_a_launchd_agent_leaves_a_running_daemon_alone(daemon, manager, tmp_path):
    path, calls = manager("launchctl")
    said = daemon.harness("service", "install", env=daemon.env | {"PATH": path, "HOME": str(tmp_path)}).stdout
    [file] = (tmp_path / "Library/LaunchAgents").iterdir()
    agent = plistlib.loads(file.read_bytes())
    at_login = subprocess.run(agent["ProgramArguments"], env=agent["EnvironmentVariables"], timeout=60)

    assert f"already runs at {daemon.url}" in said
    assert not any(each.startswith("boot") for each in calls())
    assert (at_login.returncode, agent["KeepAlive"]) == (0, {"SuccessfulExit": False})


@pytest.mark.parametrize("content", [b"HARNESS_MAX_STEPS=many\nDATABASE_URL=nothing", b"\xff no setting"])
def test_stop_works_while_a_setting_is_wrong(new_daemon, content):
    home = new_daemon()
    home.home.mkdir()
    (home.home / ".env").write_bytes(content)

    assert home.harness("stop").stdout == f"No daemon is running for {home.home}.\n"
