"""Landlock, seccomp and capabilities as system calls. The launcher loads this, so it imports only the stdlib.

The bindings on PyPI each lack something that is needed: Landlock's scopes, its Unix socket right, or older kernels.
"""

import ctypes
import errno
import os
import socket
import stat
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

# The versions of Landlock that brought each protection.
TRUNCATE_ABI, SCOPES_ABI, UNIX_SOCKETS_ABI = 3, 6, 9

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _MAKE_CHAR, _MAKE_BLOCK = 1, 2, 4, 8, 1 << 6, 1 << 11
_TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 14, 1 << 15, 1 << 16
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _RESOLVE_UNIX
_RIGHTS = {
    "list": _READ_DIR,
    "read": _EXECUTE | _READ_FILE | _READ_DIR,
    "write": ~(_MAKE_CHAR | _MAKE_BLOCK),
    "share": ~(_MAKE_CHAR | _MAKE_BLOCK | _READ_DIR | _RESOLVE_UNIX),
}
_RIGHTS_KNOWN = {1: 13, 2: 14, 3: 15, 5: 16, 9: 17}
"""How many file rights Landlock has had since each version."""

# chown, dac_override, fowner, fsetid and net_bind_service: what builds that run as root count on.
_KEPT_CAPABILITIES = sum(1 << number for number in (0, 1, 3, 4, 10))


class _Machine(NamedTuple):
    """The numbers by which seccomp knows a processor and its system calls."""

    arch: int
    socket: int
    socketpair: int
    keyring: tuple[int, ...]


_MACHINES = {
    "x86_64": _Machine(0xC000003E, socket=41, socketpair=53, keyring=(248, 249, 250)),
    "aarch64": _Machine(0xC00000B7, socket=198, socketpair=199, keyring=(217, 218, 219)),
}
_IO_URING_SETUP = 425
_X32_CALLS = 0x40000000

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | bytes | ctypes.Array[ctypes.c_char] | None) -> int:
    result: int = _libc[function](*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function} {arguments[0]!r}: {os.strerror(ctypes.get_errno())}")
    return result


def landlock_abi() -> int:
    try:
        return _call("syscall", 444, None, 0, 1)  # landlock_create_ruleset, asked for its version
    except OSError:
        return 0


def has_seccomp() -> bool:
    return os.uname().machine in _MACHINES and os.path.exists("/proc/sys/kernel/seccomp")


def adopt_orphans() -> None:
    _call("prctl", 36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER


def die_with_parent() -> None:
    _call("prctl", 1, 9, 0, 0, 0)  # PR_SET_PDEATHSIG, SIGKILL


def descendants(ancestor: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with suppress(OSError, IndexError), open(f"/proc/{pid}/stat", "rb") as file:
            children.setdefault(int(file.read().rpartition(b")")[2].split()[1]), []).append(int(pid))
    found = [ancestor]
    for parent in found:
        found.extend(children.pop(parent, ()))
    return found[1:]


def restrict_files(rules: Iterable[tuple[str, str]], abi: int) -> None:
    handled = (1 << max(count for since, count in _RIGHTS_KNOWN.items() if since <= abi)) - 1
    scopes = 0b11 if abi >= SCOPES_ABI else 0  # Abstract sockets and signals.
    ruleset = _call("syscall", 444, struct.pack("3Q", handled, 0, scopes), 24, 0)
    for path, access in rules:
        try:
            target = os.open(path, os.O_PATH)
        except OSError:
            continue
        # Each path was resolved when it was chosen. A link in it now would lead somewhere that nobody granted.
        if os.readlink(f"/proc/self/fd/{target}") == path:
            possible = handled if stat.S_ISDIR(os.fstat(target).st_mode) else handled & _FILE_RIGHTS
            if rights := _RIGHTS[access] & possible:
                _call("syscall", 445, ruleset, 1, struct.pack("=Qi", rights, target), 0)  # landlock_add_rule
        os.close(target)
    _gain_no_privileges()
    _call("syscall", 446, ruleset, 0)  # landlock_restrict_self
    _drop_capabilities()


def _gain_no_privileges() -> None:
    _call("prctl", 38, 1, 0, 0, 0)  # PR_SET_NO_NEW_PRIVS


def _drop_capabilities() -> None:
    """Root could otherwise load a kernel module, read memory or open raw sockets."""
    header, sets = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), ctypes.create_string_buffer(24)
    _call("capget", header, sets)
    kept = struct.unpack("6I", sets.raw)[1] & _KEPT_CAPABILITIES
    _call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))


# A seccomp filter is a list of classic BPF instructions, which these build.
Filter = list[bytes]
_NUMBER, _ARCH, _FIRST, _SECOND = 0, 4, 16, 24
_EQUALS, _AT_LEAST, _HAS_BITS = 0x15, 0x35, 0x45


def _instruction(code: int, value: int, if_true: int = 0, if_false: int = 0) -> bytes:
    return struct.pack("HBBI", code, if_true, if_false, value)


def _when(field: int, value: int, then: Filter, test: int = _EQUALS) -> Filter:
    return [_instruction(0x20, field), _instruction(test, value, 0, len(then)), *then]


def _fail(number: int) -> Filter:
    return [_instruction(0x06, 0x50000 | number)]


_ALLOW = [_instruction(0x06, 0x7FFF0000)]


def restrict_calls(*, network: bool, unix_sockets: bool) -> None:
    machine = _MACHINES[os.uname().machine]
    refuse, absent = _fail(errno.EACCES), _fail(errno.ENOSYS)
    sockets = _when(_FIRST, socket.AF_UNIX, _ALLOW if unix_sockets else refuse)
    if not network:
        sockets += _when(_FIRST, socket.AF_NETLINK, _ALLOW) + refuse
    checks = _when(_NUMBER, _X32_CALLS, absent, _AT_LEAST) + _when(_NUMBER, machine.socket, sockets)
    # io_uring opens sockets unseen by this filter, and the kernel's keyring holds the user's credentials.
    for number in (_IO_URING_SETUP, *machine.keyring):
        checks += _when(_NUMBER, number, absent)
    if not unix_sockets:
        # One end of a datagram pair can still send to any address.
        checks += _when(_NUMBER, machine.socketpair, _when(_SECOND, socket.SOCK_DGRAM, refuse, _HAS_BITS))
    program = _when(_ARCH, machine.arch, checks + _ALLOW) + absent
    code = ctypes.create_string_buffer(b"".join(program))
    _gain_no_privileges()
    _call("prctl", 22, 2, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)  # PR_SET_SECCOMP
