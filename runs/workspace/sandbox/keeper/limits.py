"""Ends a command that takes too much memory, starts too many processes, or is about to fill a disk.

Cgroups need a delegation that most users lack, and resource limits count address space or all of a user's processes. So
this polls. It reads the machine's totals often, which is cheap, and measures the command only when they have grown.
"""

import os
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypedDict

from . import linux
from .handler import Command, Handler
from .request import Request
from .seccomp import Rule, notify

THREADS_PER_PROCESS = 8
"""This many threads count as one process."""

_SHORTEST_TICK_SECONDS, _LONGEST_TICK_SECONDS = (0.005 if linux.IS_LINUX else 0.5), 0.5
_COUNT_SECONDS = 5 if linux.IS_LINUX else 0
_MIB = 1024 * 1024
_FASTEST_BYTES_PER_SECOND, _FASTEST_FORKS_PER_SECOND = 8192 * _MIB, 40_000
_MOST_RESERVED_BYTES, _LEAST_RESERVED_BYTES = 1024 * _MIB, 4 * _MIB


class Usage(NamedTuple):
    memory: int
    """In bytes."""
    processes: int


class Spec(TypedDict):
    allowed: tuple[int, ...]
    """A `Usage`. The daemon sends a new one as the run's other commands grow and shrink."""
    folders: list[str]
    """Where the command may write."""
    listener: bool


