import asyncio
import os
import re
import sys

import psutil
import pytest

from harness_site.errors import Busy, Invalid, NotFound, TooLarge
from runs.toolkit import truncate
from runs.workspace import sandbox
from runs.workspace.sandbox import shells
from runs.workspace.sandbox.shell import KEPT_BYTES
from tests.runs.workspace.sandbox.conftest import git, process_in, repository, shell_id, until, write
from tests.support.daemon import MODEL_KEY
from tests.support.model_server import call, say

pytestmark = [pytest.mark.anyio, pytest.mark.django_db]

# On Linux the child also leaves its session and its parent, as a daemon does.
CHILD = f"({'setsid ' * (sys.platform == 'linux')}sh -c 'echo $$ > pid; exec sleep 60' &)"


async def test_output_comes_in_order_and_is_streamed(agent):
    assert await agent.bash(r"echo a; echo b >&2; printf 'é\0\377'") == "a\nb\né\ufffd\ufffd"
    assert "".join(agent.streamed).startswith("a\nb\né")


async def test_terminal_codes_are_left_out_even_when_split_between_writes(agent):
    command = (
        r"printf '\033[1;31mred\033(B\033[m \033]8;;http://a\033\\link\033]8;;\a \033[3'; sleep 0.05; printf '2mgreen'"
    )
    assert await agent.bash(command) == "red link green"
    assert "".join(agent.streamed) == "red link green"


async def test_a_failure_keeps_its_output_and_names_its_cause(agent):
    result = await agent.use("bash", command="echo oops; exit 3")
    assert (result.failed, result.text) == (True, "oops\n[Exit code 3.]")
    assert "signal 9" in await agent.text("bash", command="kill -9 $$")


async def test_nothing_waits_for_a_person(agent, workspace):
    repository(workspace, {"a": ""})
    assert await agent.bash("cat") == "(no output)"
    assert "empty commit message" in await agent.text("bash", command="git commit --allow-empty")
    assert "First" in await agent.bash("git --paginate log")


async def test_a_command_returns_while_its_child_holds_the_pipe_and_the_child_ends_with_the_session(agent, workspace):
    text = await agent.bash(f"{CHILD}; echo ok; echo $TMPDIR")
    child = await process_in(workspace / "pid")
    assert text.startswith("ok\n")
    assert "still runs" in text
    await agent.exits.aclose()
    assert not child.is_running()
    assert not os.path.exists(text.split()[1])


async def test_a_temporary_folder_that_the_user_removed_is_made_again(agent):
    os.rmdir(await agent.bash("echo $TMPDIR"))
    await agent.bash("touch $TMPDIR/a")


async def test_endless_output_is_bounded_and_times_out(agent):
    result = await agent.use("bash", command="yes", timeout_seconds=0.3)
    assert result.failed
    assert "timed out after 0.3 s" in result.text
    assert len(result.text) < truncate.MAX_BYTES
    assert len("".join(agent.streamed)) <= truncate.MAX_BYTES
    assert len(agent.state(shells.Shells).get(shell_id(result.text)).output) <= KEPT_BYTES


async def test_all_of_a_long_output_can_be_read_without_running_it_again(agent):
    text = await agent.bash("seq 5000")
    assert text.startswith("3001\n")
    lines, more = [], re.search(r"offset (\d+)", text)
    while more:
        page = await agent.text("job_output", shell_id=shell_id(text), offset=int(more[1]))
        lines += [line for line in page.splitlines() if line.isdigit()]
        more = re.search(r"offset (\d+)", page)
    assert lines == [str(number) for number in range(1, 5001)]
    assert await agent.text("job_output", shell_id=shell_id(text), containing="1234") == "1234\n[Exit code 0.]"


async def test_a_background_shell_shows_what_is_new_and_can_be_killed(agent, workspace):
    started = shell_id(await agent.bash(f"echo one; {CHILD}; sleep 60", run_in_background=True))
    child = await process_in(workspace / "pid")
    assert (await agent.text("job_output", shell_id=started, wait_seconds=0.05)).startswith("one\n[Still running")
    assert await agent.text("job_kill", shell_id=started) == "(no output)\n[The command was stopped.]"
    assert not child.is_running()
    with pytest.raises(NotFound, match=started):
        await agent.use("job_output", shell_id="sh_nope")


