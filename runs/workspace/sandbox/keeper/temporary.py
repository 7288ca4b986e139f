"""A session's temporary folders. Each is locked while its process lives, so that a launcher can remove the rest."""

import fcntl
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress

SHARED_MEMORY = "/dev/shm"

_NAME = re.compile(r"harness-[0-9a-f]{10}")


class Folder:
    def __init__(self, parent: str) -> None:
        self.path = f"{os.path.realpath(parent)}/harness-{os.urandom(5).hex()}"
        os.mkdir(draft := f"{self.path}.new", 0o700)
        self._lock = _lock(draft)
        os.rename(draft, self.path)

    def remove(self) -> None:
        tree_remove(self.path)
        os.close(self._lock)


def remove_abandoned(parents: Iterable[str]) -> None:
    for parent in filter(os.path.isdir, parents):
        for path in (f"{parent}/{name}" for name in os.listdir(parent) if _NAME.fullmatch(name)):
            with suppress(OSError):
                if (status := os.lstat(path)).st_uid == os.getuid() and stat.S_ISDIR(status.st_mode):
                    os.chmod(path, 0o700)
                    lock = _lock(path)
                    tree_remove(path)
                    os.close(lock)


def _lock(path: str) -> int:
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def tree_remove(top: str | os.PathLike[str]) -> None:
    """Remove as much as possible, including the read-only folders that Go and other tools create."""
    import shutil  # Only here: it would make the launcher, and so every fork, larger.

    with suppress(OSError):
        os.chmod(top, 0o700)
    with suppress(RecursionError):
        for parent, folders, _ in os.walk(top):
            for folder in (f"{parent}/{name}" for name in folders):
                with suppress(OSError):
                    if not os.path.islink(folder):
                        os.chmod(folder, 0o700)
        shutil.rmtree(top, ignore_errors=True)
