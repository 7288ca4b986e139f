"""Recipes as files, over REST and from the command line."""

import json
import os
import pty
import subprocess

import pytest

from harness_site.errors import HarnessError
from recipes.files import file_read
from tests.support.daemon import BIN, eventually
from tests.support.gateway import step, unique
from tests.support.needs import only_embedded

ECHO = {"params": {"word": "café"}, "steps": [step("sql.query", sql="SELECT ? AS said", params=["$word"])]}
TEXT = json.dumps(ECHO, indent=2, ensure_ascii=False)


@pytest.fixture
def file(own):
    """Where a new recipe's file goes."""
    path = own.webharness_home / "recipes" / f"{unique()}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    yield path
    path.unlink(missing_ok=True)


def ended(own, job):
    return eventually(lambda: (now := own.get(f"/v1/jobs/{job['id']}"))["ended_at"] and now)


def said(own, name, **params):
    return ended(own, own.post(f"/v1/recipes/{name}/run", params=params))["result"][0]["said"]


@pytest.mark.parametrize("data", [TEXT.encode("utf-8-sig"), TEXT.replace("\n", "\r\n").encode(), TEXT.encode("utf-16")])
def test_a_file_that_windows_saved_reads_like_a_clean_one(tmp_path, data):
    (path := tmp_path / "echo.JSON").write_bytes(data)
    definition, _ = file_read(path)
    assert (definition.name, definition.params) == ("echo", {"word": "café"})


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"", "line 1"),
        (b'{\n"steps": []\n"name": "x"}', "line 3"),
        (b"[]", "Expected `object`"),
        (b"[" * 100_000, "cannot be read"),
        (b'{"name": "caf\xe9"}', "utf-8"),
        (b'{"steps": []}', "at least one step"),
        (b'{"name": "../up", "steps": [{"tool": "ls"}]}', "letters, digits"),
        (b'{"steps": [{"tool": "ls", "result_key": "x"}]}', "unknown field `result_key`"),
    ],
    ids=range(8),
)
def test_an_invalid_file_is_named_with_its_error(tmp_path, data, problem):
    (path := tmp_path / "bad.json").write_bytes(data)
    with pytest.raises(HarnessError) as refusal:
        file_read(path)
    assert str(path) in refusal.value.message
    assert problem in refusal.value.message


@only_embedded
def test_a_recipe_changes_when_its_file_does(own, file):
    name = file.stem
    file.write_text(TEXT)
    assert said(own, name) == "café"
    file.write_text(TEXT.replace("café", "tea"))
    assert said(own, name) == "tea"


@only_embedded
def test_a_broken_recipe_file_is_reported_and_left_alone(own, file):
    name, url = file.stem, f"/v1/recipes/{file.stem}"
    file.write_text(TEXT)
    assert said(own, name) == "café"

    file.write_text("{ oops")
    eventually(lambda: f"{file}, line 1" in own.log)
    listing = own.get("/v1/recipes")
    assert name not in [recipe["name"] for recipe in listing["recipes"]]
    assert str(file) in listing["problems"][0]
    assert own.http.post(f"{url}/run").json()["error"]["code"] == "invalid_recipe"
    assert file.read_text() == "{ oops"


@only_embedded
def test_a_recipe_is_unavailable_while_its_file_is_missing(own, file):
    name, url = file.stem, f"/v1/recipes/{file.stem}"
    file.write_text(TEXT)
    assert said(own, name) == "café"

    file.unlink()
    assert own.http.get(url).status_code == 404
    file.write_text(TEXT)
    assert said(own, name, word="back") == "back"


@only_embedded
def test_a_copied_file_does_not_take_the_originals_name(own, file):
    original = own.post("/v1/recipes", name=unique(), **ECHO)["name"]
    file.write_text(json.dumps(ECHO | {"name": original, "params": {"word": "copy"}}))
    assert f"holds the recipe {original!r}" in own.get("/v1/recipes")["problems"][0]
    assert said(own, original) == "café"


@only_embedded
def test_a_save_writes_the_file_and_a_delete_removes_it(own, file):
    url = f"/v1/recipes/{file.stem}"
    assert own.http.put(url, json=ECHO).json()["name"] == file.stem
    assert json.loads(file.read_text()) == ECHO | {"name": file.stem}
    assert own.http.delete(url).status_code == 204
    assert (file.exists(), own.http.delete(url).status_code) == (False, 404)