async def test_a_host_that_stops_waiting_gets_an_id_to_wait_on(agent, workspace):
    os.mkfifo(workspace / "gate")
    text = await agent.bash("cat gate", max_wait_seconds=0.05)
    await agent.bash("echo through > gate")
    assert await agent.text("job_output", shell_id=shell_id(text), wait_seconds=10) == "through\n[Exit code 0.]"


async def test_cancelling_a_call_ends_even_what_ignores_sigterm(agent, workspace):
    task = asyncio.create_task(agent.bash(f"trap '' TERM; {CHILD}; sleep 60"))
    child = await process_in(workspace / "pid")
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert not child.is_running()


def test_the_notices_name_the_limit_that_stopped_a_command(new_daemon, model):
    daemon = new_daemon(HARNESS_MAX_RUN_PROCESSES="20").start()
    many = call("bash", command="for n in $(seq 40); do sleep 60 & done; wait")
    assert "HARNESS_MAX_RUN_PROCESSES" in daemon.run(model.script(many, say("Done.")))["notices"][0]


async def test_no_shell_or_temporary_folder_outlives_a_killed_daemon(new_daemon, model):
    daemon = new_daemon().start()
    lasting = call("bash", command=f"mkdir $TMPDIR/a; chmod 0 $TMPDIR/a; echo $TMPDIR > temp; {CHILD}; sleep 60")
    daemon.start_run(model.script(lasting))
    child = await process_in(daemon.workspace / "pid")
    started = [child, *psutil.Process(daemon.process.pid).children(recursive=True)]
    daemon.kill()

    def ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    await until(lambda: all(map(ended, started)))
    assert not os.path.exists((daemon.workspace / "temp").read_text().strip())


def test_a_run_sees_no_keys(daemon, model):
    peek = call("bash", command=f"env; cat {daemon.home}/token /proc/{daemon.process.pid}/environ")
    [seen] = daemon.outputs(daemon.start_run(model.script(peek, say("Done.")), workspace=daemon.folder()))
    assert ("PATH=" in seen, daemon.token in seen, MODEL_KEY in seen) == (True, False, False)


def test_a_run_leaves_the_sandbox_only_when_a_person_agrees(daemon, model, approver):
    outside = daemon.user_home / "made-outside"
    touches = (call("bash", command=f"touch {outside}", unsandboxed=each) for each in (False, True))
    script = model.script(*touches, say("Done."))
    run_id = daemon.start_run(script, workspace=daemon.folder())
    assert daemon.wait(run_id)["status"] == "waiting_for_approval"
    assert not outside.exists()
    assert approver.post(f"/v1/runs/{run_id}/approve", json={}).is_success
    assert daemon.wait(run_id)["status"] == "completed"
    assert outside.exists()


async def test_a_command_that_is_too_long_is_refused(agent):
    with pytest.raises(TooLarge, match="Write it to a file"):
        await agent.bash("x" * 200_000)


async def test_a_command_with_a_nul_is_refused(agent):
    with pytest.raises(Invalid, match="NUL"):
        await agent.bash("echo \0")


async def test_a_shell_past_the_limit_is_refused_until_another_ends(agent, monkeypatch):
    monkeypatch.setattr(shells, "MAX_RUNNING", 1)
    running = shell_id(await agent.bash("sleep 60", run_in_background=True))
    with pytest.raises(Busy, match=running):
        await agent.bash("true")
    await agent.use("job_kill", shell_id=running)
    await agent.bash("true")


async def test_a_command_in_a_deleted_workspace_is_refused(agent, workspace):
    workspace.rmdir()
    with pytest.raises(NotFound, match="no longer exists"):
        await agent.bash("true")


async def test_a_program_gets_its_input(agent):
    data = bytes(range(256)) * 4000
    assert (await sandbox.run(agent.caller, ["cat"], stdin=data)).stdout == data


