"""How a module takes part in a keeper: it defines a `Handler`, and the daemon names it in a `Peer`."""

import errno
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

from .loop import Loop
from .messages import Launch
from .request import Request, failure
from .seccomp import Rule

_MAX_DENIALS = 200


class Command:
    """What all the handlers of one keeper share."""

    def __init__(
        self,
        launch: Launch,
        specs: dict[str, Any],
        pid: int,
        loop: Loop,
        send: Callable[[str, Any], None],
        kill: Callable[[], None],
    ) -> None:
        self.launch, self.loop, self.send = launch, loop, send
        self.specs = specs
        """By handler name."""
        self.pid = pid
        """The id of the program, and of its process group."""
        self.kill = kill
        """Ends all of its processes at once."""
        self._denied: set[tuple[str, str]] = set()

    def deny(self, kind: str, target: str, error: int = errno.EACCES) -> OSError:
        """Report a refusal, and return the error for a guard to raise."""
        if "denials" in self.specs and (kind, target) not in self._denied and len(self._denied) < _MAX_DENIALS:
            self._denied.add((kind, target))
            self.send("denials", (kind, target))
        return failure(error)

    def outside_path(self, path: str) -> str:
        """Where the keeper finds what the command finds at this path."""
        for target, source in self.launch.get("mounts", {}).items():
            if path == target or path.startswith(f"{target}/"):
                return source + path.removeprefix(target)
        return path

    def write_access(self, path: str) -> str:
        """For a real path: write, carved, share, or "" if the command may not write. The nearest rule decides."""
        while path and path not in self.write_rules:
            path = path.rpartition("/")[0]
        access = self.write_rules.get(path or "/", "")
        return "" if access == "protect" else access

    @cached_property
    def write_rules(self) -> dict[str, str]:
        rules = self.launch["rules"] or ()
        return {path: kind for kind in ("share", "carved", "write", "protect") for path, its in rules if its == kind}


class Handler:
    """One instance lives in the keeper of each command that names it, outside the sandbox."""

    kinds: ClassVar[dict[str, type["Handler"]]] = {}

    name: ClassVar[str]
    is_record: ClassVar[bool] = False
    """A recording handler sees each call before the guards do, and its errors do not fail the call."""

    def __init_subclass__(cls) -> None:
        Handler.kinds[cls.name] = cls

    def __init__(self, command: Command, spec: Any) -> None:
        self.command = command
        self.loop = command.loop
        self.spec = spec

    def send(self, message: Any) -> None:
        """Send to the daemon's `Peer`. Call it on the loop's thread. It does not block."""
        self.command.send(self.name, message)

    def rules(self) -> list[Rule]:
        return []

    def handle(self, request: Request) -> None:
        """Called for a system call that matches one of this handler's `notify` rules.

        Answer it or `hold` it. Otherwise it goes to the next handler, and after the last one the kernel runs it. An
        `OSError` from a guard becomes the call's error.
        """

    def receive(self, message: Any) -> None:
        """Called with each message from the daemon's `Peer`."""

    def exited(self) -> None:
        """The program has exited. What is sent now arrives before `Process.exited` is set."""

    def ended(self) -> None:
        """All its descendants have ended too. What is sent now arrives before `Process.gone` is set."""
