"""Copies ignored files that a command is about to delete or empty, such as `.env` before `git clean -fdx`.

They are not in the diff, and undo does not restore them. But the user may have no other copy.
"""

import itertools
import os
import stat
import time
from collections import Counter
from contextlib import suppress

from . import linux
from .contents import MAX_FILE_BYTES, MIB, RESERVED_BYTES, status_of
from .ignores import DEPENDENCY_FOLDERS, Ignores

MAX_BYTES, MAX_BYTES_PER_FOLDER = 100 * MIB, 10 * MIB
"""For one command. The second keeps a folder of build output from using up the first."""
_SMALLEST_COST_BYTES = 50 * 1024
_LONGEST_WRITE_NS = 3 * 10**9


class IgnoredCopies:
    """Later copies of a file are named `FILE.~2~` and so on.

    What a command leaves in a copied file needs no copy, or each build would add one. To tell the run's next commands,
    the first copy's modification time is set to the change time of that content.
    """

    def __init__(self, workspace: str, ignores: Ignores, folder: str, since_ns: int) -> None:
        """The command started at `since_ns`."""
        self._workspace, self._ignores, self._folder, self._since_ns = workspace, ignores, folder, since_ns
        self._used_bytes = Counter[str]()
        self._own: dict[str, int] = {}
        """The paths that the command has created or emptied, with the time of its last call on each."""
        self._copied: set[str] = set()
        self._discarded: set[str] = set()

    def before_write(self, path: str, *, discards: bool) -> None:
        if not (ignored := self._ignores.left_out(path, False)):
            return
        if os.path.basename(ignored.rstrip("/")) in DEPENDENCY_FOLDERS:
            return
        if path not in self._own and (status := status_of(path)):
            if not (discards and stat.S_ISREG(status.st_mode)):
                return
            if status.st_size and not self._is_in_own_folder(path, status):
                self._keep(path, status, ignored)
        self._own[path] = time.time_ns()

    def _is_in_own_folder(self, path: str, status: os.stat_result) -> bool:
        """For a file that the command made under another path, and then moved here with its folder."""
        while status.st_ctime_ns > self._since_ns and (path := path.rpartition("/")[0]):
            if path in self._own:
                return True
        return False

    def _keep(self, path: str, status: os.stat_result, ignored: str) -> None:
        self._discarded.add(ignored)
        has_room = self._used_bytes[ignored] < MAX_BYTES_PER_FOLDER and self._used_bytes[""] < MAX_BYTES
        if has_room and status.st_size <= MAX_FILE_BYTES:
            self._used_bytes.update(dict.fromkeys(("", ignored), max(status.st_size, _SMALLEST_COST_BYTES)))
            self._copied.add(path)
            first = status_of(self._first_copy(path))
            if not first or first.st_mtime_ns != status.st_ctime_ns:
                with suppress(OSError):
                    _copy(path, self._first_copy(path))

    def _first_copy(self, path: str) -> str:
        return self._folder + path.removeprefix(self._workspace)

    def flush(self) -> list[str]:
        """The ignored files and folders that are gone, of those that have lost content since the last call."""
        for path in self._copied:
            # A change long after the command's last call may be the user's.
            if (status := status_of(path)) and status.st_ctime_ns < self._own[path] + _LONGEST_WRITE_NS:
                with suppress(OSError):
                    os.utime(self._first_copy(path), ns=(status.st_ctime_ns, status.st_ctime_ns))
        discarded, self._discarded, self._copied = self._discarded, set(), set()
        return [path for path in sorted(discarded) if not os.path.lexists(path)]


def _copy(path: str, first_copy: str) -> None:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as source:
        # The command may have inserted a link in the path, to a place that it cannot read itself.
        if linux.path_of(source.fileno()) != path:
            raise FileNotFoundError(path)
        os.makedirs(os.path.dirname(first_copy), exist_ok=True)
        disk = os.statvfs(os.path.dirname(first_copy))
        if disk.f_bavail * disk.f_frsize < RESERVED_BYTES + MAX_BYTES:
            raise OSError("The disk is nearly full.")
        for number in itertools.count(1):
            with suppress(FileExistsError), open(first_copy + f".~{number}~" * (number > 1), "xb") as target:
                os.sendfile(target.fileno(), source.fileno(), 0, MAX_FILE_BYTES)
                return
