"""The folders that runs have been able to write. Harness starts no program from there outside the sandbox."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from harness_site.config import config


def record_of(folder: str) -> Path:
    """The path of Harness's record of that folder. Like the caches beside it, it is deleted after long disuse."""
    return config.home / "cache" / hashlib.sha256(os.fsencode(f"{folder}\0commands")).hexdigest()[:16]


def is_in_home(path: str) -> bool:
    """The clones and caches in the home need no record."""
    return path.startswith(f"{config.home}/")


def mark_writable(folder: str) -> None:
    if not is_in_home(folder):
        with suppress(OSError):  # A full disk must not stop the run.
            (record := record_of(folder)).mkdir(parents=True, exist_ok=True)
            os.utime(record)


def is_trusted(folder: str) -> bool:
    """A project's virtualenv or `node_modules` is never trusted, even after its record has been deleted."""
    if not os.path.isabs(folder) or "node_modules" in Path(folder).parts or os.path.exists(f"{folder}/../pyvenv.cfg"):
        return False
    places = {str(each) for path in (Path(folder), Path(folder).resolve()) for each in (path, *path.parents)}
    return not any(is_in_home(place) or record_of(place).exists() for place in places)


def trusted_path() -> str:
    """PATH often starts with a virtualenv in the workspace, where a run could put a `bash` or a `notify-send`."""
    return os.pathsep.join(filter(is_trusted, os.get_exec_path())) or os.defpath
