"""Restores one file or folder. All of this blocks, and raises `HarnessError` with the reason for a failure."""

import os
import stat
from contextlib import suppress
from pathlib import Path

from harness_site.errors import Conflict, HarnessError
from runs.workspace import paths
from runs.workspace.changes import files
from runs.workspace.changes.versions import Version, same
from runs.workspace.sandbox.keeper.contents import EXECUTABLE, FOLDER, LINK, MAX_FILE_BYTES, Unrecorded

CHANGED_SINCE = "someone else has changed it since"


def _current(root: paths.Root, path: Path) -> Version | None:
    root.resolve(str(path.parent / "any"), write=True)  # The entry itself may be a link, which is not followed.
    try:
        return files.current(path)
    except Unrecorded as error:
        raise Conflict(f"it is now {error}") from None


def is_at(root: paths.Root, path: Path, version: Version | None) -> bool:
    with suppress(HarnessError):
        return same(_current(root, path), version)
    return False


def file_restore(
    root: paths.Root, path: Path, old: Version | None, new: Version | None, data: bytes | None, kept: Path
) -> None:
    """Restore the file if it is still `new`, after copying it into `kept`. Call it through `paths.changing`."""
    if (now := _current(root, path)) and now.mode == FOLDER:
        if old:
            raise Conflict("a folder has taken its place")
        return
    if same(now, old):
        return
    if not same(now, new):
        raise Conflict(CHANGED_SINCE)
    if old and data is None:
        raise Conflict("its old content is no longer in Harness's home")
    if now:
        _write(kept / path.relative_to(root.path), now, _read(path, now), None)
    if old:
        _write(path, old, data or b"", now)
    else:
        paths.remove(path)


def _read(path: Path, version: Version) -> bytes:
    if version.mode != LINK:
        return paths.read_bytes(path, max_bytes=MAX_FILE_BYTES)
    with paths.parent_of(path) as folder:
        return os.readlink(os.fsencode(path.name), dir_fd=folder)


def _write(path: Path, version: Version, data: bytes, now: Version | None) -> None:
    permissions = version.permissions
    if permissions is None:
        present = now.permissions if now and now.permissions and now.mode != LINK else 0o644
        permissions = paths.with_execute(present & (0o700 if version.private else 0o777), version.mode == EXECUTABLE)
    if now and LINK in (version.mode, now.mode):
        paths.remove(path)
        now = None
    if version.mode == LINK:
        with paths.parent_of(path, create=True) as folder:
            os.symlink(data, path.name, dir_fd=folder)
    elif now and (now.digest == version.digest or now.inode == version.inode != 0):
        # Written in place, so that the file's other hard links are restored too, and stay links.
        _chmod(path, permissions | stat.S_IWUSR)
        if now.digest != version.digest:
            with paths.opened(path, append=True) as file:
                file.truncate(0)
                file.write(data)
        _chmod(path, permissions)
    else:
        if now and not (now.permissions or 0) & stat.S_IWUSR:
            paths.remove(path)
        paths.write_bytes(path, data, mode=permissions)


def _chmod(path: Path, permissions: int) -> None:
    with paths.parent_of(path) as folder:
        descriptor = os.open(path.name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
        try:
            os.fchmod(descriptor, permissions)
        finally:
            os.close(descriptor)


def folder_open(root: paths.Root, path: Path, old: Version | None, new: Version | None) -> bool:
    """Recreate the folder if needed, so that its files can be restored. False if someone else has changed it."""
    with suppress(HarnessError):
        now = _current(root, path)
        if old and not now and not new:
            with paths.parent_of(path, create=True) as parent:
                os.mkdir(path.name, stat.S_IRWXU, dir_fd=parent)
        elif not now or not same(now, new):
            return False
        elif ~(permissions := now.permissions or 0) & stat.S_IRWXU:
            _chmod(path, permissions | stat.S_IRWXU)
        return True
    return False


def folder_close(path: Path, old: Version | None) -> bool:
    """Call it after `folder_open`. Returns whether the folder is restored. A new folder stays unless it is empty."""
    with suppress(HarnessError):
        if old:
            _chmod(path, old.permissions or 0)
        else:
            with paths.parent_of(path) as parent:
                os.rmdir(path.name, dir_fd=parent)
        return True
    return False


def emptied_remove(folder: Path, top: Path) -> None:
    """For a file that 1.0.0 recorded as new. It did not record whether the folders were."""
    with suppress(HarnessError):
        while folder != top:
            with paths.parent_of(folder) as parent:
                os.rmdir(folder.name, dir_fd=parent)
            folder = folder.parent
