"""Lets a command connect to its own run's Unix sockets and to no others.

Landlock does this since version 9. But a guard of `connect` must make every connection itself, outside Landlock.
"""

import errno
import os
import socket
import struct
from contextlib import suppress
from functools import partial

from . import linux, resolve
from .handler import Command, Handler
from .request import Request, failure
from .seccomp import Rule, notify

_MAX_ADDRESS_BYTES = 128
_UNIX = struct.pack("H", socket.AF_UNIX)


class Sockets(Handler):
    """Its spec says whether the keeper can copy descriptors."""

    name = "sockets"

    def rules(self) -> list[Rule]:
        return notify("connect")

    def handle(self, request: Request) -> None:
        if not 0 <= (size := request.integer(2)) <= _MAX_ADDRESS_BYTES:
            raise failure(errno.EINVAL)
        address = request.read(request.args[1], size)
        if request.socket().family == socket.AF_UNIX if self.spec else address.startswith(_UNIX):
            address = destination(self.command, request, address)
            ours = request.socket().fileno() if self.spec else _replace(request)
        elif "network" in self.command.specs:
            return
        elif self.spec:
            ours = request.socket().fileno()
        else:
            raise failure(errno.EACCES)
        request.hold()
        self.loop.in_thread(partial(linux.call, "connect", ours, address, len(address)), request.finish)


def destination(command: Command, request: Request, address: bytes) -> bytes:
    """The keeper's address for the socket that the command means, if the command may connect to it."""
    name, is_confined = address[2:], command.launch["rules"] is not None
    if not address.startswith(_UNIX) or not name:
        return address
    if name.startswith(b"\0"):
        if is_confined and not _is_own(shown := name.replace(b"\0", b"@")):
            raise command.deny("socket", os.fsdecode(shown), errno.EPERM)
        return address
    opened = resolve.open_path(request, os.fsdecode(name.partition(b"\0")[0]))
    if is_confined and resolve.write_access(command, request, opened) not in ("write", "carved"):
        raise command.deny("socket", opened.path)
    return _UNIX + os.fsencode(opened.link)


def _table() -> list[list[bytes]]:
    """For each Unix socket: address, references, protocol, flags, type, state, inode and perhaps a name."""
    with open("/proc/net/unix", "rb") as file:
        return [line.removesuffix(b"\n").split(None, 7) for line in file]


def _is_own(name: bytes) -> bool:
    """Whether only the run's processes have sockets of this abstract name. Connected sockets are ignored."""
    if not (others := {row[6] for row in _table() if row[7:] == [name] and row[5] != b"03"}):
        raise failure(errno.ECONNREFUSED)
    for pid in linux.run_processes():
        with suppress(OSError):
            for number in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    others.discard(_inode(f"/proc/{pid}/fd/{number}"))
    return not others


def _inode(link: str) -> bytes:
    return os.readlink(os.fsencode(link)).removeprefix(b"socket:[").removesuffix(b"]")


def _replace(request: Request) -> int:
    """Give the caller a new socket in place of its own, which the keeper cannot copy."""
    number = request.integer(0)
    inode, flags = _inode(request.link(number)), int(linux.descriptor_facts(request.pid, number)["flags"], 8)
    if not (kinds := [int(row[4], 16) for row in _table() if row[6:7] == [inode]]):
        raise failure(errno.EAFNOSUPPORT)
    ours = request.own(socket.socket(socket.AF_UNIX, kinds[0]).detach())
    os.set_blocking(ours, not flags & os.O_NONBLOCK)
    request.give(ours, replacing=number, close_on_exec=bool(flags & os.O_CLOEXEC))
    return ours
