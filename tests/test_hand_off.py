"""Hand off a task, walk away, and come back to a checked branch on the remote: by each way in."""

import json

import pytest

from tests.support.daemon import eventually
from tests.support.hosts import official_stdio, script
from tests.support.model_server import call, say
from tests.support.trees import repository, sh

FILES = {
    "price.py": "def cents(price):\n    return int(price * 100)\n",
    "test_price.py": "from price import cents\n\nassert cents(0.29) == 29, cents(0.29)\n",
    "Makefile": "test:\n\tpython3 -B test_price.py\n",
}
REQUEST = {"check": "make test", "deliver": "push"}


@pytest.fixture
def shop(daemon, tmp_path):
    folder = repository(daemon.folder(), FILES)
    sh(
        folder,
        f"git clone -q --bare . {tmp_path}/remote.git; git remote add origin {tmp_path}/remote.git; git fetch -q",
    )
    return folder


@pytest.fixture
def agent(model):
    """It is wrong at first, and only the check tells it so."""
    return model.script(
        call("edit", path="price.py", old_text="int(price * 100)", new_text="int(price * 100.0)"),
        say("Fixed."),
        call("edit", path="price.py", old_text="int(", new_text="round("),
        say("cents() now rounds."),
        prompt="Fix the rounding bug",
    )


def assert_delivered(shop, status):
    assert (status["status"], status["check"]["passed"], status["check"]["rounds"]) == ("completed", True, 2), status
    assert status["pushed_to"] == f"origin/{status['branch']}"
    remote = f"git --git-dir {sh(shop, 'git remote get-url origin')}"
    assert "round(price" in sh(shop, f"{remote} show {status['branch']}:price.py")
    assert sh(shop, f"{remote} log -1 --format=%s {status['branch']}").startswith("Fix the rounding bug")
    assert sh(shop, f"{remote} rev-parse main") == sh(shop, "git rev-parse HEAD")
    assert sh(shop, "git status --porcelain") == ""


def approved(daemon, approver, run_id):
    approval = daemon.wait(run_id)["approval"]
    assert approval["tool"] == "harness.push"
    approver.post(f"/v1/approvals/{approval['id']}/approve").raise_for_status()
    return daemon.wait(run_id)


def test_from_the_terminal(daemon, shop, agent):
    def harness(*arguments):
        return daemon.harness(*arguments, cwd=shop).stdout

    run_id = harness("run", "--detach", "--worktree", "--check", "make test", "--push", agent.prompt).strip()
    daemon.wait(run_id)
    assert "would push" in harness("show", "last")
    harness("approve", "last")
    daemon.wait(run_id)

    assert "Fix the rounding bug" in harness("runs", "--limit", 1)
    assert_delivered(shop, json.loads(harness("show", "last", "--json")))
    harness("apply", "last")
    assert "round(price" in (shop / "price.py").read_text()


@pytest.mark.anyio
async def test_from_an_mcp_host(daemon, approver, shop, agent):
    host_env = {"HARNESS_ADDR": daemon.url, "HOME": str(daemon.user_home)}
    async with official_stdio([script("harness-mcp")], host_env) as client:
        started = await client.call_tool("start_run", {"prompt": agent.prompt, "workspace": str(shop), **REQUEST})
        run_id = started.structured_content["run_id"]
        approved(daemon, approver, run_id)
        status = (await client.call_tool("wait_for_run", {"run_id": run_id})).structured_content

    assert_delivered(shop, status)


def test_over_rest(daemon, approver, shop, agent):
    assert_delivered(shop, approved(daemon, approver, daemon.start_run(agent, workspace=shop, **REQUEST)))


def test_from_a_schedule(daemon, approver, shop, agent):
    run = {"prompt": agent.prompt, "workspace": str(shop), **REQUEST}
    schedule_id = daemon.post("/v1/schedules", cron="0 0 1 1 *", run=run)["id"]
    daemon.sql("UPDATE runs_schedule SET next_at = created_at WHERE id = %s", schedule_id)
    run_id = eventually(lambda: daemon.get(f"/v1/schedules/{schedule_id}")["last_id"])
    daemon.http.delete(f"/v1/schedules/{schedule_id}").raise_for_status()

    assert_delivered(shop, approved(daemon, approver, run_id))
