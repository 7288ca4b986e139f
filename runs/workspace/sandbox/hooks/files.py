"""Reads git's hooks and settings, and disables those that a command has added. All of it blocks."""

import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import count
from pathlib import Path

from harness_site.config import MIB
from harness_site.errors import HarnessError
from runs.workspace import paths
from runs.workspace.sandbox.keeper.git_writes import POINTERS, SETTINGS_FILES, SUFFIX, is_git_folder, is_used_by_git
from runs.workspace.sandbox.machine import is_under
from runs.workspace.sandbox.repository import embedded_in, settings_in, settings_text
from runs.workspace.sandbox.tool_settings import read_text

# New git versions keep adding settings that name a program, so this lists the settings that do not.
_HARMLESS = re.compile(
    r"(user|author|committer|branch|color|advice|extensions|index|feature|pack|push|pull|fetch|rebase|rerere|status"
    r"|log|tag|commit|apply|am|checkout|column|grep|blame)\..+"
    r"|core\.(repositoryformatversion|filemode|bare|logallrefupdates|ignorecase|precomposeunicode|symlinks|autocrlf|eol"
    r"|safecrlf|quotepath|whitespace|abbrev|sparsecheckout(cone)?|untrackedcache|longpaths|excludesfile|compression)"
    r"|remote\..+\.(url|pushurl|fetch|push|tagopt|prune|mirror|promisor|partialclonefilter)|remote\.pushdefault"
    r"|submodule\.(.+\.)?(url|active|branch|recurse)|init\.defaultbranch|gc\.auto\w*|maintenance\.auto"
    r"|diff\.(algorithm|renames|context)|merge\.(ff|conflictstyle)|lfs\.repositoryformatversion"
)

Entry = tuple[int, bytes | None]
"""A mode, with a file's content or a link's target."""
Entries = dict[str, Entry]


def entries_in(place: str) -> Entries:
    """The hooks, settings and pointers that git uses, at or below a path."""
    found = [place]
    for folder, folders, files in os.walk(place) if os.path.realpath(place) == place else ():
        found += (f"{folder}/{name}" for name in (*folders, *files))
    entries = {path: _entry(path) for path in found if is_used_by_git(path)}
    return {path: entry for path, entry in entries.items() if entry and not stat.S_ISDIR(entry[0])}


def entries_near_top(roots: Sequence[str]) -> Entries:
    """The entries of the repositories at a root or directly below it, and of those that their git would enter."""
    pending: list[tuple[str, str]] = [(root, "") for root in roots if is_git_folder(root)]
    pending += [(f"{top}/.git", top) for root in roots for top in (root, *_folders(root))]
    seen, found = set(), Entries()
    while pending:
        path, top = item = pending.pop()
        if item in seen or not (entry := _entry(path)):
            continue
        seen.add(item)
        if not stat.S_ISDIR(entry[0]):
            found[path] = entry
            if _is_inside(named := _named_by(path, entry), roots):
                pending.append((named, top))
            continue
        for name in ("hooks", *SETTINGS_FILES):
            found |= entries_in(f"{path}/{name}")
        others = [f"{path}/commondir", *_folders(f"{path}/worktrees"), *_submodules(f"{path}/modules")]
        pending += [(other, "") for other in others]
        nested = embedded_in(Path(top), Path(path, "index")) if top else ()
        pending += [(f"{each}/.git", str(each)) for each in nested]
    return found


