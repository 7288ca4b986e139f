import json
import os
import stat
import sys
import tomllib
from pathlib import Path

import pytest

from harness_site import home
from harness_site.config import config
from harness_site.errors import Conflict
from mcp_gateway.hosts import entry, jsonc
from mcp_gateway.hosts.files import config_save, servers_read
from mcp_gateway.hosts.saved import ENV_FILE, settings_saved
from mcp_gateway.hosts.table import HOSTS, Machine
from tests.mcp_gateway.hosts.conftest import init_hosts, write

CURSOR, CODEX = ".cursor/mcp.json", ".codex/config.toml"
COMMAND = str(home.script("harness-mcp"))
PLACES = {
    "claude-code": [".claude.json"] * 3,
    "claude-desktop": [
        f"{folder}/Claude/claude_desktop_config.json"
        for folder in ("Library/Application Support", ".config", "AppData/Roaming")
    ],
    "cursor": [CURSOR] * 3,
    "vscode": [
        f"{folder}/Code/User/mcp.json" for folder in ("Library/Application Support", ".config", "AppData/Roaming")
    ],
    "windsurf": [".codeium/windsurf/mcp_config.json"] * 3,
    "zed": [".config/zed/settings.json", ".config/zed/settings.json", "AppData/Roaming/Zed/settings.json"],
    "gemini-cli": [".gemini/settings.json"] * 3,
    "codex": [CODEX] * 3,
}
PLATFORMS = ["darwin", "linux", "win32"]
COMMENTED = """\
// My servers. "harness": {}
{ // Keep in step with work.
\t"mcpServers": {
\t\t/* The team's. */
\t\t"notes": {"url": "http://127.0.0.1:1//mcp", "args": ["/*", ",]", "é"],},
\t},
\t"size": 1.50
}
"""


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("platform", PLATFORMS)
def test_each_host_is_found_where_it_keeps_its_config_and_not_before(tmp_path, platform):
    machine = Machine(platform, {"USERPROFILE" if platform == "win32" else "HOME": str(tmp_path)})
    for name, places in PLACES.items():
        assert HOSTS[name].files(machine) == []
        file = write(tmp_path / places[PLATFORMS.index(platform)], "")
        assert HOSTS[name].files(machine) == [file]


@pytest.mark.parametrize(
    ("name", "variable", "file"),
    [
        ("claude-code", "CLAUDE_CONFIG_DIR", ".claude.json"),
        ("codex", "CODEX_HOME", "config.toml"),
        ("gemini-cli", "GEMINI_CLI_HOME", ".gemini/settings.json"),
        ("vscode", "VSCODE_PORTABLE", "user-data/User/mcp.json"),
        ("vscode", "XDG_CONFIG_HOME", "Code - Insiders/User/mcp.json"),
        ("windsurf", "XDG_CONFIG_HOME", "devin/mcp_config.json"),
        ("zed", "FLATPAK_XDG_CONFIG_HOME", "zed/settings.json"),
    ],
)
def test_a_config_that_a_variable_has_moved_is_found(tmp_path, name, variable, file):
    (path := tmp_path / "moved" / file).parent.mkdir(parents=True)
    assert HOSTS[name].files(Machine("linux", {"HOME": str(tmp_path), variable: str(tmp_path / "moved")})) == [path]


def test_claude_codes_early_config_is_preferred_as_it_does_in_the_host(tmp_path):
    write(tmp_path / ".claude.json", "{}")
    early = write(tmp_path / ".claude/.config.json", "{}")
    assert HOSTS["claude-code"].files(Machine("linux", {"HOME": str(tmp_path)})) == [early]


def test_the_packaged_claude_desktop_is_preferred_and_two_packages_are_a_conflict(tmp_path):
    desktop, machine = HOSTS["claude-desktop"], Machine("win32", {"USERPROFILE": str(tmp_path)})
    packaged = "AppData/Local/Packages/Claude_{}/LocalCache/Roaming/Claude/claude_desktop_config.json".format
    (tmp_path / packaged("a")).parent.mkdir(parents=True)
    assert desktop.files(machine) == [tmp_path / packaged("a")]

    write(tmp_path / PLACES["claude-desktop"][2], "{}")
    write(tmp_path / packaged("b"), "{}")
    assert desktop.files(machine) == [tmp_path / packaged("b")]

    write(tmp_path / packaged("a"), "{}")
    with pytest.raises(Conflict, match=r"Claude_a.*Claude_b"):
        desktop.files(machine)


