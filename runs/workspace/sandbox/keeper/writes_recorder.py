"""Follows the files that one command changes: each is read just before its first write, and just after its last.

A file is pending from a call that may change it until that call has returned and nobody has it open for writing.
What happens to it after that, until the command's next call on it, is done by someone else.
"""

import fcntl
import os
import signal
import stat
import time
from collections.abc import Iterator
from typing import NamedTuple

from . import linux
from . import writes_log as log
from .contents import MIB, Contents, Purpose, Saved, Signature, Unrecorded, is_special, signature, status_of
from .ignores import GIT_FOLDER, Ignores, entries

MAX_FILES = 100_000

IGNORED = "ignored, or a dependency folder"
MOVED_IN = "it may have been moved here from a place that is left out"
MOVED_REPOSITORY = "a repository's own folder, which moved with the folder above it"
TOO_MANY = f"one command changed more than {MAX_FILES:,} files, and the rest are not recorded"

# A file that is written repeatedly is read immediately up to these limits, and after that when the command ends.
_MAX_READS, _MAX_READ_BYTES = 8, MIB
_ALL_PENDING_AT_EACH_CALL = 8
_LONGEST_CALL_SECONDS = 1


class Call(NamedTuple):
    thread: int
    number: int
    at: float

    def has_returned(self) -> bool:
        try:
            with open(f"/proc/{self.thread}/syscall", "rb", 0) as file:
                doing = file.read(8).partition(b" ")[0].strip()
        except (FileNotFoundError, ProcessLookupError):
            return True
        except OSError:
            doing = b"running"
        # A thread that waits for a CPU is shown as running too.
        is_old = time.monotonic() - self.at > _LONGEST_CALL_SECONDS
        return is_old if doing == b"running" else doing != b"%d" % self.number


class File:
    __slots__ = ("before", "call", "doubt", "inode", "is_due", "reads", "reason", "seen", "since_ns", "until_ns")

    def __init__(self, status: os.stat_result | None) -> None:
        self.before: Saved | None = None
        self.seen: Signature = signature(status)
        """Its signature when it last stopped being pending. With a `reason`, before the first write."""
        self.reason = ""
        """Why it cannot be recorded."""
        self.call: Call | None = None
        """The last call on the file, until that is known to have returned."""
        self.inode = 0
        """Set while the file is open for writing."""
        self.is_due = self.doubt = False
        self.since_ns = self.until_ns = self.reads = 0


def _is_open_for_writing(path: str, status: os.stat_result | None) -> bool:
    """By any process, also through a mapping: the kernel then refuses a read lease. True if unknown."""
    if not status or not stat.S_ISREG(status.st_mode):
        return False
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return True
    try:
        fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # Sent if someone opens it just now, and ignored.
        fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError:
        return True
    finally:
        os.close(descriptor)
    return False


