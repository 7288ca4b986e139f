"""Copies ignored files that a command is about to delete or empty, such as `.env` before `git clean -fdx`.

They are not in the diff, and undo does not restore them. But the user may have no other copy.
"""

import os
import stat
from collections import Counter
from contextlib import suppress

from . import linux
from .contents import MAX_FILE_BYTES, MIB, RESERVED_BYTES, status_of
from .ignores import DEPENDENCY_FOLDERS, Ignores

MAX_BYTES, MAX_BYTES_PER_FOLDER = 100 * MIB, 10 * MIB
"""For one command. The second keeps a folder of build output from using up the first."""
_SMALLEST_COST_BYTES = 50 * 1024


class IgnoredCopies:
    def __init__(self, workspace: str, ignores: Ignores, folder: str, since_ns: int) -> None:
        """Files that changed after `since_ns` are the command's own."""
        self._workspace, self._ignores, self._folder, self._since_ns = workspace, ignores, folder, since_ns
        self._used_bytes = Counter[str]()
        self._copied: set[str] = set()

    def keep(self, path: str) -> None:
        """The first copy of a file is kept, even if a later command deletes the file again."""
        if not (ignored := self._ignores.left_out(path, False)) or self._used_bytes[ignored] >= MAX_BYTES_PER_FOLDER:
            return
        if os.path.basename(ignored.rstrip("/")) in DEPENDENCY_FOLDERS or not (status := status_of(path)):
            return
        is_users = stat.S_ISREG(status.st_mode) and status.st_ctime_ns <= self._since_ns
        if is_users and 0 < status.st_size <= MAX_FILE_BYTES and self._used_bytes[""] < MAX_BYTES:
            self._used_bytes.update(dict.fromkeys(("", ignored), max(status.st_size, _SMALLEST_COST_BYTES)))
            with suppress(OSError):
                _copy(path, self._folder + path.removeprefix(self._workspace))
                self._copied.add(ignored)

    def take_deleted(self) -> list[str]:
        """The ignored files and folders that are gone, of those from which something was copied since the last call."""
        copied, self._copied = self._copied, set()
        return [path for path in sorted(copied) if not os.path.lexists(path)]


def _copy(path: str, copy: str) -> None:
    with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb", 0) as source:
        # The command may have inserted a link in the path, to a place that it cannot read itself.
        if linux.path_of(source.fileno()) != path:
            raise FileNotFoundError(path)
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        disk = os.statvfs(os.path.dirname(copy))
        if disk.f_bavail * disk.f_frsize < RESERVED_BYTES + MAX_BYTES:
            raise OSError("The disk is nearly full.")
        with open(copy, "xb") as target:
            os.sendfile(target.fileno(), source.fileno(), 0, MAX_FILE_BYTES)
