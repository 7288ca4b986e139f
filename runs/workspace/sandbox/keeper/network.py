"""Limits a command to its run's own servers and to what the daemon allows, even if it ignores proxy variables.

The keeper makes each connection and sends each datagram itself, with its own copy of the socket and of the address.
"""

import errno
import itertools
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from . import linux, sockets
from .handler import Command, Handler
from .network_made import MadeSockets, keep_on_loopback
from .network_messages import (
    Message,
    address_at,
    address_for,
    family_of,
    host_and_port,
    loopback_like,
    message_of,
    report_sent,
)
from .network_names import Names
from .network_owners import OwnSockets, is_in_other_namespace, receivers, unmapped
from .request import Request, failure
from .seccomp import Rule, differs, equals, has_any, notify, refuse

PROXY_ADDRESS = ("198.18.0.1", 3128)
"""The address in the proxy variables. Nothing listens there: the daemon redirects each connection."""

_INTERNET = (socket.AF_INET, socket.AF_INET6)
_DNS_PORT, _FIRST_FREE_PORT = 53, 1024
_TYPE_BITS = 0xF
_CLONE_FILES, _CLONE_THREAD, _MSG_FASTOPEN = 0x400, 0x10000, 0x20000000
_SOURCE_ROUTES = ((0, 4), (41, 5), (41, 6), (41, 57))  # IP_OPTIONS, IPV6_2292RTHDR, IPV6_2292PKTOPTIONS, IPV6_RTHDR
_TCP_CLOSE = 7

Target = tuple[str, int]


