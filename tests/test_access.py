"""Every route and tool, tried with no key, with each set of scopes that is too small, and with another tenant's key.

A new route or tool fails here until it has its row.
"""

import itertools
import json
import re
from types import SimpleNamespace

import pytest
from django.urls import get_resolver

from harness_site import asgi
from mcp_gateway.server import surfaces
from runs.toolkit import registry
from tests.support.daemon import Daemon, eventually
from tests.support.gateway import step
from tests.support.model_server import call, say

READ, WRITE, CALL, APPROVE, ADMIN = "runs:read", "runs:write", "tools:call", "approve", "admin"
LESSER = (READ, WRITE, CALL, APPROVE)
ANY_KEY = " ".join(LESSER)
SCOPE_SETS = [scopes for size in range(1, 5) for scopes in itertools.combinations(LESSER, size)]
PRIVATE = "zanzibar"
CANARY = "io.webharness.canary"
STEPS = [step("harness.list_runs")]
PROMPT = {"prompt": "Hello."}

# Each row: the scopes of which a key needs one, and the body or query.
ROUTES = {
    "GET /metrics": (READ,),
    "GET /v1/schema": (ANY_KEY,),
    "GET /v1/models": (READ,),
    "GET /v1/webhook-secret": (WRITE,),
    "GET /v1/runs": (READ,),
    "POST /v1/runs": (WRITE, PROMPT),
    "GET /v1/runs/{run_id}": (READ,),
    "GET /v1/runs/{run_id}/events": (READ,),
    "GET /v1/runs/{run_id}/status": (READ,),
    "GET /v1/runs/{run_id}/summary": (READ,),
    "GET /v1/runs/{run_id}/todos": (READ,),
    "GET /v1/runs/{run_id}/context": (READ,),
    "GET /v1/runs/{run_id}/diff": (READ,),
    "GET /v1/runs/{run_id}/input": (READ,),
    "POST /v1/runs/{run_id}/input": (WRITE, {"answers": {"On?": "Yes."}}),
    "POST /v1/runs/{run_id}/steer": (WRITE, PROMPT),
    "POST /v1/runs/{run_id}/continue": (WRITE, PROMPT),
    "POST /v1/runs/{run_id}/reply": (WRITE, PROMPT),
    "POST /v1/runs/{run_id}/compact": (WRITE,),
    "POST /v1/runs/{run_id}/undo": (WRITE,),
    "POST /v1/runs/{run_id}/apply": (WRITE,),
    "POST /v1/runs/{run_id}/check": (WRITE,),
    "POST /v1/runs/{run_id}/approve": (APPROVE,),
    "POST /v1/runs/{run_id}/deny": (APPROVE,),
    "POST /v1/runs/{run_id}/cancel": (WRITE,),
    "GET /v1/approvals": (f"{READ} {APPROVE}",),
    "GET /v1/approvals/{approval_id}": (f"{READ} {APPROVE}",),
    "POST /v1/approvals/{approval_id}/approve": (APPROVE,),
    "POST /v1/approvals/{approval_id}/deny": (APPROVE,),
    "GET /v1/grants": (READ,),
    "DELETE /v1/grants/{grant_id}": (APPROVE,),
    "GET /v1/conversations": (READ,),
    "GET /v1/conversations/search": (READ, {"q": PRIVATE}),
    "POST /v1/conversations/cleanup": (WRITE, {"max_age_days": 1}),
    "GET /v1/conversations/{conversation_id}": (READ,),
    "GET /v1/conversations/{conversation_id}/messages": (READ,),
    "GET /v1/conversations/{conversation_id}/runs": (READ,),
    "GET /v1/conversations/{conversation_id}/export": (READ,),
    "POST /v1/conversations/{conversation_id}/compact": (WRITE,),
    "POST /v1/conversations/{conversation_id}/fork": (WRITE,),
    "DELETE /v1/conversations/{conversation_id}": (WRITE,),
    "GET /v1/schedules": (READ,),
    "POST /v1/schedules": (WRITE, {"cron": "0 0 1 1 *", **PROMPT}),
    "GET /v1/schedules/{schedule_id}": (READ,),
    "PATCH /v1/schedules/{schedule_id}": (WRITE, {"enabled": False}),
    "DELETE /v1/schedules/{schedule_id}": (WRITE,),
    "GET /v1/recipes": (f"{READ} {CALL}",),
    "POST /v1/recipes": (CALL, {"name": "other", "steps": STEPS}),
    "GET /v1/recipes/{name}": (f"{READ} {CALL}",),
    "POST /v1/recipes/{name}/run": (CALL,),
    "DELETE /v1/recipes/{name}": (CALL,),
    "PUT /v1/recipes/{name}": (CALL, {"steps": STEPS}),
    "GET /v1/jobs": (f"{READ} {CALL} {APPROVE}",),
    "GET /v1/jobs/{job_id}": (f"{READ} {CALL} {APPROVE}",),
    "POST /v1/jobs/{job_id}/cancel": (APPROVE,),  # Or the key that started it.
    "GET /v1/mcp/servers": (CALL,),
    "POST /v1/mcp/servers": (ADMIN, {"name": "other", "command": "false"}),
    "GET /v1/mcp/servers/{name}": (CALL,),
    "PATCH /v1/mcp/servers/{name}": (ADMIN, {"enabled": False}),
    "PUT /v1/mcp/servers/{name}/tools/{tool}": (ADMIN, {"tier": "safe"}),
    "DELETE /v1/mcp/servers/{name}": (ADMIN,),
}
# What has no key: a redirect, the answer to an unknown route, and the admin, which has sessions.
KEYLESS = re.compile(r"/|/\^v1/|/admin/.*")
CONSUMERS = {"McpConsumer", "EventsConsumer", "StatusConsumer", "LiveConsumer", "HealthConsumer", "DjangoConsumer"}

