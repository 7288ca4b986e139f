"""Who may sign in, and what each permission does and does not give."""

import html
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness_site.auth.keys import digest
from harness_site.auth.login import MAX_PASSWORD_ATTEMPTS
from tests.admin.conftest import PASSWORD, Visitor, problems, recipe_add, run_start
from tests.support.model_server import call, say

ASKING = {"permissions": {"approval": "all"}}


def stream_url(page):
    return html.unescape(re.search('data-stream="([^"]+)"', page)[1])


@pytest.fixture
def waiting(site, model):
    """The status of a run that waits for an approval."""
    status = site.run(model.script(call("ls"), call("ls", path="."), say("Done.")), **ASKING)
    yield status
    site.http.post(f"/v1/runs/{status['run_id']}/cancel")


def test_a_login_link_works_once(site):
    link = site.log.partition("Admin")[2].split()[0]
    assert Visitor(site).http.get(link, follow_redirects=True).url.path == "/admin/"

    again = Visitor(site).http.get(link, follow_redirects=True)
    assert again.url.path == "/admin/login/"
    assert "used or has expired" in problems(again)


def test_the_login_page_says_how_to_get_a_link(site):
    assert re.search(r"harness\S* login</pre>", Visitor(site).text("login/"))


def test_pages_allow_no_inline_script(owner):
    assert "script-src 'self' 'unsafe-eval';" in owner.get("").headers["Content-Security-Policy"]


def test_too_many_wrong_passwords_block_that_name_for_a_while_but_not_a_link(site, owner):
    owner.submit("auth/user/add/", username="guessed", password1=PASSWORD, password2=PASSWORD, usable_password="true")
    site.sql("UPDATE auth_user SET is_staff = true WHERE username = 'guessed'")
    # Each real attempt takes a slow hash.
    insert = "INSERT INTO harness_site_loginattempt (name_digest, expires_at) VALUES (%s, '2999-01-01 00:00:00')"
    for name in ["guessed"] * (MAX_PASSWORD_ATTEMPTS - 1) + ["owner"] * MAX_PASSWORD_ATTEMPTS:
        site.sql(insert, digest(name))
    stranger = Visitor(site)
    stranger.get("login/")

    def attempt(password, username="guessed"):
        return problems(stranger.post("login/", username=username, password=password))

    with ThreadPoolExecutor(3) as pool:
        assert sum("Too many" in answer for answer in pool.map(attempt, ["wrong"] * 3)) == 2
    attempt("")
    assert "Too many" in attempt(PASSWORD)
    assert "correct username and password" in attempt("wrong", username="other")
    Visitor(site).signed_in_as_owner()

    site.sql("UPDATE harness_site_loginattempt SET expires_at = '2020-01-01 00:00:00'")
    assert stranger.submit("login/", username="guessed", password=PASSWORD) == ""
    assert site.sql("SELECT count(*) FROM harness_site_loginattempt") == [(0,)]


def test_a_notifications_link_leads_to_its_run_after_signing_in(site, staff_with, waiting):
    staff_with("view_run")
    phone = Visitor(site)
    login = phone.http.get(waiting["admin_url"], follow_redirects=True).url.raw_path.decode().removeprefix("/admin/")
    assert waiting["admin_url"].endswith(phone.submit(login, username="colleague", password=PASSWORD) or "no page")


def test_an_api_key_opens_nothing_in_the_admin(site, owner, waiting):
    assert site.http.get(waiting["admin_url"]).status_code == 302
    assert site.http.post(f"/admin/runs/approval/{waiting['approval']['id']}/approve/").status_code == 403
    assert site.http.get(stream_url(owner.text(""))).status_code == 403


def test_an_action_takes_a_post_with_the_pages_token(site, owner, waiting):
    path = f"/admin/runs/approval/{waiting['approval']['id']}/approve/"
    assert (owner.http.get(path).status_code, owner.http.post(path).status_code) == (405, 403)
    assert site.wait(waiting["run_id"])["status"] == "waiting_for_approval"


