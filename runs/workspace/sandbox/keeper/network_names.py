"""A command's DNS server. It forwards no query, since that would leak the name out of the sandbox.

Each name gets its own fake address. A connection to that address shows which name was meant.
"""

import socket
import struct
import zlib
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network

from .loop import Loop

_ADDRESSES = IPv4Network("198.18.0.0/15")  # Reserved for benchmarks by RFC 2544.
_RESERVED = 256
_MAX_NAMES = 65536
_TYPE_A = b"\0\1"
_NO_SUCH_NAME = 3
_TTL_SECONDS = 3600


class Names:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._names: dict[str, str] = {}
        self._servers: dict[tuple[int, str], socket.socket] = {}

    def name_of(self, address: str) -> str:
        """Returns the address itself if no name maps to it."""
        return self._names.get(address, address)

    def port(self, kind: int, loopback: str) -> int:
        """The server's port. The first call starts the server."""
        if not (server := self._servers.get((kind, loopback))):
            server = socket.socket(socket.AF_INET6 if ":" in loopback else socket.AF_INET, kind | socket.SOCK_NONBLOCK)
            server.bind((loopback, 0))
            if kind == socket.SOCK_STREAM:
                server.listen()
            serve = self._accept if kind == socket.SOCK_STREAM else self._reply
            self._loop.watch(server.fileno(), lambda _: serve(server))
            self._servers[kind, loopback] = server
        port: int = server.getsockname()[1]
        return port

    def _reply(self, server: socket.socket) -> None:
        with suppress(OSError):
            query, sender = server.recvfrom(4096)
            if answer := self.answer(query):
                server.sendto(answer, sender)

    def _accept(self, server: socket.socket) -> None:
        def read(_events: int) -> None:
            with suppress(OSError):
                if data := client.recv(4096):
                    unread.extend(data)
                    while len(unread) >= (end := 2 + int.from_bytes(unread[:2])):
                        answer = self.answer(bytes(unread[2:end]))
                        client.send(len(answer).to_bytes(2) + answer)
                        del unread[:end]
                    return
            self._loop.unwatch(client.fileno())
            client.close()

        with suppress(OSError):
            client, unread = server.accept()[0], bytearray()
            client.setblocking(False)
            self._loop.watch(client.fileno(), read)

    def answer(self, query: bytes) -> bytes:
        """The response, in RFC 1035's format. Empty if the input is not a query."""
        labels, end = [], 12
        while end < len(query) and 0 < (size := query[end]) < 64:
            labels.append(query[end + 1 : end + 1 + size])
            end += 1 + size
        if len(query) < end + 5 or query[end] or query[2] & 0x80 or end > 12 + 255:
            return b""
        name, record = b".".join(labels).decode("latin-1").lower(), b""
        exists = bool(name) and not name.endswith((".arpa", ".invalid")) and len(self._names) < _MAX_NAMES
        if exists and query[end + 1 : end + 3] == _TYPE_A:
            record = struct.pack("!HHHIH", 0xC00C, 1, 1, _TTL_SECONDS, 4) + self._address_for(name).packed
        flags = 0x8080 | (query[2] & 1) << 8 | (0 if exists else _NO_SUCH_NAME)
        return query[:2] + struct.pack("!5H", flags, 1, bool(record), 0, 0) + query[12 : end + 5] + record

    def _address_for(self, name: str) -> IPv4Address:
        if f".{name}".endswith(".localhost") or name == socket.gethostname().lower():
            return IPv4Address("127.0.0.1")
        number = zlib.crc32(name.encode())
        while True:
            address = _ADDRESSES[_RESERVED + number % (_ADDRESSES.num_addresses - _RESERVED)]
            if self._names.setdefault(str(address), name) == name:
                return address
            number += 1
