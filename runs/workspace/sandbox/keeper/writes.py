"""Hears each system call with which a command changes a file, just before it happens. It is a record and no guard."""

import os
import stat
import time
from contextlib import suppress
from typing import TypedDict

from . import writes_log as log
from .contents import Contents, status_of
from .handler import Command, Handler
from .ignores import Ignores, Tree
from .request import Request
from .seccomp import Rule
from .syscalls import NUMBERS
from .writes_calls import MAKES, PAIRS, REMOVALS, write_rules, written_paths
from .writes_recorder import Call, Recorder

_RENAME_EXCHANGE = 2
_SETTLE_SECONDS = 0.02


class Spec(TypedDict):
    tree: Tree
    log: str
    contents: str
    used_bytes: tuple[int, int]


class Writes(Handler):
    name = "writes"
    is_record = True

    def __init__(self, command: Command, spec: Spec) -> None:
        super().__init__(command, spec)
        self._recorder: Recorder | None = None
        self._log: log.Writer | None = None
        self._is_settling = False
        self._reflog: dict[str, tuple[int, Call]] = {}
        """By git folder, where the line that git is adding starts."""
        self._git_dirs: set[str] = set()
        with suppress(OSError):  # The daemon finds no record, and says so.
            self._log, tree = log.Writer(spec["log"]), spec["tree"]
            ignores = Ignores(tree)
            contents = Contents(spec["contents"], spec["used_bytes"])
            self._recorder = Recorder(tree["workspace"], ignores, contents, self._log, os.stat(spec["log"]).st_ctime_ns)

    def rules(self) -> list[Rule]:
        return write_rules()

    def handle(self, request: Request) -> None:
        name, recorder = request.call, self._recorder
        if not (recorder and self._log) or self._log.has_failed:
            return
        paths = written_paths(request)
        if all(map(recorder.is_in_ignored_folder, paths)):
            return
        call, path = Call(request.pid, NUMBERS[name] or 0, time.monotonic()), paths[-1]
        self._read_reflogs(request.pid)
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
        self._notice_git(path, call)
        self._settle_soon()

    def _notice_git(self, path: str, call: Call) -> None:
        """The lines that this command adds to a reflog tell its commits and merges from the user's."""
        assert self._log
        if path.endswith("/logs/HEAD"):
            status = status_of(path)
            if not status or stat.S_ISREG(status.st_mode):
                self._reflog.setdefault(path.removesuffix("/logs/HEAD"), (status.st_size if status else 0, call))
        elif path.endswith("/MERGE_HEAD") or "/refs/heads/" in path:
            git_dir = path.removesuffix("/MERGE_HEAD").partition("/refs/heads/")[0].removesuffix("/logs")
            if git_dir not in self._git_dirs:
                self._git_dirs.add(git_dir)
                self._log.add(log.HEAD, git_dir, "")

    def _read_reflogs(self, thread: int | None) -> None:
        """Git has written its line by its next call. None means that all its processes have ended."""
        assert self._log
        for git_dir, (start, call) in list(self._reflog.items()):
            if thread in (None, call.thread) or not os.path.exists(f"/proc/{call.thread}"):
                del self._reflog[git_dir]
                with suppress(OSError), open(os.open(f"{git_dir}/logs/HEAD", os.O_NONBLOCK), "rb") as file:
                    file.seek(start)
                    self._log.add(log.HEAD, git_dir, os.fsdecode(file.readline(4096)))

    def _settle_soon(self) -> None:
        if self._recorder and (self._recorder.pending or self._reflog) and not self._is_settling:
            self._is_settling = True
            self.loop.later(_SETTLE_SECONDS * (1 + len(self._recorder.pending) / 50), self._settle)

    def _settle(self) -> None:
        assert self._recorder
        self._is_settling = False
        self._read_reflogs(0)
        self._recorder.settle()
        self._settle_soon()

    def exited(self) -> None:
        if self._recorder:
            self._read_reflogs(0)
            self._recorder.flush(is_last=False)

    def ended(self) -> None:
        if self._recorder and self._log:
            self._read_reflogs(None)
            self._recorder.flush(is_last=True)
            self._log.add(log.CLOSED)
            self._log.close()
