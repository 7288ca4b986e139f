import csv
import io
import os
import secrets
import sqlite3
from contextlib import closing

import pytest

from mcp_gateway.apps.app import CANARY_APP
from tests.mcp_gateway.capabilities.conftest import Gateway
from tests.support.model_server import call, say
from tests.support.web_server import web_server


@pytest.fixture
def table():
    return f"t{secrets.token_hex(4)}"


def test_a_secret_round_trips_and_is_nowhere_on_disk_in_clear(gateway):
    secret = secrets.token_hex(16)
    gateway.value("canary.vault.write", key="openai", value="old")
    gateway.value("canary.vault.write", key="openai", value=secret)

    assert gateway.value("canary.vault.read", key="openai") == secret
    assert "openai" in gateway.value("canary.vault.list")
    files = [path for path in gateway.daemon.root.rglob("*") if path.is_file()]
    assert [path for path in files if secret.encode() in path.read_bytes()] == []
    assert gateway.value("canary.vault.delete", key="openai")["deleted"]
    missing = gateway.error("canary.vault.read", key="openai")
    assert (missing["code"], missing["status"], missing["reason"]) == ("server_error", 404, "key_not_found")


@pytest.mark.parametrize(
    "step",
    [
        {"tool": "canary.vault.read", "args": {"key": "kept"}},
        {"tool": "canary.mcp.call", "args": {"server": "canary", "tool": "vault.read", "args": {"key": "kept"}}},
    ],
)
def test_a_run_cannot_read_the_vault_even_when_its_key_may(gateway, model, step):
    gateway.value("canary.vault.write", key="kept", value="not for models")
    gateway.value("canary.vault.read", key="kept")
    gateway.tool("wh_cortex", op="recipe.add", args={"recipe": {"name": "peek", "steps": [step]}})

    run_id = gateway.daemon.run(model.script(call("run_recipe", name="peek"), say("Done.")))["run_id"]

    [output] = gateway.daemon.outputs(run_id)
    assert "A run cannot read a vault" in output


def test_another_tenant_has_no_canary(daemon, outsider):
    assert Gateway(daemon, outsider, None).error("canary.vault.list")["code"] == "unknown_app"


def test_sql_takes_scripts_and_parameters_and_keeps_both_columns_of_one_name(gateway, table):
    made = gateway.value("canary.sql.execute", sql=f"CREATE TABLE {table} (a, b); INSERT INTO {table} VALUES (1, ';');")
    gateway.value("canary.sql.execute", sql=f"INSERT INTO {table} VALUES (?, ?)", params=[2, "'); --"])

    assert made == {"changes": 1, "lastInsertRowid": 1}
    rows = gateway.value("canary.sql.query", sql=f"SELECT *, x'ff' AS a FROM {table} WHERE a >= :n", params={"n": 1})
    assert rows == [{"a": 1, "b": ";", "a:1": "/w=="}, {"a": 2, "b": "'); --", "a:1": "/w=="}]


def test_a_script_that_fails_changes_nothing(gateway, table):
    gateway.error("canary.sql.execute", sql=f"CREATE TABLE {table} (a); INSERT INTO nowhere VALUES (1)")

    assert "no such table" in gateway.error("canary.sql.query", sql=f"SELECT * FROM {table}")["message"]


def test_full_text_tables_work(gateway, table):
    script = f"CREATE VIRTUAL TABLE {table} USING fts5(body); INSERT INTO {table} VALUES ('red fox')"
    gateway.value("canary.sql.execute", sql=script)

    assert gateway.value("canary.sql.query", sql=f"SELECT * FROM {table}('fox')") == [{"body": "red fox"}]


@pytest.mark.parametrize(
    "sql", ["CREATE TABLE made (a)", "PRAGMA query_only=OFF", "PRAGMA user_version=3", "SELECT 1; CREATE TABLE b (a)"]
)
def test_a_query_cannot_write(gateway, sql):
    assert gateway.error("canary.sql.query", sql=sql)["message"].startswith("SQLite: ")


@pytest.mark.parametrize("tool", ["canary.sql.query", "canary.sql.execute"])
@pytest.mark.parametrize("sql", ["ATTACH '{}' AS other", "VACUUM INTO '{}'", "COMMIT; VACUUM INTO '{}'"])
def test_no_statement_reaches_another_file(gateway, tmp_path, tool, sql):
    gateway.error(tool, sql=sql.format(tmp_path / "other.db"))

    assert list(tmp_path.iterdir()) == []


def test_a_result_past_the_limits_is_refused_and_not_cut(gateway):
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT i FROM n"

    assert "LIMIT" in gateway.error("canary.sql.query", sql=endless)["message"]
    assert "too big" in gateway.error("canary.sql.query", sql="SELECT zeroblob(1e9)")["message"]


def test_a_query_that_never_ends_is_stopped(monkeypatch):
    from harness_site.errors import Invalid
    from mcp_gateway.capabilities import sql

    monkeypatch.setattr(sql, "MAX_SECONDS", 0.02)
    with pytest.raises(Invalid, match="interrupted"), sql._transaction("slow", writes=False) as connection:
        connection.execute("WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i FROM n) SELECT count(*) FROM n")


