"""One state of one file, named as git names it. Reading and writing block."""

import hashlib
import os
import stat
import zlib
from pathlib import Path

import msgspec

from harness_site.config import MIB
from runs.workspace import paths

MAX_FILE_BYTES = 10 * MIB
PLAIN, EXECUTABLE, LINK = "100644", "100755", "120000"


class Version(msgspec.Struct, frozen=True, array_like=True):
    digest: str
    mode: str
    private: bool = False
    """Only its owner may read it, which a file that comes back must not lose."""


Content = tuple[Version | None, bytes]
"""With the compressed bytes. None where there is no file."""


def same(one: Version | None, other: Version | None) -> bool:
    return (one and (one.digest, one.mode)) == (other and (other.digest, other.mode))


def is_private(status: os.stat_result) -> bool:
    return not status.st_mode & 0o077


def pack(data: bytes) -> bytes:
    return zlib.compress(data, 1)


def unpack(packed: bytes) -> bytes:
    return zlib.decompress(packed)


def read(path: Path) -> Content:
    """Follows no link. Raises for a folder, and for a file over the limit."""
    if not (status := paths.status_of(path)):
        return None, b""
    if stat.S_ISLNK(status.st_mode):
        with paths.parent_of(path) as folder:
            mode, data = LINK, os.readlink(os.fsencode(path.name), dir_fd=folder)
    else:
        mode = EXECUTABLE if status.st_mode & stat.S_IXUSR else PLAIN
        data = paths.read_bytes(path, max_bytes=MAX_FILE_BYTES)
    digest = hashlib.sha1(b"blob %d\0%b" % (len(data), data), usedforsecurity=False).hexdigest()
    return Version(digest, mode, is_private(status)), pack(data)


def write(path: Path, version: Version | None, packed: bytes) -> None:
    status = paths.status_of(path)
    if status and (not version or version.mode == LINK or stat.S_ISLNK(status.st_mode)):
        paths.remove(path)
        status = None
    if not version:
        return
    if version.mode == LINK:
        with paths.parent_of(path, create=True) as folder:
            os.symlink(unpack(packed), path.name, dir_fd=folder)
        return
    mode = (stat.S_IMODE(status.st_mode) if status else 0o644) & (0o700 if version.private else 0o777)
    paths.write_bytes(path, unpack(packed), mode=paths.with_execute(mode, version.mode == EXECUTABLE))
