"""Where a keeper may not copy descriptors, as under Docker's defaults, it makes the command's TCP sockets itself."""

import errno
import os
import socket

from . import linux
from .network_owners import OwnSockets
from .request import Request, failure

_MAX_KEPT = 256


def keep_on_loopback(sock: socket.socket) -> None:
    """Other machines cannot connect to it then. Only a privileged process could undo this."""
    if sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16).rstrip(b"\0") != b"lo":
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


class MadeSockets:
    """The keeper holds each only until it is bound or connected, so that the command's `close` really closes it."""

    def __init__(self, own: OwnSockets) -> None:
        self._own = own
        self._kept: dict[str, socket.socket] = {}
        self._connected: set[str] = set()

    def make(self, request: Request) -> None:
        """Answer a call of `socket`."""
        sock = self._new(request.integer(0), is_blocking=not request.args[1] & socket.SOCK_NONBLOCK)
        self._kept[_name_of(sock)] = sock
        if len(self._kept) > _MAX_KEPT:
            self._kept.pop(next(iter(self._kept))).close()
        request.succeed(request.give(sock.fileno(), close_on_exec=bool(request.args[1] & socket.SOCK_CLOEXEC)))

    def release(self, request: Request) -> None:
        if sock := self._kept.pop(os.readlink(request.link(request.integer(0))), None):
            sock.close()

    def take(self, request: Request, family: int) -> socket.socket:
        """The socket to connect: the caller's, or a new one that replaces it. It closes with its last reference."""
        number = request.integer(0)
        if (name := os.readlink(request.link(number))) in self._connected:
            raise failure(errno.EISCONN)
        if not (sock := self._kept.pop(name, None)):
            flags = int(linux.descriptor_facts(request.pid, number)["flags"], 8)
            sock = self._new(family, is_blocking=not flags & os.O_NONBLOCK)
            request.give(sock.fileno(), replacing=number, close_on_exec=bool(flags & os.O_CLOEXEC))
        return sock

    def connecting(self, sock: socket.socket) -> None:
        self._connected.add(_name_of(sock))

    def _new(self, family: int, *, is_blocking: bool) -> socket.socket:
        sock = socket.socket(family)
        os.set_blocking(sock.fileno(), is_blocking)
        keep_on_loopback(sock)
        self._own.add(sock)
        return sock


def _name_of(sock: socket.socket) -> str:
    return linux.path_of(sock.fileno())