class Recorder:
    def __init__(self, workspace: str, ignores: Ignores, contents: Contents, writer: log.Writer) -> None:
        self._workspace, self._ignores, self._contents, self._log = workspace, ignores, contents, writer
        self._files: dict[str, File] = {}
        self.pending: dict[str, File] = {}
        self._named: set[str] = set()
        self._links: dict[int, set[str]] | None = None
        self._reported_bytes = (0, 0)

    def change(self, path: str, call: Call, *, makes_folder: bool = False, in_place: bool = False) -> None:
        """The call is about to change this real path. With `in_place`, it changes the file's other hard links too."""
        status = status_of(path)
        if makes_folder and status:
            return
        is_folder = makes_folder or bool(status and stat.S_ISDIR(status.st_mode))
        self._follow(path, status, is_folder, call)
        if in_place and status and status.st_nlink > 1 and not is_folder and self._ignores.left_out(path, False) == "":
            for link in self._links_to(status.st_ino) - {path}:
                self._follow(link, status_of(link), False, call)

    def is_in_ignored_folder(self, path: str) -> bool:
        """A shortcut for the thousands of calls of an install."""
        parent = path.rpartition("/")[0]
        return parent != self._workspace and self._ignores.left_out(parent, True) in self._named

    def link(self, source: str, target: str, call: Call) -> None:
        self.change(target, call)
        if self._links is not None and (status := status_of(source)):
            self._links.setdefault(status.st_ino, set()).update((source, target))

    def move(self, source: str, target: str, call: Call) -> None:
        self._links = None
        for old, status, new in self._moving(source, target):
            is_folder = stat.S_ISDIR(status.st_mode)
            moved, there = self._follow(old, status, is_folder, call), status_of(new)
            # A recorded file stays recorded when moved to an ignored path, or undo would leave it in both places.
            made = self._follow(
                new, there, is_folder, call, even_ignored=bool(moved and not moved.reason and not there)
            )
            reason = moved.reason if moved else IGNORED if self._ignores.left_out(old, is_folder) else ""
            is_old = status.st_ctime_ns < self._log.opened_ns
            if made and not is_folder and (reason == MOVED_IN or (reason and is_old)):
                # Undo would delete the only copy.
                made.doubt = True
                if not made.before:
                    made.reason = made.reason or MOVED_IN
            elif old != source and old.endswith(f"/{GIT_FOLDER}") and new.startswith(f"{self._workspace}/"):
                self._files.setdefault(new, File(status_of(new))).reason = MOVED_REPOSITORY

    def _moving(self, source: str, target: str) -> Iterator[tuple[str, os.stat_result, str]]:
        waiting = [(source, status)] if (status := status_of(source)) else []
        while waiting:
            old, status = waiting.pop()
            yield old, status, (new := target + old[len(source) :])
            is_folder = stat.S_ISDIR(status.st_mode)
            if is_folder and "" in (self._ignores.left_out(old, True), self._ignores.left_out(new, True)):
                waiting += entries(old)

    def _follow(
        self, path: str, status: os.stat_result | None, is_folder: bool, call: Call, *, even_ignored: bool = False
    ) -> File | None:
        if not (file := self._files.get(path)):
            if (left_out := self._ignores.left_out(path, is_folder)) is None or is_special(status):
                return None
            left_out = "" if even_ignored else left_out
            if left_out.endswith("/"):
                self.name(left_out, IGNORED, existed=os.path.lexists(left_out))
                return None
            if len(self._files) >= MAX_FILES:
                self.name(self._workspace, TOO_MANY, existed=True)
                return None
            file = self._files[path] = File(status)
            if left_out:
                file.reason = IGNORED
            else:
                self._begin(path, file)
        elif not file.reason and path not in self.pending and file.seen != signature(status):
            self._end(path, file)
            self._begin(path, file)
        if not file.reason:
            if not file.is_due:
                file.is_due, file.since_ns = True, time.time_ns()
                self._log.add(log.BEGIN, path, file.before, file.since_ns)
            file.call, file.inode = call, 0
            self.pending[path] = file
        return file

    def name(self, path: str, reason: str, *, existed: bool) -> None:
        """Log the path as changed but not recorded."""
        if path not in self._named:
            self._named.add(path)
            self._log.add(log.MISSED, path, reason, existed)

    def _links_to(self, inode: int) -> set[str]:
        """Finding hard links needs a walk of the tree, but few commands write a file that has several."""
        if self._links is None:
            self._links = {}
            for path, status, left_out in self._ignores.walk(self._workspace):
                if left_out == "" and status.st_nlink > 1 and stat.S_ISREG(status.st_mode):
                    self._links.setdefault(status.st_ino, set()).add(path)
        return self._links.get(inode, set())

    def _read(self, path: str, purpose: Purpose) -> Saved | None:
        parent, _, name = path.rpartition("/")
        try:
            folder = os.open(parent, os.O_PATH | os.O_DIRECTORY)
        except OSError:
            return None
        try:
            # The command may have inserted a link in the path, to a place that it cannot read itself.
            is_direct = linux.path_of(folder) == parent
            return self._contents.read(folder, name, purpose) if is_direct else None
        finally:
            os.close(folder)

    def _begin(self, path: str, file: File) -> None:
        file.doubt = False
        try:
            file.before = self._read(path, "undo")
        except Unrecorded as error:
            file.reason = str(error)

    def _end(self, path: str, file: File) -> None:
        if not file.is_due or file.reason:
            return
        file.is_due, file.reads = False, file.reads + 1
        try:
            after = self._read(path, "diff")
        except Unrecorded as error:
            file.reason, file.seen = str(error), (0,)
            return
        doubt = file.doubt or file.seen != signature(status_of(path))
        self._log.add(log.END, path, file.before, after, doubt, file.since_ns, file.until_ns)
        file.before = after

    def settle(self, thread: int = 0) -> None:
        """Read the files that the command has finished with. `thread` is making a call, so its last has returned."""
        returned: dict[Call, bool] = {}
        is_thorough = not thread or len(self.pending) <= _ALL_PENDING_AT_EACH_CALL
        for path, file in list(self.pending.items()):
            if not is_thorough and not (file.call and file.call.thread == thread):
                continue
            if call := file.call:
                if call not in returned:
                    returned[call] = call.thread == thread or call.has_returned()
                if not returned[call]:
                    continue
            self._settle(path, file)

    def _settle(self, path: str, file: File, *, is_last: bool = False) -> None:
        status = status_of(path)
        inode = status.st_ino if status else -1
        file.doubt |= file.inode not in (0, inode)  # Someone else replaced it while the command had it open.
        file.call, file.inode = None, inode
        if not is_last and _is_open_for_writing(path, status):
            return
        del self.pending[path]
        if path.endswith("/.gitignore"):
            self._ignores.forget()
        if not file.reason:
            file.seen, file.until_ns = signature(status_of(path)), time.time_ns()
            if file.reads < _MAX_READS and file.reads * (status.st_size if status else 0) < _MAX_READ_BYTES:
                self._end(path, file)

    def flush(self, *, is_last: bool) -> None:
        """Log all that is known. With `is_last`, no process of the command is left."""
        if is_last:
            for path, file in list(self.pending.items()):
                self._settle(path, file, is_last=True)
        self.settle()
        for path, file in self._files.items():
            if path not in self.pending:
                self._end(path, file)
            if file.reason and path not in self._named and file.seen != signature(status_of(path)):
                self.name(path, file.reason, existed=bool(file.seen))
        added = self._contents.added_bytes["undo"], self._contents.added_bytes["diff"]
        self._log.add(log.KEPT, *(now - earlier for now, earlier in zip(added, self._reported_bytes, strict=True)))
        self._reported_bytes = added
