"""`server` and `grant`, `HARNESS_MCP_SERVERS`, and the reference servers from npm."""

import json
import re
import shlex

import psutil
import pytest

from harness_site.errors import Invalid
from mcp_gateway.apps.importing import host_entries_read, spec_of_host_entry
from tests.support.daemon import eventually
from tests.support.hosts import official_stdio, script
from tests.support.node import node, node_modules
from tests.support.terminal import Terminal
from tests.support.upstream import stdio


def reference_server(name):
    return str(node_modules() / f"@modelcontextprotocol/server-{name}/dist/index.js")


def test_the_filesystem_server_is_added_granted_and_used_with_no_restart(gateway):
    harness, folder = gateway.daemon.harness, gateway.daemon.folder()
    note = str(folder / "note.txt")
    command = ["--", node(), reference_server("filesystem"), "."]
    added = harness("server", "add", "files", "--allow-read-only", *command, cwd=folder).stdout

    assert "Allowed: read_file" in added
    refusal = gateway.error("files.write_file", path=note, content="hello")
    assert refusal["code"] == "consent_denied"
    harness("grant", "files.write_file", "harness.bash.unconfined")
    gateway.value("files.write_file", path=note, content="hello")
    assert gateway.value("files.read_text_file", path=note) == {"content": "hello"}
    assert "Access denied" in gateway.error("files.read_text_file", path=str(folder.parent / "other"))["body"]
    assert re.search(r"home +harness.bash.unconfined", harness("grant").stdout)
    harness("grant", "--revoke", "write_file", "harness.bash.unconfined")
    assert gateway.error("files.write_file", path=note, content="again")["code"] == "consent_denied"
    harness("server", "remove", "files")
    assert gateway.error("files.read_text_file", path=note)["code"] == "tool_not_found"
    assert gateway.daemon.get("/v1/grants")["grants"] == []


@pytest.mark.anyio
async def test_the_catalog_offers_the_everything_server_from_the_environment(gateway):
    servers = [
        {"name": "all", "command": node(), "args": [reference_server("everything")], "tier": "safe"},
        stdio("up") | {"tier": "safe"},
        {"name": "broken"},
    ]
    env = gateway.daemon.env | {"HARNESS_MCP_SERVERS": json.dumps(servers)}
    async with official_stdio([script("harnessd"), "--mcp"], env) as client:

        async def text(tool, **arguments):
            return (await client.call_tool(tool, arguments)).content[0].text

        await text("list_mcp_resources")  # Unlike a list of tools, this waits for a slow first start.
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert tools["mcp_all_echo"].description.endswith("[tier:deferred tags:mcp,all]")
        assert all(re.fullmatch(r"[\w-]{1,46}", name) for name in tools)
        assert await text("mcp_all_get-sum", a="2", b=3) == "The sum of 2 and 3 is 5."
        assert "image" in [block.type for block in (await client.call_tool("mcp_all_get-tiny-image")).content]
        weather = await client.call_tool("mcp_all_get-structured-content", {"location": "Chicago"})
        assert "temperature" in weather.structured_content
        assert (await client.call_tool("mcp_up_fail")).is_error
        server, uri = (await text("list_mcp_resources", server="all")).split()[:2]
        assert (await text("read_mcp_resource", server=server, uri=uri)).startswith("# ")
        pid = json.loads(await text("mcp_up_whoami"))["pid"]
    eventually(lambda: not psutil.pid_exists(pid))
    assert gateway.admin.get("/v1/mcp/servers").json() == {"servers": []}, "Only that process had them."


def test_a_daemons_own_servers_are_known_to_commands_and_stop_with_it(new_daemon):
    daemon = new_daemon(HARNESS_MCP_SERVERS=json.dumps([stdio("up"), {"name": "broken"}])).start()
    shell = {name: value for name, value in daemon.env.items() if name != "HARNESS_MCP_SERVERS"}
    eventually(lambda: daemon.get("/v1/mcp/servers/up")["status"] == "running")
    children = psutil.Process(daemon.process.pid).children(recursive=True)

    assert "HARNESS_MCP_SERVERS, entry 2: Give broken either a command or a url" in daemon.log
    assert "may now call up.echo" in daemon.harness("grant", "mcp_up_echo", env=shell).stdout
    daemon.kill()
    assert children
    eventually(lambda: not [child for child in children if child.is_running() and child.status() != "zombie"])


