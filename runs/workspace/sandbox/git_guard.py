"""Hooks and git settings run later, outside the sandbox, and no diff shows them. This puts aside what a shell adds.

Landlock cannot keep a file read-only inside a writable folder, so this compares before and after. All of it blocks.
"""

import logging
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from harness_site.config import MIB
from harness_site.errors import HarnessError
from runs.workspace import paths
from runs.workspace.sandbox.repository import Repository, embedded_in, settings_in, settings_text

logger = logging.getLogger(__name__)

SUFFIX = ".set-aside"

# Git keeps gaining settings that name a program, so this lists those that do not.
_HARMLESS = re.compile(
    r"(user|author|committer|branch|color|advice|extensions|index|feature|pack|push|pull|fetch|rebase|rerere|status"
    r"|log|tag|commit|apply|am|checkout|column|grep|blame)\..+"
    r"|core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf|eol"
    r"|safecrlf|quotepath|whitespace|abbrev|sparsecheckout(cone)?|untrackedcache|longpaths|excludesfile|compression)"
    r"|remote\..+\.(url|pushurl|fetch|push|tagopt|prune|mirror|promisor|partialclonefilter)|remote\.pushdefault"
    r"|submodule\.(.+\.)?(url|active|branch|recurse)|init\.defaultbranch|gc\.auto\w*|maintenance\.auto"
    r"|diff\.(algorithm|renames|context)|merge\.(ff|conflictstyle)|lfs\.repositoryformatversion"
)
_SETTINGS_FILES = ("config", "config.worktree")


class Entry(NamedTuple):
    mode: int
    data: bytes | None
    """A file's content or a link's target. None for anything else."""


class GitGuard:
    """Watches the repositories of the workspace and its direct subfolders, and all that their git would enter."""

    def __init__(self, workspace: str, repository: Repository | None) -> None:
        self._workspace = Path(workspace)
        self._outer = [Path(repository.git_dir)] if repository else []
        self._lock = Lock()
        self._known = dict(self._watched())

    def sweep(self) -> list[str]:
        """Put aside what has been added since, and say what that was."""
        notes = []
        with self._lock:
            for path, entry in dict(self._watched()).items():
                if entry != self._known.get(path):
                    try:
                        note = self._undo(path, entry)
                    except HarnessError as error:
                        note = f"{path} changed and could NOT be put aside; the user must check it. {error.message}"
                    if note:
                        logger.warning("%s", note)
                        notes.append(note)
        return notes

    def _undo(self, path: Path, entry: Entry) -> str:
        old = self._known.get(path)
        if path.name in _SETTINGS_FILES and stat.S_ISREG(entry.mode) and entry.data is not None:
            return self._undo_settings(path, entry.data, entry.mode)
        if any(known == entry and place.name == path.name for place, known in self._known.items()):
            return ""  # The user's own, in a repository that was moved or copied.
        aside = _put_aside(path)
        if old and old.data is not None and stat.S_ISLNK(old.mode):
            with paths.parent_of(path) as folder:
                os.symlink(old.data, path.name, dir_fd=folder)
        elif old and old.data is not None:
            paths.write_bytes(path, old.data, mode=stat.S_IMODE(old.mode))
        return f"{path} was put aside as {aside}{', and the earlier one restored' if old else ''}."

    def _undo_settings(self, path: Path, data: bytes, mode: int) -> str:
        earlier = {
            place: settings_in(entry.data or b"")
            for place, entry in self._known.items()
            if place.name in _SETTINGS_FILES
        }
        users = {setting for settings in earlier.values() for setting in settings}
        now = settings_in(data)
        added = {key for key, value in now if (key, value) not in users and not self._is_harmless(path, key, value)}
        if not added:
            return ""
        kept = [each for each in now if each[0] not in added] + [e for e in earlier.get(path, ()) if e[0] in added]
        aside = _put_aside(path)
        paths.write_bytes(path, os.fsencode(settings_text(kept)), mode=stat.S_IMODE(mode))
        return f"{', '.join(sorted(added))} in {path} was put aside; {aside} has it."

    def _is_harmless(self, path: Path, key: str, value: str) -> bool:
        if key == "core.worktree":
            return Path(os.path.realpath(path.parent / value)).is_relative_to(self._workspace)
        return bool(_HARMLESS.fullmatch(key)) and not key.endswith(".mergeoptions")

    def _watched(self) -> Iterator[tuple[Path, Entry]]:
        # Each git folder, or pointer to one, with its working tree where that is known.
        pending: list[tuple[Path, Path | None]] = [(folder, self._workspace) for folder in self._outer]
        pending += [(top / ".git", top) for top in (self._workspace, *_folders(self._workspace))]
        seen = set()
        while pending:
            path, top = pending.pop()
            if (path, top) in seen or not (entry := _entry(path)):
                continue
            seen.add((path, top))
            if stat.S_ISDIR(entry.mode):
                yield from _runnable(path)
                others = [path / "commondir", *_folders(path / "worktrees"), *_submodules(path / "modules")]
                pending += [(other, None) for other in others]
                pending += [(nested / ".git", nested) for nested in (embedded_in(top, path / "index") if top else ())]
                continue
            # A `.git` or `commondir` that leads elsewhere: follow it where we can watch, and else it is the change.
            target = os.fsdecode(entry.data or b"/").removeprefix("gitdir:").replace("\0", "").strip()
            named = Path(os.path.realpath(path.parent / target))
            if os.path.isdir(named) and any(named.is_relative_to(root) for root in (self._workspace, *self._outer)):
                pending.append((named, top))
            else:
                yield path, entry


def _folders(parent: Path) -> list[Path]:
    with suppress(OSError), os.scandir(parent) as entries:
        return [Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)]
    return []


def _submodules(parent: Path) -> Iterator[Path]:
    for folder in _folders(parent):
        yield from [folder] if os.path.exists(folder / "HEAD") else _submodules(folder)


def _runnable(git_dir: Path) -> Iterator[tuple[Path, Entry]]:
    hooks = git_dir / "hooks"
    found = [hooks, *(git_dir / name for name in _SETTINGS_FILES)]
    # Hook managers also run files of other names, and those in subfolders.
    for folder, folders, files in () if hooks.is_symlink() else os.walk(hooks):
        found += [Path(folder, name) for name in (*folders, *files) if not name.endswith((".sample", SUFFIX))]
    return ((path, entry) for path in found if (entry := _entry(path)) and not stat.S_ISDIR(entry.mode))


def _entry(path: Path) -> Entry | None:
    try:
        mode = os.lstat(path).st_mode
    except OSError:
        return None
    with suppress(OSError, HarnessError):
        if stat.S_ISLNK(mode):
            return Entry(mode, os.fsencode(os.readlink(path)))
        if stat.S_ISREG(mode):
            return Entry(mode, paths.read_bytes(path, max_bytes=16 * MIB))
    return Entry(mode, None)


def _put_aside(path: Path) -> str:
    names = (f"{path.name}{f'.{number}' if number > 1 else ''}{SUFFIX}" for number in count(1))
    name = next(name for name in names if not os.path.lexists(path.with_name(name)))
    with paths.parent_of(path) as folder:
        os.rename(path.name, name, src_dir_fd=folder, dst_dir_fd=folder)
    return name
