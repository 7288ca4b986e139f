"""Knowing, without a scan, that nothing in a workspace has changed. All of it blocks.

Linux queues an inotify event before the write that caused it returns, so an empty queue needs no waiting for. Wherever
that cannot be had, the answer is no, and the workspace is scanned.
"""

import os
import struct
import sys
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from threading import Lock

from cachetools import LRUCache, cached

from runs.workspace.sandbox import linux

MAX_WORKSPACES = 4
LOCAL_FILE_SYSTEMS = ("ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")
"""Others, such as NFS or a virtual machine's shared folder, can change without this kernel's knowledge."""

_CHANGES = 0xFCE  # IN_MODIFY, IN_ATTRIB, IN_CLOSE_WRITE, and all moving, creating and deleting.
_FOLDERS_CHANGED = 0x4000_E000  # IN_ISDIR, IN_IGNORED, IN_Q_OVERFLOW, IN_UNMOUNT.
_EVENT = struct.Struct("iIII")


def is_still(root: bytes, ignored: frozenset[bytes]) -> bool:
    """Whether all is as at the last call, outside `.git` and the `ignored` folders. After a no, scan."""
    return sys.platform == "linux" and _sentry(root).is_still(ignored)


class _Sentry:
    def __init__(self, root: bytes) -> None:
        self._root = root
        self._posted_for: object = None
        self._queue: int | None = None

    def is_still(self, ignored: frozenset[bytes]) -> bool:
        status = os.stat(self._root)  # No event says that a folder above it was replaced.
        situation, masks = (status.st_dev, status.st_ino, ignored), set(self._drain())
        if situation == self._posted_for and not any(mask & _FOLDERS_CHANGED for mask in masks):
            return self._queue is not None and not masks
        self._posted_for = situation
        self._dismiss()
        with suppress(OSError):  # The user's allowance of watches is used up, or a folder cannot be read.
            if _file_system(self._root) in LOCAL_FILE_SYSTEMS and self._post(status.st_dev, ignored):
                return False
        self._dismiss()
        return False

    def _post(self, device: int, ignored: frozenset[bytes]) -> bool:
        self._queue = linux.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        self._close = weakref.finalize(self, os.close, self._queue)
        # Editors draw on the same allowance, so three quarters of it stay theirs.
        allowance = int(Path("/proc/sys/fs/inotify/max_user_watches").read_text()) // (4 * MAX_WORKSPACES)
        folders = [b""]
        for folder in folders:
            if len(folders) > allowance or os.stat(path := b"%b/%b" % (self._root, folder)).st_dev != device:
                return False
            linux.call("inotify_add_watch", self._queue, path, _CHANGES)  # Before listing it, so nothing falls between.
            with os.scandir(path) as entries:
                names = [entry.name for entry in entries if entry.is_dir(follow_symlinks=False)]
            folders += {b"%b%b/" % (folder, name) for name in names if name != b".git"} - ignored
        return True

    def _dismiss(self) -> None:
        if self._queue is not None:
            self._queue = None
            self._close()

    def _drain(self) -> Iterator[int]:
        with suppress(BlockingIOError):
            while self._queue is not None:
                data, at = os.read(self._queue, 1 << 20), 0
                while at < len(data):
                    _, mask, _, name_bytes = _EVENT.unpack_from(data, at)
                    at += _EVENT.size + name_bytes
                    yield mask


@cached(LRUCache(MAX_WORKSPACES), lock=Lock())
def _sentry(root: bytes) -> _Sentry:
    return _Sentry(root)


def _file_system(path: bytes) -> str:
    import psutil

    above = [
        each for each in psutil.disk_partitions(all=True) if Path(os.fsdecode(path)).is_relative_to(each.mountpoint)
    ]
    # Of two mounts on one folder, the later hides the earlier.
    return max(reversed(above), key=lambda each: len(each.mountpoint)).fstype if above else ""
