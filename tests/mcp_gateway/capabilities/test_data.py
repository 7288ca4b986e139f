import asyncio
import csv
import io
import secrets
import threading

import pytest

from harness_site.errors import Invalid
from mcp_gateway.apps.app import CANARY_APP
from mcp_gateway.capabilities import capability_tools, sql
from tests.mcp_gateway.capabilities.conftest import Gateway
from tests.support.daemon import SECONDS
from tests.support.model_server import call, say
from tests.support.web_server import web_server


@pytest.fixture
def table():
    return f"t{secrets.token_hex(4)}"


def test_the_vault_returns_the_latest_value_of_a_key(gateway):
    gateway.value("canary.vault.write", key="openai", value="old")
    gateway.value("canary.vault.write", key="openai", value="new")

    assert gateway.value("canary.vault.read", key="openai") == "new"
    assert "openai" in gateway.value("canary.vault.list")


def test_a_secret_is_never_on_disk_unencrypted(gateway):
    secret = secrets.token_hex(16)
    gateway.value("canary.vault.write", key="private", value=secret)
    gateway.value("canary.vault.read", key="private")

    files = [path for path in gateway.daemon.root.rglob("*") if path.is_file()]
    assert [path for path in files if secret.encode() in path.read_bytes()] == []


def test_a_deleted_secret_is_not_found(gateway):
    gateway.value("canary.vault.write", key="brief", value="x")

    assert gateway.value("canary.vault.delete", key="brief")["deleted"]
    missing = gateway.error("canary.vault.read", key="brief")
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


def test_sql_runs_a_script_of_several_statements(gateway, table):
    made = gateway.value("canary.sql.execute", sql=f"CREATE TABLE {table} (a); INSERT INTO {table} VALUES (';');")

    assert made == {"changes": 1, "lastInsertRowid": 1}
    assert gateway.value("canary.sql.query", sql=f"SELECT * FROM {table}") == [{"a": ";"}]


@pytest.mark.parametrize(("sql", "params"), [("SELECT ? AS a", ["'); --"]), ("SELECT :n AS a", {"n": "'); --"})])
def test_sql_takes_parameters_by_position_or_name(gateway, sql, params):
    assert gateway.value("canary.sql.query", sql=sql, params=params) == [{"a": "'); --"}]


def test_two_columns_of_one_name_are_both_returned(gateway):
    assert gateway.value("canary.sql.query", sql="SELECT 1 AS a, 2 AS a") == [{"a": 1, "a:1": 2}]


def test_a_blob_is_returned_as_base64(gateway):
    assert gateway.value("canary.sql.query", sql="SELECT x'ff' AS a") == [{"a": "/w=="}]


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
    assert gateway.value("canary.sql.query", sql="SELECT name FROM sqlite_schema WHERE name IN ('made', 'b')") == []
    assert gateway.value("canary.sql.query", sql="PRAGMA user_version") == [{"user_version": 0}]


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


CAT = "The cat sleeps on the sofa"


@pytest.fixture
def notes(gateway, embeddings):
    """Three stored notes' vectors, by their text."""
    texts = (CAT, "Quarterly revenue rose", "Fix the login bug")
    vectors = {note: gateway.value("canary.ane.embed", input=note) for note in texts}
    for note, vector in vectors.items():
        gateway.value("canary.vector.store", id=note, vector=vector, metadata={"length": len(note)})
    return vectors


def test_notes_are_found_by_meaning(gateway, notes):
    best, second = gateway.value("canary.vector.query", text="a kitten is napping", k=2)

    assert (best["id"], best["metadata"]) == (CAT, {"length": 26})
    assert best["score"] > second["score"] + 0.2


def test_a_vectors_length_does_not_change_its_score(gateway, notes):
    [same] = gateway.value("canary.vector.query", vector=[3 * number for number in notes[CAT]], k=1)
    assert same["score"] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(("vector", "problem"), [([1, 2], "have 384"), ([0] * 384, "not all zero")])
def test_a_vector_that_cannot_be_compared_is_refused(gateway, notes, vector, problem):
    assert problem in gateway.error("canary.vector.store", id="bad", vector=vector)["message"]


def test_a_deleted_vector_is_not_found(gateway, notes):
    assert gateway.value("canary.vector.delete", id=CAT)["deleted"]
    assert CAT not in [found["id"] for found in gateway.value("canary.vector.query", text="cat")]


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


def test_network_connect_returns_the_reply_whatever_its_status(gateway):
    with web_server() as web:
        web.pages["/hello"] = 404, {"Content-Type": "text/plain"}, b"gone"
        reply = gateway.value("canary.network.connect", url=f"{web.url}/hello")

    assert (reply["status"], reply["contentType"], reply["body"]) == (404, "text/plain", "gone")


def test_network_connect_refuses_an_invalid_header_without_showing_its_value(gateway):
    with web_server() as web:
        error = gateway.error("canary.network.connect", url=web.url, headers={"authorization": "Bearer s3cret\n"})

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


@pytest.mark.anyio
async def test_blocked_sql_calls_do_not_delay_other_capabilities(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(sql, "_export", lambda *_: released.wait())
    export, list_files = capability_tools("blocked", ["sql.export", "fs.list"])
    # More than the threads of asyncio's default pool.
    blocked = asyncio.gather(*(export.handler(None, export.parse({})) for _ in range(33)))
    try:
        listing = asyncio.ensure_future(list_files.handler(None, list_files.parse({})))
        assert await asyncio.wait_for(listing, SECONDS) == []
    finally:
        released.set()
        await blocked
