"""`harness run`, in CI and at a terminal."""

import json
import signal

import pytest

from tests.support.daemon import BIN
from tests.support.model_server import TURN_COST, Hold, call, say
from tests.support.terminal import Terminal


def test_with_no_daemon_and_no_terminal_it_works_denies_and_prints_json(new_daemon, model, tmp_path):
    home, project = new_daemon(), tmp_path / "project"
    project.mkdir()
    script = model.script(
        call("bash", command=r"printf 'made\033[2J' | tee made"),
        call("cron_create", cron="0 0 * * *", prompt="Tidy."),
        say("Made it."),
    )
    done = home.harness("run", script.prompt, "--json", cwd=project)

    run = json.loads(done.stdout)
    assert (run["output"], run["workspace"]) == ("Made it.", str(project))
    assert run["cost_usd"] == pytest.approx(3 * TURN_COST)
    assert (project / "made").exists()
    assert "harness grant harness.cron_create" in done.stderr
    assert "\x1b" not in done.stderr


def test_it_exits_0_only_if_the_run_finished(daemon, model):
    script = model.script(call("ls"))
    done = daemon.harness("run", "-", "--max-cost-usd", "1e-9", input=script.prompt, cwd=daemon.folder(), check=False)

    assert done.returncode == 1
    assert "cost_limit" in done.stderr


def test_at_a_terminal_it_asks_and_takes_answers_from_elsewhere_too(daemon, model, approver):
    folder, hold = daemon.folder(), Hold()
    question = {"question": "Which colour?", "options": [{"label": "Red"}, {"label": "Blue"}]}
    writes = [call("write", path=name, content="x") for name in "abc"]
    script = model.script(call("AskUserQuestion", questions=[question]), *writes, say("Never.", hold=hold))
    command = [BIN / "harness", "run", script.prompt, "--approval", "destructive"]
    with Terminal(command, env=daemon.env, cwd=folder) as terminal:
        terminal.answer(r"2\. Blue\s+> ", "2")
        terminal.answer(r"Allow it\?.*: ", "y")
        terminal.answer(r"Allow it\?.*: ", "Not that name.")
        approval_id = terminal.expect(r"(?s)(appr_\w+).*Allow it\?")[1]
        approver.post(f"/v1/approvals/{approval_id}/approve")
        assert hold.reached.wait(20)
        terminal.process.send_signal(signal.SIGINT)
        terminal.expect("cancelled")
        assert terminal.process.wait(10) == 1

    assert sorted(path.name for path in folder.iterdir()) == ["a", "c"]
    assert script.requests[-1].results[0].endswith("Answer: Blue")
    assert "Not that name." in script.requests[-1].results[2]


def test_a_run_s_changes_are_shown_and_taken_back_in_the_terminal(daemon, model):
    (file := daemon.folder() / "notes.txt").write_text("old\n")
    command = "echo new > notes.txt; mkdir -p shop/__pycache__; touch shop/__pycache__/cart.pyc"
    run_id = daemon.run(model.script(call("bash", command=command), say("Done.")), workspace=str(file.parent))["run_id"]

    shown = daemon.harness("diff", run_id)
    assert (shown.stdout.endswith("-old\n+new\n"), shown.stderr) == (True, "")
    assert "Restored notes.txt" in daemon.harness("undo", run_id).stdout
    assert file.read_text() == "old\n"
