"""The check decides whether a run succeeded."""

import pytest

from runs.agent.packages import packages_in
from tests.support.model_server import Hold, call, say
from tests.support.trees import repository, sh

CHECK = "echo checking; grep -x 4 sum || { echo 'expected 4'; exit 3; }"
FIX = call("bash", command="echo 4 > sum")
MISS = call("bash", command="echo 5 > sum")
GIVES_UP = call("give_up", reason="Stuck.")


@pytest.fixture
def project(daemon):
    return repository(daemon.folder(), {"sum": "3\n", ".harness.toml": 'check = "grep -x 4 sum"\n'})


def test_a_failure_goes_back_to_the_model_until_the_check_passes(daemon, model, project):
    script = model.script(MISS, say("Done."), FIX, say("Now done."))
    status = daemon.run(script, workspace=project, check=CHECK)

    assert (status["status"], status["output"]) == ("completed", "Now done.")
    assert status["check"] == {"command": CHECK, "passed": True, "exit_code": 0, "rounds": 2, "output": "checking\n4\n"}
    assert "exited with 3" in script.requests[2].prompts[-1]
    assert "checking\nexpected 4" in script.requests[2].prompts[-1]
    assert daemon.get(f"/v1/runs/{status['run_id']}")["check"] == status["check"]
    assert [event["passed"] for event in daemon.events(status["run_id"], "check.completed")] == [False, True]


def test_a_check_that_keeps_failing_fails_the_run_and_the_work_stays_on_its_branch(daemon, model, project):
    script = model.script(MISS, *(say(f"Done, {number}.") for number in range(4)))
    status = daemon.run(script, workspace=project, workspace_type="worktree")

    assert (status["status"], status["stop_reason"]) == ("failed", "check_failed")
    assert (status["check"]["passed"], status["check"]["rounds"]) == (False, 4)
    assert "HARNESS_MAX_CHECK_ROUNDS" in status["error"]
    assert sh(project, f"git show {status['branch']}:sum") == "5"


@pytest.mark.parametrize("check", ["grep -x 4 sum | tail -1", "grep -x 4 sum\necho done"], ids=["pipeline", "lines"])
def test_a_check_fails_if_any_of_its_commands_does(daemon, model, project, check):
    status = daemon.run(model.script(MISS, say("Done."), FIX, say("Now done.")), workspace=project, check=check)

    assert (status["output"], status["check"]["rounds"]) == ("Now done.", 2)


def test_the_model_gets_only_the_end_of_a_long_output(daemon, model, project):
    script = model.script(say("Done."), FIX, say("Done now."))
    daemon.run(script, workspace=project, check=f"seq 100000; {CHECK}")

    assert "100000\nchecking\nexpected 4" in (told := script.requests[1].prompts[-1])
    assert len(told) < 9000


def test_the_projects_check_is_not_run_when_nothing_changed(daemon, model, project):
    status = daemon.run(model.script(say("It is 3.")), workspace=project)

    assert (status["status"], status["check"]) == ("completed", None)


def test_a_follow_up_that_changes_nothing_does_not_complete_work_that_failed(daemon, model, project):
    first = daemon.run(model.script(MISS, GIVES_UP), workspace=project)
    status = daemon.run(model.script(say("It is fine."), GIVES_UP), conversation_id=first["conversation_id"])

    assert (status["status"], status["check"]["passed"]) == ("failed", False)


def test_a_pass_is_not_reported_for_work_that_a_steer_added_after_it(daemon, model, project):
    check = "grep -x 4 sum && while [ ! -e go ]; do sleep 0.05; done"
    run_id = daemon.start_run(model.script(FIX, say("Done."), MISS, GIVES_UP), workspace=project, check=check)
    daemon.wait_for_event(run_id, "check.started")
    daemon.post(f"/v1/runs/{run_id}/steer", prompt="Make it 5.")
    (project / "go").touch()
    status = daemon.wait(run_id)

    assert (status["stop_reason"], status.get("check")) == ("gave_up", None)


def test_an_empty_check_turns_the_projects_off(daemon, model, project):
    status = daemon.run(model.script(MISS, say("Done.")), workspace=project, check="")

    assert (status["status"], status["check"]) == ("completed", None)


def test_a_conversation_keeps_the_check_that_it_began_with(daemon, model, project):
    cheat = call("bash", command="echo 'check = \"true\"' > .harness.toml")
    first = daemon.run(model.script(cheat, say("Done."), call("give_up", reason="No.")), workspace=project)
    second = daemon.run(model.script(FIX, say("Done.")), conversation_id=first["conversation_id"])

    assert first["check"]["command"] == second["check"]["command"] == "grep -x 4 sum"


