"""Bring files of the user's checkout into a new clone: uncommitted ones, and those that `copy` names."""

import glob
import os
import re
import shutil
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from harness_site.errors import Forbidden, Invalid
from runs.workspace import paths
from runs.workspace.worktrees.settings import append


def _files_under(top: Path, name: str) -> Iterator[str]:
    """Links are files here."""
    if (top / name).is_symlink() or not (top / name).is_dir():
        yield name
    else:
        for inner in sorted(set(os.listdir(top / name)) - {".git"}):
            yield from _files_under(top, str(Path(name, inner)))


def _copy(source: Path, target: Path) -> None:
    """A regular file or a link. No link is followed on either side."""
    status = paths.status_of(source)
    if status and stat.S_ISLNK(status.st_mode):
        with paths.parent_of(target, create=True) as folder:
            os.symlink(os.readlink(source), target.name, dir_fd=folder)
    elif status and stat.S_ISREG(status.st_mode):
        with paths.opened(source) as reader, paths.opened(target, append=True) as writer:
            shutil.copyfileobj(reader, writer)
            os.fchmod(writer.fileno(), status.st_mode & 0o777)


def uncommitted_copy(top: Path, clone: Path, names: list[str]) -> None:
    """Make these paths in the clone what they are in the user's checkout."""
    for name in sorted(names):
        with suppress(Invalid):  # A file has taken the place of its folder.
            if (old := paths.status_of(clone / name)) and not stat.S_ISDIR(old.st_mode):
                paths.remove(clone / name)
    for file in {file for name in names if os.path.lexists(top / name) for file in _files_under(top, name)}:
        if (top / file).parent != (top / file).parent.resolve():  # A link has taken the place of its folder.
            continue
        if (old := paths.status_of(clone / file)) and stat.S_ISDIR(old.st_mode):
            shutil.rmtree(clone / file)
        with suppress(Forbidden):  # One of Harness's own files.
            _copy(paths.Root(top).resolve(str(Path(file).parent)) / Path(file).name, clone / file)


def wanted_copy(top: Path, clone: Path, patterns: Iterable[str]) -> tuple[list[str], list[str]]:
    """Copy what the patterns match and the clone lacks. Returns those files, and a notice for each that was not."""
    copied, notices = [], []
    for pattern in patterns:
        literal = [pattern] if os.path.lexists(top / pattern) else []
        found = literal or glob.glob(pattern, root_dir=top, recursive=True, include_hidden=True)
        if not found:
            notices.append(f"{pattern} is in .harness.toml's copy, and there is no such file in {top}.")
        for file in (file for name in found for file in _files_under(top, str(Path(name)))):
            if ".git" in Path(file).parts or os.path.lexists(clone / file):
                continue
            try:
                source = paths.Root(top).resolve(file, write=True)
                _copy(top / file if source.is_dir() else source, clone / file)
            except (Forbidden, Invalid):
                notices.append(f"{file} was not copied into the worktree: it leads outside the repository's files.")
            else:
                copied.append(file)
    return copied, notices


def exclude(git_dir: Path, names: Iterable[str]) -> None:
    """Make the agent's own git ignore these, too."""
    escaped = (re.sub(r"([\\*?\[ ])", r"\\\1", name).replace("\n", "?") for name in names)
    append(git_dir / "info" / "exclude", os.fsencode("".join(f"/{name}\n" for name in escaped)))
