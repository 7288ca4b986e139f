"""The manual's plugin, built and installed by pip."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.daemon import MODEL_KEY, Daemon, eventually
from tests.support.model_server import call, say

PACKAGE = Path(__file__).parents[1] / "docs/plugin"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plugin")
    options = ["--quiet", "--no-index", "--no-build-isolation", "--disable-pip-version-check", "--target", folder]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, PACKAGE], check=True)
    return folder


@pytest.fixture(scope="module")
def extended(installed, model, tmp_path_factory):
    variables = {"PYTHONPATH": installed, "EXAMPLE_BASE_URL": model.url, "EXAMPLE_API_KEY": MODEL_KEY}
    with Daemon(tmp_path_factory.mktemp("extended"), model, **variables).serving() as daemon:
        yield daemon


def test_its_tool_is_offered_and_its_change_is_undone(extended, model):
    (file := extended.folder() / "names").write_text("b\na\n")
    script = model.script(call("sort_lines", path="names"), say("Done."))
    status = extended.run(script, workspace=file.parent)
    assert "Sort the lines of a file." in repr(script.requests[0])
    assert (file.read_text(), status["files_changed"]) == ("a\nb\n", ["names"])

    assert extended.post(f"/v1/runs/{status['run_id']}/undo")["restored"] == ["names"]
    assert file.read_text() == "b\na\n"


def test_its_tool_passes_the_gate(extended, model):
    script = model.script(call("sort_lines", path="names"))
    status = extended.run(script, workspace=extended.folder(), permissions={"approval": "destructive"})

    assert status["approval"]["tool"] == "harness.sort_lines"


def test_its_rule_refuses_a_call_and_that_is_audited(extended, model):
    folder = extended.folder()
    script = model.script(call("bash", command="touch ran; npm publish"), say("Done."))
    run_id = extended.run(script, workspace=folder)["run_id"]

    assert extended.outputs(run_id) == ["Error: Releases are made by CI. Leave publishing to it."]
    assert not (folder / "ran").exists()
    assert extended.sql("SELECT decision FROM runs_auditentry WHERE asked_by = %s", run_id) == [("refused",)]


def test_its_provider_serves_a_run_and_it_gets_the_run_ended_signal(extended, model):
    status = extended.run(model.script(say("Hello.")), model="example/any")

    assert extended.get(f"/v1/runs/{status['run_id']}")["provider_name"] == "example"
    eventually(lambda: f"{status['run_id']} ended as finished" in extended.log)


def test_a_broken_plugin_stops_harness_and_is_named(installed, new_daemon, tmp_path):
    (tmp_path / "harness_example.py").write_text("import no_such_library\n")
    done = new_daemon(PYTHONPATH=f"{tmp_path}:{installed}").harness("workspace", "list", check=False)

    assert done.returncode == 1
    assert "uninstall the package harness-example" in done.stderr
    assert "Traceback" not in done.stderr
