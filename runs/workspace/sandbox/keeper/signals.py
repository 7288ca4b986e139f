"""Lets a command signal its own run's processes, and set its own limits and priorities, and no others'."""

import errno
import os
from contextlib import suppress

from . import linux
from .handler import Handler
from .request import Request
from .seccomp import Rule, differs, equals, notify, refuse

OTHER_PROCESS = differs(0, 0)
"""For `prlimit64`. Lowering another process's limits could kill it, like a signal."""

_SETTINGS = "prlimit64 sched_setaffinity sched_setattr sched_setparam sched_setscheduler"
_PRIORITIES = {"setpriority": 2, "ioprio_set": 3}
"""Their second argument is a process or a group. With this value in the first, it is a user."""
_SET_OWNER = {"fcntl": (8, 15), "ioctl": (0x8901, 0x8902)}  # Each names a process that is to get SIGIO.


class Signals(Handler):
    name = "signals"

    def rules(self) -> list[Rule]:
        settings = notify(_SETTINGS, OTHER_PROCESS)
        for call, user in _PRIORITIES.items():
            settings += refuse(call, equals(0, user), error=errno.EPERM) + notify(call, differs(1, 0))
        if "signals" not in self.command.launch["stand_ins"]:
            return settings + notify("kill")  # Landlock would refuse a signal to another command of the run.
        return [
            *settings,
            *notify("kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo"),
            *refuse("pidfd_open pidfd_send_signal", error=errno.ENOSYS),
            *(rule for call, orders in _SET_OWNER.items() for each in orders for rule in refuse(call, equals(1, each))),
        ]

    def handle(self, request: Request) -> None:
        # The target is in a register, so the sender cannot change it after the check.
        target = request.integer(int(request.call in _PRIORITIES))
        if target == 0 or (target > 0 and linux.is_descendant(target)):
            return
        if os.readlink(f"/proc/{request.pid}/ns/pid") != os.readlink("/proc/self/ns/pid"):
            return  # The pid is in a namespace that the command made, which holds only its processes.
        if target < -1:  # A group cannot span sessions, and the sandbox's sessions hold nothing else.
            reached = [pid for pid, status in linux.run_processes().items() if status.group == -target]
        else:
            reached = [target] if target in linux.run_processes() else []
        if not reached or request.call != "kill":
            if target != -1:
                with suppress(PermissionError):
                    os.kill(target, 0)  # Raises if there is no such process.
            if request.call == "kill" and request.integer(1):
                raise self.command.deny("signal", str(target), errno.EPERM)
            request.fail(errno.EPERM)
        elif not linux.is_descendant(reached[0]):
            os.kill(target, request.integer(1))
            request.succeed()
