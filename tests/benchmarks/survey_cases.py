"""What the survey times. Nothing here touches the desktop, or any server but its own."""

import random
import re
import sys
from functools import partial

from tests.benchmarks import rig
from tests.benchmarks.seed import ADMIN_PAGES, COMMON_WORD, LONG_RUN
from tests.runs.agent.test_attempts import racing
from tests.runs.workspace.worktrees.test_publishing import with_remote
from tests.support import upstream
from tests.support.gateway import step, unique
from tests.support.model_server import call, say
from tests.support.trees import sh

GROUPS = (
    *("reading", "directing", "changing", "reviewing", "automation", "gateway", "catalog"),
    *("commands", "terminal", "admin"),
)

_random = random.Random(0)
WORDS = ["".join(_random.choices("etaoinshrdlucmé", k=_random.randint(2, 9))) for _ in range(5000)]
LINES = [" ".join(_random.choices(WORDS, k=7)) + "\n" for _ in range(20_000)]
TEXTS = {"a line": LINES[0], "1 MB": "".join(LINES)[:950_000]}
ASK = call("AskUserQuestion", questions=[{"question": "Which one?"}])
DONE = say("Done.")


def run_of(survey, *turns, **request):
    """The id of a run that has ended, or waits for a person."""
    return survey.daemon.run(survey.model.script(*turns, DONE), **request)["run_id"]


def reading(survey):
    talkative = run_of(survey, say(TEXTS["1 MB"]))
    busy = run_of(survey, *(call("read", path="file0.py", offset=number + 1) for number in range(99)))
    for note, id in {
        "2 messages": run_of(survey),
        "1 MB": talkative,
        "100 steps": busy,
        "2,000 messages": LONG_RUN,
    }.items():
        for view in ("", "/status", "/summary", "/events", "/context", "/todos"):
            survey.rest("GET /v1/runs/{run_id}" + view, note, run_id=id)
        for view in ("", "/messages", "/runs", "/export"):
            survey.rest("GET /v1/conversations/{conversation_id}" + view, note, conversation_id=id)
        for tool in ("get_run_status", "wait_for_run", "subscribe_run"):
            survey.mcp(tool, note, run_id=id)
        survey.mcp("get_conversation", note, conversation_id=id)
        survey.mcp("fork_conversation", note, conversation_id=id)
        survey.rest("POST /v1/conversations/{conversation_id}/fork", note, conversation_id=id)

        def fork(id=id):
            return survey.daemon.post(f"/v1/conversations/{id}/fork")["conversation_id"]

        survey.mcp("compact_conversation", note, conversation_id=fork)
        survey.rest("POST /v1/conversations/{conversation_id}/compact", note, conversation_id=fork)
        survey.rest("DELETE /v1/conversations/{conversation_id}", note, conversation_id=fork)
    for limit in (1, 200):
        for name in ("runs", "conversations", "jobs", "approvals", "grants", "schedules"):
            survey.rest(f"GET /v1/{name}", f"limit {limit}", limit=limit)
        survey.mcp("list_runs", f"limit {limit}", limit=limit)
        survey.mcp("list_conversations", f"limit {limit}", limit=limit)
    for name, status in {"runs": "failed", "jobs": "failed", "approvals": "denied"}.items():
        survey.rest(f"GET /v1/{name}", status, status=status)
    for words in (
        COMMON_WORD,
        "absent",
        "last-row",
        "row-last",
        f"{COMMON_WORD} drops",
        WORDS[0],
        " ".join(WORDS[:100]),
    ):
        survey.rest("GET /v1/conversations/search", words[:20], q=words)
        survey.mcp("search_conversations", words[:20], query=words)
    for path in ("/healthz", "/metrics", "/v1/schema", "/v1/models", "/v1/webhook-secret"):
        survey.rest(f"GET {path}")
    survey.rest("POST /v1/conversations/cleanup", "nothing so old", max_age_days=3650)


