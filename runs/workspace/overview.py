"""The model's first overview of a workspace: the state of its repository, and the layout of its files."""

import asyncio
import itertools
import os
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from cachetools import LRUCache

from harness_site.auth.caller import Caller
from harness_site.errors import HarnessError
from harness_site.text import printable, shorten
from runs.workspace.sandbox import git
from runs.workspace.sandbox.repository import repository_of

MAX_MAP_CHARACTERS = 2_000
MAX_TOP_ENTRIES = 50
MAX_FOLDER_ENTRIES = 12
MAX_DIRTY_FILES = 20
MAX_WALKED_ENTRIES = 500
GIT_SECONDS = 10
INSTALLED = frozenset({"node_modules", "site-packages", "__pycache__", "venv", ".venv", ".git"})
"""Folders whose files are not the project's own."""

_tracked_maps: LRUCache[object, str] = LRUCache(256)


def project_folders(workspace: str) -> list[Path]:
    """From the top of its repository, if it is in one, down to the workspace. This blocks."""
    top = repository.top if (repository := repository_of(workspace)) else workspace
    return [folder for folder in (*reversed(Path(workspace).parents), Path(workspace)) if folder.is_relative_to(top)]


async def _git(caller: Caller, *arguments: str) -> str | None:
    with suppress(HarnessError):
        done = await git(caller, *arguments, timeout_seconds=GIT_SECONDS)
        return done.stdout.decode(errors="replace") if done.ok else None
    return None


async def git_state(caller: Caller) -> str:
    """The branch and the dirty files. Empty if git fails: the model can then run git to see why."""
    options = ("--short", "--branch", "--no-ahead-behind", "--untracked-files=normal", "--ignore-submodules=dirty")
    if not (text := await _git(caller, "-c", "status.relativePaths=true", "status", *options, "--", ".")):
        return ""
    branch, *dirty = (shorten(printable(line), 200) for line in text.removesuffix("\n").split("\n"))
    if len(dirty) > MAX_DIRTY_FILES:
        dirty[MAX_DIRTY_FILES:] = [f"and {len(dirty) - MAX_DIRTY_FILES:,} more"]
    state = "with uncommitted changes:" if dirty else "clean"
    return "\n".join([f"Git branch: {branch.removeprefix('## ').partition('...')[0]}, {state}", *dirty])


async def tracked_map(caller: Caller, top: Path) -> str:
    """A map of the files that git tracks. It is cached until the index of the repository at `top` changes."""
    version = None
    with suppress(OSError):  # A linked worktree has its index elsewhere.
        status = os.stat(top / ".git/index")
        version = (caller.workspace, status.st_ino, status.st_ctime_ns, status.st_size)
    if text := _tracked_maps.get(version):
        return text
    names = await _git(caller, "ls-files", "-z")
    text = await asyncio.to_thread(lambda: _map_of(dict.fromkeys(names.split("\0")[:-1]))) if names else ""
    if version:
        _tracked_maps[version] = text
    return text


def folder_map(workspace: str) -> str:
    """A map for a folder in which git tracks no files. For a large tree it shows only the top. This blocks."""
    walked = itertools.islice(walk(workspace), MAX_WALKED_ENTRIES + 1)
    names = [each.path.removeprefix(f"{workspace}/") + "/" * each.is_dir(follow_symlinks=False) for each in walked]
    if len(names) <= MAX_WALKED_ENTRIES:
        return _map_of(name for name in names if not name.endswith("/"))
    top = sorted(name for name in names if "/" not in name.removesuffix("/"))
    return _line("./", [_quoted(name) for name in top], MAX_TOP_ENTRIES)


def walk(top: str) -> Iterator[os.DirEntry[str]]:
    """From the top down, without hidden folders and installed packages. This blocks."""
    folders = deque([top])
    while folders:
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    yield entry
                elif entry.name not in INSTALLED and not entry.name.startswith("."):
                    folders.append(entry.path)
                    yield entry


def _map_of(names: Iterable[str]) -> str:
    """A line for each folder, from the top down and the largest first, for as long as there is room."""
    files: dict[str, list[str]] = defaultdict(list)
    for name in names:
        cut = name.rfind("/") + 1
        files[name[:cut]].append(name[cut:])
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    for folder, inside in files.items():
        while folder:
            parent = folder[: folder.rfind("/", 0, -1) + 1]
            sizes[parent][folder] += len(inside)
            folder = parent

    lines, room, folders = {}, MAX_MAP_CHARACTERS, deque([""] if files else [])
    while folders:
        folder, entries = folders.popleft(), []
        limit = MAX_FOLDER_ENTRIES if folder else MAX_TOP_ENTRIES
        for inner, count in sorted(sizes[folder].items(), key=lambda item: (-item[1], item[0])):
            while not files[inner] and len(sizes[inner]) == 1:  # As in src/main/java/.
                (inner,) = sizes[inner]
            entries.append(f"{_quoted(inner.removeprefix(folder))} ({count:,})")
            if len(entries) <= limit and not inner.removeprefix(folder).startswith("."):
                folders.append(inner)
        # The top-level files show what kind of project it is, so a long list of folders must not displace them.
        shown = min(len(entries), max(limit - len(files[folder]), limit // 2))
        named = map(_quoted, sorted(files[folder], key=lambda name: (name.startswith("."), name)))
        line = _line(_quoted(folder or "./"), [*entries[:shown], *named, *entries[shown:]], limit)
        if (room := room - len(line) - 1) < 0 and folder:
            break
        lines[folder] = shorten(line, MAX_MAP_CHARACTERS)
    return "\n".join(lines[folder] for folder in sorted(lines))


def _line(folder: str, entries: list[str], limit: int) -> str:
    more = f", +{len(entries) - limit:,} more" if len(entries) > limit else ""
    return f"{folder}: {', '.join(entries[:limit])}{more}"


def _quoted(name: str) -> str:
    return shorten(name if name.isprintable() else repr(name), 100)