@pytest.mark.parametrize(("keys", "exit_code", "is_allowed"), [("y", 0, True), ("", 0, False), ("\x04", 1, False)])
def test_adding_at_a_terminal_allows_the_read_only_tools_only_on_a_yes(gateway, keys, exit_code, is_allowed):
    up = stdio("up")
    command = [script("harness"), "server", "add", "up", "--", up["command"], *up["args"]]
    with Terminal(command, env=gateway.daemon.env) as terminal:
        terminal.answer(r"without asking\? \[y/N\]", keys)
        terminal.expect("Allowed: |To let those run|Only the steps above")
        assert terminal.process.wait(30) == exit_code
    assert bool(gateway.daemon.get("/v1/grants")["grants"]) == is_allowed


def test_import_adds_what_it_can_from_every_host_and_names_the_rest(gateway):
    daemon, entry = gateway.daemon, stdio("")
    del entry["name"]
    files = {
        ".cursor/mcp.json": json.dumps({"mcpServers": {"My Notes": entry, "me": {"command": script("harness-mcp")}}}),
        ".config/zed/settings.json": f'// Mine\r\n{{"context_servers": {{"zed": {json.dumps(entry)},}}}}',
        ".codex/config.toml": "[mcp_servers.codex]\r\n"
        + "".join(f"{k} = {json.dumps(v)}\r\n" for k, v in entry.items()),
        ".claude.json": json.dumps({"projects": {str(daemon.root): {"mcpServers": {"local": entry}}}}),
        ".gemini/settings.json": '{\n"mcpServers": oops}',
    }
    for name, text in files.items():
        (path := daemon.root / "importer" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8-sig")
    done = daemon.harness("server", "import", check=False, env=daemon.env | {"HOME": str(daemon.root / "importer")})

    assert done.returncode == 1
    assert re.search(r"gemini/settings.json cannot be parsed.*line 2", done.stdout)
    assert "Skipped me: me is Harness" in done.stdout
    assert shlex.join(["grant", "zed", "--read-only"]) in done.stdout
    listed = daemon.harness("server", "list").stdout
    assert [line.split()[:3] for line in listed.splitlines()[1:]] == [
        [name, "ready", "9"] for name in ("My-Notes", "codex", "local", "zed")
    ]


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ({"command": {"path": "srv", "args": ["a"]}}, {"command": "srv", "args": ["a"]}),
        (
            {"command": "s", "env": {"A": "${env:KEY}", "B": "${NO:-b}", "C": 80}},
            {"env": {"A": "k", "B": "b", "C": "80"}},
        ),
        ({"command": "s", "env_vars": ["KEY"], "enabled": False}, {"env": {"KEY": "k"}, "enabled": False}),
        ({"serverUrl": "https://a.example/sse", "disabled": True}, {"sse": True, "enabled": False}),
        ({"httpUrl": "https://a.example/mcp", "timeout": 5000}, {"url": "https://a.example/mcp", "sse": False}),
        ({"url": "https://a.example", "bearer_token_env_var": "KEY"}, {"headers": {"Authorization": "Bearer k"}}),
    ],
)
def test_each_hosts_way_of_writing_an_entry_is_understood(monkeypatch, entry, expected):
    monkeypatch.setenv("KEY", "k")
    spec = spec_of_host_entry("name", entry)
    assert {field: getattr(spec, field) for field in expected} == expected


@pytest.mark.parametrize("entry", [[], {"command": "s", "args": ["${input:key}"]}, {"args": "a"}, {"env_vars": 1}])
def test_an_entry_that_cannot_be_imported_is_refused(entry):
    with pytest.raises(Invalid):
        spec_of_host_entry("name", entry)


@pytest.mark.parametrize(
    ("file", "wrapper", "written", "expected"),
    [
        ("shop/.vscode/mcp.json", "servers", "${workspaceFolder}${/}${workspaceFolderBasename}", "shop/shop"),
        ("shop/.mcp.json", "mcpServers", "${CLAUDE_PROJECT_DIR}", "shop"),
        ("home/.cursor/mcp.json", "mcpServers", "${workspaceFolder}", "here"),
        ("plugin/.mcp.json", None, "${CLAUDE_PLUGIN_ROOT}/server.js", "plugin/server.js"),
    ],
)
def test_folders_in_an_imported_entry_are_filled_in(tmp_path, monkeypatch, file, wrapper, written, expected):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    entries = {"db": {"command": "node", "args": [written]}}
    (path := tmp_path / file).parent.mkdir(parents=True)
    path.write_text(json.dumps({wrapper: entries} if wrapper else entries))

    assert spec_of_host_entry("db", host_entries_read(path)["db"]).args == [str(tmp_path / expected)]


def test_importing_a_file_that_names_no_servers_fails(gateway, tmp_path):
    (path := tmp_path / "mcp.json").write_text('{"theme": {"dark": true}}')
    done = gateway.daemon.harness("server", "import", str(path), check=False)
    assert (done.returncode, "names no servers" in done.stderr) == (1, True)
