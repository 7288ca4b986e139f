"""`harness run`, in CI and at a terminal."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.daemon import BIN, eventually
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
    assert " grant harness.cron_create" in done.stderr
    assert "\x1b" not in done.stderr


def test_it_exits_1_at_a_cost_limit(daemon, model):
    script = model.script(call("ls"))
    done = daemon.harness("run", "-", "--max-cost-usd", "1e-9", input=script.prompt, cwd=daemon.folder(), check=False)

    assert done.returncode == 1
    assert "cost_limit" in done.stderr


def test_a_shell_without_a_model_leaves_the_run_to_the_daemon(daemon):
    bare = {name: value for name, value in daemon.env.items() if not name.startswith("OPENAI_")}
    assert daemon.harness("run", "Hello.", env=bare, cwd=daemon.folder()).stdout == "Done.\n"


def test_with_no_daemon_a_run_starts_once_its_conversation_is_free(new_daemon, model):
    home, hold = new_daemon(), Hold()
    with ThreadPoolExecutor() as threads:

        def start(script):
            return threads.submit(home.harness, "run", script.prompt, "--conversation", "talk", cwd=home.workspace)

        first = start(model.script(say("First.", hold=hold)))
        assert hold.reached.wait(30)
        second = start(model.script(say("Second.")))
        eventually(lambda: len(home.sql("SELECT id FROM runs_run")) == 2)
        hold.release()

    assert (first.result().stdout, second.result().stdout) == ("First.\n", "Second.\n")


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


def test_a_runs_changes_are_shown_and_undone_in_the_terminal(daemon, model):
    (file := daemon.folder() / "notes.txt").write_text("old\n")
    command = "echo new > notes.txt; touch added.txt; mkdir -p shop/__pycache__; touch shop/__pycache__/cart.pyc"
    run_id = daemon.run(model.script(call("bash", command=command), say("Done.")), workspace=str(file.parent))["run_id"]

    shown = daemon.harness("diff", run_id)
    assert (shown.stdout.endswith("-old\n+new\n"), shown.stderr) == (True, "")
    assert daemon.harness("undo", run_id).stdout.startswith("Removed added.txt\nRestored notes.txt\n")
    assert file.read_text() == "old\n"
