"""Sees each system call with which a command changes a file, just before it happens. It records, and never refuses."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypedDict

from . import writes_log as log
from .contents import Contents, status_of
from .handler import Command, Handler
from .ignores import Ignores, Tree
from .request import Request
from .seccomp import Rule
from .syscalls import NUMBERS
from .writes_calls import MAKES, PAIRS, REMOVALS, WRITE_RULES, discards_content, written_paths
from .writes_ignored import IgnoredCopies
from .writes_recorder import Call, Recorder

CLOSED_PROGRAM = "a program ran whose system calls Harness may not read"

_RENAME_EXCHANGE = 2
_SETTLE_SECONDS = 0.02


class Spec(TypedDict):
    tree: Tree
    log: str
    contents: str
    ignored_copies: str
    used_bytes: tuple[int, int]


class Writes(Handler):
    name = "writes"
    is_record = True

    def __init__(self, command: Command, spec: Spec) -> None:
        super().__init__(command, spec)
        self._is_settling = False
        self._log, tree = log.Writer(spec["log"]), spec["tree"]
        self._git = _GitMoves(self._log)
        workspace, ignores = tree["workspace"], Ignores(tree)
        self._recorder = Recorder(workspace, ignores, Contents(spec["contents"], spec["used_bytes"]), self._log)
        self._ignored = IgnoredCopies(workspace, ignores, spec["ignored_copies"], self._log.opened_ns)

    def rules(self) -> list[Rule]:
        return WRITE_RULES

    def handle(self, request: Request) -> None:
        try:
            paths = written_paths(request)
        except PermissionError as error:
            if str(error.filename).endswith("/mem"):
                self._recorder.name(self.spec["tree"]["workspace"], CLOSED_PROGRAM, existed=True)
            return
        self._safely(self._record, request, paths)

    def _safely(self, work: Callable[..., object], *arguments: object) -> None:
        """A failure stops the recording, which the daemon then reports. It never stops the command."""
        if not self._log.has_failed:
            try:
                work(*arguments)
            except Exception:
                sys.excepthook(*sys.exc_info())
                self._log.has_failed = True

    def _record(self, request: Request, paths: list[str]) -> None:
        name, recorder = request.call, self._recorder
        for path in paths if self.spec["ignored_copies"] else ():
            self._ignored.before_write(path, discards=discards_content(request))
        if all(map(recorder.is_in_ignored_folder, paths)) or name.startswith("mknod"):
            return
        call, path = Call(request.pid, NUMBERS[name] or 0, time.monotonic()), paths[-1]
        self._git.read_lines(request.pid)
        recorder.settle(request.pid)
        if name.startswith("rename"):
            recorder.move(paths[0], path, call)
            if name == "renameat2" and request.args[4] & _RENAME_EXCHANGE:
                recorder.move(path, paths[0], call)
        elif name in PAIRS:
            recorder.link(paths[0], path, call)
        elif name in MAKES:
            recorder.change(path, call, makes_folder=name.startswith("mkdir"))
        elif name not in REMOVALS or status_of(path):
            recorder.change(path, call, in_place=name not in REMOVALS)
        self._git.notice(path, request.pid)
        self._settle_soon()

    def _settle_soon(self) -> None:
        if self._recorder.pending and not self._is_settling:
            self._is_settling = True
            self.loop.later(
                _SETTLE_SECONDS * (1 + len(self._recorder.pending) / 50), lambda: self._safely(self._settle)
            )

    def _settle(self) -> None:
        self._is_settling = False
        self._recorder.settle()
        self._settle_soon()

    def _flush(self, is_last: bool) -> None:
        self._git.read_lines(None if is_last else 0)
        self._recorder.flush(is_last=is_last)
        if deleted := self._ignored.flush():
            self._log.add(log.DELETED, deleted)

    def exited(self) -> None:
        self._safely(self._flush, False)

    def ended(self) -> None:
        self._safely(self._flush, True)
        self._log.close()


class _GitMoves:
    """The lines that a command adds to HEAD's reflog distinguish its commits and merges from the user's."""

    def __init__(self, writer: log.Writer) -> None:
        self._log = writer
        self._coming: dict[str, tuple[int, int]] = {}
        """By git folder, where the line that git is adding starts, and git's thread."""
        self._changed: set[str] = set()

    def notice(self, path: str, thread: int) -> None:
        if path.endswith("/logs/HEAD"):
            status = status_of(path)
            self._coming.setdefault(path.removesuffix("/logs/HEAD"), (status.st_size if status else 0, thread))
        elif "/refs/heads/" in path or path.endswith("/reftable/tables.list"):
            git_dir = path.partition("/refs/heads/")[0].removesuffix("/logs").removesuffix("/reftable/tables.list")
            if git_dir not in self._changed:
                self._changed.add(git_dir)
                self._log.add(log.HEAD, git_dir, "")

    def read_lines(self, thread: int | None) -> None:
        """A git thread has written its line by its next call, or its exit. None means that all threads have ended."""
        for git_dir, (start, writer) in list(self._coming.items()):
            if thread in (None, writer) or not os.path.exists(f"/proc/{writer}"):
                del self._coming[git_dir]
                with suppress(OSError), open(os.open(f"{git_dir}/logs/HEAD", os.O_NONBLOCK), "rb") as file:
                    file.seek(start)
                    self._log.add(log.HEAD, git_dir, os.fsdecode(file.readline(4096)))
