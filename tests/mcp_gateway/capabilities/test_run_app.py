import json
import signal
import subprocess

import httpx2
import pytest

from harness_site.errors import Invalid
from mcp_gateway.manifests.manifest import Manifest, manifest_read
from tests.support.daemon import BIN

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


def test_a_hosted_app_has_its_own_data_and_leaves_no_port_file(gateway, tmp_path):
    (tmp_path / "webharness.yml").write_text(MANIFEST)
    port_file = gateway.daemon.webharness_home / "apps" / "com.example.notes.json"
    command = [BIN / "harness", "run_app", "webharness.yml"]
    with subprocess.Popen(command, env=gateway.daemon.env, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as app:
        try:
            assert "is running" in app.stdout.readline()
            assert port_file.stat().st_mode & 0o777 == 0o600
            url = f"http://127.0.0.1:{json.loads(port_file.read_text())['port']}/mcp"
            assert httpx2.post(url, json={}, trust_env=False, verify=False).status_code == 401

            gateway.value("notes.vault.write", key="only here", value="a secret")
            assert gateway.value("notes.vault.list") == ["only here"]
            assert "only here" not in gateway.value("canary.vault.list")
            assert gateway.error("notes.vault.read", key="only here")["code"] == "capability_not_declared"
            assert gateway.value("notes.shell.run", command="pwd")["stdout"].endswith("com.example.notes/files\n")
            asked = gateway.ask("notes.mcp.call", server="notes", tool="sql.query", args={"sql": "SELECT 1"})
            assert (asked["requires"]["capability"], asked["requires"]["tier"]) == ("sql.query", "sensitive")
            assert "no such table" in gateway.error("notes.sql.query", sql="SELECT * FROM nowhere")["body"]

            assert gateway.tool("wh_do", intent="list vault keys")["error"]["code"] == "no_match"
            assert gateway.tool("wh_do", intent="list vault keys", app="notes")["value"] == ["only here"]
            assert "already running" in gateway.daemon.harness("run_app", cwd=tmp_path, check=False).stderr
            assert port_file.exists()

            restart = {"op": "restart", "args": {"bundleId": "notes"}}
            (tmp_path / "webharness.yml").write_text(f"{MANIFEST}  - nonsense\n")
            assert "line 11" in gateway.tool("wh_cortex", **restart)["error"]["message"]
            (tmp_path / "webharness.yml").write_text(f"{MANIFEST}  - fs.list\n")
            assert gateway.tool("wh_cortex", **restart)["data"]["restarted"]
            assert gateway.value("notes.fs.list") == []
        finally:
            app.send_signal(signal.SIGTERM)
    assert (app.returncode, port_file.exists()) == (0, False)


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
