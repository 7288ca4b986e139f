"""Receives a command's system calls, and passes each to the handlers that asked for it."""

import errno
import fcntl
import functools
import select
import struct
from collections.abc import Mapping
from contextlib import suppress

from .handler import Handler
from .loop import Loop
from .request import Request
from .seccomp import Rule
from .syscalls import NUMBERS
from .writes_calls import makes_existing_folder

_RECEIVE, _SET_FLAGS = 0xC0502100, 0x40082104
_SYNC_WAKE_UP = 1
_MAX_KNOWN = 256
_NOTIFICATION = struct.Struct("QI4xi12x6Q")
_EMPTY = bytes(_NOTIFICATION.size)


class _Call:
    """The handlers for one system call. The lookup is cached by the argument bits that their rules test."""

    def __init__(self, number: int, rules: Mapping[Handler, list[Rule]]) -> None:
        self.name = name = next(name for name, its_number in NUMBERS.items() if its_number == number)
        self._rules = {each: [r for r in its if r.call == name and not r.error] for each, its in rules.items()}
        self._tested = {(test.argument, test.mask) for its in self._rules.values() for r in its for test in r.tests}
        self._known: dict[tuple[int, ...], list[Handler]] = {}

    def handlers(self, args: list[int]) -> list[Handler]:
        key = tuple([args[argument] & mask for argument, mask in self._tested])
        if key not in self._known:
            if len(self._known) > _MAX_KNOWN:
                self._known.clear()
            self._known[key] = [each for each, rules in self._rules.items() if any(r.matches(args) for r in rules)]
        return self._known[key]


class Listener:
    def __init__(self, descriptor: int, loop: Loop, rules: Mapping[Handler, list[Rule]]) -> None:
        self._descriptor, self._loop = descriptor, loop
        self._call_of = functools.cache(lambda number: _Call(number, rules))
        with suppress(OSError):  # Since Linux 6.6, the caller and the keeper can take turns on one CPU.
            fcntl.ioctl(descriptor, _SET_FLAGS, _SYNC_WAKE_UP)
        loop.watch(descriptor, self._receive)

    def _receive(self, events: int) -> None:
        if not events & select.POLLIN:
            if events & select.POLLHUP:  # No process has the filter any more.
                self._loop.unwatch(self._descriptor)
            return
        try:
            id, pid, number, *args = _NOTIFICATION.unpack(fcntl.ioctl(self._descriptor, _RECEIVE, _EMPTY))
        except OSError:  # The caller was interrupted meanwhile.
            return
        call = self._call_of(number)
        request = Request(self._descriptor, id, pid, call.name, args, iter(call.handlers(args)))
        if makes_existing_folder(request):
            request.fail(errno.EEXIST)
        else:
            request.start()
