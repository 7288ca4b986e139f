"""Renames and links from one writable folder to another. Landlock 1 refuses them all, as if across devices."""

import os

from . import linux, resolve
from .handler import Handler
from .request import AT_FDCWD, Request
from .seccomp import Rule, notify
from .syscalls import NUMBERS

_FOLLOW, _EMPTY_PATH = 0x400, 0x1000
_NO_REPLACE_OR_EXCHANGE = 0b11


class Moves(Handler):
    """Calls that this does not answer are passed to Landlock."""

    name = "moves"

    def rules(self) -> list[Rule]:
        return notify("rename renameat renameat2 link linkat")

    def handle(self, request: Request) -> None:
        if "at" in request.call:
            old, new = (request.integer(0), request.string(1)), (request.integer(2), request.string(3))
        else:
            old, new = (AT_FDCWD, request.string(0)), (AT_FDCWD, request.string(1))
        flags = request.integer(4) if request.call in ("renameat2", "linkat") else 0
        if old[0] == new[0] and os.path.dirname(old[1]) == os.path.dirname(new[1]) and not flags:
            return
        if not (target := self._entry(request, *new)):
            return
        if request.call.startswith("rename"):
            if not flags & ~_NO_REPLACE_OR_EXCHANGE and (source := self._entry(request, *old)):
                request.succeed(linux.call("syscall", NUMBERS["renameat2"], *source, *target, flags))
            return
        if flags & _EMPTY_PATH and not old[1]:
            file = resolve.open_descriptor(request, old[0])
        else:
            file = resolve.open_path(request, old[1], old[0], follow=bool(flags & _FOLLOW))
        # A file that was opened with O_TMPFILE has no name yet.
        if not file.status.st_nlink or resolve.write_access(self.command, request, file) == "write":
            request.succeed(linux.call("linkat", AT_FDCWD, os.fsencode(file.link), *target, _FOLLOW))

    def _entry(self, request: Request, folder: int, path: str) -> tuple[int, bytes] | None:
        """A folder's descriptor and a name in it, if the command may write there."""
        parent, name = os.path.split(path.rstrip("/"))
        if name in ("", ".", ".."):
            return None
        opened = resolve.open_path(request, parent or ".", folder)
        entry = self.command.outside_path(f"{opened.path}/{name}")
        if resolve.write_access(self.command, request, opened) != "write" or not self.command.write_access(entry):
            return None
        return opened.descriptor, os.fsencode(name + "/" * path.endswith("/"))
