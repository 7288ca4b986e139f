"""Keys, the Host and Origin guard, and bad requests."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from harness_site.auth.keys import digest
from tests.support.daemon import eventually
from tests.support.model_server import Hold, say
from tests.support.servers import IS_SCALED_OUT

ROUTES = ["/healthz", "/v1/runs", "/v1/runs/x/events", "/mcp", "/admin/login/", "/static/admin/css/base.css", "/none"]


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "http://example.com"}, {"Origin": "null"}, {"Origin": "http://localhost:1"}, {"Host": "example.com"}],
)
def test_a_foreign_host_or_origin_is_refused_on_every_route(daemon, headers):
    assert {daemon.http.get(path, headers=headers).status_code for path in ROUTES} == {403}


def test_the_daemons_own_names_are_allowed(daemon):
    localhost = daemon.url.replace("127.0.0.1", "localhost")
    for headers in ({}, {"Origin": daemon.url}, {"Origin": localhost}, {"Host": localhost.removeprefix("http://")}):
        assert daemon.client().get("/healthz", headers=headers).json() == {"status": "ok"}


def test_a_request_without_a_key_is_told_where_to_find_one(daemon):
    for key in (None, "wrong"):
        response = daemon.client(key).get("/v1/runs")
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")
        assert str(daemon.home / "token") in response.json()["error"]["message"]


def test_the_home_and_its_token_are_private(daemon):
    assert (daemon.home.stat().st_mode & 0o777, (daemon.home / "token").stat().st_mode & 0o777) == (0o700, 0o600)


def test_a_key_is_stored_only_as_a_hash(daemon, approver):
    key = approver.headers["Authorization"].removeprefix("Bearer ")

    assert daemon.sql("SELECT 1 FROM harness_site_apikey WHERE digest = %s", digest(key))
    assert key.encode() not in daemon.stored()


def test_a_key_works_only_within_its_scopes(approver):
    assert approver.get("/v1/runs").status_code == 200
    assert approver.post("/v1/runs", json={"prompt": "Hello."}).status_code == 403


def test_a_revoked_key_is_refused(daemon):
    reader = daemon.client(daemon.harness("key", "create", "reader", "--scope", "runs:read").stdout.strip())
    assert reader.get("/v1/runs").status_code == 200

    daemon.harness("key", "revoke", "reader")

    eventually(lambda: reader.get("/v1/runs").status_code == 401)


def test_another_tenant_has_its_own_runs_and_folder(daemon, outsider):
    ours = daemon.run("A private word: zanzibar.")["run_id"]
    theirs = outsider.post("/v1/runs", json={"prompt": "Hello."}).json()

    assert not theirs["workspace"].startswith(str(daemon.workspace))
    assert outsider.get(f"/v1/runs/{theirs['run_id']}/status?wait_seconds=20").json()["status"] == "completed"
    assert outsider.get(f"/v1/runs/{ours}").status_code == 404
    assert ours not in outsider.get("/v1/runs").text + outsider.get("/v1/conversations/search?q=zanzibar").text


def test_another_tenant_that_uses_the_same_conversation_id_gets_none_of_its_history(daemon, outsider, model):
    ours = daemon.run("A private word: timbuktu.")["conversation_id"]
    script = model.script(say("Done."))
    theirs = outsider.post("/v1/runs", json={"prompt": script.prompt, "conversation_id": ours}).json()

    assert outsider.get(f"/v1/runs/{theirs['run_id']}/status?wait_seconds=20").json()["conversation_id"] == ours
    assert "timbuktu" not in repr(script.requests[0].messages) + outsider.get(f"/v1/conversations/{ours}/export").text
    assert len(daemon.get(f"/v1/conversations/{ours}/runs")["runs"]) == 1


@pytest.mark.parametrize(
    ("body", "status", "told"),
    [
        (b"{", 400, "not valid JSON"),
        (b"\xff", 400, "not valid JSON"),
        (b"", 400, "prompt"),
        (b"[]", 400, "object"),
        (b'{"prompt": " "}', 400, "empty"),
        (b'{"prompt": "x", "max_steps": 0}', 400, "max_steps"),
        (b'{"prompt": "x", "worksapce": "a"}', 400, "worksapce"),
        (b'{"prompt": "x", "conversation_id": "a/b"}', 400, "conversation_id"),
        pytest.param(b"[" * 65 + b"]" * 65, 413, "HARNESS_MAX_JSON_DEPTH", id="deep"),
        pytest.param(b"[" * 500_000, 413, "HARNESS_MAX_JSON_DEPTH", id="very deep"),
        pytest.param(json.dumps({"prompt": "x" * (2**20 + 1)}), 413, "HARNESS_MAX_PROMPT_BYTES", id="long prompt"),
        pytest.param(b" " * (2**23 + 1), 413, "HARNESS_MAX_BODY_BYTES", id="long body"),
    ],
)
def test_a_bad_run_request_is_refused_with_its_cause(daemon, body, status, told):
    response = daemon.http.post("/v1/runs", content=body)

    assert response.status_code == status
    assert told in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("method", "path", "status"),
    [
        ("GET", "/v1/runs/run_none", 404),
        ("GET", "/v1/runs/a%00b/events", 404),
        ("GET", "/v1/runs/", 404),
        ("POST", "/v1/nothing", 404),
        ("PUT", "/v1/runs", 405),
        ("POST", "/v1/runs/x/events", 405),
        ("GET", "/v1/runs?limit=201", 400),
        ("GET", "/v1/runs?limit=many", 400),
        ("GET", "/v1/runs?status=done", 400),
        ("GET", "/v1/conversations/search", 400),
    ],
)
def test_every_refusal_has_the_same_shape(daemon, method, path, status):
    response = daemon.http.request(method, path)

    assert response.status_code == status
    assert response.json()["error"].keys() == {"code", "message"}


def test_the_schema_describes_the_routes(daemon):
    schema = daemon.get("/v1/schema")
    start = schema["paths"]["/v1/runs"]["post"]

    assert start["requestBody"]["content"]["application/json"]["schema"]["$ref"].endswith("/RunRequest")
    assert schema["components"]["schemas"]["RunRequest"]["required"] == ["prompt"]
    assert "text/event-stream" in schema["paths"]["/v1/runs/{run_id}/events"]["get"]["responses"]["200"]["content"]


def test_requests_and_idle_streams_do_not_accumulate_database_connections(daemon, model):
    hold = Hold()
    run_id = daemon.start_run(model.script(say("Done.", hold=hold)))
    with ExitStack() as streams, ThreadPoolExecutor(16) as pool:
        for _ in range(80):
            streams.enter_context(daemon.http.stream("GET", f"/v1/runs/{run_id}/events"))
        list(pool.map(lambda _: daemon.get("/v1/runs", limit=1), range(100)))
        files = psutil.Process(daemon.process.pid).open_files()
    hold.release()

    if IS_SCALED_OUT:
        assert len(daemon.sql("SELECT 1 FROM pg_stat_activity WHERE datname = current_database()")) <= 25
    else:
        assert sum(file.path == str(daemon.home / "db.sqlite3") for file in files) <= 11
