"""Tells the daemon what the sandbox refuses, so that the model need not guess from a program's error."""

import os
import socket

from .handler import Command, Handler
from .request import Request
from .seccomp import Rule, differs, has_any, notify

_NETLINK = 16  # macOS loads this too, and has no such constant.
NETWORK_SOCKET = (differs(0, socket.AF_UNIX), differs(0, _NETLINK))

_WRITES = os.O_WRONLY | os.O_RDWR | os.O_CREAT
_PATHS = {  # For each path of a call, its index and its folder's.
    **dict.fromkeys(("open", "creat", "mkdir", "rmdir", "unlink"), ((0, None),)),
    **dict.fromkeys(("openat", "mkdirat", "unlinkat"), ((1, 0),)),
    **dict.fromkeys(("link", "symlink"), ((1, None),)),
    **dict.fromkeys(("renameat", "renameat2"), ((1, 0), (3, 2))),
    "rename": ((0, None), (1, None)),
    "linkat": ((3, 2),),
    "symlinkat": ((2, 1),),
}


class Denials(Handler):
    """It goes last, and so sees what no other handler did for the command. Its spec says if there is a listener."""

    name = "denials"

    def __init__(self, command: Command, spec: bool) -> None:
        super().__init__(command, spec)
        # Most writes go to the workspace, and need no closer look.
        folder = command.launch["folder"]
        self._writable = (f"{folder}/",) if command.write_access(folder) else ()

    def rules(self) -> list[Rule]:
        if not self.spec:
            return []
        rules = [] if self.command.launch["network"] else notify("socket", *NETWORK_SOCKET)
        if self.command.launch["rules"] is not None:
            rules += notify("open", has_any(1, _WRITES)) + notify("openat", has_any(2, _WRITES))
            rules += notify(" ".join(call for call in _PATHS if not call.startswith("open")))
        return rules

    def handle(self, request: Request) -> None:
        if request.call == "socket":
            raise self.command.deny("network", "")
        for indexes in _PATHS[request.call]:
            try:
                path = request.path(*indexes)
            except OSError:  # The kernel says what is wrong.
                return
            if (not path.startswith(self._writable) or "/.." in path) and self._is_refused(request.call, path):
                self.command.deny("write", os.path.normpath(path))

    def _is_refused(self, call: str, path: str) -> bool:
        """Whether Landlock will refuse a call that would work outside the sandbox."""
        command = self.command
        path = command.outside_path(os.path.normpath(path) if "/.." in path else path)
        if command.write_access(path) or path.startswith(("/dev/std", "/dev/fd/", "/proc/")):
            return False
        if command.write_access(real := os.path.realpath(path)):
            return False
        if not os.path.lexists(path):
            return not call.startswith(("unlink", "rmdir")) and os.access(os.path.dirname(real), os.W_OK)
        if call.startswith(("open", "creat")):
            return os.access(real, os.W_OK)
        return call.startswith(("unlink", "rmdir", "rename")) and os.access(os.path.dirname(real), os.W_OK)