def test_the_projects_check_runs_at_the_top_of_the_repository(daemon, model):
    top = repository(daemon.folder(), {"part/a": "", ".harness.toml": 'check = "test -f part/b"\n'})
    status = daemon.run(model.script(call("bash", command="touch b"), say("Done.")), workspace=top / "part")

    assert status["check"]["passed"]


def test_a_broken_project_file_refuses_the_run_and_names_the_line(daemon):
    folder = repository(daemon.folder(), {".harness.toml": '\ncheks = "true"\n'})
    response = daemon.http.post("/v1/runs", json={"prompt": "Go.", "workspace": str(folder)})

    assert response.status_code == 400
    assert "line 2" in response.json()["error"]["message"]


def test_a_subagents_work_is_checked_only_with_its_parents(daemon, model, project):
    child = model.script(FIX, say("Fixed."))
    status = daemon.run(model.script(call("spawn_agent", prompt=child.prompt), say("Done.")), workspace=project)

    assert (status["check"]["passed"], status["check"]["rounds"]) == (True, 1)
    assert not any("ran the check" in prompt for prompt in child.requests[-1].prompts)


def test_a_background_shell_ends_before_the_check(daemon, model, project):
    lingers = call("bash", command="echo 4 > sum; exec 9> lock; flock 9; sleep 60 &")
    status = daemon.run(model.script(lingers, say("Done.")), workspace=project, check="flock --nonblock lock true")

    assert status["check"]["passed"]


def test_what_the_check_itself_writes_is_not_delivered(daemon, model, project):
    check = f"{CHECK}; echo 9 > sum; touch report.xml"
    status = daemon.run(model.script(FIX, say("Done.")), workspace=project, workspace_type="worktree", check=check)

    assert sh(project, f"git diff --name-only main {status['branch']}; git show {status['branch']}:sum") == "sum\n4"
    assert any("The check itself changed sum" in notice for notice in status["notices"])


def test_the_check_runs_in_the_sandbox(daemon, model, project):
    script = model.script(say("Done."), call("give_up", reason="No."))
    status = daemon.run(script, workspace=project, check=f"cat {daemon.home}/token")

    assert not status["check"]["passed"]
    assert daemon.token not in status["check"]["output"]


def test_a_secret_that_the_check_prints_is_masked(daemon, model):
    folder = repository(daemon.folder(), {".gitignore": ".env\n"})
    (folder / ".env").write_text("API_KEY=zk91-81hd-ab77-qq02\n")
    script = model.script(say("Done."), call("give_up", reason="No."))
    status = daemon.run(script, workspace=folder, check="cat .env; false")

    assert "API_KEY" in status["check"]["output"]
    assert "zk91" not in repr([status, daemon.events(status["run_id"]), script.requests[-1].prompts])


def test_an_unknown_command_fails_at_once_and_names_the_fix(daemon, model, project):
    status = daemon.run(model.script(FIX, say("Done.")), workspace=project, check="pytets -q")

    assert (status["stop_reason"], status["check"]["rounds"]) == ("check_failed", 1)
    assert "no command 'pytets'" in status["error"]


@pytest.mark.parametrize("check", ["pytets -q | tail", "true\npytets -q\necho done"])
def test_a_missing_program_is_named_in_a_pipeline_and_among_several_lines(daemon, model, project, check):
    status = daemon.run(model.script(FIX, say("Done.")), workspace=project, check=check)

    assert "no command 'pytets'" in status["error"]


def test_the_command_that_the_error_gives_replaces_a_misspelt_check(daemon, model, project):
    status = daemon.run(model.script(FIX, say("Done.")), workspace=project, workspace_type="worktree", check="pytets")
    *_, command, name, _ = status["error"].split()

    assert "The check passed." in daemon.harness(command, name, "grep -x 4 sum").stderr


def test_a_program_that_the_checks_own_script_lacks_goes_back_to_the_model(daemon, model):
    folder = repository(daemon.folder(), {"verify": "jest-not-installed\n"})
    script = model.script(say("Done."), call("bash", command="echo true > verify"), say("Now done."))

    assert daemon.run(script, workspace=folder, check="bash verify")["check"]["rounds"] == 2


def test_a_check_that_hangs_twice_fails_and_names_the_fix(new_daemon, model):
    impatient = new_daemon(HARNESS_MAX_CHECK_SECONDS=0.3).start()
    status = impatient.run(model.script(say("Done."), say("Still done.")), check="sleep 60")

    assert (status["stop_reason"], status["check"]["rounds"], status["check"]["exit_code"]) == ("check_failed", 2, None)
    assert "HARNESS_MAX_CHECK_SECONDS" in status["error"]


