"""A form takes effect once, on the version that it showed, and shows each error beside its field."""

import html
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.admin.conftest import YEARLY, problems, recipe_add
from tests.support.daemon import eventually
from tests.support.needs import only_embedded

LISTING = '[{"tool": "vault.list"}]'


def hidden(page):
    """The fields that a browser would send back unseen."""
    return dict(re.findall(r'name="(csrfmiddlewaretoken|seen_version)" value="(\w+)"', page))


def twice(visitor, page, path, **fields):
    fields |= hidden(visitor.text(page))
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda _: visitor.post(path, **fields), range(2)))


def beside(response, field):
    """The error that is shown with this field."""
    found = re.search(rf'id="id_{field}_error".*?</ul>', response.text, re.DOTALL)
    return html.unescape(found[0]) if found else ""


@pytest.mark.parametrize(("kind", "fields"), [("run", {}), ("schedule", YEARLY)])
def test_a_double_click_adds_one_and_a_new_form_adds_another(site, owner, kind, fields):
    path, count = f"runs/{kind}/add/", f"SELECT count(*) FROM runs_{kind}"
    [(before,)] = site.sql(count)
    first, second = twice(owner, path, path, prompt="Go.", **fields)
    assert (first.url, site.sql(count)) == (second.url, [(before + 1,)])
    twice(owner, path, path, prompt="Go.", **fields)
    assert site.sql(count) == [(before + 2,)]


@pytest.mark.parametrize(
    ("kind", "fields"), [("user", {"username": "clicked", "usable_password": "false"}), ("group", {"name": "clicked"})]
)
def test_a_double_click_adds_one_user_or_group_and_shows_no_error(owner, kind, fields):
    first, second = twice(owner, f"auth/{kind}/add/", f"auth/{kind}/add/", **fields)
    assert (problems(first), problems(second), first.url) == ("", "", second.url)


@pytest.mark.parametrize(
    ("kind", "name", "field"), [("user", "username", "user_permissions"), ("group", "name", "permissions")]
)
def test_an_older_form_does_not_give_back_a_permission_that_was_taken_away(site, owner, kind, name, field):
    path = owner.submit(f"auth/{kind}/add/", **{name: "stale"}, usable_password="false", _continue="")
    [(id,)] = site.sql("SELECT id FROM auth_permission WHERE codename = 'change_approval'")
    owner.submit(path, **{name: "stale", field: id})
    opened = hidden(owner.text(path))
    owner.submit(path, **{name: "stale"}, **hidden(owner.text(path)))

    refused = owner.post(path, **{name: "renamed", field: id}, **opened)
    assert "changed since you opened it" in problems(refused)
    assert 'value="renamed"' in refused.text
    assert site.sql(f"SELECT 1 FROM auth_{kind}_{field} WHERE {kind}_id = %s", int(path.split("/")[2])) == []


def test_a_double_click_runs_a_recipe_once(site, owner):
    name, path = recipe_add(owner)
    twice(owner, f"{path}run/", f"{path}start/")
    assert len(site.get("/v1/jobs", recipe=name)["jobs"]) == 1


def test_both_answers_to_a_double_click_show_the_one_key(site, owner):
    path, fields = "harness_site/apikey/add/", {"name": "clicked", "allowed": "runs:read", "tenant": "default"}
    first, second = (re.search(r"hk_[\w-]+", page.text)[0] for page in twice(owner, path, path, **fields))
    assert first == second
    assert site.client(first).get("/v1/runs").is_success
    assert "belongs to an active or revoked key" in beside(twice(owner, path, path, **fields)[0], "name")


def test_a_form_from_before_a_pause_is_saved_only_when_it_is_sent_again(site, owner):
    id = site.post("/v1/schedules", prompt="Go.", **YEARLY)["id"]
    path, fields = f"runs/schedule/{id}/change/", {"name": "Typed with care", "active": "on", **YEARLY}
    opened = hidden(owner.text(path))
    owner.submit(path, **YEARLY, **hidden(owner.text(path)))

    refused = owner.post(path, **fields, **opened)
    assert "changed since you opened it" in problems(refused)
    assert 'value="Typed with care"' in refused.text
    assert not site.get(f"/v1/schedules/{id}")["enabled"]
    owner.submit(path, **fields, **hidden(refused.text))
    assert site.get(f"/v1/schedules/{id}")["enabled"]


