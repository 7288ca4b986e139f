"""Writes, on a command's behalf, in a folder that also holds something read-only.

Landlock can only allow, and a right on a folder covers all that is below it. So such a folder is granted only for
reading, and each of its other subfolders for writing. That does not cover its direct entries, or the folders that the
command makes there. For those the keeper makes the call itself, on the path that it checked. Any other call is passed
to the kernel, where Landlock decides.
"""

import errno
import fcntl
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from . import linux
from .handler import Command, Handler
from .request import Request, failure
from .seccomp import Rule
from .syscalls import NUMBERS
from .writes_calls import WRITE_RULES, written_paths

_AT_REMOVEDIR = 0x200
_OPENS = ("open", "openat", "openat2", "creat")

Entry = tuple[int, str]
"""A folder's descriptor, and a name in it."""


class Carved(Handler):
    name = "carved"

    def __init__(self, command: Command, spec: None) -> None:
        super().__init__(command, spec)
        rules = command.launch["rules"] or ()
        self._tops = tuple(f"{path}/" for path, access in rules if access == "carved")
        self._fixed = {path for path, access in rules if access in ("carved", "protect")}
        self._protected = [path for path, access in rules if access == "protect"]
        # A Landlock rule is attached to the folder itself, even if that is moved or removed, and not to its name.
        self._granted = {path: _identity(path) for path, access in rules if access == "write"}

    def rules(self) -> list[Rule]:
        return [rule for rule in WRITE_RULES if "chmod" not in rule.call]

    def handle(self, request: Request) -> None:
        try:
            paths = written_paths(request)
        except OSError:
            return
        if not all(map(self.command.write_access, paths)):
            self._report(paths)
        elif any(map(self._is_left_out, paths)):
            if request.call.startswith(("rename", "unlink", "rmdir", "link")) and self._fixed.intersection(paths):
                raise failure(errno.EACCES)
            entries = [_entry(request, path) for path in paths]
            with _umask_of(request.pid):
                self._open(request, *entries[0]) if request.call in _OPENS else _change(request, entries)

    def _report(self, paths: list[str]) -> None:
        for own in self._protected:
            if any(f"{path}/".startswith(f"{own}/") and "__pycache__" not in path for path in paths):
                self._protected.remove(own)
                self.send(own)

    def _is_left_out(self, path: str) -> bool:
        if not path.startswith(self._tops):
            return False
        while (path := path.rpartition("/")[0]) and path not in self._fixed:
            if path in self._granted:
                return self._granted[path] != _identity(path)
        return True

    def _open(self, request: Request, folder: int, name: str) -> None:
        flags, mode = _open_arguments(request)

        def opened() -> int:
            return os.open(name, flags | os.O_NOFOLLOW | os.O_NOCTTY, mode, dir_fd=folder)

        def give(outcome: int | OSError) -> None:
            try:
                if not isinstance(outcome, OSError):
                    outcome = request.give(request.own(outcome), close_on_exec=bool(flags & os.O_CLOEXEC))
            except OSError as error:
                outcome = error
            request.finish(outcome)

        if os.path.exists(path := f"/proc/self/fd/{folder}/{name}") and stat.S_ISFIFO(os.lstat(path).st_mode):
            request.hold()  # Opening a pipe waits for its other end.
            self.loop.in_thread(opened, give)
            return
        asked, flags = flags, flags | os.O_NONBLOCK  # In case it has just become a pipe.
        fcntl.fcntl(descriptor := opened(), fcntl.F_SETFL, asked)
        give(descriptor)


def _open_arguments(request: Request) -> tuple[int, int]:
    if request.call == "creat":
        return os.O_WRONLY | os.O_CREAT | os.O_TRUNC, request.args[1] & 0o7777
    if request.call == "openat2":
        flags, mode = struct.unpack("2Q", request.read(request.args[2], 16))
        return flags & 0x7FFFFFFF, mode & 0o7777
    first = 1 + (request.call == "openat")
    return request.integer(first), request.args[first + 1] & 0o7777


def _change(request: Request, entries: list[Entry]) -> None:
    call, (folder, name) = request.call, entries[-1]
    after_path = request.args[1 + call.endswith("at")]
    if call.startswith("mkdir"):
        os.mkdir(name, after_path & 0o7777, dir_fd=folder)
    elif call.startswith("mknod"):
        if stat.S_IFMT(after_path & 0xFFFF) in (stat.S_IFCHR, stat.S_IFBLK):
            raise failure(errno.EACCES)
        os.mknod(name, after_path & 0xFFFF, dir_fd=folder)
    elif call.startswith("symlink"):
        os.symlink(request.string(0), name, dir_fd=folder)
    elif call == "rmdir" or (call == "unlinkat" and after_path & _AT_REMOVEDIR):
        os.rmdir(name, dir_fd=folder)
    elif call.startswith("unlink"):
        os.unlink(name, dir_fd=folder)
    elif call.startswith("link"):
        os.link(entries[0][1], name, src_dir_fd=entries[0][0], dst_dir_fd=folder, follow_symlinks=False)
    elif call.startswith("rename"):
        flags = request.args[4] & 0b11 if call == "renameat2" else 0  # RENAME_NOREPLACE and RENAME_EXCHANGE
        places = (entries[0][0], os.fsencode(entries[0][1]), folder, os.fsencode(name))
        linux.call("syscall", NUMBERS["renameat2"], *places, flags)
    else:
        descriptor = request.own(os.open(name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder))
        os.ftruncate(descriptor, request.args[1])
    request.succeed()


def _entry(request: Request, path: str) -> Entry:
    """Fails if a link has been inserted in the path since it was checked."""
    parent, _, name = path.rpartition("/")
    folder = request.own(os.open(parent, os.O_PATH | os.O_DIRECTORY))
    if linux.path_of(folder) != parent or name in ("", ".", ".."):
        raise failure(errno.EACCES)
    return folder, name


def _identity(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        return (status := os.lstat(path)).st_dev, status.st_ino
    return None


@contextmanager
def _umask_of(thread: int) -> Iterator[None]:
    own = os.umask(linux.umask_of(thread))
    try:
        yield
    finally:
        os.umask(own)