def test_a_viewer_reads_every_page_and_changes_nothing(site, owner, staff_with, waiting):
    steps = json.dumps([{"tool": "vault.delete", "args": {"key": "not-for-viewers"}}])
    _, recipe = recipe_add(owner, steps)
    job = owner.submit(f"{recipe}start/").removesuffix("change/")
    fields = {"name": "viewed", "address": "true --key=not-for-viewers", "timeout_seconds": 5, "tenant": "default"}
    server = owner.submit("mcp_gateway/server/add/", **fields).removesuffix("status/")
    owner.submit("runs/workspace/add/", path=site.folder(), tenant="default", variables="KEY=not-for-viewers")
    owner.submit("runs/schedule/add/", cron="0 0 1 1 *", timezone="UTC", prompt="Say hello.")
    owner.submit("harness_site/apikey/add/", name="viewed", allowed="runs:read", tenant="default")
    viewer = staff_with("view_*")

    lists = set(re.findall(r'href="/admin/(\w+/\w+/)"', viewer.text("")))
    assert len(lists) == 16
    for path in lists:
        page = viewer.text(path)
        for link in re.findall(rf'href="/admin/({path}[^/"]+/(?:change|run|status)/)', page)[:1]:
            page += viewer.text(link) + viewer.text(link.rsplit("/", 2)[0] + "/change/")
            for view in ("change", "delete"):
                assert viewer.post(f"{link.rsplit('/', 2)[0]}/{view}/", post="yes").status_code == 403, link
        assert viewer.post(f"{path}add/").status_code == 403, path
        assert "data-verb" not in page, path
        assert path == "recipes/recipe/" or "not-for-viewers" not in page, path
    assert viewer.get("runs/workspace/", variables__contains="KEY=n").status_code == 403

    run_id = waiting["run_id"]
    verbs = {
        f"runs/run/{run_id}/": "steer cancel answer undo follow_up push apply discard keep take recheck",
        f"runs/approval/{waiting['approval']['id']}/": "approve deny",
        f"conversations/conversation/{run_id}/": "fork compact discard",
        "runs/grant/any/": "revoke",
        "harness_site/apikey/1/": "revoke",
        recipe: "start",
        job: "cancel keep",
        server: "restart set_tool allow_readers sign_in",
    }
    for path, names in verbs.items():
        assert {viewer.post(f"{path}{name}/", text="Go.").status_code for name in names.split()} == {403}, path
    assert site.wait(run_id)["approval"]["id"] == waiting["approval"]["id"]
    assert "cancelled at step 1" in owner.post(f"{job}cancel/").text


def test_staff_without_permissions_see_nothing(staff_with, waiting):
    nobody = staff_with()
    assert waiting["run_id"] not in nobody.text("")
    for view in ("change", "changes", "message"):
        assert nobody.get(f"runs/run/{waiting['run_id']}/{view}/").status_code == 403
    for path in (f"conversations/conversation/{waiting['run_id']}/export/", "mcp_gateway/server/app/harness/"):
        assert nobody.get(path).status_code == 403


def test_an_approval_names_who_decided_it(owner, staff_with, waiting):
    path = f"runs/approval/{waiting['approval']['id']}/"
    staff_with("change_approval").submit(f"{path}approve/")

    assert "by colleague" in owner.text(f"{path}change/")
    assert "Approved." in owner.text(f"{path}history/")


def test_an_approved_call_cannot_be_denied(owner, waiting):
    path = f"runs/approval/{waiting['approval']['id']}/"
    owner.submit(f"{path}approve/")
    assert "already approved" in problems(owner.post(f"{path}deny/"))


def test_an_approver_can_allow_a_tool_always(site, owner, staff_with, waiting):
    staff_with("change_approval").submit(f"runs/approval/{waiting['approval']['id']}/approve/", remember="always")
    status = site.wait(waiting["run_id"])["status"]
    [(grant_id,)] = site.sql("SELECT id FROM runs_grant WHERE tool = 'harness.ls' AND only_for = ''")
    page = owner.text(f"runs/grant/{grant_id}/change/")
    owner.submit(f"runs/grant/{grant_id}/revoke/")

    assert status == "completed"
    assert "by colleague" in page


def test_only_a_superuser_changes_keys_servers_workspaces_and_users(staff_with):
    colleague = staff_with("*")
    for path in ("harness_site/apikey", "mcp_gateway/server", "runs/workspace", "auth/user", "auth/group"):
        assert colleague.post(f"{path}/add/").status_code == 403
    assert colleague.post("auth/user/1/password/").status_code == 403


def test_only_a_superuser_starts_or_continues_a_run_without_the_sandbox(site, owner, staff_with):
    colleague = staff_with("*")
    site.wait(unconfined := run_start(owner, sandbox="local"))

    assert "admin scope" in problems(colleague.post("runs/run/add/", prompt="Go.", sandbox="local"))
    assert "admin scope" in problems(colleague.post(f"runs/run/{unconfined}/follow_up/", text="More."))
    assert "admin scope" in problems(colleague.post(f"runs/run/add/?conversation_id={unconfined}", prompt="More."))


def test_a_recipe_starts_no_run_for_a_user_who_may_not(owner, staff_with):
    _, path = recipe_add(owner, json.dumps([{"tool": "harness.start_run", "args": {"prompt": "Go."}}]))
    assert "runs:write" in staff_with("view_recipe", "*_job").post(f"{path}start/").text


def test_a_recipe_runs_with_its_users_own_key(site, owner, staff_with):
    job_id = staff_with("view_recipe", "*_job").submit(f"{recipe_add(owner)[1]}start/").split("/")[2]
    assert site.get(f"/v1/jobs/{job_id}")["key"].startswith("colleague#")


def test_a_stream_is_for_the_user_whose_page_it_was(owner, staff_with):
    url = stream_url(owner.text(""))
    assert staff_with().http.get(url).status_code == 403
    assert owner.http.get("/admin/live?ticket=none").status_code == 403
    with owner.http.stream("GET", url) as response:
        assert "data: changed" in next(response.iter_text())