RUN, CONVERSATION = {"run_id": "{run_id}"}, {"conversation_id": "{conversation_id}"}
# Each row: the scope, and the arguments. Those that name nothing of the owner's may succeed for another tenant.
TOOLS = {
    "start_run": (WRITE, PROMPT),
    "get_run_status": (READ, RUN),
    "wait_for_run": (READ, RUN),
    "subscribe_run": (READ, RUN),
    "get_run_diff": (READ, RUN),
    "list_runs": (READ, {}),
    "steer_run": (WRITE, RUN | {"message": "Stop."}),
    "submit_user_input": (WRITE, RUN | {"input": "Yes."}),
    "continue_run": (WRITE, RUN | PROMPT),
    "cancel_run": (WRITE, RUN),
    "undo_run": (WRITE, RUN),
    "apply_run": (WRITE, RUN),
    "spawn_agent": (WRITE, PROMPT),
    "list_conversations": (READ, {}),
    "search_conversations": (READ, {"query": PRIVATE}),
    "get_conversation": (READ, CONVERSATION),
    "compact_conversation": (WRITE, CONVERSATION),
    "fork_conversation": (WRITE, CONVERSATION),
    "cron_create": (WRITE, {"cron": "0 0 1 1 *", "recipe": "{name}"}),
    "cron_list": (READ, {}),
    "cron_delete": (WRITE, {"schedule_id": "{schedule_id}"}),
    "list_mcp_resources": (CALL, {}),
    "read_mcp_resource": (CALL, {"server": "{name}", "uri": "file:///a"}),
    "wh_discover": (CALL, {}),
    "wh_call": (CALL, {"recipe": "{name}"}),
    "wh_do": (CALL, {"intent": "list the vault's keys"}),
    "wh_cortex": (CALL, {"op": "job.wait", "args": {"id": "{job_id}", "timeoutMs": 0}}),
}
# These need `tools:call`, and are refused for the workspace or the app, whatever their arguments.
IN_A_WORKSPACE = """
    read write edit apply_patch ls glob grep bash job_output job_kill git_status git_diff git_log_search
    git_blame_context fetch todos skill find_tool AskUserQuestion context_status compact_history give_up
"""
OF_THE_CANARY = """
    ane.embed vector.query vector.store vector.delete sql.query sql.execute sql.export vault.list vault.read vault.write
    vault.delete fs.list fs.read fs.write clipboard.read clipboard.write notify.send perception.observe
    perception.screenshot network.connect shell.run mcp.call
"""
# No key reaches these but through a run of its own, whose caller they act as.
FOR_RUNS_ONLY = ("run_recipe",)
MAKE_KEYS = """
import json
from harness_site.auth.caller import Scope, owner
from harness_site.auth.keys import key_create
print(json.dumps([
    key_create(caller=owner(), name=f"key{number}", scopes=map(Scope, scopes), tenant=tenant)
    for number, (scopes, tenant) in enumerate(%r)
]))
"""


def django_routes(patterns=None, prefix="/"):
    for each in get_resolver().url_patterns if patterns is None else patterns:
        if hasattr(each, "url_patterns"):
            yield from django_routes(each.url_patterns, prefix + str(each.pattern))
        else:
            yield re.sub(r"(?<!P)<(?:\w+:)?(\w+)>", r"{\1}", prefix + str(each.pattern)), each.callback


