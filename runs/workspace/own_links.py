"""Replace the hard links in Harness's virtualenv with copies.

uv installs by hard links from its cache, so a file of Harness's can also be one in a project's virtualenv.
"""

import os
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress

from cachetools import cached

from runs.workspace.own_code import own_code


def unshare_own_files(writable: Iterable[str]) -> None:
    """Copying all of them takes seconds, so this blocks only for those that have a link in these folders."""
    shared, is_done = _copying_start()
    for entry in () if is_done.is_set() else _files_under(writable):
        if is_done.is_set():
            return
        for path in shared.get(entry.inode(), ()):
            _unshare(path)


@cached({}, condition=threading.Condition())
def _copying_start() -> tuple[dict[int, list[str]], threading.Event]:
    """The paths of the shared files by inode, and an event that is set once a thread has replaced them all."""
    samples = {file for path in own_code().whole for file in (path, f"{path}/__init__.py") if file.endswith(".py")}
    shared, is_done = dict[int, list[str]](), threading.Event()
    if sys.prefix == sys.base_prefix or not any(map(_is_shared, samples)):
        is_done.set()
        return shared, is_done
    for entry in filter(lambda entry: _is_shared(entry.path), _files_under([os.path.realpath(sys.prefix)])):
        shared.setdefault(entry.inode(), []).append(entry.path)

    def copy_all() -> None:
        # The samples come last, so that the next process finishes the work if this one ends first.
        for path in sorted((path for paths in shared.values() for path in paths), key=samples.__contains__):
            _unshare(path)
        is_done.set()

    threading.Thread(target=copy_all, name="unshare", daemon=True).start()
    return shared, is_done


def _files_under(tops: Iterable[str]) -> Iterator[os.DirEntry[str]]:
    folders = list(tops)
    while folders:
        with suppress(OSError), os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                else:
                    yield entry


def _unshare(path: str) -> None:
    if _is_shared(path):
        with suppress(FileNotFoundError), tempfile.NamedTemporaryFile(dir=sys.prefix) as draft:
            shutil.copy2(path, draft.name)
            # If another thread has replaced it meanwhile, a command may have changed the file that was just read.
            if _is_shared(path):
                os.replace(draft.name, path)


def _is_shared(path: str) -> bool:
    with suppress(OSError):
        return stat.S_ISREG((status := os.lstat(path)).st_mode) and status.st_nlink > 1 and os.access(path, os.W_OK)
    return False
