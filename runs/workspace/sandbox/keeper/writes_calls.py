"""The system calls that change a file, and the real paths that each is about to change."""

import functools
import os
import struct
from contextlib import suppress

from . import linux, resolve
from .request import Request
from .seccomp import WRITING, notify, notify_writing_opens

_MAX_LINKS, _MAX_FOLDERS = 40, 128

Place = tuple[int, int | None]
"""The arguments that hold a path, and the folder that it is relative to."""
IN_PLACE: dict[str, Place] = {
    **dict.fromkeys(("open", "creat", "truncate", "chmod"), (0, None)),
    **dict.fromkeys(("openat", "openat2", "fchmodat", "fchmodat2"), (1, 0)),
}
MAKES: dict[str, Place] = {
    **dict.fromkeys(("mkdir", "mknod"), (0, None)),
    **dict.fromkeys(("mkdirat", "mknodat"), (1, 0)),
    "symlink": (1, None),
    "symlinkat": (2, 1),
}
REMOVALS: dict[str, Place] = {"unlink": (0, None), "rmdir": (0, None), "unlinkat": (1, 0)}
PAIRS: dict[str, tuple[Place, Place]] = {
    **dict.fromkeys(("rename", "link"), ((0, None), (1, None))),
    **dict.fromkeys(("renameat", "renameat2", "linkat"), ((1, 0), (3, 2))),
}
_PLACES = {name: (place,) for name, place in (IN_PLACE | MAKES | REMOVALS).items()} | PAIRS

_folders: dict[str, int] = {}

WRITE_RULES = notify_writing_opens() + notify(" ".join(sorted({*_PLACES, "fchmod"} - {"open", "openat"})))


@functools.lru_cache(1)
def written_paths(request: Request) -> list[str]:
    """The source first, if there is one. Empty for a call that only reads. Raises if a path's folder is not there."""
    if (name := request.call) == "fchmod":
        return [os.readlink(request.link(request.integer(0)))]
    if name == "openat2" and not struct.unpack("Q", request.read(request.args[2], 8))[0] & WRITING:
        return []
    return [_real(request, request.path(*place), follow=name in IN_PLACE) for place in _PLACES[name]]


def discards_content(request: Request) -> bool:
    """Whether the call discards the content of the last of its `written_paths`."""
    if request.call in ("open", "openat"):
        return bool(request.args[1 + (request.call == "openat")] & os.O_TRUNC)
    return request.call.startswith(("unlink", "rename", "creat", "truncate"))


def makes_existing_folder(request: Request) -> bool:
    """Installers call `mkdir` before each file, which is half of all their calls. False if that is not certain."""
    with suppress(OSError):
        return request.call.startswith("mkdir") and _is_kept(request.path(*MAKES[request.call]))
    return False


def _is_kept(path: str) -> bool:
    return path in _folders and linux.path_of(_folders[path]) == path


def _real(request: Request, path: str, *, follow: bool) -> str:
    """The path with links resolved in its folders and, with `follow`, in its last part too."""
    for _ in range(_MAX_LINKS):
        parent, _, name = path.rstrip("/").rpartition("/")
        if name in (".", ".."):
            parent, name = path, ""
        folder, parent = _open_folder(request, parent)
        if not (follow and (target := _link_target(folder, name))):
            return f"{parent}/{name}" if name else parent
        path = os.path.join(f"{parent}/", target)
    return path


def _open_folder(request: Request, path: str) -> tuple[int, str]:
    """The folder's descriptor and real path. Cached while it has that path, since it often gets many files."""
    if _is_kept(path):
        return _folders[path], path
    opened = resolve.open_path(request, path or "/")
    if opened.path == path:
        if path in _folders or len(_folders) >= _MAX_FOLDERS:
            os.close(_folders.pop(path if path in _folders else next(iter(_folders))))
        _folders[path] = os.dup(opened.descriptor)
    return opened.descriptor, opened.path.rstrip("/")


def _link_target(folder: int, name: str) -> str:
    try:
        return os.readlink(name, dir_fd=folder)
    except OSError:
        return ""