def directing(survey):
    ended, asking = partial(run_of, survey), partial(run_of, survey, ASK)
    gated = partial(run_of, survey, call("ls"), permissions={"approval": "all"})

    def approval():
        return survey.daemon.wait(gated())["approval"]["id"]

    for note, text in TEXTS.items():
        survey.rest("POST /v1/runs/{run_id}/steer", note, run_id=asking, prompt=text)
        survey.mcp("steer_run", note, run_id=asking, message=text)
        survey.rest("POST /v1/runs/{run_id}/input", note, run_id=asking, answers=text)
        survey.mcp("submit_user_input", note, run_id=asking, input=text)
        survey.rest("POST /v1/runs/{run_id}/continue", note, run_id=ended, prompt=text)
        survey.mcp("continue_run", note, run_id=ended, prompt=text)
        survey.rest("POST /v1/runs/{run_id}/reply", note, run_id=ended, prompt=text)
        survey.rest("POST /v1/runs", note, prompt=text)
        survey.mcp("start_run", note, prompt=text)
    survey.rest("GET /v1/runs/{run_id}/input", run_id=asking())
    survey.rest("POST /v1/runs/{run_id}/compact", run_id=ended)
    survey.rest("POST /v1/runs/{run_id}/cancel", run_id=asking)
    survey.mcp("cancel_run", run_id=asking)
    survey.rest("GET /v1/approvals/{approval_id}", approval_id=approval())
    for verb in ("approve", "deny"):
        survey.rest("POST /v1/runs/{run_id}/" + verb, run_id=gated)
        survey.rest("POST /v1/approvals/{approval_id}/" + verb, approval_id=approval)
        survey.command(verb, words=lambda: [gated()])


def changing(survey):
    for note, (setup, command) in {
        "one file": ("seq 50 > a", "echo 1 >> a"),
        "1,000 files": ("seq 100000 | split -l 100 -a 3", "sed -i s/7/x/ *"),
        "every tenth of 50,000 lines": ("seq 50000 > a", "sed -i 's/7$/x/' a"),
        "5,000 lines shuffled": ("seq 5000 > a", "shuf -o a a"),
    }.items():

        def changed(setup=setup, command=command):
            sh(folder := survey.daemon.folder(), setup)
            return run_of(survey, call("bash", command=command), workspace=folder)

        run_id = changed()
        survey.rest("GET /v1/runs/{run_id}/diff", note, run_id=run_id)
        survey.mcp("get_run_diff", note, run_id=run_id)
        survey.page("runs/run/{id}/changes/", note, id=run_id)
        survey.rest("POST /v1/runs/{run_id}/undo", note, run_id=changed)
    survey.mcp("undo_run", note, run_id=changed)


def reviewing(survey):
    """A run's branch in a repository of 2,000 files."""
    folder = survey.daemon.folder()
    sh(folder, "mkdir src; cd src; seq 200000 | split -l 100 -a 3")
    with_remote(folder, rig.new_folder())
    for note, count in {"one file": 1, "1,000 files": 1000}.items():

        def branch(count=count, **request):
            command = f"mkdir {(name := unique())}; cd {name}; seq {count * 20} | split -l 20 -a 3"
            return run_of(survey, call("bash", command=command), workspace=folder, workspace_type="worktree", **request)

        run_id = branch()
        survey.page("runs/run/{id}/changes/", f"a branch, {note}", id=run_id)
        survey.page("runs/run/{id}/delivery/", note, id=run_id)
        page = survey.send(f"GET /admin/runs/run/{run_id}/delivery/").text
        survey.form("runs/run/{id}/push/", note, id=run_id, version=re.search('"version" value="(.+?)"', page)[1])
        survey.form("runs/run/{id}/keep/", note, id=run_id)
        survey.command("diff", note, words=[run_id])
        survey.form("runs/run/{id}/follow_up/", note, id=branch, text="Add a test.")
        for verb in ("undo", "discard", "apply"):
            survey.form("runs/run/{id}/" + f"{verb}/", note, id=branch)
        survey.rest("POST /v1/runs/{run_id}/apply", note, run_id=branch)
        survey.mcp("apply_run", note, run_id=branch)
        for name in ("apply", "undo", "discard"):
            survey.command(name, note, words=lambda branch=branch: [branch()])
        checked = partial(branch, check="true")
        survey.command("recheck", note, words=lambda checked=checked: [checked()])
        survey.rest("POST /v1/runs/{run_id}/check", note, run_id=checked)
        survey.form("runs/run/{id}/recheck/", note, id=checked)
    status = survey.daemon.run(racing(survey.model, "touch a", "touch b"), workspace=folder, attempts=2, check="true")

    def loser():
        [(winner,)] = survey.daemon.sql("SELECT winner FROM runs_run WHERE id = %s", status["run_id"])
        return next(each["run_id"] for each in status["attempts"] if each["run_id"] != winner)

    survey.form("runs/run/{id}/take/", id=status["run_id"], attempt=loser)