class Network(Handler):
    """Its spec is None where there is no listener, and the command has only the proxy variables."""

    name = "network"

    def __init__(self, command: Command, spec: Any) -> None:
        super().__init__(command, spec)
        self._own, self._names = OwnSockets(spec["sockets"] if spec else ""), Names(self.loop)
        self._ids = itertools.count()
        self._asked: dict[int, tuple[Request, Target, Callable[[Target], None]]] = {}
        self._shares_descriptors = False
        self._made = MadeSockets(self._own)

    def rules(self) -> list[Rule]:
        if not self.spec:
            return []
        rules = refuse("socket", *(differs(0, each) for each in (socket.AF_UNIX, socket.AF_NETLINK, *_INTERNET)))
        kinds = (socket.SOCK_STREAM, socket.SOCK_DGRAM) if self.spec["copies"] else (socket.SOCK_STREAM,)
        for family in (equals(0, each) for each in _INTERNET):
            rules += refuse("socket", family, *(differs(1, kind, _TYPE_BITS) for kind in kinds))
            others = (differs(2, protocol) for protocol in (0, socket.IPPROTO_TCP, socket.IPPROTO_UDP))
            rules += refuse("socket", family, *others, error=errno.EPROTONOSUPPORT)
            rules += [] if self.spec["copies"] else notify("socket", family)
        for level, option in _SOURCE_ROUTES:
            rules += refuse("setsockopt", equals(1, level), equals(2, option), differs(4, 0))
        # With this flag a send also connects.
        rules += refuse("sendto sendmmsg", has_any(3, _MSG_FASTOPEN), error=errno.EOPNOTSUPP)
        rules += refuse("sendmsg", has_any(2, _MSG_FASTOPEN), error=errno.EOPNOTSUPP)
        if not self.spec["copies"]:
            return rules + notify("connect bind")
        rules += notify("bind connect listen sendmsg sendmmsg") + notify("sendto", differs(5, 0))
        # The flags of clone3 are in memory. The C library falls back to clone.
        rules += refuse("clone3", error=errno.ENOSYS)
        return rules + notify("clone", equals(0, _CLONE_FILES, _CLONE_FILES | _CLONE_THREAD))

    def handle(self, request: Request) -> None:
        if request.call == "clone":
            self._shares_descriptors = True
        elif request.call == "socket":
            self._made.make(request)
        elif request.call == "bind":
            self._note_bind(request)
        elif not self.spec["copies"]:
            self._connect_stream(request, None)
        else:
            is_alone = self._is_alone(request)  # First, so that the socket cannot change once it has been looked at.
            sock = request.socket()
            is_guarded = sock.family in _INTERNET and (sock.type == socket.SOCK_DGRAM or "send" not in request.call)
            if is_guarded or not is_alone:
                {"connect": self._connect, "listen": self._listen}.get(request.call, self._send)(request, sock)

    def receive(self, message: Any) -> None:
        id, error, target = message
        request, meant, proceed = self._asked.pop(id)
        try:
            if error or not request.is_waiting():
                raise failure(error or errno.EINTR)
            proceed(target or meant)
        except OSError as failed:
            request.finish(failed)

    def ended(self) -> None:
        self._own.remove_file()

    def _note_bind(self, request: Request) -> None:
        """Only records the bind; the call continues."""
        if not self.spec["copies"]:
            self._made.release(request)
        elif (sock := request.socket()).family in _INTERNET and sock.type == socket.SOCK_DGRAM:
            self._own.add(sock)

    def _is_alone(self, request: Request) -> bool:
        """Whether nothing else can put another socket under the descriptor's number while the caller waits."""
        return not self._shares_descriptors and os.stat(f"/proc/{request.pid}/task").st_nlink == 3

    def _ask(self, request: Request, kind: str, meant: Target, proceed: Callable[[Target], None], *more: Any) -> None:
        request.hold()
        self._asked[id := next(self._ids)] = request, meant, proceed
        self.send((kind, id, self._names.name_of(meant[0]), meant[1], *more))

    def _own_target(self, sock: socket.socket, host: str, port: int) -> Target | None:
        """The target that needs no approval, if any. Raises `ConnectionRefusedError` if nothing listens."""
        if is_in_other_namespace(sock):
            return host, port
        kind, is_local = sock.type, _is_local(host)
        found = receivers(kind, host, port) if is_local else []
        if found and kind == socket.SOCK_STREAM and not unmapped(host).is_loopback:
            # The run's servers answer only on loopback, where another program may have the same port.
            if self._own.holds(found + receivers(kind, loopback_like(host), port)):
                return loopback_like(host), port
        elif found and self._own.holds(found):
            return host, port
        if port == _DNS_PORT and (kind == socket.SOCK_DGRAM or not self.spec["copies"]):
            return loopback_like(host), self._names.port(kind, loopback_like(host))
        if is_local and not found:
            # The call is not made, since a firewall's rule could redirect it.
            raise failure(errno.ECONNREFUSED)
        return None

    def _connect(self, request: Request, sock: socket.socket) -> None:
        address = address_at(request, request.args[1], request.integer(2))
        if sock.family == socket.AF_NETLINK:
            request.finish(linux.call("connect", sock.fileno(), address[:4].ljust(12, b"\0"), 12))  # Only the kernel.
        elif family_of(address) == socket.AF_UNSPEC:  # This disconnects.
            request.finish(linux.call("connect", sock.fileno(), bytes(16), 16))
        elif sock.type == socket.SOCK_STREAM:
            self._connect_stream(request, sock)
        else:
            self._connect_datagrams(request, sock, *host_and_port(address))

    def _connect_stream(self, request: Request, copy: socket.socket | None) -> None:
        address = address_at(request, request.args[1], request.integer(2))
        if family_of(address) == socket.AF_NETLINK and not copy:
            request.succeed()  # An unconnected netlink socket sends to the kernel too.
            return
        meant, sock = host_and_port(address), copy or self._made.take(request, family_of(address))

        def proceed(target: Target) -> None:
            work = partial(sock.connect, address_for(sock, *target))
            if not copy:
                self._made.connecting(sock)
            if os.get_blocking(sock.fileno()):
                request.hold()
                self.loop.in_thread(work, request.finish)
            else:
                work()
                request.succeed()

        if sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _TCP_CLOSE:
            # Programs call `connect` again to get a connection's result. The kernel then ignores the address.
            proceed((loopback_like(meant[0]), 0))
            return
        if target := self._own_target(sock, *meant):
            proceed(target)
            return
        if not sock.getsockname()[1]:
            sock.bind(("", 0))
        self._ask(request, "connect", meant, proceed, sock.getsockname()[1], loopback_like(meant[0]))

    def _connect_datagrams(self, request: Request, sock: socket.socket, host: str, port: int) -> None:
        def proceed(target: Target) -> None:
            self._own.add(sock)  # For the replies.
            sock.connect(address_for(sock, *target))
            request.succeed()

        try:
            target = self._own_target(sock, host, port)
        except ConnectionRefusedError:
            if 0 < port < _FIRST_FREE_PORT:
                raise
            if not unmapped(host).is_loopback:
                self._connect_datagrams(request, sock, loopback_like(host), port)
                return
            target = host, port  # A client may start before its server.
        if target:
            proceed(target)
        else:
            self._ask(request, "probe", (host, port), proceed)

    def _listen(self, request: Request, sock: socket.socket) -> None:
        if sock.family in _INTERNET and not is_in_other_namespace(sock):
            host = unmapped(sock.getsockname()[0].partition("%")[0])
            if not (host.is_loopback or host.is_unspecified):
                self.send(("note", f"The sandbox refused a server on {host}. Listen on 127.0.0.1 or 0.0.0.0."))
                raise failure(errno.EACCES)
            if host.is_unspecified:
                keep_on_loopback(sock)
            self._own.add(sock)
        request.finish(linux.call("listen", sock.fileno(), request.integer(1)))

    def _send(self, request: Request, sock: socket.socket) -> None:
        if request.call == "sendmmsg" and not request.integer(2):
            request.succeed()
            return
        message = message_of(request)
        if sock.family == socket.AF_UNIX and message.address:
            self._deliver(request, sock, message, sockets.destination(self.command, request, message.address)[2:])
        elif sock.family not in _INTERNET or sock.type != socket.SOCK_DGRAM or not message.address:
            self._deliver(request, sock, message, None)
        else:
            meant = host_and_port(message.address)

            def proceed(target: Target) -> None:
                self._own.add(sock)
                self._deliver(request, sock, message, address_for(sock, *target))

            try:
                target = self._own_target(sock, *meant)
            except ConnectionRefusedError:  # Such a datagram is lost without an error.
                report_sent(request, len(message.data))
                return
            if target:
                proceed(target)
            else:
                self._ask(request, "datagram", meant, proceed)

    def _deliver(self, request: Request, sock: socket.socket, message: Message, to: Target | bytes | None) -> None:
        def send(flags: int = 0) -> int:
            return sock.sendmsg([message.data], message.control, message.flags | socket.MSG_NOSIGNAL | flags, to)

        may_block = os.get_blocking(sock.fileno()) and not message.flags & socket.MSG_DONTWAIT
        if may_block and (sock.family == socket.AF_UNIX or sock.type == socket.SOCK_STREAM):
            request.hold()
            self.loop.in_thread(send, partial(report_sent, request))
        else:
            report_sent(request, send(socket.MSG_DONTWAIT))


def _is_local(host: str) -> bool:
    if unmapped(host).is_loopback:
        return True
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.bind((host, 0))
        probe.connect((host, 9))  # Sends nothing. With `ip_nonlocal_bind` set, any IPv4 address can be bound.
        return not unmapped(host).is_multicast
    return False
