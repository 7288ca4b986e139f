"""Reads one state of one file, and keeps its content in a run's folder, in a file named by git's digest of it."""

import hashlib
import io
import os
import stat
from contextlib import suppress
from typing import BinaryIO, Literal, NamedTuple

MIB = 1024 * 1024
MAX_FILE_BYTES = 10 * MIB
MAX_OLD_BYTES, MAX_NEW_BYTES = 512 * MIB, 64 * MIB
"""For one run: what undo needs, and what only the diff needs."""
RESERVED_BYTES = 32 * MIB
"""Disk space that is left free for the database."""

PLAIN, EXECUTABLE, LINK, FOLDER = "100644", "100755", "120000", "040000"

TOO_LARGE = f"over {MAX_FILE_BYTES // MIB} MiB"
NO_ROOM = "there was no room to keep its old content"
UNREADABLE = "not a file that Harness can read"

_CHUNK_BYTES = 256 * 1024
_BLOCK_BYTES = 4096
_SNIFFED_BYTES = 8000  # Git calls a file binary if these hold a NUL.

Purpose = Literal["undo", "diff", "compare"]
Signature = tuple[int, ...]


class Saved(NamedTuple):
    digest: str
    mode: str
    permissions: int
    size: int = 0
    is_text: bool = True
    inode: int = 0
    """Set only for a file that has other hard links."""


class Unrecorded(Exception):
    """The message gives the reason."""


def signature(status: os.stat_result | None) -> Signature:
    """A value that changes when the entry does. Changes inside a folder do not count."""
    if not status:
        return ()
    if stat.S_ISDIR(status.st_mode):
        return status.st_ino, status.st_mode
    return status.st_ino, status.st_mode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def is_special(status: os.stat_result | None) -> bool:
    """A socket, a pipe or a device, none of which has a content."""
    return status is not None and stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def described(status: os.stat_result, digest: str, is_text: bool = True) -> Saved:
    permissions = stat.S_IMODE(status.st_mode)
    if stat.S_ISDIR(status.st_mode):
        return Saved("", FOLDER, permissions)
    mode = LINK if stat.S_ISLNK(status.st_mode) else EXECUTABLE if permissions & stat.S_IXUSR else PLAIN
    return Saved(digest, mode, permissions, status.st_size, is_text, status.st_ino if status.st_nlink > 1 else 0)


def _digest(source: BinaryIO, size: int, copy: BinaryIO | None = None) -> str:
    source.seek(0)
    digest = hashlib.sha1(b"blob %d\0" % size, usedforsecurity=False)
    while size and (chunk := source.read(min(size, _CHUNK_BYTES))):
        digest.update(chunk)
        size -= len(chunk)
        if copy:
            copy.write(chunk)
    return digest.hexdigest()


def digest_of(data: bytes) -> str:
    return _digest(io.BytesIO(data), len(data))


class Contents:
    def __init__(self, folder: str, used_bytes: tuple[int, int] = (0, 0)) -> None:
        """`used_bytes` is what the run has kept so far, for undo and for its diff."""
        self.folder = folder
        self.added_bytes: dict[Purpose, int] = {"undo": 0, "diff": 0}
        self._room: dict[Purpose, int] = {"undo": MAX_OLD_BYTES - used_bytes[0], "diff": MAX_NEW_BYTES - used_bytes[1]}

    def read(self, parent: int, name: str, purpose: Purpose) -> Saved | None:
        """Follows no link. For undo the content is kept, or this raises. For a diff, text is kept if there is room."""
        try:
            status = os.stat(name, dir_fd=parent, follow_symlinks=False)
            if stat.S_ISDIR(status.st_mode):
                return described(status, "")
            if stat.S_ISLNK(status.st_mode):
                target = os.readlink(os.fsencode(name), dir_fd=parent)
                return described(status, *self.add(io.BytesIO(target), len(target), purpose))
            if is_special(status):
                raise Unrecorded(UNREADABLE)
            with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=parent), "rb", 0) as file:
                status = os.fstat(file.fileno())
                return described(status, *self.add(file, status.st_size, purpose))
        except FileNotFoundError:
            return None
        except OSError:
            raise Unrecorded(UNREADABLE) from None

    def add(self, source: BinaryIO, size: int, purpose: Purpose) -> tuple[str, bool]:
        """Its digest, and whether it is text."""
        if size > MAX_FILE_BYTES:
            raise Unrecorded(TOO_LARGE)
        is_text = b"\0" not in source.read(_SNIFFED_BYTES)
        digest = _digest(source, size)
        is_wanted = purpose == "undo" or (purpose == "diff" and is_text)
        if is_wanted and not os.access(f"{self.folder}/{digest}", os.F_OK):
            if kept := self._keep(source, size, purpose):
                return kept, is_text
            if purpose == "undo":
                raise Unrecorded(NO_ROOM)
        return digest, is_text

    def _keep(self, source: BinaryIO, size: int, purpose: Purpose) -> str:
        """The digest of what was copied, since the file may be changing. Empty if there is no room."""
        cost, draft = size + _BLOCK_BYTES, f"{self.folder}/draft-{os.urandom(8).hex()}"
        try:
            if not any(self.added_bytes.values()):
                os.makedirs(self.folder, exist_ok=True)
            disk = os.statvfs(self.folder)
            spare = disk.f_bavail * disk.f_frsize - RESERVED_BYTES - sum(self.added_bytes.values())
            # Large files are refused first, so that the remaining space is used for source files.
            if cost * 4 > min(self._room[purpose] - self.added_bytes[purpose], spare):
                return ""
            with open(draft, "xb") as copy:
                digest = _digest(source, size, copy)
            os.rename(draft, f"{self.folder}/{digest}")
        except OSError:
            with suppress(OSError):
                os.unlink(draft)
            return ""
        self.added_bytes[purpose] += cost
        return digest