def automation(survey):
    def made(route, key, **body):
        return lambda: survey.send(route, **{k: v() if callable(v) else v for k, v in body.items()}).json()[key]

    for count in (1, 100):
        note, steps = f"{count} steps", [step("canary.sql.query", f"r{n}", sql=f"SELECT {n}") for n in range(count)]
        recipe = made("POST /v1/recipes", "name", name=unique, steps=steps)
        survey.rest("POST /v1/recipes", note, name=unique, steps=steps)
        survey.rest("GET /v1/recipes/{name}", note, name=(name := recipe()))
        survey.time(
            ("REST", "PUT /v1/recipes/{name}", note),
            lambda **body: survey.http.put(f"/v1/recipes/{body['name']}", json=body).raise_for_status().content,
            {"name": name, "steps": steps},
        )
        survey.rest("DELETE /v1/recipes/{name}", note, name=recipe)
        survey.mcp("wh_call", note, steps=steps)
        survey.catalog("run_recipe", note, name=name)
        survey.command("recipe run", note, words=[name])
        survey.rest("POST /v1/recipes/{name}/run", note, name=name)
        survey.mcp(
            "wh_cortex",
            f"job.wait, {note}",
            op="job.wait",
            args={"id": (job := made("POST /v1/recipes/{name}/run", "id", name=name)())},
        )
        survey.rest("GET /v1/jobs/{job_id}", note, job_id=job)
        survey.page("recipes/job/{id}/change/", note, id=job)
        survey.page("recipes/job/{id}/result/?step=1", note, id=job)
        survey.form("recipes/job/{id}/keep/", note, id=job, name=unique)
        [(recipe_id,)] = survey.daemon.sql("SELECT id FROM recipes_recipe WHERE name = %s", name)
        survey.page("recipes/recipe/{id}/run/", note, id=recipe_id)
        survey.form("recipes/recipe/{id}/start/", note, id=recipe_id)
    asks = made("POST /v1/recipes", "name", name=unique, steps=[step("canary.vault.delete", key="a")])()
    survey.rest("POST /v1/jobs/{job_id}/cancel", job_id=made("POST /v1/recipes/{name}/run", "id", name=asks))
    survey.form("recipes/job/{id}/cancel/", id=made("POST /v1/recipes/{name}/run", "id", name=asks))
    for _ in range(200):
        made("POST /v1/recipes", "name", name=unique, triggers=[trigger := unique()], steps=steps[:3])()
    survey.rest("GET /v1/recipes", "200 of them")
    survey.command("recipe list", "200 of them")
    survey.mcp("wh_cortex", "recipe.list, 200 of them", op="recipe.list")
    survey.mcp("wh_discover", "200 recipes")
    survey.mcp("wh_do", "200 recipes, 4 KB", intent=f"{TEXTS['1 MB'][:3500]} {trigger}", dry=True)

    yearly = {"cron": "0 0 29 2 *", "prompt": "Tidy up."}
    schedule = made("POST /v1/schedules", "id", **yearly)
    survey.rest("POST /v1/schedules", **yearly)
    survey.rest("GET /v1/schedules/{schedule_id}", schedule_id=schedule)
    survey.rest("PATCH /v1/schedules/{schedule_id}", schedule_id=schedule, enabled=False)
    survey.rest("DELETE /v1/schedules/{schedule_id}", schedule_id=schedule)
    survey.daemon.harness("grant", "harness.cron_create")
    survey.catalog("cron_create", **yearly)
    survey.catalog("cron_list")
    survey.command("schedule list")
    survey.catalog("cron_delete", schedule_id=schedule)