class Disabler:
    def __init__(
        self, roots: Sequence[str], before: Mapping[str, Entry], changed: Iterable[str], *, is_sure: bool
    ) -> None:
        """With `is_sure`, a command is known to have made the changes."""
        self._is_sure = is_sure
        self._roots, self._before, self._changed = roots, before, set(changed)

    def disable(self, path: str, entry: Entry) -> str:
        """Disable the entry unless it is harmless, and return a note on what was done."""
        try:
            return self._disable(path, entry)
        except HarnessError as error:
            return f"{path} changed and could NOT be disabled; the user must check it. {error.message}"

    def _disable(self, path: str, entry: Entry) -> str:
        (mode, data), name = entry, os.path.basename(path)
        if name in SETTINGS_FILES and stat.S_ISREG(mode) and data is not None:
            return self._disable_settings(path, data, mode)
        if name in POINTERS and self._is_harmless_pointer(path, entry):
            return ""
        if any(known == entry and os.path.basename(place) == name for place, known in self._users.items()):
            return ""  # The user's own, in a repository that was moved or copied.
        new_name = _rename(Path(path))
        old_mode, old = self._before.get(path, (0, None))
        if old is not None and stat.S_ISLNK(old_mode):
            with paths.parent_of(Path(path)) as folder:
                os.symlink(old, name, dir_fd=folder)
        elif old is not None:
            paths.write_bytes(Path(path), old, mode=stat.S_IMODE(old_mode))
        restored = "" if old is None else " The earlier one was restored."
        return f"{path} was disabled, and renamed to {new_name}.{restored}"

    def _disable_settings(self, path: str, data: bytes, mode: int) -> str:
        now = settings_in(data)
        if not (doubtful := {(key, value) for key, value in now if not self._is_harmless(path, key, value)}):
            return ""
        earlier = settings_in(self._before[path][1] or b"") if path in self._before else []
        if not (doubtful := doubtful - set(earlier)) or not (added := {key for key, _ in doubtful - self._settings}):
            return ""
        kept = [each for each in now if each[0] not in added] + [each for each in earlier if each[0] in added]
        new_name = _rename(Path(path))
        paths.write_bytes(Path(path), os.fsencode(settings_text(kept)), mode=stat.S_IMODE(mode))
        return f"{', '.join(sorted(added))} in {path} was disabled. A copy is in {new_name}."

    def _is_harmless(self, path: str, key: str, value: str) -> bool:
        if key == "core.worktree":
            return _is_inside(os.path.realpath(os.path.join(os.path.dirname(path), value)), self._roots)
        return bool(_HARMLESS.fullmatch(key)) and not key.endswith(".mergeoptions")

    def _is_harmless_pointer(self, path: str, entry: Entry) -> bool:
        """Whether it is still being written, points to a guarded folder, or is a worktree that the user added."""
        named = _named_by(path, entry)
        is_worktree = not self._is_sure and read_text(f"{named}/gitdir").strip() == path
        return entry[1] == b"" or _is_inside(named, self._roots) or is_worktree

    @cached_property
    def _users(self) -> Entries:
        others = {path: entry for path, entry in entries_near_top(self._roots).items() if path not in self._changed}
        return others | dict(self._before)

    @cached_property
    def _settings(self) -> set[tuple[str, str]]:
        files = {data for path, (_, data) in self._users.items() if os.path.basename(path) in SETTINGS_FILES}
        return {setting for data in files for setting in settings_in(data or b"")}


def unshare(path: str, entry: Entry) -> None:
    """Through another hard link, a later command could change the file without being detected."""
    with suppress(OSError, HarnessError):
        if stat.S_ISREG(entry[0]) and entry[1] is not None and os.lstat(path).st_nlink > 1:
            paths.write_bytes(Path(path), entry[1])


def _is_inside(path: str, roots: Sequence[str]) -> bool:
    return any(is_under(path, root) for root in roots)


def _named_by(pointer: str, entry: Entry) -> str:
    target = os.fsdecode(entry[1] or b"/").removeprefix("gitdir:").replace("\0", "").strip()
    return os.path.realpath(os.path.join(os.path.dirname(pointer), target))


def _folders(parent: str) -> list[str]:
    with suppress(OSError), os.scandir(parent) as entries:
        return [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
    return []


def _submodules(parent: str) -> Iterator[str]:
    for folder in _folders(parent):
        yield from [folder] if os.path.exists(f"{folder}/HEAD") else _submodules(folder)


def _entry(path: str) -> Entry | None:
    try:
        mode = os.lstat(path).st_mode
    except OSError:
        return None
    with suppress(OSError, HarnessError):
        if stat.S_ISLNK(mode):
            return mode, os.fsencode(os.readlink(path))
        if stat.S_ISREG(mode):
            return mode, paths.read_bytes(Path(path), max_bytes=16 * MIB)
    return mode, None


def _rename(path: Path) -> str:
    names = (f"{path.name}{f'.{number}' if number > 1 else ''}{SUFFIX}" for number in count(1))
    name = next(name for name in names if not os.path.lexists(path.with_name(name)))
    with paths.parent_of(path) as folder:
        os.rename(path.name, name, src_dir_fd=folder, dst_dir_fd=folder)
    return name
