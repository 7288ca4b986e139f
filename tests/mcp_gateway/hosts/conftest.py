import io
import os

import pytest
from django.core.management import CommandError, call_command

from mcp_gateway.hosts.saved import ENV_FILE
from runs.workspace.sandbox.environment import toolchain_variables


@pytest.fixture
def user(tmp_path, monkeypatch):
    """The home of a user who has no host yet."""
    (folder := tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in toolchain_variables():
        monkeypatch.delenv(name)
    yield folder
    ENV_FILE.unlink(missing_ok=True)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def init_hosts(*arguments, fails=False):
    """What it printed."""
    assert "harness-tests-" in os.environ["HARNESS_HOME"]
    printed = io.StringIO()
    if fails:
        with pytest.raises(CommandError):
            call_command("init_hosts", *arguments, stdout=printed)
    else:
        call_command("init_hosts", *arguments, stdout=printed)
    return printed.getvalue()
