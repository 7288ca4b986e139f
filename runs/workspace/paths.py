"""A model's path, resolved inside a root, and the only ways in which the daemon opens it.

The daemon is not sandboxed, and a shell can swap a folder for a link between the check and the open. So a path is
resolved once, checked, and then opened part by part, following no link. All of this blocks: call it in a thread.
"""

import asyncio
import errno
import os
import re
import secrets
import stat
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Self, TypeVar

from harness_site import home
from harness_site.auth.caller import Caller
from harness_site.config import ENV_FILES, config
from harness_site.errors import Forbidden, Invalid, NotFound, TooLarge
from harness_site.text import clean, shorten
from harness_site.writable import mark_writable
from runs.workspace.own_code import import_nothing_from, read_only_in, why_read_only

T = TypeVar("T")

_changing_thread = ThreadPoolExecutor(1, thread_name_prefix="changing")
# Where it exists, O_PATH passes through a folder that may be entered but not listed.
_PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
# What HFS+ leaves out when it compares names.
_IGNORABLE = re.compile("[\u200c-\u200f\u202a-\u202e\u206a-\u206f\ufeff]")


@dataclass(frozen=True, slots=True)
class Root:
    path: Path
    """Already resolved."""
    confined: bool = True

    @classmethod
    def of(cls, caller: Caller) -> Self:
        if not caller.workspace:
            raise Invalid("This call has no workspace. Start a run in one, and use the tool there.")
        return cls(Path(caller.workspace), confined=caller.permissions.sandbox != "unrestricted")

    def resolve(self, name: str, *, write: bool = False) -> Path:
        """Where `name` really leads, whether or not it exists yet. Raises `Forbidden` if the caller may not use it."""
        if "\0" in name:
            raise Invalid("A path cannot contain a NUL character.")
        given = self.path / (os.path.expanduser(name) if name == "~" or name.startswith("~/") else name)
        path = Path(os.path.realpath(given))
        inside = path.is_relative_to(self.path)
        if self.confined and not inside:
            raise Forbidden(
                f"{shorten(name, 300)} leads outside {self.path}. Use a path inside that folder.",
                code="outside_workspace",
            )
        for private in (config.home, config.webharness_home, *ENV_FILES):
            # A clone or an app's data is a separate root inside a home.
            if _is_under(path, private) and not (inside and private in self.path.parents):
                raise Forbidden(f"{name} is one of Harness's own files, which no tool may use.", code="protected_path")
        if write and (_is_gits_own(given) or _is_gits_own(path)):
            raise Forbidden(
                f"{name} is one of git's own files, where hooks and settings would run later outside the sandbox. "
                "Use git commands to change a repository.",
                code="protected_path",
            )
        if write:
            mark_writable(str(self.path))
            import_nothing_from(str(self.path))
            for own in read_only_in(str(self.path) if inside else "/"):
                if _is_under(path, Path(own)):
                    raise Forbidden(f"{name} is read-only. {why_read_only(own)}", code="protected_path")
        return path

    def show(self, path: Path) -> str:
        """The path as a model should write it."""
        return clean(str(path.relative_to(self.path) if path.is_relative_to(self.path) else path))


def _folded(name: object) -> str:
    return _IGNORABLE.sub("", str(name)).casefold()


def _is_under(path: Path, folder: Path) -> bool:
    """In any letter case, since the file system may ignore it."""
    return _folded(f"{path}/").startswith(_folded(f"{folder}/"))


def _is_gits_own(path: Path) -> bool:
    named = any(_folded(part).rstrip(". ") == ".git" for part in path.parts)
    # A bare repository, or one that a `.git` file points to, can have any name.
    return named or any(
        all(os.path.exists(folder / mark) for mark in ("HEAD", "objects", "refs")) for folder in path.parents
    )


async def changing(function: Callable[[], T]) -> T:
    """Call a function that reads and rewrites files, under a lock, so that no run or process loses an edit.

    It has its own thread. Otherwise calls that wait for the lock would fill the threads that all file tools share.
    """
    return await asyncio.get_running_loop().run_in_executor(_changing_thread, home.locked("files")(function))


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise NotFound(f"{path} does not exist. List its folder to see what does.", code="file_not_found") from None
    except OSError as error:
        reason = {
            errno.ENOTDIR: "a part of it is not a folder",
            errno.ELOOP: "it is a link that loops, or that changed just now",
        }.get(error.errno or 0, error.strerror)
        raise Invalid(f"Cannot use {shorten(str(path), 300)}: {reason}.", code="file_error") from None


