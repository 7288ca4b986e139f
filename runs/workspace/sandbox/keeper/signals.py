"""Keeps signals inside the sandbox, where Landlock is too old to."""

import errno
import os
from contextlib import suppress

from . import linux
from .handler import Handler
from .request import Request
from .seccomp import Rule, equals, notify, refuse

_SET_OWNER = {"fcntl": (8, 15), "ioctl": (0x8901, 0x8902)}  # Each names a process that is to get SIGIO.


class Signals(Handler):
    name = "signals"

    def rules(self) -> list[Rule]:
        return [
            *notify("kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"),
            *refuse("pidfd_open pidfd_send_signal", error=errno.ENOSYS),
            *(rule for call, orders in _SET_OWNER.items() for each in orders for rule in refuse(call, equals(1, each))),
        ]

    def handle(self, request: Request) -> None:
        # The target is in a register, so the sender cannot change it after the check.
        if error := _objection(request.integer(0)):
            request.fail(error)


def _objection(target: int) -> int:
    if target < -1:
        # A group cannot span sessions, and the sandbox's sessions hold nothing else.
        for pid in linux.descendants():
            with suppress(OSError):
                if os.getpgid(pid) == -target:
                    return 0
        return errno.ESRCH
    if target <= 0:
        return errno.EPERM if target else 0
    if not linux.parent_of(target):
        return errno.ESRCH
    return 0 if linux.is_descendant(target) else errno.EPERM
