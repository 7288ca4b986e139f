"""Which sockets would receive what is sent to a local address, and whether the run made them.

The kernel gives each socket a number, its cookie, which it never uses again.
"""

import errno
import functools
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address

_SO_COOKIE, _SO_NETNS_COOKIE = 57, 71
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP = 4, 20, 0x301
_ERROR, _DONE = 2, 3
_HEADER = struct.Struct("IHHII")
_LISTENING, _ANY_STATE = 1 << 10, 0xFFFFFFFF


def unmapped(address: str | bytes) -> IPv4Address | IPv6Address:
    parsed = ip_address(address)
    return (parsed.ipv4_mapped or parsed) if isinstance(parsed, IPv6Address) else parsed


def cookie_of(sock: socket.socket) -> int:
    return int(struct.unpack("Q", sock.getsockopt(socket.SOL_SOCKET, _SO_COOKIE, 8))[0])


def is_in_other_namespace(sock: socket.socket) -> bool:
    """A network namespace that a command made has no route out. Linux reports this only since 5.14."""
    with suppress(OSError):
        return sock.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8) != _own_namespace()
    return False


@functools.cache
def _own_namespace() -> bytes:
    with socket.socket(socket.AF_UNIX) as sock:
        return sock.getsockopt(socket.SOL_SOCKET, _SO_NETNS_COOKIE, 8)


def receivers(kind: int, host: str, port: int) -> list[int]:
    """The cookies of every listening TCP socket, or every UDP socket, that could receive traffic to this address."""
    wanted = unmapped(host)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _NETLINK_SOCK_DIAG) as kernel:
        # An IPv6 socket can receive IPv4 too.
        families = (socket.AF_INET6, socket.AF_INET) if wanted.version == 4 else (socket.AF_INET6,)
        bound = [each for family in families for each in _bound_to(kernel, family, kind, port)]
    return [cookie for address, cookie in bound if address == wanted or address.is_unspecified]


def _bound_to(
    kernel: socket.socket, family: int, kind: int, port: int
) -> Iterator[tuple[IPv4Address | IPv6Address, int]]:
    """See sock_diag(7), and `struct inet_diag_req_v2` and `inet_diag_msg` in linux/inet_diag.h."""
    protocol, states = (
        (socket.IPPROTO_TCP, _LISTENING) if kind == socket.SOCK_STREAM else (socket.IPPROTO_UDP, _ANY_STATE)
    )
    question = struct.pack("BB2xI", family, protocol, states) + struct.pack("!H46x", port)
    kernel.send(_HEADER.pack(_HEADER.size + len(question), _SOCK_DIAG_BY_FAMILY, _REQUEST_DUMP, 0, 0) + question)
    while data := kernel.recv(32768):
        while data:
            size, sort, *_ = _HEADER.unpack_from(data)
            body, data = data[_HEADER.size : size], data[(size + 3) & ~3 :]
            if sort in (_ERROR, _DONE):
                if any(body[:4]):
                    raise OSError(errno.ENOPROTOOPT, "This kernel does not list its sockets")
                return
            if body[4:6] == struct.pack("!H", port):
                low, high = struct.unpack_from("II", body, 44)
                yield unmapped(body[8:12] if family == socket.AF_INET else body[8:24]), high << 32 | low


class OwnSockets:
    """Each keeper lists its command's sockets in a file. The files of one run differ only after the last dot."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._known: set[int] = set()
        self._read_bytes: dict[str, int] = {}

    def add(self, sock: socket.socket) -> None:
        if (cookie := cookie_of(sock)) not in self._known:
            self._known.add(cookie)
            os.makedirs(os.path.dirname(self._path), exist_ok=True)
            with open(self._path, "ab") as file:
                file.write(struct.pack("Q", cookie))

    def holds(self, cookies: Iterable[int]) -> bool:
        if not self._known.issuperset(cookies):
            self._read_others()
        return self._known.issuperset(cookies)

    def remove_file(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._path)

    def _read_others(self) -> None:
        folder, prefix = os.path.split(self._path.rpartition(".")[0] + ".")
        with suppress(FileNotFoundError):
            for name in [name for name in os.listdir(folder) if name.startswith(prefix)]:
                with suppress(FileNotFoundError), open(f"{folder}/{name}", "rb") as file:
                    file.seek(start := self._read_bytes.get(name, 0))
                    data = file.read()
                    data = data[: len(data) & ~7]
                    self._read_bytes[name] = start + len(data)
                    self._known.update(cookie for (cookie,) in struct.iter_unpack("Q", data))
