"""Which of a workspace's files the record of changes leaves out: what git ignores, and dependency folders."""

import os
import select
import signal
import stat
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, TypedDict

from .gitignore import IgnoreFile

DEPENDENCY_FOLDERS = frozenset(
    ("node_modules", ".venv", "venv", "site-packages", ".tox", ".nox", ".gradle", ".terraform", ".next")
) | {"__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"}
GIT_FOLDER = ".git"

_MAX_CACHED_FOLDERS = 50_000
_GIT_SECONDS = 10


class Tree(TypedDict):
    workspace: str
    top: str
    """The top of the workspace's repository, or the workspace itself if it has none."""
    git_dir: str
    users_rules: str
    """The path of the user's global ignore file."""
    hidden: list[str]
    """Paths that commands cannot read. The record does not read them either."""
    git: str
    """A git that no command could have written."""


class Folder(NamedTuple):
    top: str
    files: list[IgnoreFile]
    """The first that matches decides."""
    is_ignored: bool = False
    """If so, only the files that git tracks are recorded."""
    left_out: str = ""
    """This folder or one above it, in which nothing is recorded."""


def _ignore_files(folder: str, *paths: str) -> list[IgnoreFile]:
    return [file for path in paths if (file := IgnoreFile(path, folder)).patterns]


def _is_matched(files: list[IgnoreFile], path: str, name: str, is_folder: bool) -> bool:
    for file in files:
        if (verdict := file.verdict(path, name, is_folder)) is not None:
            return verdict
    return False


def _tracked(git: str, top: str) -> list[bytes]:
    """Sorted, and empty if git fails or hangs. `subprocess` would make the launcher, and so every fork, larger."""
    # These keep the repository's settings from starting any program, or a partial clone from fetching.
    argv = [git, "-C", top, "-c", "core.fsmonitor=false", "ls-files", "-z"]
    variables = {"GIT_ALLOW_PROTOCOL": "", "HOME": os.path.expanduser("~")}
    ours, theirs = os.pipe()
    actions = [(os.POSIX_SPAWN_DUP2, theirs, 1), (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0)]
    with open(ours, "rb", 0) as pipe:
        try:
            pid = os.posix_spawnp(git, argv, variables, file_actions=actions)
        except OSError:
            return []
        finally:
            os.close(theirs)
        parts, deadline, waiting = [], time.monotonic() + _GIT_SECONDS, select.poll()
        waiting.register(pipe)
        while waiting.poll(max(deadline - time.monotonic(), 0) * 1000) and (part := pipe.read(1 << 16)):
            parts.append(part)
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    return b"".join(parts).split(b"\0")[:-1]


class Ignores:
    """Caches the ignore files that it has read, until `forget`."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._inside, self._hidden = tree["workspace"] + "/", set(tree["hidden"])
        self._folders: dict[str, Folder] = {}
        self._indexes: dict[str, list[bytes]] = {}

    def forget(self) -> None:
        self._folders.clear()

    def left_out(self, path: str, is_folder: bool) -> str | None:
        """Empty if the path is recorded. Otherwise the path, or its ignored folder with a trailing slash.

        None for a path that is outside the workspace, hidden, or git's own.
        """
        parent, _, name = path.rpartition("/")
        if not path.startswith(self._inside) or name == GIT_FOLDER or path in self._hidden:
            return None
        folder = self._folder(path if is_folder else parent)
        if found := folder.left_out:
            return None if found.endswith(f"/{GIT_FOLDER}/") or found[:-1] in self._hidden else found
        if is_folder or not (folder.is_ignored or _is_matched(folder.files, path, name, False)):
            return ""
        return "" if self._is_tracked(folder.top, path) else path

    def walk(self, top: str) -> Iterator[tuple[str, os.stat_result, str | None]]:
        """What is under a folder, with `left_out` for each. It enters no link, and no folder that is left out."""
        folders = [top]
        while folders:
            for path, status in entries(folders.pop()):
                left_out = self.left_out(path, is_folder := stat.S_ISDIR(status.st_mode))
                yield path, status, left_out
                if is_folder and left_out == "":
                    folders.append(path)

    def _folder(self, path: str) -> Folder:
        if not (found := self._folders.get(path)):
            if len(self._folders) > _MAX_CACHED_FOLDERS:
                self.forget()
            missing = [path]
            while missing[-1] != self._tree["top"] and (above := missing[-1].rpartition("/")[0]) not in self._folders:
                missing.append(above)
            for each in reversed(missing):
                found = self._folders[each] = self._read_folder(each)
        assert found
        return found

    def _read_folder(self, path: str) -> Folder:
        if path == self._tree["top"]:
            return self._read_top(path, self._tree["git_dir"] or f"{path}/{GIT_FOLDER}")
        above, _, name = path.rpartition("/")
        if (parent := self._folders[above]).left_out:
            return parent
        if name == GIT_FOLDER or path in self._hidden:
            return Folder(parent.top, [], left_out=f"{path}/")
        is_inside = path.startswith(self._inside)
        is_ignored = is_inside and (parent.is_ignored or _is_matched(parent.files, path, name, True))
        if is_inside and (is_ignored or name in DEPENDENCY_FOLDERS) and not self._is_tracked(parent.top, path):
            return Folder(parent.top, [], left_out=f"{path}/")
        if os.path.lexists(f"{path}/{GIT_FOLDER}"):
            return self._read_top(path, f"{path}/{GIT_FOLDER}")
        return Folder(parent.top, _ignore_files(path, f"{path}/.gitignore") + parent.files, is_ignored)

    def _read_top(self, top: str, git_dir: str) -> Folder:
        files = (f"{top}/.gitignore", f"{git_dir}/info/exclude", self._tree["users_rules"])
        return Folder(top, _ignore_files(top, *files))

    def _is_tracked(self, top: str, path: str) -> bool:
        """Whether git tracks the path, or anything under it."""
        if top not in self._indexes:
            has_index = os.path.lexists(f"{top}/{GIT_FOLDER}")
            self._indexes[top] = _tracked(self._tree["git"], top) if has_index else []
        index, name = self._indexes[top], os.fsencode(path[len(top) + 1 :])
        itself, inside = bisect_left(index, name), bisect_left(index, name + b"/")
        return name in index[itself : itself + 1] or any(e.startswith(name + b"/") for e in index[inside : inside + 1])


def entries(folder: str) -> Iterator[tuple[str, os.stat_result]]:
    """The entries that can be read. Empty if the folder has just been removed."""
    with suppress(OSError), os.scandir(folder) as found:
        for entry in found:
            try:
                status = entry.stat(follow_symlinks=False)
            except OSError:
                continue
            yield entry.path, status
