"""The installer in WSL, with fakes of Windows' folders and programs."""

import json
import os
import pwd
import sys

import msgspec
import pytest

from harness_site import home
from harness_site.config import config
from mcp_gateway.hosts.entry import Entry, entry_inside_wsl, entry_wanted
from mcp_gateway.hosts.files import servers_read
from tests.mcp_gateway.hosts.conftest import init_hosts, write

DESKTOP = "AppData/Roaming/Claude/claude_desktop_config.json"


@pytest.fixture
def windows(user, tmp_path, monkeypatch):
    """The Windows user's folder."""
    profile = "C:\\Users\\Zoë B"
    listing = f"APPDATA={profile}\\AppData\\Roaming\r\nPath=C:\\Windows\r\nUserProfile={profile}\r\n"
    programs = {
        "cmd.exe": f"assert sys.argv[1:] == ['/d', '/u', '/c', 'set']; os.write(1, {listing.encode('utf-16-le')})",
        "wslpath": f"os.write(1, os.fsencode('{tmp_path}/c' + sys.argv[2][2:].replace(chr(92), '/') + chr(10)))",
    }
    for name, code in programs.items():
        write(tmp_path / "bin" / name, f"#!{sys.executable} -S\nimport os, sys\n{code}").chmod(0o755)
    monkeypatch.setenv("WSL_DISTRO_NAME", "Ubuntu-24.04")
    return tmp_path / "c/Users/Zoë B"


def test_a_windows_host_gets_an_entry_through_wsl(windows):
    desktop = write(windows / DESKTOP, '{\r\n  "mcpServers": {"notes": {"command": "npx"}}\r\n}')

    init_hosts()

    entry = servers_read(path=desktop)["harness"]
    where = ["--distribution", "Ubuntu-24.04", "--user", pwd.getpwuid(os.getuid()).pw_name, "--cd", "/", "--exec"]
    assert (entry["command"], entry["args"][:7], "env" in entry) == ("wsl.exe", where, False)
    assert f"HARNESS_HOME={config.home}" in entry["args"]
    assert entry_inside_wsl(msgspec.convert(entry, Entry)) == entry_wanted()
    assert f"already in {desktop}" in init_hosts()
    init_hosts("--remove")
    assert list(servers_read(path=desktop)) == ["notes"]


def test_a_host_inside_wsl_gets_a_plain_entry(user, windows):
    write(windows / DESKTOP, "{}")
    codex = write(user / ".codex/config.toml", "")

    init_hosts()

    assert servers_read(path=codex)["harness"]["command"] == str(home.script("harness-mcp"))


def test_a_named_desktop_host_that_is_not_found_is_assumed_to_be_on_windows(user, windows):
    init_hosts("--host", "claude-desktop", "--host", "codex")
    assert (windows / DESKTOP).exists()
    assert (user / ".codex/config.toml").exists()


def test_another_products_server_on_windows_is_left_alone(windows):
    theirs = json.dumps({"mcpServers": {"harness": {"command": "C:\\Tools\\theirs.exe"}}})
    desktop = write(windows / DESKTOP, theirs)
    assert "Rename" in init_hosts(fails=True)
    assert desktop.read_text() == theirs


def test_without_interop_the_cause_is_named_and_hosts_in_wsl_are_set_up(user, windows, tmp_path):
    write(tmp_path / "bin/cmd.exe", "MZ")
    codex = write(user / ".codex/config.toml", "")
    assert "/etc/wsl.conf" in init_hosts()
    assert "harness" in servers_read(path=codex)