@only_embedded
def test_a_name_that_differs_only_in_case_is_refused(own, file):
    url = f"/v1/recipes/{file.stem}"
    own.http.put(url, json=ECHO).raise_for_status()
    assert own.http.put(url.upper().replace("/V1/RECIPES", "/v1/recipes"), json=ECHO).status_code == 409


@only_embedded
def test_a_job_completes_after_its_recipe_is_deleted(own, file):
    url = f"/v1/recipes/{file.stem}"
    own.http.put(url, json={"steps": [step("bash", command="true")]}).raise_for_status()
    job = own.post(f"{url}/run")
    approval_id = eventually(lambda: own.get(f"/v1/jobs/{job['id']}").get("requires"))["approvalId"]

    assert own.http.delete(url).status_code == 204
    own.client(own.approver_key).post(f"/v1/approvals/{approval_id}/approve").raise_for_status()

    assert ended(own, job)["status"] == "completed"


@pytest.fixture
def run_url(own):
    """For a recipe that needs the parameter `word`."""
    return f"/v1/recipes/{own.post('/v1/recipes', name=unique(), steps=ECHO['steps'])['name']}/run"


@pytest.mark.parametrize("params", [{}, {"word": 1, "wrod": 2}])
def test_a_missing_or_unknown_parameter_is_refused(own, run_url, params):
    refusal = own.http.post(run_url, json={"params": params})

    assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "unknown_variable")


def test_an_idempotency_key_starts_one_job(own, run_url):
    request = {"json": {"params": {"word": 1}}, "headers": {"Idempotency-Key": unique()}}

    first, again = own.http.post(run_url, **request), own.http.post(run_url, **request)

    assert (first.status_code, first.json()["id"]) == (202, again.json()["id"])
    assert own.get("/v1/jobs", limit=1)["jobs"][0]["id"] == first.json()["id"]


@pytest.fixture(scope="module")
def outsider(own):
    return own.client(own.key("tools:call", "approve", tenant="other"))


def test_another_tenant_cannot_reach_the_owners_recipes_or_jobs(own, outsider):
    name = own.post("/v1/recipes", name=unique(), **ECHO)["name"]
    job = own.post(f"/v1/recipes/{name}/run")
    for request in (f"GET recipes/{name}", f"POST recipes/{name}/run", f"DELETE recipes/{name}"):
        assert outsider.request(*request.replace(" ", " /v1/").split()).status_code == 404
    assert outsider.get(f"/v1/jobs/{job['id']}").status_code == 404
    assert outsider.post(f"/v1/jobs/{job['id']}/cancel").status_code == 404
    assert outsider.get("/v1/jobs").json()["jobs"] == []


def test_another_tenants_recipe_gets_no_file_and_is_hidden_from_the_owner(own, outsider, file):
    assert outsider.put(f"/v1/recipes/{file.stem}", json=ECHO).is_success
    assert (file.exists(), own.http.get(f"/v1/recipes/{file.stem}").status_code) == (False, 404)


def test_with_no_daemon_and_no_terminal_a_recipe_prints_the_grant_that_it_needs(new_daemon):
    home = new_daemon()
    greeting = {"params": {"times": 1}, "steps": [step("bash", command="yes ${word|shell} | head -${times} | tee out")]}
    (home.workspace / "greet.json").write_text(json.dumps(greeting))
    command = ("recipe", "run", "greet.json", "--param", "word=it's me", "--param", "times=2")
    denied = home.harness(*command, check=False, cwd=home.workspace)
    assert (denied.returncode, denied.stdout) == (1, "")
    fix = denied.stderr.partition("a person can run: ")[2].splitlines()[0]
    subprocess.run(fix, shell=True, check=True, env=home.env, capture_output=True)
    assert home.harness(*command, cwd=home.workspace).stdout.strip() == "it's me\nit's me"
    assert (home.workspace / "out").exists()


def test_in_a_terminal_a_recipe_asks(own):
    name = own.post("/v1/recipes", name=unique(), steps=[step("bash", command="echo allowed")])["name"]
    ours, its = pty.openpty()
    options = {"env": own.env, "cwd": own.workspace, "stdin": its, "stderr": its, "stdout": subprocess.PIPE}
    with subprocess.Popen([BIN / "harness", "recipe", "run", name, "--json"], **options) as process:
        os.close(its)
        shown = b""
        while b"Allow it?" not in shown:
            shown += os.read(ours, 4096)
        os.write(ours, b"y\n")
        job = json.loads(process.communicate(timeout=30)[0])
    os.close(ours)
    assert (process.returncode, job["status"], job["result"].strip()) == (0, "completed", "allowed")
