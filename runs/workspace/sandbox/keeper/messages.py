"""What the daemon and a keeper send each other."""

import marshal
import socket
from contextlib import suppress
from typing import Any, NotRequired, TypedDict

Message = tuple[str, Any]
"""A handler's name or one of the words below, and anything that `marshal` takes."""

LAUNCH, FILTER, HEARTBEAT, STOP, EXITED = "launch", "filter", "heartbeat", "stop", "exited"

_LENGTH_BYTES = 4


class Launch(TypedDict):
    argv: list[str]
    folder: str
    variables: dict[str, str]
    rules: list[tuple[str, str]] | None
    """Each real path with its access. None leaves files unconfined.

    The accesses are list, read and write; peek and share, which are read and write without listing; carved, where only
    the keeper writes for the command; and protect, where not even the keeper does.
    """
    network: bool
    proxy_port: NotRequired[int]
    """On macOS, the only port that it may reach."""
    abi: int
    """The version of Landlock to use."""
    stand_ins: list[str]
    """What seccomp enforces because that version cannot."""
    files: dict[str, str]
    links: dict[str, str]
    """These and `files` go in the sandbox's home. They are made from inside, as a command may have left links."""
    mounts: NotRequired[dict[str, str]]
    """Shared folders such as /tmp, each with the folder that the command finds in its place."""
    run: NotRequired[str]
    """A name of up to 15 bytes. Commands that have the same one may signal and connect to each other."""


class Channel:
    """Messages over a socket, without blocking on either side."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.unsent = bytearray()
        self.is_closed = False
        """The other end has closed."""
        self._received = bytearray()

    def send(self, name: str, body: Any = None) -> None:
        data = marshal.dumps((name, body))
        self.unsent += len(data).to_bytes(_LENGTH_BYTES) + data
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()

    def wait(self) -> list[Message]:
        """At least one message, from a socket that blocks."""
        while not (messages := self.receive()):
            if self.is_closed:
                raise EOFError("the other end has closed")
        return messages

    def receive(self) -> list[Message]:
        data = b""
        try:
            with suppress(ConnectionError):
                data = self.socket.recv(64 * 1024)
        except BlockingIOError:
            return []
        self.is_closed = not data
        self._received += data
        messages = []
        while len(self._received) >= (end := _LENGTH_BYTES + int.from_bytes(self._received[:_LENGTH_BYTES])):
            messages.append(marshal.loads(self._received[_LENGTH_BYTES:end]))
            del self._received[:end]
        return messages
