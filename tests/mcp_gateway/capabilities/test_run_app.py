import json
import subprocess
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import pytest

from harness_site.errors import Invalid
from mcp_gateway.manifests.manifest import Manifest, manifest_read
from tests.mcp_gateway.capabilities.conftest import Gateway
from tests.support.daemon import BIN, SECONDS

MANIFEST = """\
bundleId: com.example.notes
name: Notes é
window: {width: 800}
capabilities:
  - vault.write
  - vault.list
  - name: sql.query
    tier: sensitive
  - shell.run
  - mcp.call
"""


@contextmanager
def hosted(gateway, folder, name):
    """The process and the port-file of the app com.example.NAME."""
    (folder / "webharness.yml").write_text(MANIFEST.replace(".notes", f".{name}"))
    command = [BIN / "harness", "run_app", "webharness.yml"]
    with subprocess.Popen(command, env=gateway.daemon.env, cwd=folder, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "is running" in process.stdout.readline()
            yield process, gateway.daemon.webharness_home / "apps" / f"com.example.{name}.json"
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def notes(gateway, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notes")
    with hosted(gateway, folder, "notes") as (_, port_file):
        gateway.value("notes.vault.write", key="only here", value="a secret")
        yield SimpleNamespace(folder=folder, port_file=port_file)


def test_a_call_needs_the_token_in_the_private_port_file(notes):
    assert notes.port_file.stat().st_mode & 0o777 == 0o600
    url = f"http://127.0.0.1:{json.loads(notes.port_file.read_text())['port']}/mcp"
    assert httpx2.post(url, json={}, trust_env=False, verify=False, timeout=SECONDS).status_code == 401


def test_an_app_has_its_own_vault(gateway, notes):
    assert gateway.value("notes.vault.list") == ["only here"]
    assert "only here" not in gateway.value("canary.vault.list")


def test_an_apps_commands_run_in_its_own_folder(gateway, notes):
    assert gateway.value("notes.shell.run", command="pwd")["stdout"].endswith("com.example.notes/files\n")


def test_an_app_has_only_the_capabilities_in_its_manifest(gateway, notes):
    assert gateway.error("notes.vault.read", key="only here")["code"] == "capability_not_declared"


def test_a_tier_that_the_manifest_raises_also_applies_through_mcp_call(gateway, notes):
    stranger = Gateway(gateway.daemon, gateway.daemon.client(gateway.daemon.key("tools:call")), None)  # No grants.
    asked = stranger.ask("notes.mcp.call", server="notes", tool="sql.query", args={"sql": "SELECT 1"})
    stranger.tool("wh_cortex", op="job.cancel", args={"id": asked["jobId"]})

    assert (asked["requires"]["capability"], asked["requires"]["tier"]) == ("sql.query", "sensitive")


def test_an_apps_error_reaches_the_caller(gateway, notes):
    assert "no such table" in gateway.error("notes.sql.query", sql="SELECT * FROM nowhere")["body"]


def test_an_intent_that_fits_several_apps_needs_the_apps_name(gateway, notes):
    assert gateway.tool("wh_do", intent="list vault keys")["error"]["code"] == "no_match"
    assert gateway.tool("wh_do", intent="list vault keys", app="notes")["value"] == ["only here"]


def test_a_second_start_is_refused_and_leaves_the_port_file(gateway, notes):
    assert "already running" in gateway.daemon.harness("run_app", cwd=notes.folder, check=False).stderr
    assert notes.port_file.exists()


def test_a_restart_is_refused_while_the_manifest_is_broken(gateway, notes):
    (manifest := notes.folder / "webharness.yml").write_text(f"{MANIFEST}  - nonsense\n")
    answer = gateway.tool("wh_cortex", op="restart", args={"bundleId": "notes"})
    manifest.write_text(MANIFEST)

    assert "line 11" in answer["error"]["message"]


def test_a_restart_reads_the_manifest_again(gateway, notes):
    (notes.folder / "webharness.yml").write_text(f"{MANIFEST}  - fs.list\n")

    assert gateway.tool("wh_cortex", op="restart", args={"bundleId": "notes"})["data"]["restarted"]
    assert gateway.value("notes.fs.list") == []


def test_an_app_that_is_stopped_removes_its_port_file(gateway, tmp_path):
    with hosted(gateway, tmp_path, "brief") as (process, port_file):
        assert port_file.exists()
    assert (process.returncode, port_file.exists()) == (0, False)


def test_a_manifest_from_a_windows_editor_reads_like_a_clean_one(tmp_path):
    (path := tmp_path / "webharness.yml").write_text(MANIFEST, encoding="utf-8-sig", newline="\r\n")
    tiers = {"vault.write": "sensitive", "vault.list": "caution", "sql.query": "sensitive"}

    assert manifest_read(path) == Manifest(
        "com.example.notes", "Notes é", tiers | {"shell.run": "dangerous", "mcp.call": "caution"}, 65_000
    )


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "line 1: it is empty"),
        ("just words", "line 1: expected `key: value`"),
        ("name: x\ncapabilities: [fs.read]", "line 1: bundleId is missing"),
        (MANIFEST.replace("com.example.notes", "../notes"), "line 1: a bundleId is"),
        (MANIFEST.replace("com.example.notes", "io.webharness.canary"), "line 1: io.webharness.canary is built in"),
        (MANIFEST.replace("  - vault.list", "\t- vault.list"), "line 6: this is not valid YAML"),
        (MANIFEST.replace("vault.list", "vault.lst"), "line 6: there is no capability 'vault.lst'. Did you mean"),
        (MANIFEST.replace("tier: sensitive", "tier: safe"), "line 8: the tier of sql.query may be caution or"),
        (MANIFEST.replace("tier:", "teir:"), "line 7: a capability has a name and a tier"),
        (MANIFEST + "capabilities: []", "line 11: capabilities is given twice"),
        (MANIFEST + "timeoutMs: soon", "line 11: timeoutMs must be"),
    ],
)
def test_a_broken_manifest_is_named_with_its_line(tmp_path, text, problem):
    (path := tmp_path / "webharness.yml").write_text(text)

    with pytest.raises(Invalid) as error:
        manifest_read(path)
    assert error.value.message.startswith(f"{path}, {problem}")
