"""Changes modes, owners, times and extended attributes for a command, where it may write. Landlock ignores these."""

import errno
import os
import stat
import struct

from . import linux, resolve
from .handler import Handler
from .request import AT_FDCWD, Request, failure
from .resolve import Opened
from .seccomp import Rule, equals, notify, refuse

_NO_FOLLOW, _EMPTY_PATH = 0x100, 0x1000
_MAX_ATTRIBUTE_BYTES = 64 * 1024
# The keeper may have capabilities that the command lacks, and other attributes need them.
_ATTRIBUTES = ("user.", "system.posix_acl_")
# What `chattr` and `fsverity` use: FS_IOC_SETFLAGS, FSSETXATTR, SETVERSION, ENABLE_VERITY and SET_ENCRYPTION_POLICY.
_FILE_IOCTLS = (0x40086602, 0x401C5820, 0x40087602, 0x40086604, 0x40806685, 0x800C6613)

# How each call names its file: "path", "link" for a path whose last link is not followed, "file" for a descriptor,
# or "at" for a folder and a path. Then the index of its flags, if it has any.
_CALLS: dict[str, tuple[str, int | None]] = {
    **dict.fromkeys(("chmod", "chown", "utime", "utimes", "setxattr", "removexattr", "truncate"), ("path", None)),
    **dict.fromkeys(("lchown", "lsetxattr", "lremovexattr"), ("link", None)),
    **dict.fromkeys(("fchmod", "fchown", "fsetxattr", "fremovexattr"), ("file", None)),
    **dict.fromkeys(("fchmodat", "futimesat"), ("at", None)),
    "fchmodat2": ("at", 3),
    "fchownat": ("at", 4),
    "utimensat": ("at", 3),
}


class Metadata(Handler):
    name = "metadata"

    def rules(self) -> list[Rule]:
        calls = [call for call in _CALLS if call != "truncate" or call in self.command.launch["stand_ins"]]
        return [
            *notify(" ".join(calls)),
            *refuse("setxattrat removexattrat file_setattr", error=errno.ENOSYS),
            *(rule for order in _FILE_IOCTLS for rule in refuse("ioctl", equals(1, order), error=errno.EOPNOTSUPP)),
        ]

    def handle(self, request: Request) -> None:
        opened, first = _target(request)
        kind = stat.S_IFMT(opened.status.st_mode)
        if kind == stat.S_IFCHR and (opened.path == "/dev/null" or os.path.dirname(opened.path) == "/dev/pts"):
            request.succeed()  # `touch /dev/null` and setting up a terminal are common, and can be ignored.
            return
        has_no_name = not opened.status.st_nlink or opened.path.startswith(("pipe:", "socket:"))
        is_device = kind in (stat.S_IFCHR, stat.S_IFBLK)
        if is_device or not (has_no_name or resolve.write_access(self.command, request, opened)):
            raise self.command.deny("change", opened.path)
        _change(request, opened.link, first)
        request.succeed()


def _target(request: Request) -> tuple[Opened, int]:
    """The file, and the index of the first argument that says what to change."""
    form, flags_index = _CALLS[request.call]
    if form == "file":
        return resolve.open_descriptor(request, request.integer(0)), 1
    if form != "at":
        return resolve.open_path(request, request.string(0), follow=form == "path"), 1
    flags = request.integer(flags_index) if flags_index else 0
    if flags & ~(_NO_FOLLOW | _EMPTY_PATH):
        raise failure(errno.EINVAL)
    is_futimens = not request.args[1] and "utime" in request.call and request.integer(0) != AT_FDCWD
    if is_futimens or (not (path := request.string(1)) and flags & _EMPTY_PATH):
        return resolve.open_descriptor(request, request.integer(0)), 2
    return resolve.open_path(request, path, request.integer(0), follow=not flags & _NO_FOLLOW), 2


def _change(request: Request, file: str, first: int) -> None:
    call, args = request.call, request.args[first:]
    if "chmod" in call:
        os.chmod(file, args[0] & 0o7777)
    elif "chown" in call:
        linux.call("chown", os.fsencode(file), request.integer(first), request.integer(first + 1))
    elif "utime" in call:
        linux.call("utimensat", AT_FDCWD, os.fsencode(file), _times(request, args[0]) if args[0] else None, 0)
    elif call == "truncate":
        os.truncate(file, args[0] if args[0] < 1 << 63 else -1)
    elif not (name := request.string(first)).startswith(_ATTRIBUTES):
        raise failure(errno.EOPNOTSUPP)
    elif "remove" in call:
        os.removexattr(file, name)
    elif args[2] > _MAX_ATTRIBUTE_BYTES:
        raise failure(errno.E2BIG)
    else:
        os.setxattr(file, name, request.read(args[1], args[2]), request.integer(first + 3))


def _times(request: Request, address: int) -> bytes:
    """As two `timespec`."""
    if request.call == "utimensat":
        return request.read(address, 32)
    if request.call == "utime":
        return request.read(address, 8) + bytes(8) + request.read(address + 8, 8) + bytes(8)
    accessed, accessed_us, modified, modified_us = struct.unpack("4q", request.read(address, 32))
    if not (0 <= accessed_us < 10**6 and 0 <= modified_us < 10**6):
        raise failure(errno.EINVAL)
    return struct.pack("4q", accessed, accessed_us * 1000, modified, modified_us * 1000)