@pytest.fixture(scope="module")
def site(model, tmp_path_factory):
    """A daemon whose owner has one of everything, and a client for each kind of key."""
    servers = json.dumps([{"name": PRIVATE, "command": "false"}])
    daemon = Daemon(tmp_path_factory.mktemp("access"), model, HARNESS_MCP_SERVERS=servers, HF_HUB_OFFLINE=1).start()
    wanted = [((ADMIN,), "default"), (LESSER, "other"), *((scopes, "default") for scopes in SCOPE_SETS)]
    keys = json.loads(daemon.harness("shell", "--no-imports", "--command", MAKE_KEYS % wanted).stdout)
    admin, outsider, *lesser = map(daemon.client, keys)

    script = model.script(call("write", path="a", content="a"), call("ls"), say("Done."), prompt=PRIVATE)
    run_id = daemon.start_run(script, permissions={"approval": "all"})
    admin.post(f"/v1/runs/{daemon.wait(run_id)['run_id']}/approve", json={"remember": "run"}).raise_for_status()
    [grant] = daemon.get("/v1/grants")["grants"]
    approval = eventually(lambda: daemon.get("/v1/approvals", status="pending")["approvals"])[0]
    daemon.post("/v1/recipes", name=PRIVATE, steps=[step(f"{CANARY}.vault.read", key="a")])
    ids = {
        "run_id": run_id,
        "conversation_id": run_id,
        "approval_id": approval["id"],
        "grant_id": grant["id"],
        "schedule_id": daemon.post("/v1/schedules", cron="0 0 1 1 *", prompt=PRIVATE)["id"],
        "job_id": daemon.post(f"/v1/recipes/{PRIVATE}/run")["id"],
        "name": PRIVATE,
        "tool": "any",
    }
    keyed = dict(zip(SCOPE_SETS, lesser, strict=True))
    yield SimpleNamespace(daemon=daemon, ids=ids, admin=admin, outsider=outsider, keyed=keyed, nobody=daemon.client())
    daemon.stop()
    assert "Traceback" not in daemon.log, daemon.log


def too_weak(site, scopes):
    return [client for held, client in site.keyed.items() if not set(held) & set(scopes.split())]


def shows_the_owners(site, text):
    return any(secret in text for secret in (*(site.ids[name] for name in site.ids if "_id" in name), PRIVATE))


def request(site, client, route):
    method, path = route.split()
    given = dict(zip(["params" if method == "GET" else "json"], ROUTES[route][1:], strict=False))
    with client.stream(method, path.format(**site.ids), **given) as response:
        is_stream = "event-stream" in response.headers.get("content-type", "")
        return response.status_code, "" if is_stream else response.read().decode()