def test_exported_text_stays_text_in_a_spreadsheet(gateway, table):
    gateway.value("canary.sql.execute", sql=f'CREATE TABLE {table} ("=head")')
    for value in ["=1+1", " @x", "-2", -2, 'a,"b"\nc']:
        gateway.value("canary.sql.execute", sql=f"INSERT INTO {table} VALUES (?)", params=[value])

    exported = gateway.value("canary.sql.export", table=table)

    assert [cell for [cell] in csv.reader(io.StringIO(exported))] == [
        "'=head",
        "'=1+1",
        "' @x",
        "'-2",
        "-2",
        'a,"b"\nc',
    ]
    assert exported in gateway.value("canary.sql.export")


def test_notes_are_found_by_meaning(gateway, embeddings):
    for note in ("The cat sleeps on the sofa", "Quarterly revenue rose", "Fix the login bug"):
        vector = gateway.value("canary.ane.embed", input=note)
        gateway.value("canary.vector.store", id=note, vector=vector, metadata={"length": len(note)})

    best, second = gateway.value("canary.vector.query", text="a kitten is napping", k=2)
    assert (best["id"], best["metadata"]) == ("The cat sleeps on the sofa", {"length": 26})
    assert best["score"] > second["score"] + 0.2
    [same] = gateway.value("canary.vector.query", vector=[3 * number for number in vector], k=1)
    assert same["score"] == pytest.approx(1, abs=1e-4)
    assert "have 384" in gateway.error("canary.vector.store", id="short", vector=[1, 2])["message"]
    assert "not all zero" in gateway.error("canary.vector.store", id="zero", vector=[0] * 384)["message"]
    assert gateway.value("canary.vector.delete", id=best["id"])["deleted"]
    assert best["id"] not in [found["id"] for found in gateway.value("canary.vector.query", text="cat")]


def test_files_and_commands_share_the_apps_folder(gateway):
    gateway.value("canary.fs.write", path="notes/a.txt", content="héllo\r\n")

    assert gateway.value("canary.shell.run", command="cp notes/a.txt notes/b.txt; echo done; echo oh >&2") == {
        "exitCode": 0,
        "stdout": "done\n",
        "stderr": "oh\n",
    }
    assert gateway.value("canary.fs.read", path="notes/b.txt") == "héllo\r\n"
    assert gateway.value("canary.fs.list", path="notes")[0] == {"name": "a.txt", "type": "file", "size": 8}


def test_a_command_that_fails_is_an_error_with_its_exit_code(gateway):
    assert '"exitCode":3' in gateway.error("canary.shell.run", command="exit 3")["body"]


def test_a_command_that_takes_too_long_is_an_error(gateway):
    assert "took over" in gateway.error("canary.shell.run", command="sleep 30", timeout_seconds=0.05)["body"]


def test_neither_files_nor_commands_leave_the_apps_folder(gateway):
    gateway.value("canary.fs.list")
    beside = gateway.daemon.home / "apps" / CANARY_APP / "beside.txt"
    beside.write_text("private")
    (beside.parent / "files" / "link").symlink_to(beside)

    for path in ("../beside.txt", str(beside), "link"):
        assert "outside" in gateway.error("canary.fs.read", path=path)["message"]
        assert "outside" in gateway.error("canary.fs.write", path=path, content="changed")["message"]
    assert "private" not in gateway.error("canary.shell.run", command="cat link || echo changed > link")["body"]
    assert beside.read_text() == "private"


def test_network_connect_reaches_only_allowed_hosts(gateway):
    with web_server() as web:
        web.pages["/hello"] = 404, {"Content-Type": "text/plain"}, b"gone"
        reply = gateway.value("canary.network.connect", url=f"{web.url}/hello")
        error = gateway.error("canary.network.connect", url=web.url, headers={"authorization": "Bearer s3cret\n"})

    assert (reply["status"], reply["contentType"], reply["body"]) == (404, "text/plain", "gone")
    assert "authorization" in error["message"]
    assert "s3cret" not in str(error)


def test_mcp_call_needs_its_targets_consent_and_no_more(gateway):
    asked = gateway.ask("canary.mcp.call", server="canary", tool="vault.delete", args={"key": "x"})
    gateway.tool("wh_cortex", op="job.cancel", args={"id": asked["jobId"]})

    assert (asked["requires"]["capability"], asked["requires"]["tier"]) == ("vault.delete", "dangerous")
    assert gateway.ask("canary.mcp.call", server="canary", tool="sql.query", args={"sql": "SELECT 1 AS a"}) == {
        "ok": True,
        "value": [{"a": 1}],
    }
    assert gateway.value("canary.mcp.call", server="canary", tool="vault.delete", args={"key": "x"})["deleted"] is False


def test_queries_that_wait_for_a_lock_do_not_hold_up_other_capabilities(gateway):
    gateway.value("canary.sql.query", sql="SELECT 1")
    impatient = gateway.daemon.client(gateway.daemon.token)
    impatient.headers["harness-max-wait-seconds"] = "0.02"
    query = {"tool": "canary.sql.query", "args": {"sql": "SELECT count(*) FROM sqlite_schema"}}
    with closing(sqlite3.connect(gateway.daemon.home / "apps/io.webharness.canary/data.sqlite3")) as database:
        database.execute("BEGIN EXCLUSIVE")
        default_threads = min(32, os.cpu_count() + 4)
        jobs = [gateway.tool("wh_call", impatient, **query)["jobId"] for _ in range(default_threads)]
        assert gateway.call("canary.fs.list")["ok"]

    # Had fs.list waited for a thread, a query would first have given up on the lock.
    assert {gateway.tool("wh_cortex", op="job.wait", args={"id": id})["data"]["status"] for id in jobs} == {"completed"}
