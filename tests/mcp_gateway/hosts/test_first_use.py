"""From the installer to a finished run, and the doctor on what it left, all through real processes."""

import asyncio
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import httpx2
import psutil
import pytest
from django.utils import timezone
from dotenv import dotenv_values

from harness_site.auth.caller import HOME_CALLER
from harness_site.config import config
from mcp_gateway.doctor import checks
from mcp_gateway.doctor.hosts import HostChecks
from runs.models import Schedule
from tests.mcp_gateway.hosts.conftest import init_hosts, write
from tests.support.daemon import BIN, MODEL_KEY, Daemon
from tests.support.hosts import stdio_host
from tests.support.model_server import call, say
from tests.support.node import node, node_modules
from tests.support.servers import EMBEDDED
from tests.support.terminal import Terminal
from tests.support.upstream import stdio

NOTES_SERVER = """\
#!/usr/bin/env node
const { McpServer } = require("@modelcontextprotocol/sdk/server/mcp.js");
const { StdioServerTransport } = require("@modelcontextprotocol/sdk/server/stdio.js");
const server = new McpServer({ name: "notes", version: "1" });
server.registerTool("home", {}, () => ({ content: [{ type: "text", text: require("os").homedir() }] }));
server.connect(new StdioServerTransport());
"""


class Laptop(Daemon):
    """A user with Cursor and Codex, a folder of their own on PATH, and no daemon until something starts one."""

    def __init__(self, root, **variables):
        variables |= EMBEDDED
        super().__init__(root, HARNESS_HOME=None, WEBHARNESS_HOME=None, HARNESS_WORKSPACE=None, **variables)
        self.tools = self.user_home / "tools/bin"
        self.tools.mkdir(parents=True)
        for name in ("git", "sh"):  # The doctor would try each toolchain in the system's folders.
            (self.tools / name).symlink_to(shutil.which(name))
        self.env["PATH"] = str(self.tools)
        self.cursor = write(self.user_home / ".cursor/mcp.json", "")
        self.codex = write(self.user_home / ".codex/config.toml", "")

    def program(self, name, text):
        write(self.tools / name, text).chmod(0o755)
        return self.tools / name

    def save(self, **settings):
        write(self.home / ".env", "".join(f"{name}='{value}'\n" for name, value in settings.items()))

    @property
    def entry(self):
        return json.loads(self.cursor.read_text())["mcpServers"]["harness"]

    def processes(self):
        """All that run with this user's home."""
        found = psutil.process_iter(["environ"])
        return [each for each in found if (each.info["environ"] or {}).get("HOME") == str(self.user_home)]

    def doctor(self):
        """Its exit code, and each line's state and text by subject."""
        done = self.harness("doctor", check=False)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, {line[6:26].strip(): (line[:4].strip(), line[28:]) for line in done.stdout.splitlines()}


@pytest.fixture
def laptop(tmp_path):
    made = Laptop(tmp_path)
    yield made
    if made.processes():
        made.harness("stop")


def installer_at_terminal(laptop):
    # In a session of its own, or a key would be asked for on the terminal that runs the tests.
    return Terminal([BIN / "webharness-mcp-init"], env=laptop.env, start_new_session=True)


@pytest.mark.anyio
async def test_the_entry_works_from_the_root_folder_with_an_empty_environment(laptop, model):
    modules = node_modules()
    laptop.env["PATH"] += f"{os.pathsep}{Path(shutil.which('npm', path=os.environ['PATH'])).parent}"
    laptop.env["PATH"] += f"{os.pathsep}{os.defpath}"
    laptop.program("only-on-my-path", '#!/bin/sh\necho $(cat "$PYENV_ROOT/count") tests passed $PIP_INDEX_URL\n')
    pyenv = write(laptop.user_home / "pythons/count", "3").parent
    laptop.env |= {"PYENV_ROOT": str(pyenv), "PIP_INDEX_URL": "https://me:hush@index.example"}
    (laptop.tools / "node").symlink_to(node())
    project, notes = laptop.user_home / "harness-workspace/shop", laptop.user_home / "notes"
    write(project / "package.json", json.dumps({"scripts": {"test": "only-on-my-path"}}))
    write(notes / "package.json", json.dumps({"name": "notes", "version": "1.0.0", "bin": "server.js"}))
    write(notes / "server.js", NOTES_SERVER).chmod(0o755)
    (notes / "node_modules").symlink_to(modules)
    for folder in (laptop.user_home, project):
        write(folder / ".npmrc", "offline=true\nupdate-notifier=false\naudit=false\n")
    servers = [{"name": "notes", "command": "npx", "args": ["-y", str(notes)], "tier": "safe"}]
    laptop.save(OPENAI_BASE_URL=model.url, HARNESS_MCP_SERVERS=json.dumps(servers))

    subprocess.run([BIN / "webharness-mcp-init"], env=laptop.env, check=True, capture_output=True)

    # With no HOME, `~` would be the real one.
    assert laptop.entry["env"] == {"HOME": str(laptop.user_home), "HARNESS_ADDR": "127.0.0.1:0"}
    async with stdio_host([laptop.entry["command"], *laptop.entry["args"]], laptop.entry["env"], cwd="/") as host:
        script = model.script(call("bash", command="npm test"), say("They pass."))
        started = await host.call("start_run", prompt=script.prompt, workspace=str(project))
        ended = await host.call("wait_for_run", run_id=started["run_id"])
        assert (ended["status"], ended["output"]) == ("completed", "They pass.")
        assert "3 tests passed https://index.example" in script.requests[-1].results[-1]
        assert "hush" not in (laptop.home / ".env").read_text()
        assert (await host.call("wh_call", tool="notes.home"))["value"] == str(laptop.user_home)