def gateway(survey):
    program = {"command": sys.executable, "args": [upstream.__file__, "{}"]}

    def server():
        return survey.send("POST /v1/mcp/servers", name=unique(), **program).json()["name"]

    def grant():
        survey.daemon.harness("grant", "canary.vault.delete", "--key=survey")
        return survey.send("GET /v1/grants", limit=1).json()["grants"][0]["id"]

    survey.rest("POST /v1/mcp/servers", name=unique, **program)
    survey.rest("GET /v1/mcp/servers")
    survey.rest("GET /v1/mcp/servers/{name}", name=(name := server()))
    survey.rest("PATCH /v1/mcp/servers/{name}", name=name, timeout_seconds=60)
    survey.rest("PUT /v1/mcp/servers/{name}/tools/{tool}", name=name, tool="echo", tier="safe")
    survey.rest("DELETE /v1/mcp/servers/{name}", name=server)
    survey.rest("DELETE /v1/grants/{grant_id}", grant_id=grant)
    survey.form("runs/grant/{id}/revoke/", id=grant)
    [(server_id,)] = survey.daemon.sql("SELECT id FROM mcp_gateway_server WHERE name = %s", name)
    survey.page("mcp_gateway/server/{id}/status/", id=server_id)
    survey.page("mcp_gateway/server/app/{id}/", id="io.webharness.canary")
    survey.form("mcp_gateway/server/{id}/restart/", id=server_id)
    survey.form("mcp_gateway/server/{id}/set_tool/", id=server_id, tool="echo", tier="safe", enabled="on")
    survey.catalog("list_mcp_resources")
    granted = (
        "vault.read",
        "vault.write",
        "vault.delete",
        "sql.execute",
        "fs.read",
        "fs.write",
        "shell.run",
        "network.connect",
    )
    survey.daemon.harness("grant", *(f"canary.{each}" for each in granted), "--key=survey")
    for note, text in TEXTS.items():
        survey.mcp("wh_call", f"echo, {note}", tool=f"{name}.echo", args={"text": text})
        survey.capability("mcp.call", note, server=name, tool="echo", args={"text": text})
        survey.capability("vault.write", note, key="a", value=text[:60_000])
        survey.capability("vault.read", note, key="a")
        survey.capability("fs.write", note, path="a", content=text)
        survey.capability("fs.read", note, path="a")
        survey.capability("ane.embed", note, input=text)
    for rows in (1, 5_000):
        note, table = f"{rows} rows", f"t{rows}"
        numbers = f"WITH n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT {rows}) SELECT i, hex(i) AS h FROM n"
        survey.capability("sql.execute", note, sql=f"DROP TABLE IF EXISTS {table}; CREATE TABLE {table} AS {numbers}")
        survey.capability("sql.query", note, sql=f"SELECT * FROM {table}")
        survey.capability("sql.export", note, table=table)
    vector = [_random.random() for _ in range(384)]
    for _ in range(300):
        survey.over_http("wh_call", tool="canary.vector.store", args={"id": unique(), "vector": vector})
    survey.capability("vector.store", id="a", vector=vector)
    survey.capability("vector.query", "among 300", vector=vector)
    survey.capability("vector.delete", id="a")
    survey.capability("vault.list")
    survey.capability("fs.list")
    survey.capability("shell.run", command="true")
    survey.capability("network.connect", url=f"{survey.daemon.url}/healthz")
    for mode in ("code", "method", "raw", "evidence", "full"):
        survey.mcp("wh_discover", mode, mode=mode)
    survey.mcp("wh_discover", "a query", query="keep a password")
    survey.mcp("wh_do", "keywords", intent="list the secrets in the vault", dry=True)
    for op in ("health", "graph"):
        survey.mcp("wh_cortex", op, op=op)


def catalog(survey):
    folder = survey.daemon.folder()
    sh(folder, "git init -q; mkdir wide; cd wide; seq 5000 | xargs touch")
    for note, text in TEXTS.items():
        path = f"{folder.name}/{len(text)}.txt"

        def written(path=path, text=text):
            (survey.daemon.workspace / path).write_text(f"{text}\nThe end.\n")
            return path

        survey.catalog("write", note, path=path, content=text)
        survey.catalog("read", note, path=written)
        survey.catalog("read", f"the end of {note}", path=path, offset=text.count("\n") + 1)
        survey.catalog("edit", note, path=written, old_text="The end.", new_text="Finis.")
        survey.catalog("edit", f"every e of {note}", path=written, old_text="e", new_text="E", replace_all=True)
        hunks = "".join(f"@@\n-{line}+changed\n" for line in text.splitlines(keepends=True)[::100])
        survey.catalog(
            "apply_patch",
            note,
            patch=lambda w=written, h=hunks: f"*** Begin Patch\n*** Update File: {w()}\n{h}*** End Patch\n",
        )
        survey.catalog("grep", note, pattern="e", path=path)
        survey.catalog("bash", f"prints {note}", command=f"cat {path}")
    survey.catalog("bash", "prints 80 MB", command="seq 10000000")
    survey.catalog("ls", "5,000 files", path=f"{folder.name}/wide")
    survey.catalog("glob", "5,000 files", pattern="*", path=f"{folder.name}/wide")

    def shell():
        return (
            survey.host.call("bash", command="seq 1000000; sleep 60", run_in_background=True)["content"][0]["text"]
            .split()[2]
            .rstrip(".")
        )

    survey.catalog("job_output", "one line in a million", shell_id=(kept := shell()), containing="999999")
    survey.catalog("job_output", shell_id=kept)
    survey.catalog("job_kill", shell_id=shell)
    sh(survey.daemon.workspace, f"rm -r {folder}/.git; git init -q; git add -A; git commit -qm First; echo 1 >> {path}")
    survey.catalog("git_status")
    survey.catalog("git_diff")
    survey.catalog("git_log_search", query="First")
    survey.catalog("git_blame_context", "1 MB", path=path)
    survey.catalog("ls")
    survey.catalog("todos", todos=[{"text": line} for line in LINES[:30]])
    survey.catalog("skill")
    survey.catalog("find_tool", query="who wrote this line")
    survey.catalog("list_conversations")
    survey.catalog("search_conversations", query=COMMON_WORD)
    survey.catalog("spawn_agent", prompt="Say so.")
    survey.catalog("fetch", "a line", url=f"{survey.daemon.url}/healthz")
    survey.catalog("fetch", "a page", url=f"{survey.daemon.url}/admin/login/")