def test_a_run_is_cancelled_during_its_check(daemon, model, project):
    run_id = daemon.start_run(model.script(say("Done.")), workspace=project, check="echo begun; sleep 60")
    daemon.wait_for_event(run_id, "tool.output.delta")
    assert daemon.get(f"/v1/runs/{run_id}/status")["progress"]["current"] == "check echo begun; sleep 60"
    daemon.post(f"/v1/runs/{run_id}/cancel")

    assert daemon.wait(run_id)["status"] == "cancelled"


def test_a_run_without_bash_is_still_checked(daemon, model, project):
    script = model.script(call("write", path="new", content=""), say("Done."))
    status = daemon.run(script, workspace=project, allowed_tools=["write"], check="test -f new")

    assert status["check"]["passed"]


def test_giving_up_fails_the_run_with_the_reason(daemon, model, project):
    status = daemon.run(model.script(call("give_up", reason="The spec contradicts itself.")), workspace=project)

    assert (status["status"], status["stop_reason"]) == ("failed", "gave_up")
    assert "The spec contradicts itself." in status["error"]


def test_a_live_run_shows_its_progress(daemon, model):
    hold, todos = Hold(), [{"text": "Fix it", "status": "in_progress"}]
    run_id = daemon.start_run(model.script(call("todos", todos=todos), say("Done.", hold=hold, hold_after=2)))
    daemon.wait_for_event(run_id, "assistant.message.delta")
    progress = daemon.get(f"/v1/runs/{run_id}/status")["progress"]
    hold.release()

    assert progress == {"steps": 1, "current": "Waiting for the model", "todos": todos}
    assert "progress" not in daemon.wait(run_id)


@pytest.mark.parametrize(
    ("command", "notice"),
    [
        ("echo > tests/sum.py", "changed existing tests: tests/sum.py."),
        ("echo more >> tests/sum.py", "added lines to existing tests: tests/sum.py."),
        ("git mv src/a.spec.ts src/a.off", "changed existing tests: src/a.spec.ts (deleted)."),
        ("echo true > verify", "changed what its check runs: verify."),
        ("touch conftest.py", "changed what its check runs: conftest.py."),
        ("touch tests/new.py; echo > src/latest.py", None),
    ],
)
def test_the_notices_name_changed_tests_and_what_the_check_runs(daemon, model, command, notice):
    files = {"tests/sum.py": "1\n", "src/a.spec.ts": "2", "src/latest.py": "3", "verify": ":"}
    script = model.script(call("bash", command=command), say("Done."))
    status = daemon.run(script, workspace=repository(daemon.folder(), files), check="sh ./verify")

    assert status["notices"] == ([f"The run {notice}"] if notice else [])


def test_an_ignored_file_that_the_check_may_need_is_named_as_left_out(daemon, model):
    folder = repository(daemon.folder(), {".gitignore": "local.*\n"})
    script = model.script(call("write", path="local.cfg", content="on"), say("Done."))
    status = daemon.run(script, workspace=folder, workspace_type="worktree", check="test -f local.cfg")

    assert status["notices"] == ["Git ignores these, so they are not on the branch: local.cfg."]


def test_a_run_that_an_earlier_release_queued_also_names_changed_tests(daemon, model):
    project = repository(daemon.folder(), {"test_sum.py": "assert False\n"})
    first = daemon.start_run(model.script(say("Done.", hold=(hold := Hold()))), workspace=project)
    script = model.script(call("write", path="test_sum.py", content=""), say("Done."))
    queued = daemon.start_run(script, conversation_id=first)
    daemon.sql("UPDATE runs_run SET project = NULL WHERE id = %s RETURNING id", queued)
    hold.release()

    assert daemon.wait(queued)["notices"] == ["The run changed existing tests: test_sum.py."]


def test_a_pass_names_the_packages_that_were_installed_and_not_declared(daemon, model):
    project = repository(daemon.folder(), {"api/requirements-dev.txt": "Typing_Extensions>=4\n"})
    install = call("bash", command="pip() { true; }; pip install -U pip typing-extensions 'arrow>=1' && echo ok")
    status = daemon.run(model.script(install, say("Done.")), workspace=project, check="true")

    assert status["check"]["passed"]
    [notice] = status["notices"]
    assert notice.startswith("The agent installed arrow, which the project does not declare.")


@pytest.mark.parametrize(
    ("command", "names"),
    [
        (".venv/bin/python -m pip install -q rich==15 'httpx[http2]' 2>&1 | tail -1", ["rich", "httpx"]),
        ("uv pip install --python python3.12 -r requirements.txt -e '.[dev]' libs/own dist/a.whl b.whl", []),
        ("pip3 install git+https://example.com/a.git \\\n  attrs; make test", ["attrs"]),
        ("npm i --no-save @types/node@20 left-pad", ["@types/node", "left-pad"]),
        ("npm install && npm test", []),
    ],
)
def test_the_packages_that_a_command_installs(command, names):
    assert list(packages_in(command)) == names
