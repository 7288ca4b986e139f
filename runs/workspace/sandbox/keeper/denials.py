"""Tells the daemon what the sandbox refuses, so that the model need not guess from a program's error."""

import os
import socket

from .handler import Command, Handler
from .request import Request
from .seccomp import Rule, differs, notify
from .writes_calls import IN_PLACE, MAKES, PAIRS, REMOVALS, WRITE_RULES, Place

_NETLINK = 16  # macOS loads this too, and has no such constant.
NETWORK_SOCKET = (differs(0, socket.AF_UNIX), differs(0, _NETLINK))

_PLACES: dict[str, tuple[Place, ...]] = {
    **{call: (place,) for call, place in (IN_PLACE | MAKES | REMOVALS).items() if "chmod" not in call},
    **{call: places if call.startswith("rename") else places[1:] for call, places in PAIRS.items()},
}


class Denials(Handler):
    """Runs last, so it sees only unhandled calls. Its spec says whether there is a listener."""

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
            rules += (rule for rule in WRITE_RULES if rule.call in _PLACES and rule.call != "openat2")
        return rules

    def handle(self, request: Request) -> None:
        if request.call == "socket":
            raise self.command.deny("network", "")
        for indexes in _PLACES[request.call]:
            try:
                path = request.path(*indexes)
            except OSError:  # The kernel will report the error.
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
