"""The commands that list, show and direct runs."""

import json
import os
import re
import secrets
import signal
import time

import pytest
from django.core import signing

from harness_site.auth import keys
from harness_site.auth.caller import owner
from harness_site.errors import Unauthorized
from tests.support.daemon import BIN
from tests.support.model_server import Hold, call, say
from tests.support.servers import IS_SCALED_OUT
from tests.support.terminal import Terminal

ESCAPES = "\x1b]0;title\x07\x9b2J\rCheck     passed"


def without_model(daemon):
    return {name: value for name, value in daemon.env.items() if not name.startswith("OPENAI_")}


def test_detach_and_attach_start_a_daemon_with_the_shells_model(new_daemon, model, tmp_path):
    home, project, hold = new_daemon(), tmp_path / "my project", Hold()
    project.mkdir()
    try:
        done = home.harness("run", "--detach", model.script(say("Later.", hold=hold)).prompt, cwd=project)
        assert re.fullmatch(r"run_\w+\n", done.stdout)
        assert hold.reached.wait(30)
        home.harness("stop")
        hold.release()
        # A cluster's workers may be on other machines, so there the terminal cannot tell.
        assert ("No daemon runs" in home.harness("runs").stderr) != IS_SCALED_OUT
        if IS_SCALED_OUT:
            home.harness("start")
        assert home.harness("attach", "last").stdout == "Later.\n"
    finally:
        home.harness("stop")
    assert home.sql("SELECT path FROM runs_workspace") == [(str(project),)]


def test_a_detached_run_has_the_terminals_rights_and_waits_for_a_person(daemon, model):
    script = model.script(call("write", path="a", content="x"), say("Wrote it."))
    rights = {"sandbox": "local", "approval": "destructive", "network": "allow"}
    options = [f"--{name}={value}" for name, value in rights.items()]
    done = daemon.harness("run", "--detach", script.prompt, *options, env=without_model(daemon), cwd=daemon.folder())
    run_id = done.stdout.strip()

    approval_id = daemon.wait(run_id)["approval"]["id"]
    assert daemon.get(f"/v1/runs/{run_id}")["permissions"] == rights
    assert f"approve {approval_id} --for-run" in daemon.harness("show", run_id[-6:].upper()).stdout
    daemon.harness("approve", "last", cwd=daemon.wait(run_id)["workspace"])
    assert daemon.wait(run_id)["output"] == "Wrote it."


@pytest.mark.django_db
def test_a_ticket_is_refused_once_it_is_old_or_altered(monkeypatch):
    caller = owner().replace(workspace="/project", workspace_granted=True)
    assert keys.callers.get(f"Bearer {keys.ticket_create(caller)}") == caller

    forged = signing.dumps({"key": "home", "scopes": ["admin"]}, key="another home", salt=keys.TICKET_SALT)
    then = time.time() - keys.TICKET_SECONDS - 2
    with monkeypatch.context() as earlier:
        earlier.setattr(time, "time", lambda: then)
        old = keys.ticket_create(caller)
    for ticket in (old, forged):
        with pytest.raises(Unauthorized):
            keys.callers.get(f"Bearer {ticket}")


def test_last_and_the_list_skip_subagents(daemon, model):
    child = model.script(say("From the child."))
    status = daemon.run(model.script(call("spawn_agent", prompt=child.prompt), say("Done.")), workspace=daemon.folder())
    assert child.requests

    assert daemon.harness("show", "last", cwd=status["workspace"]).stdout.split()[1] == status["run_id"]
    assert daemon.harness("runs", "-n", "1").stdout.splitlines()[1].split()[:2] == [status["run_id"][-8:], "completed"]


def test_no_text_controls_the_terminal_or_looks_like_a_field(daemon, model):
    run_id = daemon.run(model.script(say(f"Done.\n{ESCAPES}"), prompt=ESCAPES))["run_id"]
    report, listed = daemon.harness("show", run_id).stdout, daemon.harness("runs", "-n", "1").stdout

    assert re.findall(r"(?m)^Check +(.*)", report) == ["not checked"]
    assert (report + listed).replace("\n", "").isprintable()