async def test_a_programs_output_is_cut_at_its_limit(agent):
    flood = await sandbox.run(agent.caller, ["yes"], max_output_bytes=10)
    assert (flood.stdout, flood.truncated, flood.ok) == (b"y\n" * 5, True, False)


async def test_a_program_is_stopped_at_its_timeout(agent):
    assert (await sandbox.run(agent.caller, ["sleep", "60"], timeout_seconds=0.05)).timed_out


async def test_a_program_cannot_write_to_a_path_that_it_may_read(agent, tmp_path):
    extra = write(tmp_path / "extra", {"a": "1"})
    done = await sandbox.run(agent.caller, ["sh", "-c", f"cat {extra}/a; touch {extra}/b"], read_paths=[extra])
    assert (done.text, done.ok) == ("1", False)


async def test_hooks_that_a_command_adds_or_changes_are_disabled(agent, workspace):
    hooks = write(repository(workspace, {"a": ""}) / ".git/hooks", {"pre-push": "users"})
    (hooks / "pre-push").chmod(0o755)
    text = await agent.bash("echo new | tee .git/hooks/pre-commit >> .git/hooks/pre-push")
    assert "pre-commit was disabled" in text
    assert not (hooks / "pre-commit").exists()
    assert (hooks / "pre-commit.set-aside").read_text() == "new\n"
    assert ((hooks / "pre-push").read_text(), os.access(hooks / "pre-push", os.X_OK)) == ("users", True)


async def test_settings_that_run_a_program_are_disabled_and_the_rest_stay(agent, workspace):
    git(repository(workspace, {"a": ""}), "config", "core.pager", "users")
    git(workspace, "config", "alias.st", 'status "#;\\')
    settings = ("core.pager new", "core.hooksPath hooks", "include.path ../a", "remote.a.b.url ../x")
    text = await agent.bash("; ".join(f"git config {setting}" for setting in settings))
    assert "core.hookspath, core.pager, include.path in" in text
    now = git(workspace, "config", "--local", "--list").splitlines()
    assert {"core.pager=users", 'alias.st=status "#;\\', "remote.a.b.url=../x"} <= set(now)
    assert not [line for line in now if "hooks" in line or "include" in line]


@pytest.mark.parametrize(
    ("command", "hook"),
    [
        ("git init -q new; echo x > new/.git/hooks/pre-commit", "new/.git/hooks/pre-commit"),
        (
            "git clone -q . a.d/b; git add a.d/b; echo x > a.d/b/.git/hooks/post-index-change",
            "a.d/b/.git/hooks/post-index-change",
        ),
        ("mkdir h; echo x > h/pre-commit; rm -r .git/hooks; ln -s ../h .git/hooks", ".git/hooks/pre-commit"),
        ("mkdir a.d; mv .git a.d/g; echo gitdir: a.d/g > .git; echo x > a.d/g/hooks/update", "a.d/g/hooks/update"),
    ],
)
async def test_a_hook_in_a_new_or_moved_git_folder_is_disabled(agent, workspace, command, hook):
    repository(workspace, {"a": ""})
    assert "was disabled" in await agent.bash(command)
    assert not (workspace / hook).exists()


async def test_a_hook_from_the_background_is_disabled_and_reported_with_the_next_answer(agent, workspace):
    repository(workspace, {"a": ""})
    started = shell_id(await agent.bash("echo x > .git/hooks/update", run_in_background=True))
    await until((workspace / ".git/hooks/update.set-aside").exists)
    assert "update was disabled" in await agent.text("job_output", shell_id=started)


async def test_everyday_git_and_the_users_own_hooks_are_left_alone(agent, workspace):
    await agent.bash("git init -q && git commit --allow-empty -m First")
    write(workspace, {".git/hooks/pre-push": "users"})
    await agent.bash("echo approved > .git/hooks/update", unsandboxed=True)
    everyday = "git remote add origin ../x && git worktree add tree && git clone . copy && git config user.name Other"
    assert "was disabled" not in await agent.bash(everyday)
    assert {"pre-push", "update"} <= set(os.listdir(workspace / ".git/hooks"))