@pytest.fixture
def paths(user):
    """An empty config file for each host."""
    return {name: write(user / places[PLATFORMS.index(sys.platform)], "") for name, places in PLACES.items()}


def test_all_eight_hosts_get_an_entry(user, paths):
    printed = init_hosts()

    variables = {"HOME": str(user), "HARNESS_HOME": str(config.home), "WEBHARNESS_HOME": str(config.webharness_home)}
    keys = {"vscode": "servers", "zed": "context_servers", "codex": "mcp_servers"}
    for name, path in paths.items():
        kind = {"type": "stdio"} if name in ("claude-code", "cursor", "vscode") else {}
        expected = kind | {"command": COMMAND, "args": ["--all", "--start"], "env": variables}
        loads = tomllib.loads if name == "codex" else json.loads
        assert loads(path.read_text()) == {keys.get(name, "mcpServers"): {"harness": expected}}
        assert f"added to {path}" in printed
        assert f"{HOSTS[name].title}: {HOSTS[name].restart}" in printed


def test_a_second_install_changes_no_file(user, paths):
    init_hosts()
    before = files_in(user)
    assert init_hosts().count("already in") == 8
    assert files_in(user) == before


def test_the_entry_is_removed_from_all_eight_hosts(paths):
    init_hosts()
    assert init_hosts("--remove").count("removed from") == 8
    assert [servers_read(path=path) for path in paths.values()] == [{}] * 8
    assert init_hosts("--remove").count("not in") == 8


def test_only_hosts_that_are_installed_or_named_get_a_file(user, tmp_path):
    assert COMMAND in init_hosts()
    assert not list(user.iterdir())

    write(tmp_path / "bin/codex", "").chmod(0o755)
    init_hosts("--host", "cursor")
    assert list(files_in(user)) == [user / CURSOR]
    assert "Not found: Claude Code" in init_hosts()
    assert set(files_in(user)) == {user / CURSOR, user / CODEX}


@pytest.mark.parametrize("options", [[], ["--remove"]])
def test_a_dry_run_changes_nothing(user, options):
    write(user / CURSOR, '{"mcpServers": {"harness": {"command": "/gone/harness-mcp"}}}')
    before = files_in(user)
    assert f"would be {'removed from' if options else 'updated in'} {user / CURSOR}" in init_hosts(
        "--dry-run", *options
    )
    assert files_in(user) == before
    assert not ENV_FILE.exists()


