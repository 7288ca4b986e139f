"""The keeper's child process: it confines itself and then executes the program."""

import os
import signal
import socket
from contextlib import suppress
from typing import NoReturn

from . import linux, seatbelt, seccomp
from .filters import Filter
from .messages import Channel, Launch
from .mounts import mount_privately


def exec_confined(launch: Launch, streams: list[int], keeper: socket.socket) -> NoReturn:
    try:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these.
            signal.signal(number, signal.SIG_DFL)
        os.chdir(launch["folder"])
        _restrict_files(launch)
        _write_home_files(launch)
        _filter_calls(keeper)
        os.execve(launch["argv"][0], launch["argv"], launch["variables"])
    except Exception as error:
        os.write(2, f"Cannot start {launch['argv'][0]}: {error}\n".encode(errors="replace"))
    finally:
        os._exit(126)


def _restrict_files(launch: Launch) -> None:
    rules, network = launch["rules"], launch["network"]
    if linux.IS_LINUX:
        linux.die_with_parent()
        if rules is not None:
            if mounts := launch.get("mounts", {}):
                mount_privately(mounts)
            linux.restrict_files([*rules, *((target, "write") for target in mounts)], launch["abi"])
    elif rules is not None or not network or "proxy_port" in launch:
        seatbelt.restrict(rules, network=network, proxy_port=launch.get("proxy_port", 0))


def _filter_calls(keeper: socket.socket) -> None:
    """Waits until the keeper's handlers are ready."""
    wanted = Filter(*Channel(keeper).wait()[0][1])
    if not wanted.program:
        return
    listener = seccomp.load(wanted.program, listen=wanted.has_listener)
    if wanted.reports_sendmsg:
        os.write(keeper.fileno(), b"%d" % listener)
        keeper.recv(1)
    elif wanted.has_listener:
        socket.send_fds(keeper, [b"."], [listener])


def _write_home_files(launch: Launch) -> None:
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
