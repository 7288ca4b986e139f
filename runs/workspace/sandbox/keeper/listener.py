"""Receives a command's system calls, and passes each to the handlers that asked for it."""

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

_RECEIVE, _SET_FLAGS = 0xC0502100, 0x40082104
_SYNC_WAKE_UP = 1
_NOTIFICATION = struct.Struct("QI4xi12x6Q")
_EMPTY = bytes(_NOTIFICATION.size)


class Listener:
    def __init__(self, descriptor: int, loop: Loop, rules: Mapping[Handler, list[Rule]]) -> None:
        self._descriptor, self._loop = descriptor, loop
        self._calls: dict[int | None, tuple[str, dict[Handler, list[Rule]]]] = {}
        for handler, its_rules in rules.items():
            for rule in its_rules:
                if not rule.error:
                    self._calls.setdefault(NUMBERS[rule.call], (rule.call, {}))[1].setdefault(handler, []).append(rule)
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
        call, wanted = self._calls[number]
        handlers = (
            iter(wanted)
            if len(wanted) == 1
            else (handler for handler, rules in wanted.items() if any(rule.matches(args) for rule in rules))
        )
        Request(self._descriptor, id, pid, call, args, handlers).resume()
