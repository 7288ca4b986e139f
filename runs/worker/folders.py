"""Scaled out, tell whether this machine has the same folder as another, and not just the same path.

A mark is a folder's inode number, a random attribute of the folder, and its path. A copy has another inode number.
Two machines made from one image have the same numbers, but not the attribute, which is set at first use.
"""

import errno
import os
import secrets
import sys
from contextlib import suppress

from harness_site.config import config
from harness_site.errors import Conflict
from runs.models import Leased

ATTRIBUTE = "user.harness.folder"


def _attribute(folder: str, *, create: bool = False) -> str | None:
    """None where the file system has no extended attributes, as NFS 3."""
    if sys.platform == "linux":
        with suppress(OSError):  # It is set already, or the folder is read-only.
            if create:
                os.setxattr(folder, ATTRIBUTE, secrets.token_hex(8).encode(), os.XATTR_CREATE)
        try:
            return os.getxattr(folder, ATTRIBUTE).hex()
        except OSError as error:
            return "" if error.errno == errno.ENODATA else None
    return None


def mark_of(folder: str) -> str:
    """Empty if any process may do the work. If the folder is missing here, a mark that matches nowhere."""
    if not (folder and config.is_scaled_out):
        return ""
    try:
        return f"{os.stat(folder).st_ino}:{_attribute(folder, create=True) or ''}:{folder}"
    except OSError:
        return f"0::{folder}"


def is_here(mark: str | None) -> bool:
    if not (mark and config.is_scaled_out):
        return True
    inode, attribute, folder = mark.split(":", 2)
    try:
        return os.stat(folder).st_ino == int(inode) and (not attribute or _attribute(folder) in (attribute, None))
    except OSError:
        return False


def folder_check(work: Leased) -> None:
    """Call this before reading or changing the work's folder."""
    if not is_here(work.folder_mark):
        raise Conflict(
            f"{work.folder} on {os.uname().nodename} is missing, or is not the folder that {work.id} was started in, "
            "so it was not changed. Mount the same folder at that path for every server and worker.",
            code="workspace_not_shared",
        )
