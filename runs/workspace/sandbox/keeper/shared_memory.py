"""Makes and removes a command's own files in /dev/shm, where it cannot have a private /dev/shm.

Landlock could only let it change all the files there, or none.
"""

import os
from contextlib import suppress

from . import linux
from .handler import Command, Handler
from .request import Request
from .seccomp import Rule, notify, notify_writing_opens
from .temporary import SHARED_MEMORY


class SharedMemory(Handler):
    name = "shared_memory"

    def __init__(self, command: Command, spec: None) -> None:
        super().__init__(command, spec)
        self._made: dict[str, os.stat_result] = {}

    def rules(self) -> list[Rule]:
        return notify_writing_opens() + notify("link linkat unlink unlinkat")

    def handle(self, request: Request) -> None:
        first = int(request.call.endswith("at"))
        if not _is_shared(path := request.string(first)):
            return
        if request.call.startswith("open"):
            self._open(request, path, request.integer(first + 1), request.args[first + 2] & 0o777)
        elif not self._is_own(path):
            return
        elif request.call.startswith("unlink"):
            self._remove(path)
            request.succeed()
        elif _is_shared(new := request.string(1 + 2 * first)):  # How a semaphore gets its name.
            os.link(path, new, follow_symlinks=False)
            self._add(new)
            request.succeed()

    def ended(self) -> None:
        for path in filter(self._is_own, list(self._made)):
            with suppress(OSError):
                self._remove(path)

    def _open(self, request: Request, path: str, flags: int, mode: int) -> None:
        if not self._is_own(path):
            if os.path.lexists(path) or not flags & os.O_CREAT:
                return
            flags |= os.O_EXCL
        descriptor = request.own(os.open(path, flags | os.O_NOFOLLOW, mode & ~linux.umask_of(request.pid)))
        self._add(path)
        request.succeed(request.give(descriptor, close_on_exec=bool(flags & os.O_CLOEXEC)))

    def _is_own(self, path: str) -> bool:
        with suppress(OSError):
            return path in self._made and os.path.samestat(self._made[path], os.lstat(path))
        return False

    def _add(self, path: str) -> None:
        self._made[path], self.command.write_rules[path] = os.lstat(path), "share"

    def _remove(self, path: str) -> None:
        del self._made[path], self.command.write_rules[path]
        os.unlink(path)


def _is_shared(path: str) -> bool:
    return path.rpartition("/")[0] == SHARED_MEMORY
