"""The keeper's own copy of what a command passed to `connect` or to one of the `send` calls."""

import errno
import socket
import struct
from typing import NamedTuple

from .network_owners import unmapped
from .request import Request, failure

MAX_SEND_BYTES = 1024 * 1024

_MAX_ADDRESS_BYTES, _MAX_CONTROL_BYTES, _MAX_PIECES = 128, 65536, 1024
_HEADER, _PIECE, _CONTROL = struct.Struct("QI4xQQQQ8x"), struct.Struct("QQ"), struct.Struct("Qii")
_RIGHTS = (socket.SOL_SOCKET, socket.SCM_RIGHTS)
# IP_TOS, IP_TTL, IP_PKTINFO, IPV6_PKTINFO, IPV6_HOPLIMIT, IPV6_TCLASS and UDP_SEGMENT. Others could name a route, or
# need a privilege that the keeper has and the command lacks.
_HARMLESS = {(0, 1), (0, 2), (0, 8), (41, 50), (41, 52), (41, 67), (17, 103)}


class Message(NamedTuple):
    address: bytes
    data: bytes
    control: list[tuple[int, int, bytes]]
    flags: int


def address_at(request: Request, pointer: int, size: int) -> bytes:
    if not 0 <= size <= _MAX_ADDRESS_BYTES:
        raise failure(errno.EINVAL)
    return request.read(pointer, size) if pointer else b""


def family_of(address: bytes) -> int:
    return int(struct.unpack_from("H", address.ljust(2, b"\0"))[0])


def host_and_port(address: bytes) -> tuple[str, int]:
    """An IPv4-mapped address is returned as IPv4. The unspecified address means loopback, as in the kernel."""
    family = family_of(address)
    if family not in (socket.AF_INET, socket.AF_INET6):
        raise failure(errno.EAFNOSUPPORT)
    if len(address) < (16 if family == socket.AF_INET else 24):
        raise failure(errno.EINVAL)
    host = unmapped(address[4:8] if family == socket.AF_INET else address[8:24])
    return loopback_like(str(host)) if host.is_unspecified else str(host), int.from_bytes(address[2:4])


def loopback_like(host: str) -> str:
    return "::1" if ":" in host else "127.0.0.1"


def address_for(sock: socket.socket, host: str, port: int) -> tuple[str, int]:
    if sock.family == socket.AF_INET and ":" in host:
        raise failure(errno.EAFNOSUPPORT)
    return f"::ffff:{host}" if sock.family == socket.AF_INET6 and ":" not in host else host, port


def message_of(request: Request) -> Message:
    """For `sendmmsg`, the first message. Data is cut one byte past `MAX_SEND_BYTES`, too long for any datagram."""
    args = request.args
    if request.call == "sendto":
        data = request.read(args[1], min(args[2], MAX_SEND_BYTES + 1))
        return Message(address_at(request, args[4], request.integer(5)), data, [], request.integer(3))
    name, name_size, pieces, count, control, control_size = _HEADER.unpack(request.read(args[1], _HEADER.size))
    if count > _MAX_PIECES or control_size > _MAX_CONTROL_BYTES:
        raise failure(errno.EMSGSIZE)
    data = b""
    for start, size in _PIECE.iter_unpack(request.read(pieces, count * _PIECE.size)):
        data += request.read(start, min(size, MAX_SEND_BYTES + 1 - len(data)))
    return Message(
        address_at(request, name, min(name_size, _MAX_ADDRESS_BYTES)),
        data,
        _control(request, request.read(control, control_size)),
        request.integer(2 if request.call == "sendmsg" else 3),
    )


def _control(request: Request, data: bytes) -> list[tuple[int, int, bytes]]:
    kept = []
    while len(data) >= _CONTROL.size:
        size, level, kind = _CONTROL.unpack_from(data)
        if not _CONTROL.size <= size <= len(data):
            raise failure(errno.EINVAL)
        body, data = data[_CONTROL.size : size], data[(size + 7) & ~7 :]
        if (level, kind) == _RIGHTS:
            copies = [request.copy(number) for (number,) in struct.iter_unpack("i", body[: len(body) & ~3])]
            kept.append((level, kind, struct.pack(f"{len(copies)}i", *copies)))
        elif (level, kind) in _HARMLESS:
            kept.append((level, kind, body))
    return kept


def report_sent(request: Request, outcome: int | OSError) -> None:
    if isinstance(outcome, OSError) or request.call != "sendmmsg":
        request.finish(outcome)
        return
    try:
        request.write(request.args[1] + _HEADER.size, struct.pack("I", outcome))
    except OSError as error:
        request.finish(error)
    else:
        request.succeed(1)  # The caller sends the others again, as it must after any short count.
