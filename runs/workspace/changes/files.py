"""Where a run's record is in the home, and how the daemon reads a workspace's files for it. All of this blocks."""

import os
import secrets
import zlib
from contextlib import suppress
from pathlib import Path
from threading import Lock

from cachetools import TTLCache, cached

from harness_site.auth.caller import HOME_CALLER, Caller
from harness_site.config import config
from harness_site.db.backups import RECORDS
from harness_site.errors import HarnessError, NotFound
from runs.models import FileChange
from runs.workspace import paths
from runs.workspace.changes.versions import Version, version_of
from runs.workspace.sandbox.keeper.contents import UNREADABLE, Contents, Purpose, Saved, Unrecorded
from runs.workspace.sandbox.keeper.ignores import Ignores, Tree
from runs.workspace.sandbox.layout import layout
from runs.workspace.sandbox.repository import system_git, user_settings


def record_folder(run_id: str) -> Path:
    return config.home / RECORDS / run_id


def undone_folder() -> Path:
    """Holds copies of the files that an undo replaced, or a run deleted. They are the user's, and outlast the run."""
    return config.home / "undone"


def contents_folder(run_id: str) -> Path:
    return record_folder(run_id) / "contents"


def pending_files(run_id: str) -> list[Path]:
    """Logs and scans whose changes are not yet all in the database."""
    with suppress(FileNotFoundError):
        return [path for path in record_folder(run_id).iterdir() if path.suffix]
    return []


def pending_path(run_id: str, suffix: str) -> Path:
    record_folder(run_id).mkdir(parents=True, exist_ok=True)
    return record_folder(run_id) / f"{secrets.token_hex(8)}{suffix}"


def used_bytes(run_id: str) -> int:
    with suppress(FileNotFoundError):
        return sum(entry.stat().st_blocks * 512 for entry in os.scandir(contents_folder(run_id)))
    return 0


def confined(caller: Caller) -> Caller:
    """For Harness's own git: in the sandbox, whatever the run's permissions."""
    return HOME_CALLER.replace(workspace=caller.workspace, origin=caller.origin)


@cached(TTLCache(256, ttl=60), lock=Lock())
def _users_rules(folder: str) -> str:
    default = os.path.join(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "git/ignore")
    return os.path.expanduser(user_settings(folder).get("core.excludesfile", default))


def tree_of(caller: Caller) -> Tree:
    place = layout(caller.workspace, caller.origin)
    return Tree(
        workspace=caller.workspace,
        top=place.repository.top if place.repository else caller.workspace,
        git_dir=place.repository.git_dir if place.repository else "",
        users_rules=_users_rules(caller.folder),
        hidden=[path for path in place.hidden if path.startswith(f"{caller.workspace}/")],
        git=system_git(),
    )


def ignores_of(caller: Caller) -> Ignores:
    return Ignores(tree_of(caller))


def read(contents: Contents, path: Path, purpose: Purpose) -> Saved | None:
    """Follows no link. Raises `Unrecorded`."""
    try:
        with paths.parent_of(path) as folder:
            return contents.read(folder, path.name, purpose)
    except NotFound:
        return None
    except HarnessError:
        if path.parent.is_symlink() or not path.parent.is_dir():
            return None
        raise Unrecorded(UNREADABLE) from None


def current(path: Path) -> Version | None:
    """Raises `Unrecorded`."""
    return version_of(read(Contents(""), path, "compare"))


def content(run_id: str, version: Version) -> bytes | None:
    """None if it was not kept."""
    with suppress(FileNotFoundError):
        return (contents_folder(run_id) / version.digest).read_bytes()
    return None


def row_content(row: FileChange, *, before: bool) -> bytes | None:
    """ORM code for a row that 1.0.0 stored."""
    if not (version := row.before if before else row.after):
        return None
    if not version.is_in_row:
        return content(row.run_id, version)
    column = FileChange.objects.filter(id=row.id).values_list("before_data" if before else "after_data", flat=True)
    return zlib.decompress(packed) if (packed := column.first()) else None
