"""Turns rules about system calls into a seccomp filter."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from . import linux
from .syscalls import ARCHITECTURE, NUMBERS

WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC

_ALL_BITS = 0xFFFFFFFF
_X32_CALLS = 0x40000000
_NEW_LISTENER, _WAIT_KILLABLE_RECV = 8, 32

# Classic BPF instructions, the offsets of the fields that they load, and the filter's verdicts.
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_INSTRUCTION = struct.Struct("HBBI")
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_ALLOW, _NOTIFY, _ERRNO = 0x7FFF0000, 0x7FC00000, 0x50000


class Test(NamedTuple):
    """A test of the low 32 bits of an argument. Arguments are counted from 0."""

    argument: int
    mask: int
    value: int
    is_equal: bool


def equals(argument: int, value: int, mask: int = _ALL_BITS) -> Test:
    return Test(argument, mask, value & mask, True)


def differs(argument: int, value: int, mask: int = _ALL_BITS) -> Test:
    return Test(argument, mask, value & mask, False)


def has_any(argument: int, bits: int) -> Test:
    return differs(argument, 0, bits)


class Rule(NamedTuple):
    call: str
    tests: tuple[Test, ...]
    error: int
    """0 notifies the keeper. With -1 the call succeeds and does nothing."""

    def matches(self, arguments: Sequence[int]) -> bool:
        return all((arguments[argument] & mask == value) == is_equal for argument, mask, value, is_equal in self.tests)


def notify(calls: str, *tests: Test) -> list[Rule]:
    """Notify on each of these space-separated calls, when all the tests hold."""
    return refuse(calls, *tests, error=0)


def notify_writing_opens() -> list[Rule]:
    return notify("open", has_any(1, WRITING)) + notify("openat", has_any(2, WRITING))


def refuse(calls: str, *tests: Test, error: int = errno.EACCES) -> list[Rule]:
    """A refusal takes precedence over any notification."""
    return [Rule(call, tests, error) for call in calls.split() if NUMBERS[call] is not None]


def available() -> bool:
    return bool(ARCHITECTURE) and os.path.exists("/proc/sys/kernel/seccomp")


def install(rules: Iterable[Rule], *, listen: bool, is_guard: bool) -> int:
    return load(compiled(rules, is_guard=is_guard), listen=listen)


def load(program: bytes, *, listen: bool) -> int:
    """Apply the filter to this thread and its descendants, and return the listener."""
    code = ctypes.create_string_buffer(program)
    description = struct.pack("HP", len(program) // 8, ctypes.addressof(code))

    def attempt(flags: int) -> int:
        return linux.call("syscall", NUMBERS["seccomp"], 1, flags, description)  # SET_MODE_FILTER

    linux.gain_no_privileges()
    if not listen:
        return attempt(0)
    try:
        # Once the keeper has a call, only a fatal signal interrupts it. Programs expect no EINTR from `mkdir`.
        return attempt(_NEW_LISTENER | _WAIT_KILLABLE_RECV)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Before Linux 5.19.
            raise
        return attempt(_NEW_LISTENER)


def compiled(rules: Iterable[Rule], *, is_guard: bool) -> bytes:
    """The rules do not know the numbers of 32-bit calls, so a guard refuses them all."""
    foreign = _ERRNO | errno.ENOSYS if is_guard else _ALLOW
    blocks: dict[str, bytes] = {}
    for rule in sorted(dict.fromkeys(rules), key=lambda rule: not rule.error):
        code = _step(_RETURN, _ERRNO | max(rule.error, 0) if rule.error else _NOTIFY)
        for argument, mask, value, is_equal in rule.tests:
            skips = (0, len(code) // 8) if is_equal else (len(code) // 8, 0)
            code = _step(_LOAD, _ARGUMENTS + 8 * argument) + _step(_AND, mask) + _step(_IF_EQUAL, value, *skips) + code
        blocks[rule.call] = blocks.get(rule.call, b"") + code
    allow = _step(_RETURN, _ALLOW)
    program = [_step(_LOAD, _ARCHITECTURE), _step(_IF_EQUAL, ARCHITECTURE, 1, 0), _step(_RETURN, foreign)]
    program += [_step(_LOAD, _NUMBER), _step(_IF_AT_LEAST, _X32_CALLS, 0, 1), _step(_RETURN, foreign)]
    for call, code in blocks.items():
        program += [_step(_IF_EQUAL, NUMBERS[call] or 0, 0, len(code) // 8 + 1), code, allow]
    return b"".join([*program, allow])


def _step(code: int, value: int, skip_if_true: int = 0, skip_if_false: int = 0) -> bytes:
    return _INSTRUCTION.pack(code, skip_if_true, skip_if_false, value)
