"""A system call that waits for the keeper's answer."""

import errno
import fcntl
import os
import socket
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Protocol

from . import linux

AT_FDCWD = -100

_MAX_PATH_BYTES = 4096
_PATH_ENCODING = (sys.getfilesystemencoding(), sys.getfilesystemencodeerrors())
_SEND, _ID_VALID, _ADD_DESCRIPTOR = 0xC0182101, 0x40082102, 0x40182103
_RESPONSE = struct.Struct("QqiI")
_CONTINUE = 1

_interrupted: dict[int, tuple["Request", int]] = {}
"""By thread, a call that the keeper made and its result, which was not delivered because of a signal."""


class Receiver(Protocol):
    @property
    def is_record(self) -> bool: ...

    def handle(self, request: "Request") -> None: ...


class Request:
    """The command's other threads can change its memory and descriptors while it waits.

    So a guard that has read either must not let the call continue. It makes the call itself, with what it read.
    """

    def __init__(
        self, listener: int, id: int, pid: int, call: str, args: Sequence[int], receivers: Iterator[Receiver]
    ) -> None:
        self.call = call
        self.pid = pid
        """The id of the calling thread."""
        self.args = args
        """Six unsigned 64-bit numbers."""
        self._listener, self._id, self._receivers = listener, id, receivers
        self._is_open, self._is_held = True, False
        self._owned: list[int] = []
        self._sockets: dict[int, socket.socket] = {}
        self._strings: dict[int, str] = {}
        self._folders: dict[int, str] = {}

    def integer(self, argument: int) -> int:
        """An argument that is a C `int`, such as a descriptor."""
        return ((self.args[argument] & 0xFFFFFFFF) ^ 0x80000000) - 0x80000000

    def read(self, address: int, size: int) -> bytes:
        if len(data := linux.read_memory(self.pid, address, size) if size else b"") < size:
            raise failure(errno.EFAULT)
        return data

    def write(self, address: int, data: bytes) -> None:
        with open(f"/proc/{self.pid}/mem", "r+b", buffering=0) as memory:
            if not self.is_waiting():  # The pid may be another process's by now.
                raise failure(errno.ESRCH)
            os.pwrite(memory.fileno(), data, address)

    def string(self, argument: int) -> str:
        """Read once, so that every handler gets the same value."""
        if argument in self._strings:
            return self._strings[argument]
        for size in (256, _MAX_PATH_BYTES):
            text, end, _ = linux.read_memory(self.pid, self.args[argument], size).partition(b"\0")
            if end:
                return self._strings.setdefault(argument, text.decode(*_PATH_ENCODING))
        raise failure(errno.ENAMETOOLONG if len(text) == _MAX_PATH_BYTES else errno.EFAULT)

    def link(self, descriptor: int) -> str:
        """The link in /proc to one of the caller's descriptors, or for `AT_FDCWD` to its current folder."""
        return f"/proc/{self.pid}/cwd" if descriptor == AT_FDCWD else f"/proc/{self.pid}/fd/{descriptor}"

    def path(self, argument: int, folder_argument: int | None = None) -> str:
        """Absolute, with the links and `..` that the caller wrote. An empty path gives the descriptor's own."""
        if (path := self.string(argument)).startswith("/"):
            return path
        descriptor = AT_FDCWD if folder_argument is None else self.integer(folder_argument)
        if not (folder := self._folders.get(descriptor)):
            folder = self._folders[descriptor] = os.readlink(self.link(descriptor))
        return f"{folder.rstrip('/')}/{path}" if path else folder

    def own(self, descriptor: int) -> int:
        """Close this descriptor of the keeper's when the call has been answered."""
        self._owned.append(descriptor)
        return descriptor

    def descriptor(self, argument: int) -> int:
        return self.copy(self.integer(argument))

    def copy(self, descriptor: int) -> int:
        """Copy one of the caller's descriptors, until the call is answered. Needs `Enforcement.copies_descriptors`."""
        copy = self.own(linux.copy_descriptor(linux.process_of(self.pid), descriptor))
        if not self.is_waiting():  # The pid may be another process's by now.
            raise failure(errno.ESRCH)
        return copy

    def socket(self, argument: int = 0) -> socket.socket:
        """Like `copy`, and the same copy for every handler. It shares `O_NONBLOCK` with the caller's."""
        if argument not in self._sockets:
            self._sockets[argument] = socket.socket(fileno=self.descriptor(argument))
        return self._sockets[argument]

    def give(self, descriptor: int, *, replacing: int | None = None, close_on_exec: bool = True) -> int:
        """Put a copy of the keeper's descriptor in the caller, and return its number there."""
        order = struct.pack(
            "QIIII", self._id, replacing is not None, descriptor, replacing or 0, os.O_CLOEXEC * close_on_exec
        )
        number: int = fcntl.ioctl(self._listener, _ADD_DESCRIPTOR, bytearray(order))
        return number

    def is_waiting(self) -> bool:
        with suppress(OSError):
            fcntl.ioctl(self._listener, _ID_VALID, struct.pack("Q", self._id))
            return True
        return False

    def succeed(self, value: int = 0) -> None:
        self._answer(value, 0, 0)

    def fail(self, error: int) -> None:
        self._answer(0, -error, 0)

    def finish(self, outcome: int | OSError | None) -> None:
        """Answer with what the keeper's own call returned or raised."""
        if isinstance(outcome, OSError):
            self.fail(outcome.errno or errno.EIO)
        else:
            self.succeed(outcome or 0)

    def hold(self) -> None:
        """Leave the call waiting, until it is answered or resumed."""
        self._is_held = True

    def start(self) -> None:
        """Before Linux 5.19 a signal can restart a call that the keeper has made. It must not be made twice."""
        if self.pid in _interrupted:
            earlier, value = _interrupted.pop(self.pid)
            if (earlier.call, earlier.args) == (self.call, self.args):
                with suppress(OSError):
                    if all(self.string(index) == text for index, text in earlier._strings.items()):
                        self.succeed(value)
                        return
        self.resume()

    def resume(self) -> None:
        """Pass the call to the remaining handlers, and then to the kernel."""
        self._is_held = False
        for receiver in self._receivers:
            try:
                receiver.handle(self)
            except Exception as error:
                if not isinstance(error, OSError):
                    sys.excepthook(*sys.exc_info())
                if not receiver.is_record:
                    self.finish(error if isinstance(error, OSError) else failure(errno.EIO))
            if self._is_held or not self._is_open:
                return
        self._answer(0, 0, _CONTINUE)

    def _answer(self, value: int, error: int, flags: int) -> None:
        if not self._is_open:
            return
        self._is_open = False
        for copy in self._sockets.values():
            copy.detach()
        for descriptor in self._owned:
            os.close(descriptor)
        try:
            fcntl.ioctl(self._listener, _SEND, _RESPONSE.pack(self._id, value, error, flags))
        except OSError:
            if self._strings and not error and not flags:
                _interrupted[self.pid] = (self, value)


def failure(number: int) -> OSError:
    return OSError(number, os.strerror(number))
