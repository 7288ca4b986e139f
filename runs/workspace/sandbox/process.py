"""The daemon's handle on a program that the launcher started."""

import asyncio
import atexit
import functools
import logging
import os
import resource
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Self

from harness_site.config import config
from harness_site.errors import Unavailable
from runs.workspace.sandbox.clock import Clock
from runs.workspace.sandbox.keeper.keeper import GRACE_SECONDS
from runs.workspace.sandbox.keeper.messages import EXITED, HEARTBEAT, LAUNCH, STOP, Channel, Launch

logger = logging.getLogger(__name__)

Sink = Callable[[bytes], None]

_CHUNK_BYTES = 1024 * 1024
_LAUNCH_SECONDS = 30
_OPEN_FILES = 10_240

may_run: ContextVar[Callable[[], bool]] = ContextVar("may_run", default=lambda: True)
"""Leased work sets this. While it is false, or this process is frozen, the programs that the work started pause."""


def keeper_command(code: str, *arguments: str) -> list[str]:
    """Runs code that imports `keeper` as a top-level package, so that the packages above it are not loaded."""
    code = f"import sys; sys.path.append(sys.argv.pop()); {code}"
    return [sys.executable, "-I", "-S", "-c", code, *arguments, os.path.dirname(__file__)]


@functools.cache
def _launcher() -> socket.socket:
    # macOS starts with 256, which is too few for the daemon's pipes and for many builds.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _OPEN_FILES:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, _OPEN_FILES) if hard > 0 else _OPEN_FILES, hard))
    ours, theirs = socket.socketpair()
    atexit.register(ours.close)
    with theirs:
        os.posix_spawn(
            sys.executable,
            keeper_command("from keeper.launcher import serve; serve(sys.argv[1])", tempfile.gettempdir()),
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
    except ConnectionError:  # The launcher was killed.
        _launcher.cache_clear()
        socket.send_fds(_launcher(), [b"."], descriptors)


class Peer:
    """The daemon's end of one of a keeper's handlers. Each command needs its own."""

    process: "Process"

    def __init__(self, name: str, spec: Any = None) -> None:
        self.name = name
        self.spec = spec
        """Anything that `marshal` takes, as messages are."""

    def send(self, message: Any) -> None:
        self.process.send(self.name, message)

    def receive(self, message: Any) -> None:
        """Called in the event loop."""

    def ended(self) -> None:
        """Called after the last message, also if the keeper was killed or could not start."""

    def current_notes(self) -> list[str]:
        """Notes for the model that are true only now, unlike `Process.notes`."""
        return []


class Process:
    """A program and all that it starts. Whoever starts one must `stop` it."""

    def __init__(self, control: socket.socket, launch: Launch, peers: Sequence[Peer]) -> None:
        self.launch = launch
        self.exit_code: int | None = None
        """Negative if a signal ended the program."""
        self.exited = asyncio.Event()
        """Set once the program itself has ended and its output has been delivered."""
        self.gone = asyncio.Event()
        """Set once all its descendants have ended too."""
        self.notes: list[str] = []
        """Sentences for the model, which `bash` shows after the output."""
        self.clock = Clock()
        """For its time limit."""
        self.cleanups: list[asyncio.Task[None]] = []
        """What its peers still do once it is gone. `stop` waits for these."""
        self._channel = Channel(control)
        self._loop = asyncio.get_running_loop()
        self._sinks: dict[int, Sink] = {}
        self.peers = {peer.name: peer for peer in peers}
        for peer in peers:
            peer.process = self

    @classmethod
    async def start(
        cls, launch: Launch, *, stdin: int, stdout: Sink, stderr: Sink | None, peers: Sequence[Peer] = ()
    ) -> Self:
        """Without a sink of its own, stderr shares stdout's pipe, which keeps their order."""
        control, theirs = socket.socketpair()
        control.setblocking(False)
        process, outputs = cls(control, launch, peers), []
        try:
            with theirs:
                for sink in filter(None, (stdout, stderr)):
                    outputs.append(process._pipe(sink))
                _request([theirs.fileno(), stdin, outputs[0], outputs[-1]])
                # On macOS, a socket that is closed before it has been received can be unusable on arrival.
                async with asyncio.timeout(_LAUNCH_SECONDS):
                    await process._loop.sock_recv(control, 1)
            process.send(LAUNCH, (launch, {peer.name: peer.spec for peer in peers}, config.lease_seconds / 2))
        except BaseException as error:
            process._close()
            if isinstance(error, TimeoutError):
                raise Unavailable("Harness's launcher did not answer. Try the command again.") from None
            raise
        finally:
            for output in outputs:
                os.close(output)
        process._read_output()
        process._loop.add_reader(control.fileno(), process._receive)
        process._send_heartbeats()
        return process

    def send(self, name: str, body: Any = None) -> None:
        if not self.gone.is_set():
            self._channel.send(name, body)
            if self._channel.unsent:
                self._loop.add_writer(self._channel.socket.fileno(), self._flush)

    def interrupt(self) -> None:
        """Send SIGTERM to all of its processes, and SIGKILL two seconds later."""
        self.send(STOP)

    async def stop(self) -> None:
        self.interrupt()
        # A process that waits on a dead disk, or that became root, can survive even SIGKILL.
        with suppress(TimeoutError):
            async with asyncio.timeout(GRACE_SECONDS + 3):
                await self.gone.wait()
                if self.cleanups:
                    await asyncio.wait(self.cleanups)

    def take_notes(self) -> list[str]:
        notes = [*self.notes, *(note for peer in self.peers.values() for note in peer.current_notes())]
        self.notes.clear()
        return list(dict.fromkeys(notes))

    def pause_output(self, seconds: float) -> None:
        """Let the pipes fill, which slows down a program that writes too much."""
        for pipe in self._sinks:
            self._loop.remove_reader(pipe)
        self._loop.call_later(seconds, self._read_output)

    def _send_heartbeats(self) -> None:
        if not self.gone.is_set():
            if may_run.get()():
                self.send(HEARTBEAT)
            self._loop.call_later(min(config.lease_seconds / 8, 1), self._send_heartbeats)

    def _pipe(self, sink: Sink) -> int:
        ours, theirs = os.pipe()
        os.set_blocking(ours, False)
        self._sinks[ours] = sink
        return theirs

    def _read_output(self) -> None:
        for pipe in self._sinks:
            self._loop.add_reader(pipe, self._read, pipe)

    def _read(self, pipe: int) -> None:
        with suppress(BlockingIOError):
            if data := os.read(pipe, _CHUNK_BYTES):
                self._sinks[pipe](data)
            else:
                self._close_pipe(pipe)

    def _close_pipe(self, pipe: int) -> None:
        self._loop.remove_reader(pipe)
        del self._sinks[pipe]
        os.close(pipe)

    def _flush(self) -> None:
        self._channel.flush()
        if not self._channel.unsent:
            self._loop.remove_writer(self._channel.socket.fileno())

    def _receive(self) -> None:
        for name, body in self._channel.receive():
            if name == EXITED:
                self._exit(*body)
            else:
                try:
                    self.peers[name].receive(body)
                except Exception:
                    logger.exception("A message from the keeper's %s handler failed", name)
        if self._channel.is_closed:
            self._exit(-9, False)

    def _exit(self, exit_code: int, has_children: bool) -> None:
        # One read empties a pipe. Waiting for its end would wait for any child that still holds it.
        for pipe in list(self._sinks):
            self._read(pipe)
        if self.exit_code is None:
            self.exit_code = exit_code
        self.exited.set()
        if not has_children:
            self._close()

    def _close(self) -> None:
        for pipe in list(self._sinks):
            self._close_pipe(pipe)
        self._loop.remove_reader(self._channel.socket.fileno())
        self._loop.remove_writer(self._channel.socket.fileno())
        self._channel.socket.close()
        self.gone.set()
        for peer in self.peers.values():
            peer.ended()
