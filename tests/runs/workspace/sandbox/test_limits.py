"""A run's memory, processes and disk, with small limits."""

import os
import subprocess
import sys

import pytest

from harness_site.config import config
from runs.workspace.sandbox.shells import Shells
from tests.runs.workspace.sandbox.conftest import Agent, python, shell_id, until
from tests.support.model_server import call, say
from tests.support.needs import need

pytestmark = [pytest.mark.anyio, pytest.mark.django_db, pytest.mark.usefixtures("python_on_path")]


def take(megabytes, then="time.sleep(60)"):
    return python(f"import os, time; kept = b'x' * ({megabytes} << 20); open('taken', 'w'); {then}")


async def test_the_largest_command_is_stopped_when_a_runs_commands_together_take_too_much_memory(
    agent, workspace, monkeypatch
):
    monkeypatch.setattr(config, "max_run_memory_mb", 80)
    small = shell_id(await agent.bash(take(25), run_in_background=True))
    await until((workspace / "taken").exists)
    other_run = Agent(workspace)
    async with other_run.exits:
        others = shell_id(await other_run.bash(take(60), run_in_background=True))
        result = await agent.use("bash", command=take(60))
        assert result.failed
        assert "more than 80 MB of memory (HARNESS_MAX_RUN_MEMORY_MB)" in result.text
        assert "Still running" in await agent.text("job_output", shell_id=small)
        assert "Still running" in await other_run.text("job_output", shell_id=others)


async def test_memory_in_a_file_that_is_not_mapped_counts(agent, monkeypatch):
    need(sys.platform == "linux", "Linux")
    monkeypatch.setattr(config, "max_run_memory_mb", 80)
    fill = "import os, time; file = os.memfd_create('big'); [os.write(file, bytes(1 << 20)) for _ in range(120)]"
    assert "more than 80 MB of memory" in await agent.text("bash", command=python(f"{fill}; time.sleep(20)"))


async def test_address_space_and_pages_that_forks_share_are_not_counted(agent, monkeypatch):
    need(sys.platform == "linux", "Linux")
    monkeypatch.setattr(config, "max_run_memory_mb", 80)
    then = "import mmap; space = mmap.mmap(-1, 1 << 30, flags=mmap.MAP_PRIVATE); os.fork(); os.fork(); time.sleep(0.2)"
    await agent.bash(take(40, then))


async def test_the_model_is_told_of_a_background_shell_that_had_too_many_processes(agent, monkeypatch):
    monkeypatch.setattr(config, "max_run_processes", 20)
    started = shell_id(await agent.bash("for n in $(seq 40); do sleep 60 & done; wait", run_in_background=True))
    await agent.state(Shells).get(started).watch
    assert f"Shell {started} was stopped because the run's commands had more than 20" in await agent.bash("true")


@pytest.fixture
def small_disk(tmp_path):
    os.mkdir(disk := tmp_path / "disk")
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "none", disk], capture_output=True).returncode:
        pytest.skip("needs the right to mount")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize("command", ["while head -c 1M /dev/zero >> big; do :; done", "fallocate -l 199M big"])
async def test_a_command_is_stopped_before_the_disk_is_full_and_can_then_clean_up(agent, small_disk, command):
    agent.move(small_disk)
    idle = shell_id(await agent.bash("sleep 60", run_in_background=True))
    assert f"about to fill the disk of {small_disk}" in await agent.text("bash", command=command)
    assert os.statvfs(small_disk).f_bavail > 0
    assert "Still running" in await agent.text("job_output", shell_id=idle)
    await agent.bash("rm big && echo ok > small")


def test_the_notices_name_a_shell_that_ended_with_the_run(daemon, model):
    server = call("bash", command="sleep 60", run_in_background=True)
    status = daemon.run(model.script(server, say("It runs.")), workspace=daemon.folder())
    assert "The shell `sleep 60` still ran, and was stopped: shells end with their run." in status["notices"]
    assert "ends with job_kill or the run" in daemon.outputs(status["run_id"])[0]
