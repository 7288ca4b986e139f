"""Starting and stopping, and what goes wrong there."""

import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from importlib.metadata import version

import pytest
from django.db import connections
from django.db.transaction import atomic

from harness_site import home
from harness_site.config import CHECKOUT, config
from harness_site.models import ApiKey
from runs.workspace.workspaces import workspace_default
from tests.support.daemon import BIN, SECONDS, Daemon, eventually
from tests.support.needs import only_embedded


def refusal(daemon, *command):
    done = daemon.harness(*command, check=False)
    assert done.returncode == 1
    assert "Traceback" not in done.stderr
    assert "CommandError" not in done.stderr
    return done.stderr


@only_embedded
class TestADaemonWithNoModelWorkspaceOrKeys:
    @pytest.fixture(scope="class")
    @staticmethod
    def bare(tmp_path_factory):
        with Daemon(tmp_path_factory.mktemp("bare"), HARNESS_WORKSPACE=None, HARNESS_AUTH_DISABLED=1).serving() as made:
            yield made

    def test_a_run_is_refused_with_the_setting_to_add(self, bare):
        error = bare.client().post("/v1/runs", json={"prompt": "Hello."}).json()["error"]

        assert (error["code"], "OPENAI_API_KEY" in error["message"]) == ("model_not_configured", True)

    def test_a_request_without_a_key_cannot_approve(self, bare):
        assert bare.client().post("/v1/approvals/x/approve").status_code == 403

    def test_its_workspace_is_not_the_folder_that_contains_its_home(self, bare):
        assert f"Workspace  {bare.user_home}/harness-workspace" in bare.log

    def test_it_prints_the_entry_for_an_mcp_host(self, bare):
        entry = json.loads(bare.log.partition("host's config: ")[2].splitlines()[0])["mcpServers"]["harness"]

        assert entry["env"] == {"HARNESS_ADDR": bare.url}

    def test_a_second_daemon_is_refused(self, bare):
        assert f"already running at {bare.url}" in refusal(bare, "serve")

    def test_its_database_is_in_wal_mode(self, bare):
        assert bare.sql("PRAGMA journal_mode") == [("wal",)]


def test_stop_ends_the_daemon_without_an_error(new_daemon):
    daemon = new_daemon().start()

    daemon.harness("stop")

    assert daemon.process.wait(SECONDS) == 0


def test_start_leaves_one_daemon_in_the_background_however_often_it_is_run(new_daemon):
    place = new_daemon()
    try:
        first, second = (place.harness("start").stdout for _ in range(2))
        place.url = first.removeprefix("Started the daemon at ").partition(". ")[0]

        assert second.startswith(f"The daemon already runs at {place.url}. ")
        assert place.client().get("/healthz").json() == {"status": "ok"}
    finally:
        place.harness("stop")


def test_stop_ends_a_daemon_that_is_still_starting(new_daemon):
    daemon = new_daemon()
    daemon.launch([BIN / "harnessd"], b"")
    eventually(daemon.home.exists)

    assert "Stopped" in daemon.harness("stop").stdout
    daemon.process.wait(SECONDS)


def test_the_fake_model_comes_from_an_env_file_that_windows_saved(new_daemon):
    daemon = new_daemon(OPENAI_BASE_URL=None, OPENAI_API_KEY=None)
    daemon.home.mkdir()
    lines = ["\ufeffHARNESS_PROVIDER=fake", "# A comment", """export HARNESS_FAKE_TURNS = '[{"content": "Hi"}]'""", ""]
    (daemon.home / ".env").write_bytes("\r\n".join(lines).encode())
    assert daemon.harness("run", "Hello.", cwd=daemon.workspace).stdout == "Hi\n"


def test_an_invalid_line_of_an_env_file_is_named(new_daemon):
    daemon = new_daemon()
    daemon.home.mkdir()
    (daemon.home / ".env").write_text("A=1\n\nnot a setting\n")
    assert f"{daemon.home}/.env, line 3" in refusal(daemon, "login")


def test_a_port_in_use_is_named_with_the_fix(new_daemon):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        told = refusal(new_daemon(HARNESS_ADDR=f"127.0.0.1:{taken.getsockname()[1]}"), "serve")

    assert "already in use" in told
    assert "HARNESS_ADDR" in told


@pytest.mark.parametrize(
    ("variables", "told"),
    [
        ({"HARNESS_MAX_STEPS": "many"}, "HARNESS_MAX_STEPS"),
        ({"HARNESS_ADDR": "8080"}, "host:port"),
        ({"HARNESS_ADDR": "0.0.0.0:0", "HARNESS_AUTH_DISABLED": "true"}, "HARNESS_AUTH_DISABLED"),
        ({"HARNESS_WORKSPACE": "~"}, "cannot be a workspace"),
    ],
)
def test_a_wrong_setting_is_named(new_daemon, variables, told):
    assert told in refusal(new_daemon(**variables), "serve")


def test_a_model_that_is_down_fails_the_run_with_its_address(new_daemon):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"
        daemon = new_daemon(OPENAI_BASE_URL=url, HARNESS_MODEL_RETRY_SECONDS=0.1)
        done = daemon.harness("run", "Hello.", cwd=daemon.workspace, check=False)

    assert done.returncode == 1
    assert url.split("/")[2] in done.stderr


@only_embedded
@pytest.mark.django_db(transaction=True)
def test_threads_that_read_and_then_write_wait_for_each_other():
    def read_then_write(number):
        # Django's own `atomic`, as another process would use it, without this process's lock.
        with closing(connections["default"]), atomic():
            ApiKey.objects.create(name=f"key{ApiKey.objects.count()}", digest=str(number), scopes=frozenset())

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read_then_write, range(20)))

    assert ApiKey.objects.count() == 20


def test_help_lists_the_commands_of_harness_and_not_of_django(new_daemon):
    listed = new_daemon().harness("--help").stdout

    assert "Print a one-time link" in listed
    assert "squashmigrations" not in listed


def test_the_version_is_that_of_harness(new_daemon):
    assert new_daemon().harness("--version").stdout.strip() == version("django-agent-harness")


def test_a_printed_command_has_the_scripts_folder_only_if_the_shell_needs_it(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert home.for_this_shell(home.command("stop")).split()[-2] == f"{BIN}/harness"

    (tmp_path / "harness").symlink_to(BIN / "harness")
    assert home.for_this_shell(home.command("stop")).split()[-2] == "harness"


def test_a_closed_output_pipe_causes_no_traceback(new_daemon):
    read, write = os.pipe()
    os.close(read)
    env = new_daemon(PYTHONUNBUFFERED=1).env
    done = subprocess.run([BIN / "harness", "stop"], env=env, stdout=write, stderr=subprocess.PIPE, timeout=60)
    os.close(write)
    assert (done.returncode, done.stderr) == (1, b"")


def test_a_home_that_cannot_be_made_is_named_with_the_fix(new_daemon, tmp_path):
    (tmp_path / "file").touch()
    assert "set HARNESS_HOME" in refusal(new_daemon(HARNESS_HOME=tmp_path / "file" / "home"), "serve")


def test_harness_is_never_its_own_workspace_by_default(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(config, "workspace", "")
    monkeypatch.chdir(CHECKOUT)
    assert workspace_default.__wrapped__() == tmp_path / "harness-workspace"
