"""Receives a command's system calls, and passes each to the handlers that asked for it."""

import errno
import fcntl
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

    def __init__(self, name: str) -> None:
        self.name = name
        self._rules: dict[Handler, list[Rule]] = {}
        self._tested: set[tuple[int, int]] = set()
        self._known: dict[tuple[int, ...], list[Handler]] = {}

    def add(self, handler: Handler, rule: Rule) -> None:
        self._rules.setdefault(handler, []).append(rule)
        self._tested.update((test.argument, test.mask) for test in rule.tests)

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
        self._calls: dict[int | None, _Call] = {}
        for handler, its_rules in rules.items():
            for rule in its_rules:
                if not rule.error:
                    self._calls.setdefault(NUMBERS[rule.call], _Call(rule.call)).add(handler, rule)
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
        call = self._calls[number]
        request = Request(self._descriptor, id, pid, call.name, args, iter(call.handlers(args)))
        if makes_existing_folder(request):
            request.fail(errno.EEXIST)
        else:
            request.start()