def test_at_a_terminal_the_key_is_saved_with_its_url_and_the_admin_opens_signed_in(laptop, model):
    opened = laptop.root / "opened"
    browser = laptop.program("browser", f'#!/bin/sh\necho "$1" > "{opened}"\n')
    laptop.env |= {"BROWSER": str(browser), "OPENAI_API_KEY": MODEL_KEY, "OPENAI_BASE_URL": model.url}

    with installer_at_terminal(laptop) as terminal:
        terminal.answer(r"OPENAI_API_KEY, OPENAI_BASE_URL.*\nSave in .*\[Y/n\] ", "")
        terminal.answer(r"open its admin.*\[Y/n\] ", "y")
        terminal.expect("doctor")

    saved = dotenv_values(laptop.home / ".env")
    assert (saved["OPENAI_API_KEY"], saved["OPENAI_BASE_URL"]) == (MODEL_KEY, model.url)
    assert (laptop.home / ".env").stat().st_mode & 0o777 == 0o600
    with httpx2.Client(follow_redirects=True, trust_env=False, verify=False, timeout=30) as http:
        assert http.get(opened.read_text().strip()).raise_for_status().url.path == "/admin/"


def test_at_a_terminal_a_typed_key_is_saved_without_being_shown_and_the_admin_can_be_declined(laptop):
    with installer_at_terminal(laptop) as terminal:
        terminal.answer("Paste .*: ", "sk-ant-typed")
        assert "sk-ant-typed" not in terminal.expect(r"(?s).*open its admin")[0]
        terminal.answer(r"\[Y/n\] ", "n")
        terminal.expect("doctor")
        assert terminal.process.wait(30) == 0
    assert dotenv_values(laptop.home / ".env")["ANTHROPIC_API_KEY"] == "sk-ant-typed"
    assert not laptop.processes()


def test_the_doctor_passes_a_good_setup_and_leaves_no_daemon(laptop, model):
    laptop.save(OPENAI_BASE_URL=model.url, HARNESS_MCP_SERVERS=json.dumps([stdio("notes")]))
    laptop.harness("init_hosts")
    laptop.program("cargo", "#!/bin/sh\necho cargo 1\n")
    laptop.program("python3", '#!/bin/sh\necho Python "${OWN_CHOICE:-2}"\n')
    laptop.program("mvn", f"#!/bin/sh\n. {write(laptop.user_home / 'maven/start', 'echo Maven 3')}\n")
    laptop.env |= {"OWN_CHOICE": "3", "COREPACK_ENABLE_STRICT": "0"}
    connections = model.connections

    code, lines = laptop.doctor()

    assert code == 0, lines
    assert {lines[subject][0] for subject in ("model", "daemon", "Cursor", "Codex CLI", "notes")} == {"ok"}
    assert model.connections > connections
    assert lines["toolchains"] == ("ok", "These start in the sandbox: cargo.")
    assert '"Python 3" in this shell, and "Python 2" in the sandbox' in lines["python3"][1]
    assert "works in this shell, and fails in the sandbox" in lines["mvn"][1]
    assert "lack this shell's COREPACK_ENABLE_STRICT." in lines["settings"][1]
    assert f"{laptop.cursor} launches" in lines["Cursor"][1]
    assert (laptop.home / "daemon.log").exists()
    assert not laptop.processes()


