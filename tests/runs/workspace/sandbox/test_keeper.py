"""What the keeper does for a command, and refuses to, on each version of Landlock."""

import os
import pty
import socket
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

from harness_site.config import config
from runs.workspace import sandbox
from runs.workspace.sandbox import programs, temporary
from runs.workspace.sandbox.process import keeper_command
from tests.runs.workspace.sandbox.conftest import Agent, process_in, python, shell_id, until, write
from tests.support.needs import need

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.django_db,
    pytest.mark.usefixtures("python_on_path"),
    pytest.mark.skipif(sys.platform != "linux", reason="about seccomp"),
]

CHANGES = """
import ctypes, os
libc = ctypes.CDLL(None, use_errno=True)
def attempts(path):
    file, folder = os.open(path, os.O_PATH), os.open(os.path.dirname(path), os.O_PATH)
    name, readable = os.path.basename(path), os.open(path, os.O_RDONLY)
    os.symlink(path, link := f"link{file}")
    for target in (path, readable, link, f"/proc/self/fd/{file}", f"/dev/fd/{file}", os.path.relpath(path)):
        yield lambda: os.chmod(target, 0o646)
        yield lambda: os.chown(target, os.getuid(), -1)
        yield lambda: os.utime(target, ns=(1, 2_000_000_003))
        yield lambda: os.setxattr(target, "user.a", b"b")
        yield lambda: os.removexattr(target, "user.a")
    yield lambda: os.chmod(name, 0o646, dir_fd=folder)
    yield lambda: os.utime(name, ns=(1, 2_000_000_003), dir_fd=folder, follow_symlinks=False)
    yield lambda: os.chown(path, os.getuid(), -1, follow_symlinks=False)
def outcomes(path):
    for attempt in attempts(path):
        try:
            yield attempt() or "done"
        except OSError as error:
            yield error.strerror
print(*set(outcomes(PATH)))
"""


@pytest.fixture(autouse=True)
def listener():
    need(sandbox.enforcement().listener, "a seccomp listener")


async def test_metadata_outside_the_workspace_cannot_be_changed_by_any_call(agent, user_home):
    readable = write(user_home, {".pyenv/version": "3.11"}) / ".pyenv/version"
    before = readable.stat()
    text = await agent.bash(python(CHANGES.replace("PATH)))", f"'{readable}')))")))
    assert text.splitlines()[0] == "Permission denied"
    assert await agent.refused(f"chmod 666 {user_home}/.profile")
    assert readable.stat().st_ctime_ns == before.st_ctime_ns


async def test_metadata_in_the_workspace_is_changed_as_asked(agent, workspace):
    file = write(workspace, {"a/b": ""}) / "a/b"
    assert await agent.bash(python(CHANGES.replace("PATH)))", f"'{file}')))"))) == "done"
    assert (file.stat().st_mode & 0o777, file.stat().st_mtime_ns) == (0o646, 2_000_000_003)
    await agent.bash(
        "ln -s /etc/passwd out && touch -h -d @5 out && touch /dev/null && cp -a a $TMPDIR/c && chmod 700 ."
    )
    assert (workspace / "out").lstat().st_mtime == 5
    await agent.bash(
        python("import os; f = open('a/b'); os.link('a/b', 'c'); os.unlink('a/b'); os.fchmod(f.fileno(), 0)")
    )
    assert (workspace / "c").stat().st_mode & 0o777 == 0
    assert "No such file" in await agent.text("bash", command="chmod 600 missing")


async def test_a_command_has_terminals_of_its_own(each_kernel, agent):
    shell = "tty -s && echo a > /dev/tty && echo b > /dev/stderr && echo c > $(tty)"
    text = await agent.bash(python(f"import pty; pty.spawn(['sh', '-c', {shell!r}])"))
    assert text.split() == ["a", "b", "c"]


async def test_the_users_terminal_cannot_be_opened_even_under_a_number_that_the_command_had(agent, workspace):
    os.mkfifo(workspace / "name")
    own = python("import os; [os.close(end) for end in os.openpty()]")
    started = await agent.bash(f"{own}; touch closed; echo x > $(cat name)", run_in_background=True)
    await until((workspace / "closed").exists)
    master, peer = pty.openpty()
    with open(master, "rb", 0) as users, open(peer, "rb", 0):
        (workspace / "name").write_text(os.ttyname(peer))
        assert "Exit code 1" in await agent.text("job_output", shell_id=shell_id(started), wait_seconds=10)
        assert await agent.refused(f"cat {os.ttyname(peer)}")
        os.set_blocking(master, False)
        assert users.read() is None


