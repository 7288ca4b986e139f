"""Time every route, tool, command and page, on two runs and on 100,000, and list the furthest from their need first.

What a case needs is the time of its interface's quickest case, and its bytes at `BYTES_A_MS`. That is a guide to where
to look, not a target: a case that starts a program or asks a model is bound to be far from it.
"""

import json
import os
import re
import time
from collections import defaultdict
from functools import partial

from tests.admin.conftest import problems
from tests.benchmarks import rig, survey_cases
from tests.benchmarks.rig import Row
from tests.benchmarks.seed import seed_home
from tests.support.daemon import BIN
from tests.support.model_server import ModelServer

ROUNDS = int(os.environ.get("BENCH_ROUNDS", 3))
BYTES_A_MS = 50_000
ADMIN_ROUTES = """
from django.contrib import admin
from django.contrib.admindocs.views import extract_views_from_urlpatterns
admin.autodiscover()
for _, route, _, name in extract_views_from_urlpatterns(admin.site.get_urls()):
    if "<str:" in route or (name or "").endswith("_changelist"):
        print(route)
"""
"""Prints the admin's lists, and the routes that Harness has added to Django's."""
SCOPES = ("runs:read", "runs:write", "tools:call", "approve", "admin")


class Survey:
    """An argument that is a function is called anew for each round, outside the timing."""

    def __init__(self, daemon, model, host):
        self.daemon, self.model, self.host = daemon, model, host
        self.http = daemon.client(
            daemon.harness("key", "create", "survey", *(f"--scope={s}" for s in SCOPES)).stdout.strip()
        )
        self.http.get(daemon.harness("login").stdout.strip(), follow_redirects=True)
        self.found = {}
        """For each (interface, name, note): the first time, the best time, and the bytes that went both ways."""

    def time(self, case, act, arguments):
        times = []
        for _ in range(ROUNDS):
            given = {name: value() if callable(value) else value for name, value in arguments.items()}
            started = time.perf_counter()
            answer = act(**given)
            times.append((time.perf_counter() - started) * 1000)
        self.found[case] = times[0], min(times), len(json.dumps(given)) + len(answer)

    def send(self, route, /, **arguments):
        method, path = route.split()
        rest = {name: value for name, value in arguments.items() if f"{{{name}}}" not in path}
        where = {"params": rest or None} if method in ("GET", "DELETE") else {"json": rest}
        response = self.http.request(method, path.format(**arguments), **where)
        assert response.is_success, (route, response.text[:1000])
        return response

    def over_http(self, tool, /, **arguments):
        message = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": tool, "arguments": arguments}}
        answer = self.http.post("/mcp/all", json=message, headers={"accept": "application/json"}).text
        assert '"isError":false' in answer, (tool, answer[:1000])
        return answer

    def rest(self, route, note="", /, **arguments):
        self.time(("REST", route, note), lambda **given: self.send(route, **given).content, arguments)

    def page(self, path, note="", /, **arguments):
        def act(**given):
            response = self.http.get(f"/admin/{path.format(**given)}")
            assert response.status_code == 200, (path, response.status_code)
            return response.content

        self.time(("admin", path, note), act, arguments)

    def form(self, path, note="", /, **arguments):
        """Send it, and load the page to which it leads."""

        def act(**given):
            headers = {"X-CSRFToken": self.http.cookies["harness_csrf"]}
            response = self.http.post(
                f"/admin/{path.format(**given)}", data=given, headers=headers, follow_redirects=True
            )
            assert (response.status_code, problems(response)) == (200, ""), (path, problems(response))
            return response.content

        self.time(("admin", path, note), act, arguments)

    def mcp(self, tool, note="", /, **arguments):
        self.time(("MCP", tool, note), partial(self.over_http, tool), arguments)

    def capability(self, tool, note="", /, **arguments):
        self.time(
            ("capability", tool, note),
            lambda **args: self.over_http("wh_call", tool=f"canary.{tool}", args=args),
            arguments,
        )

    def catalog(self, tool, note="", /, **arguments):
        self.time(("catalog", tool, note), lambda **given: json.dumps(self.host.call(tool, **given)), arguments)

    def command(self, name, note="", /, *, words=(), check=True):
        def act(words):
            return self.daemon.harness(*name.split(), *words, check=check, cwd=self.daemon.workspace).stdout

        self.time(("command", name, note), act, {"words": words})

    def left_out(self):
        """What Harness offers and no case has timed."""
        paths = self.send("GET /v1/schema").json()["paths"]
        canary = json.loads(self.over_http("wh_discover", app="canary", scope="apps"))["result"]["structuredContent"]
        offered = {
            "REST": [f"{method.upper()} {path}" for path in paths for method in paths[path]],
            "MCP": [
                tool["name"]
                for tool in self.send("POST /mcp/all", jsonrpc="2.0", id=1, method="tools/list").json()["result"][
                    "tools"
                ]
            ],
            "catalog": [tool["name"] for tool in self.host.request("tools/list")["tools"]],
            "capability": canary["apps"][0]["capabilities"],
            "command": [file.stem for file in rig.HERE.parents[1].glob("*/management/commands/[a-z]*.py")],
            "admin": map(_without_ids, self.daemon.harness("shell", "-v0", "-c", ADMIN_ROUTES).stdout.split()),
        }
        timed = {
            (interface, each)
            for interface, name, _ in self.found
            for each in (name, name.partition(" ")[0], _without_ids(name))
        }
        return [name for interface, names in offered.items() for name in names if (interface, name) not in timed]


def _without_ids(path):
    return re.sub(r"<.*?>|\{.*?\}", "ID", path.partition("?")[0])


def survey_home(runs, groups):
    with (
        ModelServer() as model,
        rig.harness(model, prepare=partial(seed_home, runs=runs), HARNESS_ALLOWED_PRIVATE_HOSTS="127.0.0.1") as daemon,
        rig.Stdio([BIN / "harnessd", "--mcp"], daemon.env) as host,
    ):
        survey = Survey(daemon, model, host)
        for group in groups:
            getattr(survey_cases, group)(survey)
        return survey.found, survey.left_out()


async def survey():
    groups = os.environ.get("BENCH_SURVEY", "").split() or survey_cases.GROUPS
    (small, _), (large, left_out) = survey_home(2, groups), survey_home(100_000, groups)
    quickest = defaultdict(lambda: float("inf"))
    for (interface, _, _), (_, best, _) in (*small.items(), *large.items()):
        quickest[interface] = min(quickest[interface], best)
    rows = []
    for (interface, name, note), (first, best, size) in large.items():
        work = f"{interface} `{name}`" + f", {note}" * bool(note)
        ours, before = (
            f"{best:.1f} ms; at first {first:.0f}",
            f"With two runs: {small[interface, name, note][1]:.1f} ms",
        )
        rows.append(Row(work, ours, before, best / (quickest[interface] + size / BYTES_A_MS)))
    for row in sorted(rows, key=lambda row: -row.figure):
        yield row
    if groups is survey_cases.GROUPS:
        yield Row("Not timed", ", ".join(f"`{name}`" for name in left_out))