def commands(survey):
    def added(*words):
        survey.daemon.harness(*words, name := unique())
        return [name]

    for name in ("commands", "key list", "login", "approve", "grant", "workspace list", "server list", "mcp_stdio"):
        survey.command(name)
    survey.command("mcp_stdio", "--proxy", words=["--proxy"])
    survey.command("mcp_tools", words=["/mcp/all"])
    survey.command("init_hosts", words=["--dry-run"], check=False)
    survey.command("doctor", check=False)
    survey.command("run", words=["Say so."])
    survey.command("key create", words=lambda: [unique()])
    survey.command("key revoke", words=partial(added, "key", "create"))
    survey.command("workspace add", words=lambda: [str(rig.new_folder())])
    survey.command("server add", words=lambda: [unique(), "--", sys.executable, upstream.__file__, "{}"])
    survey.command("backup", words=lambda: [str(survey.daemon.root / unique())])


def terminal(survey):
    asking = partial(run_of, survey, ASK)
    for note, id in {"2 messages": run_of(survey), "2,000 messages": LONG_RUN}.items():
        survey.command("show", note, words=[id])
        survey.command("attach", note, words=[id])
    for name in ("runs", "cost", "show last", "start", "network list", "price list"):
        survey.command(name)
    survey.command("runs", "200 of them", words=["-n", 200])
    survey.command("cost", "a year", words=["--days", 365])
    survey.command("continue", words=lambda: [run_of(survey), "Go on.", "--detach"])
    survey.command("steer", words=[asking(), "Go on."])
    survey.command("cancel", words=lambda: [asking()])
    survey.command("network allow", words=lambda: [f"{unique()}.example"])
    survey.command("price set", words=lambda: [unique(), "--input=1", "--output=2"])
    survey.command("service status", check=False)


def admin(survey):
    for path in (*ADMIN_PAGES, "runs/allowedhost/", "auth/user/", "auth/group/", "runs/run/?stage=review"):
        survey.page(path)
    asking, gated = partial(run_of, survey, ASK), partial(run_of, survey, call("ls"), permissions={"approval": "all"})
    survey.form("runs/run/{id}/steer/", id=asking, text="Go on.")
    survey.form("runs/run/{id}/cancel/", id=asking)
    for verb in ("approve", "deny"):
        survey.form("runs/approval/{id}/" + f"{verb}/", id=lambda: survey.daemon.wait(gated())["approval"]["id"])
    for note, id in {"1 MB": run_of(survey, say(TEXTS["1 MB"])), "2,000 messages": LONG_RUN}.items():

        def fork(id=id):
            return survey.daemon.post(f"/v1/conversations/{id}/fork")["conversation_id"]

        survey.page("runs/run/{id}/change/", note, id=id)
        [(last,)] = survey.daemon.sql("SELECT max(id) FROM conversations_message WHERE run_id = %s", id)
        for kind in ("runs/run", "conversations/conversation"):
            survey.page(kind + "/{id}/message/?id={message}", note, id=id, message=last)
        survey.page("conversations/conversation/{id}/export/", note, id=id)
        for verb in ("fork", "compact", "discard"):
            survey.form("conversations/conversation/{id}/" + f"{verb}/", note, id=fork)
