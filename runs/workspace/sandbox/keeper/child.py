"""What a keeper's child does: it confines itself and becomes the program."""

import errno
import os
import queue
import signal
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import NoReturn

from . import linux, seatbelt, seccomp
from .denials import NETWORK_SOCKET
from .handler import Handler
from .messages import Launch
from .mounts import mount_privately
from .seccomp import Rule, equals, has_any, refuse
from .signals import OTHER_PROCESS

_SET_DUMPABLE = 4


def exec_confined(
    launch: Launch, handlers: Mapping[Handler, list[Rule]], streams: list[int], keeper: socket.socket
) -> NoReturn:
    try:
        os.setsid()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        signal.set_wakeup_fd(-1)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.chdir(launch["folder"])
        for handler in handlers:
            handler.before_exec()
        _restrict_files(launch)
        _write_home_files(launch)
        if linux.IS_LINUX and seccomp.available():
            _filter_calls(launch, handlers, keeper)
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


def _filter_calls(launch: Launch, handlers: Mapping[Handler, list[Rule]], keeper: socket.socket) -> None:
    rules = [rule for its_rules in handlers.values() for rule in its_rules]
    is_guard = launch["rules"] is not None or not launch["network"]
    is_guard |= any(its_rules and not handler.is_record for handler, its_rules in handlers.items())
    if is_guard:
        rules += _refusals(launch, {handler.name for handler, its_rules in handlers.items() if its_rules})
    if all(rule.error for rule in rules):
        if rules:
            seccomp.install(rules, listen=False, is_guard=is_guard)
        return
    # A keeper that is not root could not read the calls of a process that makes itself undumpable.
    rules += refuse("prctl", equals(0, _SET_DUMPABLE), equals(1, 0), error=-1)
    # The filter may report `sendmsg`, so a thread that it does not bind sends the listener.
    listener = queue.SimpleQueue[int]()
    sender = threading.Thread(target=lambda: socket.send_fds(keeper, [b"."], [listener.get()]))
    sender.start()
    listener.put(seccomp.install(rules, listen=True, is_guard=is_guard))
    sender.join()


def _refusals(launch: Launch, handlers: set[str]) -> list[Rule]:
    # io_uring makes calls that no filter sees, and the kernel's keyring holds the user's credentials.
    rules = refuse("io_uring_setup add_key request_key keyctl", error=errno.ENOSYS)
    if "signals" not in handlers:
        rules += refuse("prlimit64", OTHER_PROCESS)
    if "sockets" in launch["stand_ins"]:
        # A filter cannot see an address. A stream pair has none, but any datagram socket can send anywhere.
        rules += refuse("socket socketpair", equals(0, socket.AF_UNIX), has_any(1, socket.SOCK_DGRAM))
        if "sockets" not in handlers:
            rules += refuse("socket", equals(0, socket.AF_UNIX))
    if not launch["network"] and "denials" not in handlers:
        rules += refuse("socket", *NETWORK_SOCKET)
    if "truncate" in launch["stand_ins"]:
        rules += refuse("openat2", error=errno.ENOSYS)
        if "metadata" not in handlers:
            rules += refuse("truncate")
        for call, flags in (("open", 1), ("openat", 2)):
            # Landlock checks an open for writing. With both bits set, an open is for neither reading nor writing.
            for mode in (os.O_RDONLY, os.O_ACCMODE):
                rules += refuse(call, equals(flags, os.O_TRUNC | mode, os.O_TRUNC | os.O_ACCMODE))
    return rules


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
