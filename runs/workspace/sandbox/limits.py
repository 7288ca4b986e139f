"""Shares a run's memory and processes among its commands. Each command's keeper enforces its share."""

import functools
import os
from collections.abc import Callable
from typing import Any

from harness_site.config import MIB, config
from runs.workspace.sandbox.enforcement import enforcement
from runs.workspace.sandbox.keeper import linux
from runs.workspace.sandbox.keeper.limits import Spec, Usage
from runs.workspace.sandbox.process import Peer

_commands: dict[str, set["Limits"]] = {}
"""The commands that use any resources, by run."""


def run_limits() -> Usage:
    return Usage((config.max_run_memory_mb or _memory_bytes() // 2 // MIB) * MIB, config.max_run_processes)


@functools.cache
def _memory_bytes() -> int:
    """The memory of the machine, or of the container that Harness runs in."""
    caps = (linux.read(f"/sys/fs/cgroup/{name}").strip() for name in ("memory.max", "memory/memory.limit_in_bytes"))
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(int(cap) for cap in caps if cap.isdigit())])


class Limits(Peer):
    def __init__(self, run: str, folders: list[str], *, is_confined: bool, stopped: Callable[[str, str], None]) -> None:
        """`stopped` is called with the reason why the command was stopped, and with advice."""
        self._run, self._stopped = run, stopped
        self._limits, self._used = run_limits(), Usage(0, 0)
        # A filter would keep an unconfined command from using sudo.
        spec = Spec(allowed=self._allowed(), folders=folders, listener=is_confined and enforcement().listener)
        super().__init__("limits", spec)

    def receive(self, message: Any) -> None:
        kind, body = message
        if kind == "usage":
            self._used = Usage(*body)
            _commands.setdefault(self._run, set()).add(self)
            self._share()
        elif body == "memory":
            self._stopped(
                f"stopped because the run's commands used more than {self._limits.memory // MIB:,} MB of memory "
                "(HARNESS_MAX_RUN_MEMORY_MB)",
                "Work on less at a time, or end other shells.",
            )
        elif body == "processes":
            self._stopped(
                f"stopped because the run's commands had more than {self._limits.processes:,} processes "
                "(HARNESS_MAX_RUN_PROCESSES)",
                "Start fewer at a time, or end other shells.",
            )
        else:
            self._stopped(f"stopped because it was about to fill the disk of {body}", "Delete what it wrote.")

    def ended(self) -> None:
        _commands.get(self._run, set()).discard(self)
        self._share()
        if not _commands.get(self._run):
            _commands.pop(self._run, None)

    def _allowed(self) -> tuple[int, ...]:
        """What the other commands leave, but at least what the largest of them uses, so the largest is stopped."""
        others = [Usage(0, 0), *(other._used for other in _commands.get(self._run, ()) if other is not self)]
        return tuple(
            min(limit, max(limit - sum(used), *used)) for limit, *used in zip(self._limits, *others, strict=True)
        )

    def _share(self) -> None:
        for command in _commands.get(self._run, ()):
            command.send(command._allowed())
