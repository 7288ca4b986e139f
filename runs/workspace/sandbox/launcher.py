"""A small process of its own, which starts every program so that the large, threaded daemon never forks.

For each program it forks a keeper, which stays outside the sandbox, reports the exit code on a control socket, and
ends all that the program started when the other end of that socket closes. The kernel closes it if Harness is killed.
While no heartbeat comes on it the program is paused, since another process may be taking its work over.
"""

import marshal
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Literal, NoReturn, TypedDict

if TYPE_CHECKING or __package__:
    from runs.workspace.sandbox import linux, seatbelt, seccomp
else:
    import linux
    import seatbelt
    import seccomp

GRACE_SECONDS = 2
IS_LINUX = sys.platform == "linux"


class Launch(TypedDict):
    argv: list[str]
    folder: str
    variables: dict[str, str]
    rules: list[tuple[str, str]] | None
    """Each real path with its access: list, read, write or share. None leaves files unconfined."""
    network: bool
    abi: int
    """The version of Landlock to use."""
    stand_ins: list[str]
    """What seccomp enforces because that version cannot."""
    files: dict[str, str]
    links: dict[str, str]
    """These and `files` furnish the sandbox's home. They are made from inside, as the sandbox may have left links."""


def serve(requests: socket.socket) -> None:
    os.setsid()
    os.chdir("/")
    os.closerange(3, 1024)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while descriptors := socket.recv_fds(requests, 1, 4)[1]:
        with suppress(BlockingIOError):  # Out of processes: the caller sees its socket close.
            if os.fork() == 0:
                try:
                    os.dup2(1, 0)  # Lets go of the requests.
                    Keeper(socket.socket(fileno=descriptors[0]), descriptors[1:]).keep()
                finally:
                    os._exit(0)
        for descriptor in descriptors:
            os.close(descriptor)


class Keeper:
    def __init__(self, control: socket.socket, streams: list[int]) -> None:
        self.control = control
        with control.makefile("rb") as file:
            launch, self.patience_seconds = marshal.loads(file.read(int(file.readline())))
        self.signals, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake)
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
        if IS_LINUX:
            linux.adopt_orphans()
        ours, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            control.close()
            become(launch, streams, theirs)
        for stream in (*streams, theirs.detach()):
            os.close(stream)
        with ours:
            self.listeners = socket.recv_fds(ours, 1, 1)[1] if "signals" in launch["stand_ins"] else []

    def keep(self) -> None:
        heard_at, is_paused = time.monotonic(), False
        while self.reap():
            # A second at most: without a subreaper, the end of an orphan sends no signal.
            left = heard_at + self.patience_seconds - time.monotonic()
            news = self.wait(min(left, 1) if left > 0 else 0.2, self.control.fileno())
            if news == "stop":
                self.end_all()
            elif news == "beat":
                if is_paused:
                    self.send(signal.SIGCONT)
                heard_at, is_paused = time.monotonic(), False
            elif time.monotonic() - heard_at >= self.patience_seconds:
                is_paused = True
                self.send(signal.SIGSTOP)  # Each time round, for a child that was just being forked.

    def wait(self, seconds: float, *control: int) -> Literal["stop", "beat", ""]:
        """Sleep until something happens."""
        ready = select.select([self.signals, *self.listeners, *control], [], [], seconds)[0]
        for listener in set(ready) & set(self.listeners):
            seccomp.judge_signal(listener)
        if self.signals in ready and signal.SIGTERM in os.read(self.signals, 4096):
            return "stop"
        if self.control.fileno() not in ready:
            return ""
        with suppress(ConnectionError):
            if self.control.recv(4096):
                return "beat"
        return "stop"

    def reap(self) -> bool:
        """Collect what has ended, and say whether anything still runs."""
        exit_code, alive = None, True
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self.pid:
                    exit_code = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            alive = not IS_LINUX and self.send(0)
        if exit_code is not None:
            with suppress(OSError):
                self.control.sendall(b"%d %d" % (exit_code, alive))
        return alive

    def send(self, number: int) -> bool:
        reached = False
        for target in linux.descendants() if IS_LINUX else [-self.pid]:
            with suppress(OSError):
                os.kill(target, number)
                reached = True
        return reached

    def end_all(self) -> None:
        self.send(signal.SIGTERM)
        deadline = time.monotonic() + GRACE_SECONDS
        while self.reap():
            self.wait(0.05)
            if time.monotonic() > deadline:
                self.send(signal.SIGKILL)


def become(launch: Launch, streams: list[int], keeper: socket.socket) -> NoReturn:
    try:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.chdir(launch["folder"])
        confine(launch, keeper)
        furnish(launch)
        os.execve(launch["argv"][0], launch["argv"], launch["variables"])
    except Exception as error:
        os.write(2, f"Cannot start {launch['argv'][0]}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(126)


def confine(launch: Launch, keeper: socket.socket) -> None:
    rules, network = launch["rules"], launch["network"]
    if IS_LINUX:
        linux.die_with_parent()
        if rules is not None:
            linux.restrict_files(rules, launch["abi"])
        filtered = seccomp.available() and (rules is not None or not network)
        if filtered and (listener := seccomp.restrict(network=network, stand_ins=launch["stand_ins"])):
            socket.send_fds(keeper, [b"."], [listener])
    elif rules is not None or not network:
        seatbelt.restrict(rules, network=network)


def furnish(launch: Launch) -> None:
    for path, target in launch["links"].items():
        if not os.path.lexists(path):
            with suppress(OSError):
                os.makedirs(os.path.dirname(path), exist_ok=True)
                os.symlink(target, path)
    for path, text in launch["files"].items():
        data = os.fsencode(text)
        with suppress(OSError):
            if os.path.isfile(path):
                with open(path, "rb") as old:
                    if old.read(len(data) + 1) == data:
                        continue
            os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(draft := f"{path}.{os.getpid()}", "xb") as new:
                new.write(data)
            os.replace(draft, path)


if __name__ == "__main__":
    serve(socket.socket(fileno=0))
