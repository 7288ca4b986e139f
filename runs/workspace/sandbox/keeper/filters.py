"""The seccomp filter of one command: what its handlers ask for, and what every sandbox refuses."""

import errno
import os
import socket
from collections.abc import Mapping
from typing import NamedTuple

from . import linux, seccomp
from .denials import NETWORK_SOCKET
from .handler import Handler
from .messages import Launch
from .seccomp import Rule, equals, has_any, refuse
from .signals import OTHER_PROCESS

_SET_DUMPABLE = 4


class Filter(NamedTuple):
    program: bytes = b""
    """Empty if the command needs no filter."""
    has_listener: bool = False
    reports_sendmsg: bool = False
    """If so, the child cannot send its listener, and the keeper copies it."""


def filter_for(launch: Launch, handlers: Mapping[Handler, list[Rule]]) -> Filter:
    if not (linux.IS_LINUX and seccomp.available()):
        return Filter()
    rules = [rule for its_rules in handlers.values() for rule in its_rules]
    active = [handler for handler, its_rules in handlers.items() if its_rules]
    is_guard = launch["rules"] is not None or not launch["network"] or not all(each.is_record for each in active)
    if is_guard:
        rules += _refusals(launch, {handler.name for handler in active})
    if reported := {rule.call for rule in rules if not rule.error}:
        # A keeper that is not root could not read the calls of a process that makes itself undumpable.
        rules += refuse("prctl", equals(0, _SET_DUMPABLE), equals(1, 0), error=-1)
    return Filter(seccomp.compiled(rules, is_guard=is_guard) if rules else b"", bool(reported), "sendmsg" in reported)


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
