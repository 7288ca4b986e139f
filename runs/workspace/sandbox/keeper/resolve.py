"""Opens a path as the command would resolve it, so that a guard checks and changes exactly the same file."""

import errno
import os
from contextlib import suppress
from typing import NamedTuple

from . import linux
from .handler import Command
from .request import AT_FDCWD, Request, failure

_MAX_LINKS = 40


class Opened(NamedTuple):
    descriptor: int
    """Opened with `O_PATH`, until the request has been answered."""
    path: str
    """Its real path as the command sees it, or a name such as `pipe:[12]`."""
    status: os.stat_result

    @property
    def link(self) -> str:
        """A path by which the keeper reaches this file, whatever is renamed meanwhile."""
        return f"/proc/self/fd/{self.descriptor}"


def open_descriptor(request: Request, descriptor: int) -> Opened:
    try:
        return _open(request, request.link(descriptor), 0)
    except FileNotFoundError:
        raise failure(errno.EBADF) from None


def open_path(request: Request, path: str, folder: int = AT_FDCWD, *, follow: bool = True) -> Opened:
    if not path:
        raise failure(errno.ENOENT)
    if not path.startswith("/"):
        path = f"{os.readlink(request.link(folder)).rstrip('/')}/{path}"
    root, flags = f"/proc/{request.pid}/root", 0 if follow else os.O_NOFOLLOW
    with suppress(OSError):
        if (opened := _open(request, root + path, flags)).path == path:
            return opened
    # Resolve links here: the kernel would resolve an absolute link, and /proc/self, for the keeper instead.
    return _open(request, root + _without_links(request, root, path, follow=follow), flags)


def write_access(command: Command, request: Request, opened: Opened) -> str:
    """As `Command.write_access`."""
    if not (access := command.write_access(command.outside_path(opened.path))):
        return ""
    # A file of another mount namespace can have the same path.
    path, is_same = f"/proc/{request.pid}/root{opened.path}", False
    with suppress(FileNotFoundError):
        is_same = os.path.samestat(os.lstat(path), opened.status)
    if not is_same:  # It may have lost that name since it was opened.
        [mount] = linux.numbers_in(f"/proc/self/fdinfo/{opened.descriptor}", b"mnt_id")
        with open(f"/proc/{request.pid}/mountinfo", "rb") as mounts:
            is_same = any(line.startswith(b"%d " % mount) for line in mounts)
    return access if is_same and request.is_waiting() else ""


def _open(request: Request, path: str, flags: int) -> Opened:
    descriptor = request.own(os.open(path, os.O_PATH | flags))
    return Opened(descriptor, linux.path_of(descriptor), os.fstat(descriptor))


def _without_links(request: Request, root: str, path: str, *, follow: bool) -> str:
    done, left, links = "", path.split("/")[::-1], 0
    while left:
        name = left.pop()
        if name in ("", "."):
            done += "" if left else "/."
        elif done == "/proc" and name in ("self", "thread-self"):
            done = f"/proc/{linux.process_of(request.pid)}"
        elif name == "..":
            done = done.rpartition("/")[0]
        elif not os.path.islink(f"{root}{done}/{name}") or (not left and (not follow or done.startswith("/proc/"))):
            done += f"/{name}"
        elif (links := links + 1) > _MAX_LINKS:
            raise failure(errno.ELOOP)
        else:
            target = os.readlink(f"{root}{done}/{name}")
            done = "" if target.startswith("/") else done
            left += target.split("/")[::-1]
    return done
