"""The daemon's handle on a program that the launcher started."""

import asyncio
import atexit
import functools
import marshal
import os
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Self

from harness_site.config import config
from runs.workspace.sandbox import launcher

Sink = Callable[[bytes], None]

_CHUNK_BYTES = 1024 * 1024

may_go_on: ContextVar[Callable[[], bool]] = ContextVar("may_go_on", default=lambda: True)
"""Leased work sets this. While it is false, or this process is frozen, the programs that the work started pause."""


@functools.cache
def _launcher() -> socket.socket:
    ours, theirs = socket.socketpair()
    atexit.register(ours.close)
    with theirs:
        os.posix_spawn(
            sys.executable,
            [sys.executable, "-E", "-S", launcher.__file__],
            {name: os.environ[name] for name in ("LD_LIBRARY_PATH", "LANG") if name in os.environ},
            file_actions=[
                (os.POSIX_SPAWN_DUP2, theirs.fileno(), 0),
                (os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_RDWR, 0),
            ],
            setsigmask=(),
        )
    return ours


def _request(descriptors: list[int]) -> None:
    try:
        socket.send_fds(_launcher(), [b"."], descriptors)
    except ConnectionError:  # Somebody ended the launcher.
        _launcher.cache_clear()
        socket.send_fds(_launcher(), [b"."], descriptors)


class Process:
    """A program and all that it starts. Whoever starts one must `stop` it."""

    def __init__(self, control: socket.socket) -> None:
        self.exit_code: int | None = None
        """Negative if a signal ended the program."""
        self.exited = asyncio.Event()
        """Set once the program itself has ended and its output has been delivered."""
        self.gone = asyncio.Event()
        """Set once nothing that it started runs either."""
        self._control = control
        self._loop = asyncio.get_running_loop()
        self._sinks: dict[int, Sink] = {}

    @classmethod
    async def start(cls, launch: launcher.Launch, *, stdin: int, stdout: Sink, stderr: Sink | None) -> Self:
        """Without a sink of its own, stderr shares stdout's pipe, which keeps their order."""
        control, theirs = socket.socketpair()
        control.setblocking(False)
        process, outputs = cls(control), []
        try:
            with theirs:
                for sink in filter(None, (stdout, stderr)):
                    outputs.append(process._pipe(sink))
                _request([theirs.fileno(), stdin, outputs[0], outputs[-1]])
            data = marshal.dumps((dict[str, Any](launch), config.lease_seconds / 2))
            await process._loop.sock_sendall(control, b"%d\n%b" % (len(data), data))
        except BaseException:
            process._close()
            raise
        finally:
            for output in outputs:
                os.close(output)
        process._listen()
        process._loop.add_reader(control.fileno(), process._hear)
        process._beat()
        return process

    def interrupt(self) -> None:
        """SIGTERM to all of it, and SIGKILL two seconds later."""
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_WR)

    async def stop(self) -> None:
        self.interrupt()
        # A process that waits on a dead disk, or that became root, can outlast even SIGKILL.
        with suppress(TimeoutError):
            async with asyncio.timeout(launcher.GRACE_SECONDS + 3):
                await self.gone.wait()

    def pause_output(self, seconds: float) -> None:
        """Let the pipes fill, which holds back a program that floods them."""
        for pipe in self._sinks:
            self._loop.remove_reader(pipe)
        self._loop.call_later(seconds, self._listen)

    def _beat(self) -> None:
        if not self.gone.is_set():
            if may_go_on.get()():
                with suppress(OSError):
                    self._control.send(b".")
            self._loop.call_later(min(config.lease_seconds / 8, 1), self._beat)

    def _pipe(self, sink: Sink) -> int:
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        self._sinks[ours] = sink
        return theirs

    def _listen(self) -> None:
        for pipe in self._sinks:
            self._loop.add_reader(pipe, self._read, pipe)

    def _read(self, pipe: int) -> None:
        with suppress(BlockingIOError):
            if data := os.read(pipe, _CHUNK_BYTES):
                self._sinks[pipe](data)
            else:
                self._drop(pipe)

    def _drop(self, pipe: int) -> None:
        self._loop.remove_reader(pipe)
        del self._sinks[pipe]
        os.close(pipe)

    def _hear(self) -> None:
        report = []
        with suppress(ConnectionError):
            report = self._control.recv(64).split()
        # One read empties a pipe. Waiting for its end would wait for any child that still holds it.
        for pipe in list(self._sinks):
            self._read(pipe)
        if self.exit_code is None:
            self.exit_code = int(report[0]) if report else -9
        self.exited.set()
        if report[1:] != [b"1"]:
            self._close()

    def _close(self) -> None:
        for pipe in list(self._sinks):
            self._drop(pipe)
        self._loop.remove_reader(self._control.fileno())
        self._control.close()
        self.gone.set()
