"""Answers a command that opens a hidden settings file with a copy that has no logins.

The keeper is then notified of every `open`, which is slow, so only commands that need this get it.
"""

import os

from .handler import Handler
from .request import Request
from .seccomp import Rule, equals, notify


class Copies(Handler):
    """The spec has the text of each file, by its path."""

    name = "copies"

    def rules(self) -> list[Rule]:
        flags = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC | os.O_DIRECTORY | os.O_PATH
        return notify("open", equals(1, os.O_RDONLY, flags)) + notify("openat", equals(2, os.O_RDONLY, flags))

    def handle(self, request: Request) -> None:
        try:
            text = self.spec.get(request.string(0 if request.call == "open" else 1))
        except OSError:  # The kernel will report the error.
            return
        if text is not None:
            copy = request.own(os.memfd_create("settings"))
            os.pwrite(copy, os.fsencode(text), 0)
            request.succeed(request.give(copy))
