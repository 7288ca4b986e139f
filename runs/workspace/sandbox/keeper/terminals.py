"""Opens pseudo-terminals for a command. Landlock keeps it out of /dev/pts, where the user's terminals are too."""

import fcntl
import os
import struct
from contextlib import suppress
from typing import Any

from . import linux, resolve
from .handler import Command, Handler
from .request import Request
from .seccomp import Rule, equals, notify, notify_writing_opens

_GET_NUMBER, _OPEN_PEER = 0x80045430, 0x5441  # TIOCGPTN, TIOCGPTPEER


class Terminals(Handler):
    name = "terminals"

    def __init__(self, command: Command, spec: Any) -> None:
        super().__init__(command, spec)
        self._own: dict[str, int] = {}
        """By path, an `O_PATH` descriptor. It is invalid once that terminal closes and its number is reused."""

    def rules(self) -> list[Rule]:
        return notify_writing_opens() + notify("ioctl", equals(1, _OPEN_PEER))

    def handle(self, request: Request) -> None:
        if request.call == "ioctl":
            number = linux.descriptor_facts(request.pid, request.integer(0)).get("tty-index")
            self._open_peer(request, f"/dev/pts/{number}", request.integer(2))
            return
        index = int(request.call == "openat")
        if (path := request.string(index)) == "/dev/ptmx":
            flags = request.integer(index + 1)
            number = struct.unpack("I", fcntl.ioctl(master := _open(request, path, flags), _GET_NUMBER, bytes(4)))[0]
            if (name := f"/dev/pts/{number}") in self._own:
                os.close(self._own.pop(name))
            self._own[name] = os.open(name, os.O_PATH)
            request.succeed(request.give(master, close_on_exec=bool(flags & os.O_CLOEXEC)))
        elif self._own and path.startswith(("/dev/", "/proc/")):  # Such as /dev/stderr.
            with suppress(FileNotFoundError):
                self._open_peer(request, resolve.open_path(request, path).path, request.integer(index + 1))

    def _open_peer(self, request: Request, path: str, flags: int) -> None:
        if path in self._own:
            peer = _open(request, f"/proc/self/fd/{self._own[path]}", flags)
            request.succeed(request.give(peer, close_on_exec=bool(flags & os.O_CLOEXEC)))


def _open(request: Request, path: str, flags: int) -> int:
    return request.own(os.open(path, flags & (os.O_ACCMODE | os.O_NONBLOCK | os.O_APPEND) | os.O_NOCTTY))