@pytest.mark.parametrize(("bom", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_every_other_byte_of_a_file_stays(user, bom, newline):
    original = (bom + COMMENTED.replace("\n", newline)).encode()
    real = write(user / CURSOR, original)

    init_hosts()

    lines = real.read_bytes().splitlines(keepends=True)
    assert b"".join(lines[:3] + lines[-5:]) == original
    assert all(line.startswith(b"\t\t") and line.rstrip() + newline.encode() == line for line in lines[3:-5])
    assert set(servers_read(path=real)) == {"harness", "notes"}

    init_hosts("--remove")
    assert real.read_bytes() == original


@pytest.fixture
def linked(user):
    """A host's config that is a link, and the file that it points to."""
    real = write(user / "dotfiles/cursor.json", COMMENTED.encode())
    real.chmod(0o640)
    (link := user / CURSOR).parent.mkdir()
    link.symlink_to("../dotfiles/cursor.json")
    return link, real


def test_a_linked_file_keeps_its_link_and_its_mode(linked):
    link, real = linked
    init_hosts()

    assert set(servers_read(path=link)) == {"harness", "notes"}
    assert link.is_symlink()
    assert stat.S_IMODE(real.stat().st_mode) == 0o640
    assert list(real.parent.iterdir()) == [real]

    init_hosts("--remove")
    assert real.read_bytes() == COMMENTED.encode()


def test_a_private_backup_is_written_beside_the_link(linked):
    link, real = linked
    real.write_bytes(original := ("\ufeff" + COMMENTED.replace("\n", "\r\n")).encode())
    printed = init_hosts()

    (backup,) = link.parent.glob("*.bak")
    assert (backup.read_bytes(), stat.S_IMODE(backup.stat().st_mode)) == (original, 0o600)
    assert backup.name in printed


def test_what_the_user_added_to_the_entry_is_kept_in_an_update(user):
    file = write(
        user / CURSOR,
        """{"mcpServers": {"harness": {
  "command": "/old/harness-mcp", // Moved in May.
  "timeout": 9e4,
  "env": {"HARNESS_ADDR": "127.0.0.1:1", /* Slow host. */ "HARNESS_MAX_WAIT_SECONDS": "20"}
}}}""",
    )
    init_hosts()
    for kept in (
        f'"command": "{COMMAND}", // Moved in May.',
        "9e4",
        '/* Slow host. */ "HARNESS_MAX_WAIT_SECONDS": "20"',
    ):
        assert kept in file.read_text()
    assert "HARNESS_ADDR" not in file.read_text()


def test_a_key_in_the_entry_keeps_its_address(user):
    variables = {"HARNESS_ADDR": "http://127.0.0.1:1", "HARNESS_API_KEY": "hk_other"}
    file = write(user / CURSOR, json.dumps({"mcpServers": {"harness": {"command": COMMAND, "env": variables}}}))
    init_hosts()
    assert servers_read(path=file)["harness"]["env"].items() >= variables.items()


@pytest.mark.parametrize(
    "ours",
    [
        '[mcp_servers."harness"]\ncommand = "/old"  # Mine.\ntool_timeout_sec = 90\nenv = { A = "b" }\n',
        "[ 'mcp_servers' . harness ]\ncommand = '/old'  # Mine.\ntool_timeout_sec = 90\n"
        '[mcp_servers.notes]\ncommand = "n"\n[mcp_servers.harness.env]\nA = "b"\nHARNESS_ADDR = ":1"\n',
        '[mcp_servers]\nharness = { command = "/old", tool_timeout_sec = 90, env = { A = "b" } }  # Mine.\n',
        '[mcp_servers]\nharness.command = "/old"  # Mine.\nharness.tool_timeout_sec = 90\nharness.env.A = "b"\n',
    ],
)
def test_a_toml_entry_is_updated_however_it_is_spelled(user, ours):
    above = '# >>> harness\nnote = """\n[mcp_servers.harness]\n"""\n[[skills]]\na = 1\n'
    below = '\n# The team\'s.\n[mcp_servers.other]\ncommand = "o"\n[[skills]]\na = 2\n# <<< harness\n'
    file = write(user / CODEX, above + ours + below)

    init_hosts()
    text = file.read_text()
    written = tomllib.loads(text)["mcp_servers"]["harness"]
    assert (written["command"], written["tool_timeout_sec"], written["env"]["A"]) == (COMMAND, 90, "b")
    assert "HARNESS_ADDR" not in written["env"]
    assert text.startswith(above)
    assert text.endswith(below)
    assert "  # Mine.\n" in text

    init_hosts("--remove")
    assert "harness" not in servers_read(path=file)
    assert file.read_text().startswith(above)
    assert file.read_text().endswith(below)


@pytest.mark.parametrize(
    ("place", "content", "cause"),
    [
        (CURSOR, '{\r\n  // A comment.\r\n  "a": 1\r\n  "b": 2\r\n}', "line 4"),
        (CURSOR, '{\n"a": 1 /* Never closed }', "line 2"),
        (CURSOR, b'{\n"a": "caf\xe9"}', "not UTF-8 text (line 2)"),
        (CURSOR, "{}".encode("utf-16"), "not UTF-8"),
        (CURSOR, "[]", "one JSON object"),
        (CURSOR, '{"mcpServers": []}', "must map the names"),
        (CURSOR, '{"mcpServers": {"harness": {"command": "/bin/sh", "args": ["theirs.sh"]}}}', "Rename"),
        (CURSOR, '{"mcpServers": {"harness": {"url": "http://127.0.0.1:1/mcp"}}}', "Rename"),
        (CODEX, "a = 1\n[mcp_servers\n", "line 2"),
    ],
)
def test_a_file_that_cannot_be_edited_is_named_and_left_alone_and_stops_no_other(user, place, content, cause):
    file, other = write(user / place, content), write(user / ".gemini/settings.json", "")
    before = files_in(file.parent)

    (line,) = [line for line in init_hosts(fails=True).splitlines() if "FAILED" in line]
    assert str(file) in line
    assert cause in line
    assert "harness" in servers_read(path=other)

    init_hosts("--remove", fails=cause != "Rename")
    assert files_in(file.parent) == before


def test_a_read_only_file_is_not_replaced(user):
    write(user / CURSOR, "{}").chmod(0o444)
    assert "read-only" in init_hosts(fails=True)
    assert files_in(user) == {user / CURSOR: b"{}"}


def test_an_edit_that_would_change_anything_else_is_not_saved(user, monkeypatch):
    write(user / CURSOR, COMMENTED)
    put = jsonc.put
    monkeypatch.setattr(jsonc, "put", lambda *arguments: put(*arguments).replace("notes", "nodes"))
    assert "could not be edited safely" in init_hosts(fails=True)
    assert files_in(user) == {user / CURSOR: COMMENTED.encode()}


def test_what_a_host_has_written_meanwhile_is_not_overwritten(tmp_path):
    file = write(tmp_path / "mcp.json", '{"new": 1}')
    with pytest.raises(Conflict, match="Try again"):
        config_save(path=file, old=b"{}", text="")
    assert file.read_text() == '{"new": 1}'


def test_the_entry_names_only_what_is_not_the_default(user, monkeypatch):
    monkeypatch.setattr(entry, "_account_home", Path.home)
    monkeypatch.setattr(config, "home", user.resolve() / ".harnessd")
    monkeypatch.setattr(config, "webharness_home", user.resolve() / ".webharness")
    assert entry.entry_wanted().env == {}
    monkeypatch.setattr(config, "addr", "127.0.0.1:9")
    assert entry.entry_wanted().env == {"HARNESS_ADDR": "127.0.0.1:9"}


def test_a_path_that_a_host_would_expand_is_refused(user, monkeypatch):
    monkeypatch.setattr(config, "webharness_home", user / "$work")
    init_hosts("--host", "cursor", fails=True)
    assert not list(user.iterdir())


def test_the_path_is_saved_among_the_other_settings(user, monkeypatch):
    write(ENV_FILE, "\ufeff# Mine.\r\nA='1\r\nPATH=2'\r\n\r\nexport PATH=/old\r\nB=3")
    monkeypatch.setenv("PATH", os.pathsep.join(["/a b/it's", ".", "", "/c\\#$d", "node_modules/.bin", "/a b/it's"]))

    init_hosts()

    assert settings_saved()["PATH"] == "/a b/it's:/c\\#$d"
    assert b"# Mine.\r\nA='1\r\nPATH=2'\r\n\r\nPATH=" in ENV_FILE.read_bytes()
    assert ENV_FILE.read_bytes().endswith(b"\r\nB=3\r\n")


def test_a_key_is_not_saved_without_asking(user, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-private")

    printed = init_hosts()

    assert "will not see this shell's OPENAI_API_KEY" in printed
    assert "sk-private" not in printed + ENV_FILE.read_text()


def test_the_desktops_address_is_saved_without_xauthority(user, monkeypatch):
    monkeypatch.setenv("DISPLAY", ":71")
    monkeypatch.setenv("XAUTHORITY", "/of/this/login")

    assert "desktop's address" in init_hosts()
    assert (settings_saved()["DISPLAY"], "XAUTHORITY" in settings_saved()) == (":71", False)
    assert "desktop's address" not in init_hosts()


def test_toolchain_variables_are_saved_once_and_a_proxys_login_is_not_saved_without_asking(user, monkeypatch):
    shell = {"COREPACK_INTEGRITY_KEYS": "", "SSL_CERT_FILE": "/ca.pem", "HTTPS_PROXY": "http://me:hush@proxy.example"}
    for name, value in shell.items():
        monkeypatch.setenv(name, value)

    assert "Saved this shell's PATH, " in init_hosts()
    assert [settings_saved().get(name) for name in shell] == ["0", "/ca.pem", None]
    assert "Saved" not in init_hosts()
