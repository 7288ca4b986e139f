import html
import json
import os
import re
import secrets
import shlex
import sys
from fnmatch import fnmatchcase
from types import SimpleNamespace

import pytest

from tests.runs.workspace.worktrees.test_publishing import FORGE
from tests.support import upstream
from tests.support.daemon import Daemon, eventually

PASSWORD = "a long enough phrase"
SERVER = {"enabled": "on", "timeout_seconds": 30, "tenant": "default"}
YEARLY = {"cron": "0 0 1 1 *", "timezone": "UTC"}


class Visitor:
    """A browser without scripts."""

    def __init__(self, daemon):
        self.daemon, self.http = daemon, daemon.client()

    def signed_in_as_owner(self):
        assert self.http.get(self.daemon.harness("login").stdout.strip()).status_code == 302
        assert "harness_session" in self.http.cookies
        return self

    def get(self, path, **query):
        return self.http.get(f"/admin/{path}", params=query or None, follow_redirects=True)

    def text(self, path, **query):
        response = self.get(path, **query)
        assert response.status_code == 200, response.text
        return response.text

    def post(self, path, /, **fields):
        headers = {"X-CSRFToken": self.http.cookies["harness_csrf"]}
        return self.http.post(f"/admin/{path}", data=fields, headers=headers, follow_redirects=True)

    def submit(self, path, /, **fields):
        """The path of the page that an accepted form leads to."""
        response = self.post(path, **fields)
        assert (response.status_code, problems(response)) == (200, "")
        return response.url.path.removeprefix("/admin/")


def problems(response):
    """The page's error messages and its fields' errors, as text."""
    found = re.findall(r'<div class="(?:errornote|mt-2 text-red-600)[^>]*>(.*?)</div>', response.text, re.DOTALL)
    return html.unescape(" ".join(re.sub("<[^>]+>", " ", " ".join(found)).split()))


def buttons(page):
    """The labels of the buttons that send a form of the page's content."""
    found = re.findall(r'<button class="btn[^>]*>(.*?)</button>', page)
    return [re.sub('<span class="material.*?</span>|<.*?>', "", label) for label in found]


def run_start(visitor, prompt="Go.", query="", **fields):
    """Start a run from the form, and return its id."""
    return visitor.submit(f"runs/run/add/{query}", prompt=prompt, **fields).split("/")[2]


def recipe_add(owner, steps='[{"tool": "vault.list"}]', **fields):
    """The new recipe's name, and the path of its pages."""
    name = secrets.token_hex(4)
    path = owner.submit("recipes/recipe/add/", name=name, steps=steps, enabled="on", tenant="default", **fields)
    return name, path.removesuffix("run/")


@pytest.fixture(scope="session")
def site(model, tmp_path_factory):
    """Not the shared daemon: these tests add apps and grants, and read a home page that shows everyone's runs."""
    gh = tmp_path_factory.mktemp("bin") / "gh"
    gh.write_text(FORGE.format(python=sys.executable))
    gh.chmod(0o755)
    with Daemon(tmp_path_factory.mktemp("admin"), model, PATH=f"{gh.parent}:{os.environ['PATH']}").serving() as daemon:
        yield daemon


@pytest.fixture(scope="session")
def owner(site):
    return Visitor(site).signed_in_as_owner()


@pytest.fixture(scope="session")
def staff_with(site, owner):
    """Signs a colleague in by password. `staff_with("view_*", "add_run")` sets what they may do, and gives them."""
    owner.submit("auth/user/add/", username="colleague", password1=PASSWORD, password2=PASSWORD, usable_password="true")
    [(user_id,)] = site.sql("SELECT id FROM auth_user WHERE username = 'colleague'")
    visitor = Visitor(site)

    def permit(*patterns):
        known = site.sql("SELECT id, codename FROM auth_permission")
        ids = [id for id, name in known if any(fnmatchcase(name, pattern) for pattern in patterns)]
        fields = {"username": "colleague", "is_active": "on", "is_staff": "on", "user_permissions": ids}
        owner.submit(f"auth/user/{user_id}/change/", **fields)
        return visitor

    permit().get("login/")
    assert visitor.submit("login/", username="colleague", password=PASSWORD) == ""
    return permit


@pytest.fixture
def server(owner):
    """A new MCP server's `name`, and the `path` of its pages."""
    name = f"s{secrets.token_hex(3)}"
    address = shlex.join([sys.executable, upstream.__file__, '{"tools": ["echo", "whoami", "ask"]}'])
    page = owner.submit("mcp_gateway/server/add/", name=name, address=address, tier="sensitive", **SERVER)
    yield SimpleNamespace(name=name, path=(path := page.removesuffix("status/")))
    owner.post(f"{path}delete/", post="yes")


def server_question(site, server, fields):
    """The ids of a job and of its approval, once the server has asked for those fields."""
    form = {"message": "Tell me more.", "requestedSchema": {"type": "object", "properties": fields}}
    site.harness("grant", f"{server.name}.ask")
    site.post("/v1/recipes", name=server.name, steps=[{"tool": f"{server.name}.ask", "args": {"form": form}}])
    job_id = site.post(f"/v1/recipes/{server.name}/run")["id"]
    return job_id, eventually(lambda: site.sql("SELECT id FROM runs_approval WHERE asked_by = %s", job_id))[0][0]


def server_reply(site, job_id):
    """The answers that the server got."""
    return json.loads(eventually(lambda: site.get(f"/v1/jobs/{job_id}").get("result")))["content"]
