"""The main job, end to end: a host hands over a failing test, and gets back a commit."""

import os
import subprocess
import sys

import pytest

from tests.support.hosts import official_stdio, script
from tests.support.model_server import TURN_COST, call, calls, say

pytestmark = pytest.mark.anyio

TEST = """import unittest

from basket import total


class Total(unittest.TestCase):
    def test_counts_quantities(self):
        self.assertEqual(total([(3, 2), (5, 1)]), 11)
"""


async def test_a_host_has_a_failing_test_fixed_and_committed_and_follows_up(new_daemon, model, tmp_path):
    daemon = new_daemon(HARNESS_HOME=None, WEBHARNESS_HOME=None, HARNESS_WORKSPACE=None)
    (daemon.user_home / ".gitconfig").write_text("[user]\nname = Test\nemail = test@example.com\n")
    repository = daemon.user_home / "code/shop"
    repository.mkdir(parents=True)
    (repository / "basket.py").write_text("def total(items):\n    return sum(price for price, count in items)\n")
    (repository / "test_basket.py").write_text(TEST)
    (repository / "AGENTS.md").write_text("Commit subjects are imperative.\n")
    (repository / ".gitignore").write_text("__pycache__\n")

    def shell(command):
        return subprocess.run(command, shell=True, cwd=repository, env=daemon.env, capture_output=True, text=True)

    folder, python = os.path.split(os.path.realpath(sys.executable))
    daemon.env["PATH"] = folder + os.pathsep + daemon.env["PATH"]  # Wherever it is, the sandbox then has it.
    run_tests = f"{python} -B -m unittest"
    assert shell("git init -q && git add . && git commit -qm 'Add a basket'").returncode == 0
    assert shell(run_tests).returncode == 1
    daemon.start().harness("workspace", "add", repository.parent)

    agent = model.script(
        calls(call("bash", command=run_tests), call("grep", pattern="def total"), call("read", path="basket.py")),
        call("edit", path="basket.py", old_text="sum(price for", new_text="sum(price * count for"),
        call("bash", command=f"{run_tests} && git commit -qam 'Count quantities' ; cat ~/.harnessd/token"),
        say("total() ignored quantities. Fixed and committed."),
        call("bash", command="git log -1 --format=%s"),
        say("The subject is: Count quantities"),
        prompt="Fix the failing test, and commit.",
    )
    host_env = {"HARNESS_ADDR": daemon.url, "HOME": str(daemon.user_home)}
    async with official_stdio([script("harness-mcp")], host_env) as client:

        async def use(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            assert not result.is_error, result
            return result.structured_content

        started = await use("start_run", prompt=agent.prompt, workspace=str(repository))
        first = await use("wait_for_run", run_id=started["run_id"])
        following = await use("continue_run", run_id=started["run_id"], prompt="What is the commit's subject?")
        second = await use("wait_for_run", run_id=following["run_id"])

    assert (first["status"], first["output"]) == ("completed", "total() ignored quantities. Fixed and committed.")
    assert first["cost_usd"] == pytest.approx(4 * TURN_COST, rel=1e-9)
    assert shell(run_tests).returncode == 0
    assert shell("git log --format='%s by %an' -1 && git status --porcelain").stdout == "Count quantities by Test\n"
    *looked, _, after = daemon.outputs(started["run_id"])
    assert all(text in "".join(looked) for text in ("FAILED", "basket.py:1", "price for price"))
    assert "OK" in after
    assert daemon.token not in after
    assert "Commit subjects are imperative." in agent.requests[0].system

    assert second["conversation_id"] == first["conversation_id"]
    assert second["cost_usd"] == pytest.approx(2 * TURN_COST, rel=1e-9)
    assert daemon.outputs(following["run_id"])[0].strip() == "Count quantities"
    assert "ignored quantities" in str(agent.requests[-1].messages)
    assert not agent.refusals
