"""A system call filter: it denies the network, and stands in for what an older Landlock lacks.

The launcher loads this, so it imports only the standard library.
"""

import ctypes
import errno
import fcntl
import os
import select
import socket
import struct
from collections.abc import Collection
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING or __package__:
    from runs.workspace.sandbox import linux
else:
    import linux

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_NUMBERS = {  # On each of those, in that order.
    "add_key": (248, 217),
    "fcntl": (72, 25),
    "io_uring_setup": (425, 425),
    "ioctl": (16, 29),
    "keyctl": (250, 219),
    "kill": (62, 129),
    "open": (2, None),
    "openat": (257, 56),
    "openat2": (437, 437),
    "pidfd_open": (434, 434),
    "pidfd_send_signal": (424, 424),
    "prlimit64": (302, 261),
    "request_key": (249, 218),
    "rt_sigqueueinfo": (129, 138),
    "rt_tgsigqueueinfo": (297, 240),
    "seccomp": (317, 277),
    "socket": (41, 198),
    "socketpair": (53, 199),
    "tgkill": (234, 131),
    "tkill": (200, 130),
    "truncate": (76, 45),
}
_X32_CALLS = 0x40000000
_SET_OWNER = {"fcntl": (8, 15), "ioctl": (0x8901, 0x8902)}  # Each names a process that is to get SIGIO.
_RECEIVE, _SEND = 0xC0502100, 0xC0182101

# A filter is a list of classic BPF instructions, which test fields at these offsets.
Filter = list[bytes]
_NUMBER, _ARCHITECTURE, _FIRST, _SECOND, _THIRD = 0, 4, 16, 24, 32
_EQUALS, _AT_LEAST, _HAS_BITS = 0x15, 0x35, 0x45


def _instruction(code: int, value: int, skip_if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, 0, skip_if_false, value)


ALLOW = [_instruction(0x06, 0x7FFF0000)]
_ASK_KEEPER = [_instruction(0x06, 0x7FC00000)]
_REFUSE = [_instruction(0x06, 0x50000 | errno.EACCES)]
_ABSENT = [_instruction(0x06, 0x50000 | errno.ENOSYS)]


def _when(field: int, value: int, then: Filter, test: int = _EQUALS) -> Filter:
    return [_instruction(0x20, field), _instruction(test, value, len(then)), *then]


def _number(name: str) -> int | None:
    return _NUMBERS[name][list(_ARCHITECTURES).index(os.uname().machine)]


def _on(names: str, then: Filter) -> Filter:
    numbers = filter(None, map(_number, names.split()))
    return [instruction for number in numbers for instruction in _when(_NUMBER, number, then)]


def available() -> bool:
    return os.uname().machine in _ARCHITECTURES and os.path.exists("/proc/sys/kernel/seccomp")


def restrict(*, network: bool, stand_ins: Collection[str]) -> int:
    """With `signals` among the stand-ins, returns the descriptor for `judge_signal`."""
    # io_uring opens sockets unseen by this filter, and the kernel's keyring holds the user's credentials.
    checks = _when(_NUMBER, _X32_CALLS, _ABSENT, _AT_LEAST) + _on("io_uring_setup add_key request_key keyctl", _ABSENT)
    # Lowering another process's limits would end it as surely as a signal.
    checks += _on("prlimit64", _when(_FIRST, 0, ALLOW) + _REFUSE)
    if "sockets" in stand_ins:
        # A filter cannot see an address. A stream pair has none, but one end of a datagram pair can send anywhere.
        checks += _on("socket", _when(_FIRST, socket.AF_UNIX, _REFUSE))
        checks += _on("socketpair", _when(_SECOND, socket.SOCK_DGRAM, _REFUSE, _HAS_BITS))
    if not network:
        checks += _on(
            "socket", _when(_FIRST, socket.AF_UNIX, ALLOW) + _when(_FIRST, socket.AF_NETLINK, ALLOW) + _REFUSE
        )
    if "truncate" in stand_ins:
        checks += _on("truncate", _REFUSE) + _on("openat2", _ABSENT)
        for name, flags in (("open", _SECOND), ("openat", _THIRD)):
            # Landlock checks an open for writing. With both bits set, an open is for neither reading nor writing.
            writes = _when(flags, os.O_WRONLY, _when(flags, os.O_RDWR, _REFUSE, _HAS_BITS) + ALLOW, _HAS_BITS)
            writes += _when(flags, os.O_RDWR, ALLOW, _HAS_BITS)
            checks += _on(name, _when(flags, os.O_TRUNC, writes + _REFUSE, _HAS_BITS))
    if "signals" in stand_ins:
        checks += _on("kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo", _ASK_KEEPER)
        checks += _on("pidfd_open pidfd_send_signal", _ABSENT)
        for name, requests in _SET_OWNER.items():
            checks += _on(name, [step for request in requests for step in _when(_SECOND, request, _REFUSE)])
    program = _when(_ARCHITECTURE, _ARCHITECTURES[os.uname().machine], checks + ALLOW) + _ABSENT
    return install(program, listen="signals" in stand_ins)


def install(program: Filter, *, listen: bool) -> int:
    code = ctypes.create_string_buffer(b"".join(program))
    linux.gain_no_privileges()
    description = struct.pack("HP", len(program), ctypes.addressof(code))
    return linux.call("syscall", _number("seccomp"), 1, 8 * listen, description)  # SET_MODE_FILTER, NEW_LISTENER


def judge_signal(listener: int) -> None:
    """In a keeper: let a waiting signal through if it is for one of the keeper's descendants."""
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    if not any(events & select.POLLIN for _, events in waiting.poll(0)):
        return
    with suppress(OSError):  # The sender has ended meanwhile.
        notice = fcntl.ioctl(listener, _RECEIVE, bytes(80))
        # The target is in a register, so the sender cannot change it after the check.
        request, target = struct.unpack_from("Q24xi", notice)
        error = _objection(target)
        fcntl.ioctl(listener, _SEND, struct.pack("QqiI", request, 0, -error, not error))


def _objection(target: int) -> int:
    if target < -1:
        # A group cannot span sessions, and the sandbox's sessions hold nothing else.
        for pid in linux.descendants():
            with suppress(OSError):
                if os.getpgid(pid) == -target:
                    return 0
        return errno.ESRCH
    if target <= 0:
        return errno.EPERM if target else 0
    if not (ancestor := linux.parent_of(target)):
        return errno.ESRCH
    while ancestor not in (0, os.getpid()):
        ancestor = linux.parent_of(ancestor)
    return 0 if ancestor else errno.EPERM
