"""The parent of one program. It stays outside the sandbox, runs the handlers, and reports the exit code.

It ends all that the program started when the control socket closes, which the kernel does if Harness is killed. The
program is paused while no heartbeat arrives, since another process may be taking over its work.
"""

import os
import select
import signal
import socket
import time
from contextlib import suppress
from typing import Any

from . import linux
from .child import exec_confined
from .filters import filter_for
from .handler import Command, Handler
from .listener import Listener
from .loop import Loop
from .messages import EXITED, FILTER, HEARTBEAT, STOP, Channel, Launch, Message

GRACE_SECONDS = 2


class Keeper:
    def __init__(self, control: socket.socket, streams: list[int]) -> None:
        self._channel = Channel(control)
        messages = self._channel.wait()
        launch, specs, self._pause_after_seconds = messages[0][1]
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if linux.IS_LINUX:
            linux.adopt_orphans()
            if "run" in launch:
                linux.set_name(launch["run"])
        # The fork comes first, so that the child confines itself while the handlers start.
        child, theirs = socket.socketpair()
        self._pid = os.fork()
        if self._pid == 0:
            control.close()
            child.close()
            exec_confined(launch, streams, theirs)
        for stream in (*streams, theirs.detach()):
            os.close(stream)

        control.setblocking(False)
        self._is_running, self._is_paused, self._is_stopping = True, False, False
        self._exit_code: int | None = None
        self._last_heartbeat, self._loop = time.monotonic(), Loop()
        self._loop.on_signal(signal.SIGCHLD, self._reap)
        self._loop.on_signal(signal.SIGTERM, self._stop)
        self._watch_channel()
        command = Command(launch, specs, self._pid, self._loop, self._send, self._kill)
        names = sorted(specs, key=lambda name: not Handler.kinds[name].is_record)
        self._handlers = {name: Handler.kinds[name](command, specs[name]) for name in names}
        with child, suppress(ConnectionError):  # The child could not start, and has reported why.
            self._give_filter(child, launch)
        self._handle(messages[1:])

    def _give_filter(self, child: socket.socket, launch: Launch) -> None:
        rules = {handler: handler.rules() for handler in self._handlers.values()}
        Channel(child).send(FILTER, tuple(wanted := filter_for(launch, rules)))
        number, listeners, _, _ = socket.recv_fds(child, 16, 1)
        if number and wanted.reports_sendmsg:
            listeners = [linux.copy_descriptor(self._pid, int(number))]
        child.close()  # This lets the child continue.
        for listener in listeners:
            Listener(listener, self._loop, rules)

    def run(self) -> None:
        try:
            self._check_heartbeat()
            while self._is_running:
                self._loop.run_once()
        except BaseException:
            self._signal_all(signal.SIGKILL)
            raise
        for handler in self._handlers.values():
            handler.ended()
        self._channel.send(EXITED, (self._exit_code, False))
        with suppress(OSError):
            self._channel.socket.setblocking(True)
            self._channel.socket.sendall(self._channel.unsent)

    def _send(self, name: str, body: Any) -> None:
        self._channel.send(name, body)
        self._watch_channel()

    def _watch_channel(self) -> None:
        if self._channel.is_closed:
            self._loop.unwatch(self._channel.socket.fileno())
        else:
            events = select.POLLIN | (select.POLLOUT if self._channel.unsent else 0)
            self._loop.watch(self._channel.socket.fileno(), self._exchange, events)

    def _exchange(self, events: int) -> None:
        if events & select.POLLOUT:
            self._channel.flush()
        self._handle(self._channel.receive())
        if self._channel.is_closed:
            self._stop()
        self._watch_channel()

    def _handle(self, messages: list[Message]) -> None:
        for name, body in messages:
            if name == HEARTBEAT:
                if self._is_paused:
                    self._signal_all(signal.SIGCONT)
                self._last_heartbeat, self._is_paused = time.monotonic(), False
            elif name == STOP:
                self._stop()
            else:
                self._handlers[name].receive(body)

    def _check_heartbeat(self) -> None:
        self._reap()  # Without a subreaper, the end of an orphan sends no signal.
        left = self._last_heartbeat + self._pause_after_seconds - time.monotonic()
        if left <= 0 and not self._is_stopping:
            self._is_paused = True
            self._signal_all(signal.SIGSTOP)  # Repeated, to catch a child that was just being forked.
        self._loop.later(min(left, 1) if left > 0 else 0.2, self._check_heartbeat)

    def _reap(self) -> None:
        has_exited = False
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._pid:
                    has_exited, self._exit_code = True, os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            self._is_running = not linux.IS_LINUX and self._signal_all(0)
        if has_exited:
            for handler in self._handlers.values():
                handler.exited()
            if self._is_running:
                self._send(EXITED, (self._exit_code, True))

    def _signal_all(self, number: int) -> bool:
        reached = False
        targets = {-self._pid}
        if linux.IS_LINUX:
            # By group, which the kernel signals at once, however fast its members fork. The child starts in our group.
            own = os.getpgrp()
            targets = {pid if status.group == own else -status.group for pid, status in linux.descendants().items()}
        for target in targets:
            with suppress(OSError):
                os.kill(target, number)
                reached = True
        return reached

    def _stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            self._signal_all(signal.SIGTERM)
            self._kill_after(time.monotonic() + GRACE_SECONDS)

    def _kill(self) -> None:
        self._is_stopping = True
        self._kill_after(0)

    def _kill_after(self, deadline: float) -> None:
        if time.monotonic() >= deadline:
            self._signal_all(signal.SIGKILL)
        self._reap()
        self._loop.later(0.05, lambda: self._kill_after(deadline))
