import io
import os

import pytest
from django.core.management import CommandError, call_command

from mcp_gateway.hosts.saved import ENV_FILE

MOVERS = (
    *("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME"),
    *("VSCODE_PORTABLE", "VSCODE_APPDATA", "FLATPAK_XDG_CONFIG_HOME"),
)


@pytest.fixture(autouse=True)
def _no_real_hosts(monkeypatch):
    """These would lead the installer out of the temporary home, to a developer's own configs."""
    for name in MOVERS:
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def user(tmp_path, monkeypatch):
    """The home of a user who has no host yet."""
    (folder := tmp_path / "user").mkdir()
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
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