def test_the_doctor_names_each_fault_with_its_fix(laptop):
    def entry(command, **more):
        return json.dumps({"mcpServers": {"harness": {"command": str(command), **more}}})

    crashing = laptop.program("harness-mcp", "#!/bin/sh\necho No module named django >&2\n")
    write(laptop.cursor, entry("/gone/harness-mcp"))
    write(laptop.codex, "a = 1\n[b\n")
    write(laptop.user_home / ".claude.json", entry(crashing))
    write(laptop.user_home / ".gemini/settings.json", "{}")
    write(laptop.user_home / ".codeium/windsurf/mcp_config.json", entry(crashing, env={"HARNESS_HOME": "~/other"}))
    port_file = write(laptop.webharness_home / "apps/io.example.json", "{")
    laptop.save(HARNESS_MCP_SERVERS=json.dumps([{"name": "notes", "command": "not-installed"}]))
    with socket.create_server(("127.0.0.1", 0)) as other_program:
        laptop.env["HARNESS_ADDR"] = f"127.0.0.1:{other_program.getsockname()[1]}"
        laptop.env["HARNESS_MAX_SANDBOX_VERSION"] = "0"
        code, lines = laptop.doctor()

    assert code == 1
    for subject, state, *phrases in [
        ("model", "FAIL", "OPENAI_API_KEY", str(laptop.home / ".env")),
        ("sandbox", "warn", "No kernel sandbox"),
        ("daemon", "FAIL", "already in use", "Set HARNESS_ADDR"),
        ("Cursor", "FAIL", "No such file", "init_hosts --host cursor"),
        ("Codex CLI", "FAIL", str(laptop.codex), "line 2"),
        ("Claude Code", "FAIL", "No module named django", "init_hosts --host claude-code"),
        ("Gemini CLI", "warn", "is not in", "init_hosts --host gemini-cli"),
        ("Windsurf", "warn", f"is for {laptop.user_home / 'other'}"),
        ("settings", "warn", "PATH", "init_hosts"),
        ("notes", "FAIL", "not-installed", "HARNESS_MCP_SERVERS"),
        ("apps", "FAIL", str(port_file), "line 1"),
    ]:
        assert lines[subject][0] == state, lines[subject]
        assert all(phrase in lines[subject][1] for phrase in phrases), lines[subject]


def test_the_doctor_asks_a_running_daemon_and_leaves_it_running(laptop, daemon):
    laptop.env |= {"HARNESS_HOME": str(daemon.home), "HARNESS_ADDR": daemon.url}
    entry = {
        "command": str(BIN / "harness-mcp"),
        "args": ["--all", "--start"],
        "env": {"HARNESS_HOME": str(daemon.home)},
    }
    write(laptop.cursor, json.dumps({"mcpServers": {"harness": entry}}))

    _, lines = laptop.doctor()

    assert lines["daemon"] == ("ok", f"Running at {daemon.url} (process {daemon.process.pid}), with gpt-6.2-sol.")
    assert (lines["model"][0], lines["Cursor"][0]) == ("warn", "ok")
    assert daemon.process.poll() is None


@pytest.mark.django_db(transaction=True)
def test_the_doctor_starts_no_daemon_that_would_resume_waiting_work(user, monkeypatch):
    monkeypatch.setattr(config, "addr", "127.0.0.1:0")
    Schedule.objects.create(id="due", cron="0 3 * * *", caller=HOME_CALLER, next_at=timezone.now())
    init_hosts("--host", "cursor")

    (finding,) = asyncio.run(HostChecks().check())

    assert finding.state == "ok"
    assert "No daemon was started" in finding.text
    assert not (config.home / "daemon.log").exists()


def test_the_doctor_warns_of_a_misspelt_setting(monkeypatch):
    monkeypatch.setenv("HARNESS_MODLE", "x")

    assert [each.text for each in checks._misspelt_settings()] == [
        "HARNESS_MODLE is not a setting. Did you mean HARNESS_MODEL?"
    ]


def test_the_doctor_notices_an_env_file_that_is_newer_than_the_daemon(monkeypatch, tmp_path):
    monkeypatch.setattr(config, "home", tmp_path)
    monkeypatch.setattr(checks, "ENV_FILES", [file := write(tmp_path / ".env", "OPENAI_API_KEY=new")])
    started = write(tmp_path / "daemon.lock", "").stat().st_mtime
    for seconds, changed in ((-5, None), (5, file)):
        os.utime(file, (started + seconds,) * 2)
        assert checks._changed_since_start() == changed