def test_a_name_that_fits_no_run_is_refused(daemon):
    assert "No run has '%'" in daemon.harness("cancel", "%", check=False).stderr


def test_a_name_that_fits_several_runs_is_refused_with_a_list(daemon):
    ids = [daemon.run("Hello.")["run_id"] for _ in range(2)]
    several = daemon.harness("cancel", "run_", check=False)

    assert several.returncode == 1
    assert all(run_id in several.stderr for run_id in ids)


def test_leaving_attach_neither_answers_nor_cancels(daemon, model):
    script = model.script(call("AskUserQuestion", questions=[{"question": "Which colour?"}]), say("Painted."))
    run_id = daemon.run(script)["run_id"]
    with Terminal([BIN / "harness", "attach", run_id], env=daemon.env) as terminal:
        terminal.expect(r"(?s)Which colour\?.*> ")
        os.write(terminal._keyboard, b"\x04")
        terminal.expect("Left open")
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect("The run continues")
        assert terminal.process.wait(10) == 130

    daemon.harness("continue", run_id, "Blue")
    assert daemon.wait(run_id)["output"] == "Painted."
    assert script.requests[-1].results[0].endswith("Blue")


def test_a_run_is_steered_cancelled_and_continued(daemon, model):
    hold = Hold()
    script = model.script(say("Never.", hold=hold), say("Went on."))
    run_id = daemon.start_run(script, workspace=daemon.folder())
    assert hold.reached.wait(30)

    daemon.harness("steer", run_id, "Use tabs.")
    assert daemon.harness("cancel", run_id).stdout == f"{run_id} is cancelled.\n"
    hold.release()
    later = json.loads(daemon.harness("continue", run_id, "Go on.", "--json", env=without_model(daemon)).stdout)

    assert (later["conversation_id"], later["output"]) == (run_id, "Went on.")
    assert [each["content"] for each in later["messages"] if each["role"] == "user"][-2:] == ["Use tabs.", "Go on."]


@pytest.mark.parametrize("in_daemon", [False, True])
def test_continue_replaces_the_check(daemon, in_daemon):
    run_id = daemon.run("Hello.", workspace=daemon.folder(), check="echo first")["run_id"]
    env = without_model(daemon) if in_daemon else daemon.env
    later = json.loads(daemon.harness("continue", run_id, "--check", "echo second", "Go on.", "--json", env=env).stdout)

    assert (later["check"]["command"], later["check"]["passed"]) == ("echo second", True)


def test_cost_counts_a_subagent_once(daemon, model):
    folder, child = daemon.folder(), model.script(say(secrets.token_hex(4)))
    status = daemon.run(model.script(call("spawn_agent", prompt=child.prompt), say("Done.")), workspace=folder)
    cost = json.loads(daemon.harness("cost", "--json").stdout)

    assert cost["by_workspace"][str(folder)] == pytest.approx(status["cost_usd"])
    assert sum(cost["by_model"].values()) == pytest.approx(sum(cost["by_day"].values()))


def test_last_is_the_latest_run_of_this_folder_if_it_has_one(daemon, model, tmp_path):
    here, elsewhere = (daemon.run(model.script(say(text)), workspace=daemon.folder()) for text in ("Here.", "There."))

    assert here["run_id"] in daemon.harness("show", "last", cwd=here["workspace"]).stdout
    assert elsewhere["run_id"] in daemon.harness("show", "last", cwd=tmp_path).stdout


def test_last_never_changes_another_folders_run(daemon, model, tmp_path):
    status = daemon.run(
        model.script(call("write", path="a", content=""), say("Done.")), workspace=(folder := daemon.folder())
    )
    refused = daemon.harness("undo", "last", cwd=tmp_path, check=False)

    assert f"give its id: {status['run_id'][-8:]}" in refused.stderr
    assert (folder / "a").exists()


def test_only_a_run_that_ended_unfinished_is_continued_without_a_prompt(daemon):
    refused = daemon.harness("continue", daemon.run("Hello.")["run_id"], check=False)

    assert "Give a prompt" in refused.stderr