@contextmanager
def _entered(folder: Path, *, create: bool = False) -> Iterator[int]:
    descriptor = os.open("/", _PASS_THROUGH)
    try:
        for part in folder.parts[1:]:
            try:
                inner = os.open(part, _PASS_THROUGH, dir_fd=descriptor)
            except FileNotFoundError:
                if not create:
                    raise
                with suppress(FileExistsError):
                    os.mkdir(part, dir_fd=descriptor)
                inner = os.open(part, _PASS_THROUGH, dir_fd=descriptor)
            os.close(descriptor)
            descriptor = inner
        yield descriptor
    finally:
        os.close(descriptor)


@contextmanager
def parent_of(path: Path, *, create: bool = False) -> Iterator[int]:
    """The `dir_fd` for `path.name`. An `OSError` inside becomes an error for the caller."""
    with _explained(path), _entered(path.parent, create=create) as descriptor:
        yield descriptor


def _require_regular(path: Path, status: os.stat_result) -> None:
    if stat.S_ISDIR(status.st_mode):
        raise Invalid(f"{path} is a folder. List it, or name a file in it.", code="not_a_file")
    if not stat.S_ISREG(status.st_mode):
        raise Invalid(f"{path} is a pipe, socket, device or link, and not a regular file.", code="not_a_file")


@contextmanager
def opened(path: Path, *, append: bool = False) -> Iterator[BinaryIO]:
    """Open a regular file, for reading or appending."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT if append else os.O_RDONLY
    with parent_of(path, create=append) as folder:
        # Without O_NONBLOCK, opening a named pipe would wait for its other end.
        descriptor = os.open(path.name or ".", flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666, dir_fd=folder)
        try:
            _require_regular(path, os.fstat(descriptor))
            with open(descriptor, "ab" if append else "rb", closefd=False) as file:
                yield file
        finally:
            os.close(descriptor)


def read_bytes(path: Path, *, max_bytes: int) -> bytes:
    with opened(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > max_bytes:
            raise TooLarge(f"{path} has {size:,} bytes, and the limit here is {max_bytes:,}. Use a shell command.")
        return file.read()


def status_of(path: Path) -> os.stat_result | None:
    """The status of the entry itself, even if it is a link. None if it does not exist."""
    with suppress(NotFound), parent_of(path) as folder:
        return os.stat(path.name or ".", dir_fd=folder, follow_symlinks=False)
    return None


def write_bytes(path: Path, data: bytes, *, mode: int | None = None) -> None:
    """Write a file atomically, so that a crash or a full disk leaves the old one. Mode and owner are kept."""
    old = status_of(path)
    with parent_of(path, create=True) as folder:
        if old:
            _require_regular(path, old)
            if not os.access(path.name, os.W_OK, dir_fd=folder):
                raise Forbidden(f"{path} is read-only. If it should change, make it writable first.", code="read_only")
            mode = stat.S_IMODE(old.st_mode) if mode is None else mode
        draft = f".harness-{secrets.token_hex(6)}.tmp"
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        try:
            with open(os.open(draft, flags, 0o666 if mode is None else 0o600, dir_fd=folder), "wb") as file:
                file.write(data)
                if old:
                    with suppress(PermissionError):
                        os.fchown(file.fileno(), old.st_uid, old.st_gid)
                if mode is not None:
                    os.fchmod(file.fileno(), mode)
            os.replace(draft, path.name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError:
            with suppress(OSError):
                os.unlink(draft, dir_fd=folder)
            raise


def with_execute(mode: int, executable: bool) -> int:
    """The mode, executable by whoever may read, or by no one."""
    if executable == bool(mode & stat.S_IXUSR):
        return mode
    return mode | (mode & 0o444) >> 2 if executable else mode & ~0o111


def remove(path: Path) -> None:
    with parent_of(path) as folder:
        os.unlink(path.name, dir_fd=folder)


@contextmanager
def listed(path: Path) -> Iterator[list[os.DirEntry[str]]]:
    """A folder's entries by name. They can be asked for their `stat` only inside the block."""
    with _explained(path), _entered(path) as folder:
        descriptor = os.open(".", os.O_RDONLY, dir_fd=folder)
        try:
            with os.scandir(descriptor) as entries:
                yield sorted(entries, key=lambda entry: entry.name)
        finally:
            os.close(descriptor)