@only_embedded
@pytest.mark.parametrize("edit", ['{"description": "By hand.", "steps": [{"tool": "vault.list"}]}', '{"steps": ['])
def test_a_form_never_replaces_a_later_edit_of_the_recipes_file(site, owner, edit):
    name, path = recipe_add(owner)
    opened, file = hidden(owner.text(f"{path}change/")), site.webharness_home / f"recipes/{name}.json"
    file.write_text(edit)
    assert "changed since" in problems(owner.post(f"{path}change/", steps=LISTING, enabled="on", **opened))
    assert file.read_text() == edit
    file.unlink()


def test_a_workspace_is_not_added_again_under_another_spelling(site, owner):
    folder = site.folder()
    owner.submit("runs/workspace/add/", path=folder, tenant="default", variables="MODE=kept")
    assert "already the workspace" in beside(
        owner.post("runs/workspace/add/", path=f"{folder}/", tenant="default"), "path"
    )
    assert site.sql("SELECT variables FROM runs_workspace WHERE path = %s", str(folder)) == [("MODE=kept",)]


@pytest.mark.parametrize(
    ("path", "fields", "field", "words"),
    [
        ("runs/schedule", YEARLY | {"cron": "0 9 * * * *"}, "cron", "6 fields"),
        ("runs/schedule", YEARLY | {"cron": "soon"}, "cron", "not a usable cron"),
        ("runs/schedule", YEARLY | {"timezone": "Paris"}, "timezone", "not a time zone"),
        ("runs/schedule", YEARLY | {"parameters": '{\n"a": 1,\n}'}, "parameters", "line 3"),
        ("runs/schedule", YEARLY | {"recipe": "too"}, "prompt", "not both"),
        ("runs/schedule", YEARLY | {"in_a_worktree": "on"}, "folder", "git repository"),
        ("runs/run", {"attempt_count": 2, "folder": "nowhere"}, "folder", "names no workspace"),
        ("runs/run", {"in_a_worktree": "on"}, "folder", "git repository"),
    ],
)
def test_an_error_is_shown_beside_its_field(owner, path, fields, field, words):
    assert words in beside(owner.post(f"{path}/add/", prompt="Go.", **fields), field)


def test_a_recipe_workspace_or_server_is_deleted_only_once_no_schedule_uses_it(site, owner, server, tmp_path):
    steps = json.dumps([{"tool": f"{server.name}.echo", "args": {"text": "hi"}}])
    name, recipe = recipe_add(owner, steps)
    owner.submit("runs/workspace/add/", path=tmp_path, name=name, tenant="default")
    [(workspace_id,)] = site.sql("SELECT id FROM runs_workspace WHERE name = %s", name)
    id = site.post("/v1/schedules", name="Every year", recipe=name, workspace=name, **YEARLY)["id"]
    pages = [f"{recipe}delete/", f"runs/workspace/{workspace_id}/delete/", f"{server.path}delete/"]

    assert [page for page in pages if "“Every year”" not in problems(owner.post(page, post="yes"))] == []
    assert site.http.delete(f"/v1/recipes/{name}").json()["error"]["code"] == "in_use"
    site.http.delete(f"/v1/schedules/{id}")
    assert [page for page in pages if "deleted successfully" not in owner.post(page, post="yes").text] == []


def test_a_default_with_lines_and_spaces_is_run_unchanged(site, owner):
    defaults = {"lines": "\n one\r\ntwo\n", "spaced": "  x "}
    steps = json.dumps(
        [{"tool": "harness.todos", "args": {"todos": [{"text": "<${lines}|${spaced}>", "status": "pending"}]}}]
    )
    _, path = recipe_add(owner, steps, params=json.dumps(defaults))
    assert re.search(r'name="param-lines"[^>]*>\n\n one', owner.text(f"{path}run/"))

    sent = {"param-lines": "\r\n one\r\ntwo\r\n", "param-spaced": "  y "}
    job_id = owner.submit(f"{path}start/", **sent).split("/")[2]
    assert "<\n one\r\ntwo\n|  y >" in eventually(lambda: site.get(f"/v1/jobs/{job_id}").get("result"))
