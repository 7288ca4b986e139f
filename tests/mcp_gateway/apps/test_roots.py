"""A server's roots are the workspace of whoever calls it."""

import json

import pytest

from tests.support.model_server import call, say
from tests.support.upstream import stdio


def roots(gateway, **options):
    return json.loads(gateway.tool("wh_call", tool="up.roots", consent="deny", **options)["value"])


@pytest.mark.parametrize("mode", ["", "stateless"])
def test_each_caller_gets_its_own_workspace_from_a_server_that_keeps_its_roots(gateway, model, mode):
    daemon = gateway.daemon
    first, second = daemon.folder(), daemon.folder()
    gateway.add(stdio("up", mode=mode, tools=["roots"]))

    assert roots(gateway, workspace=str(first)) == [first.as_uri()]
    run = daemon.run(model.script(call("mcp_up_roots"), say("Done.")), workspace=second)
    assert daemon.outputs(run["run_id"]) == [json.dumps([second.as_uri()])]
    assert roots(gateway) == [daemon.workspace.as_uri()]
    assert roots(gateway, workspace=str(first)) == [first.as_uri()]


def test_a_server_that_never_asks_for_roots_has_one_process(gateway):
    gateway.add(stdio("up"))
    answers = [gateway.tool("wh_call", tool="up.whoami", workspace=str(gateway.daemon.folder())) for _ in range(2)]
    assert len({json.loads(answer["value"])["pid"] for answer in answers}) == 1


def test_folders_that_the_owner_named_stay_the_roots(gateway, tmp_path):
    gateway.add(stdio("up", tmp_path, tools=["roots"]))
    assert roots(gateway, workspace=str(gateway.daemon.folder())) == [tmp_path.as_uri()]


def test_a_folder_that_nobody_has_allowed_is_not_a_root(gateway, tmp_path):
    gateway.add(stdio("up", tools=["roots"]))
    launched_there = gateway.daemon.client(gateway.daemon.token)
    launched_there.headers["harness-launch-folder"] = str(tmp_path)

    assert gateway.call("up.roots", launched_there)["value"] == "[]"
    named = gateway.tool("wh_call", tool="up.roots", workspace=str(tmp_path), consent="deny")
    assert named["error"]["code"] == "consent_denied"
