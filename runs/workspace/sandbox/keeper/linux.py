"""Landlock and capabilities as system calls.

The bindings on PyPI each lack something that is needed: Landlock's scopes, its Unix socket right, or older kernels.
"""

import ctypes
import functools
import os
import stat
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from .syscalls import NUMBERS

IS_LINUX = sys.platform == "linux"
RUN_PREFIX = "keeper-"

# The versions of Landlock that brought each protection.
MOVES_ABI, TRUNCATE_ABI, SCOPES_ABI, UNIX_SOCKETS_ABI = 2, 3, 6, 9

_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _MAKE_CHAR, _MAKE_BLOCK = 1, 2, 4, 8, 1 << 6, 1 << 11
_TRUNCATE, _IOCTL_DEV, _RESOLVE_UNIX = 1 << 14, 1 << 15, 1 << 16
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV | _RESOLVE_UNIX
_RIGHTS = {
    "list": _READ_DIR,
    "read": _EXECUTE | _READ_FILE | _READ_DIR,
    "carved": _EXECUTE | _READ_FILE | _READ_DIR,
    "protect": 0,
    "peek": _READ_FILE,
    "write": ~(_MAKE_CHAR | _MAKE_BLOCK),
    "share": ~(_MAKE_CHAR | _MAKE_BLOCK | _READ_DIR | _RESOLVE_UNIX),
}
_RIGHTS_KNOWN = {1: 13, 2: 14, 3: 15, 5: 16, 9: 17}
"""How many file rights Landlock has had since each version."""

# chown, dac_override, fowner, fsetid and net_bind_service: what builds that run as root need.
_KEPT_CAPABILITIES = sum(1 << number for number in (0, 1, 3, 4, 10))

_libc = ctypes.CDLL(None, use_errno=True)
_VECTOR, _ONE = struct.Struct("2Q"), ctypes.c_ulong(1)