def rpc(client, method, params, path="/mcp/all"):
    return client.post(path, json={"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


def tool_errors(site, client, name, arguments, **options):
    """The error code, or None, and the whole answer, by each way that leads to the tool."""
    arguments = json.loads(re.sub(r"\{(\w+)\}", lambda found: site.ids[found[1]], json.dumps(arguments)))
    is_a_step = "wh_" not in name and name != "harness.subscribe_run"
    ways = [("wh_call", {"tool": name, "args": arguments, "consent": "deny", **options})] * is_a_step
    if (short := name.removeprefix("harness.")) in surfaces.ALL.tools:
        ways.append((short, arguments))
    for way, given in ways:
        response = rpc(client, "tools/call", {"name": way, "arguments": given})
        yield response.json()["result"]["structuredContent"].get("error", {}).get("code"), response.text


def test_the_tables_have_every_route_and_tool():
    routes = {
        f"{method.upper()} {path}"
        for path, view in django_routes()
        if not KEYLESS.fullmatch(path)
        for method in view.cls.http_method_names
        if method not in ("head", "options") and hasattr(view.cls, method)
    }
    tools = {f"harness.{name}" for name in (*TOOLS, *FOR_RUNS_ONLY, *IN_A_WORKSPACE.split())}

    assert routes == ROUTES.keys()
    assert {consumer.__name__ for _, consumer in asgi.ROUTES} == CONSUMERS
    assert {tool.full_name for tool in registry.built_in().values()} == tools | {
        f"{CANARY}.{name}" for name in OF_THE_CANARY.split()
    }


@pytest.mark.parametrize("route", ROUTES)
def test_a_route_refuses_no_key_lesser_keys_and_another_tenant(site, route):
    scopes = ROUTES[route][0]

    assert request(site, site.nobody, route)[0] == 401
    assert {request(site, client, route)[0] for client in too_weak(site, scopes)} <= {403}
    status, text = request(site, site.outsider, route)
    if scopes == ADMIN or route == "GET /metrics":
        assert status == 403
    elif route == "PUT /v1/recipes/{name}":  # It makes the tenant's own, of the same name.
        assert site.daemon.get(f"/v1/recipes/{PRIVATE}")["steps"] != STEPS
        site.outsider.delete(f"/v1/recipes/{PRIVATE}").raise_for_status()
    elif "{" in route:
        assert status == 404
    else:
        assert status < 300
        assert not shows_the_owners(site, text)


@pytest.mark.parametrize("name", TOOLS)
def test_a_tool_refuses_lesser_keys_and_another_tenant(site, name):
    scope, arguments = TOOLS[name]

    for client in too_weak(site, scope):
        assert {code for code, _ in tool_errors(site, client, f"harness.{name}", arguments)} == {"insufficient_scope"}
    for code, text in tool_errors(site, site.outsider, f"harness.{name}", arguments):
        if re.search(r"\{\w+\}", json.dumps(arguments)):
            assert re.search("not_found|unknown|consent", code or ""), text
        else:
            assert not shows_the_owners(site, text)


@pytest.mark.parametrize(
    ("app", "names", "refusal"),
    [("harness", IN_A_WORKSPACE, "unknown_workspace"), (CANARY, OF_THE_CANARY, "unknown_app")],
    ids=["workspace", "canary"],
)
def test_the_owners_workspace_and_apps_refuse_lesser_keys_and_another_tenant(site, app, names, refusal):
    examples = {"string": "a", "array": [1]}
    for name in names.split():
        schema = registry.built_in()[app, name].schema
        arguments = {
            key: examples.get(schema["properties"][key].get("type"), "a") for key in schema.get("required", ())
        }
        arguments |= {"questions": [{"question": "On?"}]} if "questions" in arguments else {}
        expected = dict.fromkeys(too_weak(site, CALL), "insufficient_scope") | {site.outsider: refusal}
        for client, code in expected.items():
            [(given, text)] = tool_errors(
                site, client, f"{app}.{name}", arguments, workspace=str(site.daemon.workspace)
            )
            assert given == code, text


def test_another_tenants_run_cannot_run_the_owners_recipe(site, model):
    script = model.script(call("find_tool", query="run_recipe"), call("run_recipe", name=PRIVATE), say("Done."))
    run_id = site.outsider.post("/v1/runs", json={"prompt": script.prompt}).json()["run_id"]

    assert "There is no recipe" in site.outsider.get(f"/v1/runs/{run_id}/events").text


def test_mcp_needs_a_key_and_its_resources_are_the_tenants(site):
    for path, method in itertools.product(surfaces.SERVED, ("GET", "POST", "DELETE")):
        assert site.nobody.request(method, path).status_code == 401
    uris = ("runs/{run_id}", "runs/{run_id}/diff", "conversations/{conversation_id}", "recipes/{name}")
    for uri in ({"uri": "harness://" + uri.format(**site.ids)} for uri in uris):
        assert "result" in rpc(site.admin, "resources/read", uri).json()
        for client in (site.outsider, site.keyed[WRITE, APPROVE]):
            assert "error" in rpc(client, "resources/read", uri).json()
    for method in ("resources/list", "prompts/list"):
        shown = [shows_the_owners(site, rpc(client, method, {}).text) for client in (site.admin, site.outsider)]
        assert shown == [True, False]


def test_no_page_of_the_admin_opens_without_a_session_whatever_the_key(site):
    paths = {path for path, _ in django_routes() if path.startswith("/admin/") and "(" not in path}
    token = site.nobody.get("/admin/login/").cookies["harness_csrf"]
    headers = {"Cookie": f"harness_csrf={token}", "X-CSRFToken": token}

    assert site.admin.get("/admin/live").status_code == 403
    for path in paths - {"/admin/login/", "/admin/login/{secret}", "/admin/logout/"}:
        for method in ("GET", "POST"):
            response = site.admin.request(method, re.sub(r"\{\w+\}", site.ids["run_id"], path), headers=headers)
            assert response.headers.get("location", "").startswith("/admin/login/"), (method, path)


def test_nothing_was_changed_and_the_same_requests_do_reach_their_objects_with_the_right_key(site):
    assert site.daemon.wait(site.ids["run_id"])["approval"]["id"] == site.ids["approval_id"]
    assert site.daemon.get(f"/v1/jobs/{site.ids['job_id']}")["status"] == "consent_pending"
    assert site.daemon.get(f"/v1/schedules/{site.ids['schedule_id']}")["enabled"]

    in_order = sorted(ROUTES, key=lambda route: ("grants" not in route, route.startswith("DELETE")))
    answers = {route: request(site, site.admin, route) for route in in_order}
    missed = {route: text for route, (status, text) in answers.items() if status in (401, 403, 404)}
    assert all(re.search("has no (pending|tool)|No approval is waiting", text) for text in missed.values()), missed