async def test_landlock_1_renames_and_links_between_folders_but_not_from_outside(agent, user_home, monkeypatch):
    monkeypatch.setattr(config, "max_sandbox_version", 1)
    moves = "os.rename('a/x', 'b/x'); os.link('b/x', 'a/y'); os.rename('a', 'b/a/'); os.truncate('b/x', 1)"
    assert await agent.bash(f"mkdir a b; echo 12 > a/x; {python('import os; ' + moves)}; cat b/a/y") == "1"
    outside = user_home / ".profile"
    for call in (f"link('{outside}', 'b/z')", f"rename('{outside}', 'b/z')", f"rename('b/x', '{outside}')"):
        assert (await agent.use("bash", command=python(f"import os; os.{call}"))).failed
    assert (outside.read_text(), outside.stat().st_nlink) == ("", 1)


@pytest.mark.parametrize("copies", [True, False])
async def test_an_older_landlock_connects_to_the_runs_unix_sockets_only(
    agent, workspace, tmp_path, monkeypatch, copies
):
    monkeypatch.setattr(config, "max_sandbox_version", 4)
    here = replace(sandbox.enforcement(), copies_descriptors=copies)
    monkeypatch.setattr(programs, "enforcement", lambda: here)
    agent.permit(network="deny")
    addresses = f"['s', os.environ['TMPDIR'] + '/s', '\\0{tmp_path}']"
    serve = (
        f"all = [(s := _socket.socket(1), s.bind(a), s.listen()) for a in {addresses}]; open('up', 'w'); time.sleep(60)"
    )
    await agent.bash(python(f"import _socket, os, time; {serve}"), run_in_background=True)
    await until((workspace / "up").exists)
    await agent.bash(python(f"import _socket, os; [_socket.socket(1).connect(a) for a in {addresses}]"))
    with socket.socket(socket.AF_UNIX) as users:
        users.bind(str(tmp_path / "s"))
        users.listen()
        (workspace / "link").symlink_to(tmp_path / "s")
        assert await agent.refused(python("import _socket; _socket.socket(1).connect('link')"))


async def test_a_command_can_end_an_earlier_one_of_its_run_but_not_another_runs(each_kernel, agent, workspace):
    await agent.bash("echo $$ > pid; exec sleep 60", run_in_background=True)
    earlier = await process_in(workspace / "pid")
    other = Agent(workspace)
    async with other.exits:
        assert await other.refused("kill $(cat pid)")
    await agent.bash("kill $(cat pid)")
    await until(lambda: not earlier.is_running())


async def test_shared_memory_is_the_runs_own(agent):
    need(sandbox.enforcement().private_mounts, "mount namespaces")
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as users:
        await agent.bash(f"test ! -e {users.name} && echo run > {users.name}")
        assert await agent.bash(f"cat {users.name}") == "run"
        assert users.read() == b""


async def test_tmp_is_the_runs_own(agent, monkeypatch):
    need(sandbox.enforcement().private_mounts, "mount namespaces")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, tempfile.NamedTemporaryFile(dir="/tmp") as users:
        monkeypatch.setattr(config, "home", write(Path(folder), {"work/a": ""}) / "home")
        agent.move(f"{folder}/work")
        name = users.name
        assert f"without {name}" in await agent.text("bash", command=f"cat {name}")
        await agent.bash(f"test ! -e {name} && echo 'echo run' > {name} && ln -s {name} link && chmod 755 link")
        assert await agent.bash(f"{name} && mv $TMPDIR/{os.path.basename(name)} kept") == "run"
        assert (await agent.use("bash", command=f"ln -s {name} {name} && chmod 666 {name}")).failed
        assert (users.read(), os.stat(name).st_mode & 0o777) == (b"", 0o600)


async def test_without_mounts_a_command_changes_only_its_own_shared_memory(agent, monkeypatch):
    here = replace(sandbox.enforcement(), private_mounts=False)
    monkeypatch.setattr(temporary, "enforcement", lambda: here)
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as users:
        own = f"{users.name}-own"
        lock = python("import _multiprocessing; _multiprocessing.SemLock(1, 1, 1, '/harness-test', True)")
        assert (
            await agent.bash(f"echo a > {own} && echo b >> {own} && chmod 600 {own} && cat {own} && {lock}") == "a\nb"
        )
        assert not os.path.exists(own)
        for command in ("echo a >", "rm -f", "chmod 666"):
            assert await agent.refused(f"{command} {users.name}")


def test_the_launcher_starts_without_what_only_linux_has():
    lacking = """os.O_PATH os.O_TMPFILE os.pidfd_open os.setxattr socket.AF_NETLINK socket.SOCK_CLOEXEC socket.SO_DOMAIN
        socket.SOCK_NONBLOCK socket.SO_PEERCRED fcntl.F_SETLEASE fcntl.F_SETSIG select.epoll select.POLLRDHUP"""
    code = f"import fcntl, os, select, socket; del {', '.join(lacking.split())}\n"
    code += "from keeper.launcher import serve; serve('')"
    ours, theirs = socket.socketpair()
    ours.close()
    with theirs:
        subprocess.run(keeper_command(code), stdin=theirs, check=True)