class Disk:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        status = os.statvfs(folder)
        self.free = self.free_at_count = status.f_bavail * status.f_frsize
        # On a disk that is nearly full already, a command may still use half of what is left.
        wanted = min(_MOST_RESERVED_BYTES, status.f_blocks * status.f_frsize // 10, self.free // 2)
        self.reserved = max(wanted, _LEAST_RESERVED_BYTES)

    def is_filling(self) -> bool:
        """Whether two more ticks like the last would leave less than the reserve."""
        with suppress(OSError):
            status = os.statvfs(self.folder)
            before, self.free = self.free, status.f_bavail * status.f_frsize
            self.free_at_count = max(self.free_at_count, self.free)
            return self.free - 2 * max(before - self.free, 0) < self.reserved and self.lost >= _MIB
        return False

    @property
    def lost(self) -> int:
        return self.free_at_count - self.free


class Limits(Handler):
    """Sends ("usage", its `Usage`), and ("passed", "memory" or "processes" or a folder) when it kills the command."""

    name = "limits"

    def __init__(self, command: Command, spec: Spec) -> None:
        super().__init__(command, spec)
        self._allowed, self._used = Usage(*spec["allowed"]), Usage(0, 0)
        self._totals, self._growth = _machine_totals(), [0, 0]
        self._counted_at, self._written = time.monotonic(), 0
        self._disks: dict[int, Disk] = {}
        for folder in spec["folders"]:
            with suppress(OSError):
                self._disks.setdefault(os.stat(folder).st_dev, Disk(folder))
        with suppress(OSError), open(f"/proc/{command.pid}/oom_score_adj", "wb", buffering=0) as file:
            file.write(b"500")  # If memory runs out first, the kernel kills this and not the daemon.
        self._tick_later()

    def rules(self) -> list[Rule]:
        return notify("fallocate") if self.spec["listener"] else []

    def handle(self, request: Request) -> None:
        """`fallocate` can fill a disk between two ticks."""
        status = os.stat(request.link(request.integer(0)))
        if not request.integer(1) & ~1 and (disk := self._disks.get(status.st_dev)):  # No mode but KEEP_SIZE.
            disk.is_filling()
            if request.args[3] - status.st_blocks * 512 > max(disk.free - disk.reserved, _MIB):
                request.hold()
                self._end(disk.folder)

    def receive(self, message: Any) -> None:
        self._allowed = Usage(*message)

    def _tick(self) -> None:
        before, self._totals = self._totals, _machine_totals()
        is_due = time.monotonic() - self._counted_at >= _COUNT_SECONDS
        for index, (allowed, used) in enumerate(zip(self._allowed, self._used, strict=True)):
            self._growth[index] += max(self._totals[index] - before[index], 0)
            is_due |= self._growth[index] > min(allowed - used, allowed // 32)
        filling = [disk for disk in self._disks.values() if disk.is_filling()]
        if (is_due or filling) and (passed := self._count(filling)):
            self._end(passed)
            return
        self._tick_later()

    def _tick_later(self) -> None:
        """Schedule the next tick before even the fastest command could use up what is left."""
        memory, processes = (limit - used for limit, used in zip(self._allowed, self._used, strict=True))
        room = min([memory, *(disk.free - disk.reserved for disk in self._disks.values())])
        seconds = min(room / _FASTEST_BYTES_PER_SECOND, processes / _FASTEST_FORKS_PER_SECOND, _LONGEST_TICK_SECONDS)
        self.loop.later(max(seconds, _SHORTEST_TICK_SECONDS), self._tick)

    def _count(self, filling: list[Disk]) -> str:
        """Which limit has been exceeded, if any."""
        used, written = _linux_usage(self._allowed) if linux.IS_LINUX else (_macos_usage(self.command.pid), None)
        self.send(("usage", tuple(used)))  # The daemon answers with what is allowed now.
        self._used, self._growth, self._counted_at = used, [0, 0], time.monotonic()
        for disk in filling:
            # Something else may be filling it.
            if written is None or written - self._written >= disk.lost // 16:
                return disk.folder
        self._written = written or 0
        for disk in self._disks.values():
            disk.free_at_count = disk.free
        return next((name for name in Usage._fields if getattr(used, name) > getattr(self._allowed, name)), "")

    def _end(self, passed: str) -> None:
        self.send(("passed", passed))
        self.command.kill()


def _machine_totals() -> Usage:
    if not linux.IS_LINUX:
        return Usage(0, 0)
    tasks = linux.read("/proc/loadavg").partition(b"/")[2].partition(b" ")[0]
    return Usage(1024 * sum(linux.numbers_in("/proc/meminfo", b"AnonPages", b"Shmem")), int(tasks or 0))


def _linux_usage(allowed: Usage) -> tuple[Usage, int]:
    """The usage, and the bytes written so far. Files in the page cache do not count as memory."""
    found = linux.descendants()
    processes = max(len(found), sum(status.threads for status in found.values()) // THREADS_PER_PROCESS)
    if processes > allowed.processes:
        return Usage(0, processes), 0

    def total(file: str, *names: bytes) -> int:
        return sum(sum(linux.numbers_in(f"/proc/{pid}/{file}", *names)) for pid in found)

    memory = 1024 * total("status", b"RssAnon", b"RssShmem", b"VmSwap")
    if len(found) > 1 and memory > allowed.memory // 4:  # Slower, but a page that forks share counts once.
        memory = 1024 * total("smaps_rollup", b"Pss_Anon", b"Pss_Shmem", b"SwapPss") or memory
    if 1024 * linux.numbers_in("/proc/meminfo", b"Shmem")[0] > allowed.memory // 4:
        memory = max(memory, _in_memory_files(found))
    # An exited process's writes are counted in the process that reaped it.
    written = total("io", b"wchar", b"write_bytes") + sum(linux.numbers_in("/proc/self/io", b"wchar", b"write_bytes"))
    return Usage(memory, processes), written


def _in_memory_files(processes: Iterable[int]) -> int:
    """What `memfd_create` holds belongs to no process unless it is mapped."""
    sizes = {}
    for pid in processes:
        with suppress(OSError):
            for link in (f"/proc/{pid}/fd/{number}" for number in os.listdir(f"/proc/{pid}/fd")):
                if os.readlink(link).startswith("/memfd:"):
                    status = os.stat(link)
                    sizes[status.st_ino] = status.st_blocks * 512
    return sum(sizes.values())


def _macos_usage(group: int) -> Usage:
    with os.popen("exec /bin/ps -A -o pgid= -o rss=") as listing:
        sizes = [int(kilobytes) for its_group, kilobytes in map(str.split, listing) if int(its_group) == group]
    return Usage(1024 * sum(sizes), len(sizes))