def call(function: str, *arguments: int | bytes | ctypes.Array[ctypes.c_char] | None) -> int:
    values = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(_libc, function)(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{function} {arguments[0]!r}: {os.strerror(ctypes.get_errno())}")
    return result


def landlock_abi() -> int:
    try:
        return call("syscall", 444, None, 0, 1)  # landlock_create_ruleset, asked for its version
    except OSError:
        return 0


def adopt_orphans() -> None:
    call("prctl", 36, 1, 0, 0, 0)  # PR_SET_CHILD_SUBREAPER


def die_with_parent() -> None:
    call("prctl", 1, 9, 0, 0, 0)  # PR_SET_PDEATHSIG, SIGKILL


def set_name(name: str) -> None:
    call("prctl", 15, name.encode(), 0, 0, 0)  # PR_SET_NAME


def copy_descriptor(pid: int, descriptor: int) -> int:
    process = os.pidfd_open(pid)
    try:
        return call("syscall", NUMBERS["pidfd_getfd"], process, descriptor, 0)
    finally:
        os.close(process)


def path_of(descriptor: int) -> str:
    """The real path of one of this process's descriptors, as it is now."""
    return os.readlink(str(descriptor), dir_fd=_own_descriptors())


@functools.cache
def _own_descriptors() -> int:
    """This descriptor is valid for one process only, so do not fork after calling this."""
    return os.open("/proc/self/fd", os.O_PATH)


class Status(NamedTuple):
    name: bytes
    parent: int
    group: int
    threads: int


def read(path: str) -> bytes:
    """A small file in /proc, or nothing if its process has ended."""
    with suppress(OSError):
        file = os.open(path, os.O_RDONLY)
        try:
            return os.read(file, 8192)
        finally:
            os.close(file)
    return b""


@functools.lru_cache(4)
def _buffer(size: int) -> tuple[ctypes.Array[ctypes.c_char], bytes]:
    """With its `iovec`. Only the loop's thread reads a command's memory."""
    data = (ctypes.c_char * size)()
    return data, _VECTOR.pack(ctypes.addressof(data), size)


def read_memory(pid: int, address: int, size: int) -> bytes:
    """Returns as much of the range as is mapped."""
    data, here = _buffer(size)
    if (count := _libc.process_vm_readv(pid, here, _ONE, _VECTOR.pack(address, size), _ONE, None)) >= 0:
        return data.raw[:count]
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:  # Slower, but older containers refuse the call above.
        with suppress(OSError, OverflowError):
            return os.pread(memory.fileno(), size, address)
        return b""


def numbers_in(path: str, *names: bytes) -> list[int]:
    """From a file in /proc that has lines such as `Name: 12 kB`. 0 for a missing name."""
    text = b"\n" + read(path)
    return [int((text.partition(b"\n%b:" % name)[2].split(None, 1) or [b"0"])[0]) for name in names]


def descriptor_facts(pid: int, descriptor: int) -> dict[str, str]:
    lines = (line.partition(":") for line in os.fsdecode(read(f"/proc/{pid}/fdinfo/{descriptor}")).splitlines())
    return {name: value.strip() for name, _, value in lines}


def status_of(pid: int) -> Status | None:
    name, _, rest = read(f"/proc/{pid}/stat").partition(b"(")[2].rpartition(b")")
    fields = rest.split(None, 18)
    return Status(name, int(fields[1]), int(fields[2]), int(fields[17])) if fields else None


def process_of(thread: int) -> int:
    return numbers_in(f"/proc/{thread}/status", b"Tgid")[0]


def umask_of(thread: int) -> int:
    return int(str(numbers_in(f"/proc/{thread}/status", b"Umask")[0]), 8)


def is_descendant(pid: int) -> bool:
    while status := status_of(pid):
        if (pid := status.parent) == os.getpid():
            return True
    return False


def descendants() -> dict[int, Status]:
    return _below(_processes(), [os.getpid()])


def run_processes() -> dict[int, Status]:
    """The descendants of this keeper, and of the launcher's other keepers that have its run's name."""
    processes, keepers = _processes(), [os.getpid()]
    if (own := processes[os.getpid()]).name.startswith(RUN_PREFIX.encode()):
        keepers = [pid for pid, status in processes.items() if (status.name, status.parent) == (own.name, own.parent)]
    return _below(processes, keepers)


def _processes() -> dict[int, Status]:
    return {pid: status for pid in map(int, filter(str.isdigit, os.listdir("/proc"))) if (status := status_of(pid))}


def _below(processes: dict[int, Status], tops: list[int]) -> dict[int, Status]:
    children: dict[int, list[int]] = {}
    for pid, status in processes.items():
        children.setdefault(status.parent, []).append(pid)
    found = list(tops)
    for parent in found:
        found.extend(children.pop(parent, ()))
    return {pid: processes[pid] for pid in found[len(tops) :]}


def restrict_files(rules: Iterable[tuple[str, str]], abi: int) -> None:
    handled = (1 << max(count for since, count in _RIGHTS_KNOWN.items() if since <= abi)) - 1
    scopes = 0b11 if abi >= SCOPES_ABI else 0  # Abstract sockets and signals.
    ruleset = call("syscall", 444, struct.pack("3Q", handled, 0, scopes), 24, 0)
    # There can be hundreds of rules, and `call` converts its arguments slowly.
    syscall = _libc["syscall"]
    syscall.argtypes = (ctypes.c_long, ctypes.c_long, ctypes.c_long, ctypes.c_char_p, ctypes.c_long)
    for path, access in rules:
        try:
            target = os.open(path, os.O_PATH)
        except OSError:
            continue
        # Each path was resolved when it was chosen. A link in it now would point to a place that was not granted.
        if path_of(target) == path:
            possible = handled if stat.S_ISDIR(os.fstat(target).st_mode) else handled & _FILE_RIGHTS
            rights = _RIGHTS[access] & possible
            if rights and syscall(445, ruleset, 1, struct.pack("=Qi", rights, target), 0):  # landlock_add_rule
                raise OSError(ctypes.get_errno(), f"Landlock refused {path}: {os.strerror(ctypes.get_errno())}")
        os.close(target)
    gain_no_privileges()
    call("syscall", 446, ruleset, 0)  # landlock_restrict_self
    _drop_capabilities()


def gain_no_privileges() -> None:
    call("prctl", 38, 1, 0, 0, 0)  # PR_SET_NO_NEW_PRIVS


def _drop_capabilities() -> None:
    """Root could otherwise load a kernel module, read memory or open raw sockets."""
    header, sets = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), ctypes.create_string_buffer(24)
    call("capget", header, sets)
    kept = struct.unpack("6I", sets.raw)[1] & _KEPT_CAPABILITIES
    call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))
