"""Delays a command's write to git's hooks or settings until the daemon has recorded their earlier state."""

import fcntl
import os

from .handler import Command, Handler
from .request import Request
from .seccomp import Rule
from .writes_calls import IN_PLACE, MAKES, WRITE_RULES, written_paths

SETTINGS_FILES = ("config", "config.worktree")
POINTERS = (".git", "commondir")
SUFFIX = ".set-aside"

# A folder is a git folder if it has one name of each pair. A linked worktree's has `HEAD` and `commondir`.
_MARKS = (("HEAD", "objects"), ("refs", "commondir"))
_NAMES = frozenset(name.lower() for name in (*SETTINGS_FILES, *POINTERS, *_MARKS[0], *_MARKS[1], "hooks"))
_RENAME_EXCHANGE = 2

Change = tuple[str, str, bool]
"""A place that is about to change, the folder that is moved there if any, and whether it can stay open for writing."""


def is_git_folder(folder: str, adding: str = "") -> bool:
    if os.path.basename(folder).lower() == ".git":
        return True
    return all(any(name == adding or os.path.lexists(f"{folder}/{name}") for name in pair) for pair in _MARKS)


def is_used_by_git(path: str) -> bool:
    """Whether git reads programs to run, or the location of its own folder, from this path."""
    folder, name = os.path.split(path)
    if name.lower() == ".git":
        return True
    if name.lower() in (*SETTINGS_FILES, "commondir", "hooks") and is_git_folder(folder):
        return True
    # Hook managers also run files of other names, and those in subfolders.
    while "/hooks" in folder.lower() and not name.endswith((".sample", SUFFIX)):
        folder, above = os.path.split(folder)
        if above.lower() == "hooks" and is_git_folder(folder):
            return True
    return False


class GitWrites(Handler):
    """The spec has the guarded folders, the daemon's journal, and the program that replays one, with its variables."""

    name = "git_writes"
    is_record = True

    def __init__(self, command: Command, spec: tuple[list[str], str, list[str], dict[str, str]]) -> None:
        super().__init__(command, spec)
        self._roots = tuple(f"{root}/" for root in spec[0])
        self._waiting: list[Request] = []

    def rules(self) -> list[Rule]:
        return WRITE_RULES if self._roots else []

    def handle(self, request: Request) -> None:
        try:
            paths = written_paths(request)
        except PermissionError as error:  # A command could hide its writes under an unreadable parent folder.
            request.finish(error)
            return
        is_move = request.call.startswith("rename")
        changes = [
            (place, "", request.call in IN_PLACE) for path in paths if (place := self._place(request, path, paths))
        ]
        if is_move:
            both = request.call == "renameat2" and request.args[4] & _RENAME_EXCHANGE
            for source, target in (paths, paths[::-1]) if both else (paths,):
                if target.startswith(self._roots) and os.path.isdir(source) and not os.path.islink(source):
                    changes.append((target, source, False))
        if changes and not (request.call in MAKES and os.path.lexists(paths[0])):
            request.hold()
            self._waiting.append(request)
            self.send(changes)

    def _place(self, request: Request, path: str, paths: list[str]) -> str:
        folder, _, name = path.rpartition("/")
        if (name.lower() not in _NAMES and "/hooks/" not in path.lower()) or not path.startswith(self._roots):
            return ""
        # A folder becomes a git folder, or stops being one. Git itself often replaces `HEAD`, which does neither.
        is_replaced = os.path.lexists(path) and (request.call in IN_PLACE or paths[1:] == [path])
        is_mark = name in (*_MARKS[0], *_MARKS[1]) and not folder.endswith("/.git")
        if is_mark and not is_replaced and is_git_folder(folder, adding=name):
            return folder
        return path if is_used_by_git(path) else ""

    def receive(self, message: None) -> None:
        self._waiting.pop(0).resume()

    def ended(self) -> None:
        """If Harness was killed, nothing else checks these files before the user's next git command."""
        _, journal, replay, variables = self.spec
        if is_abandoned(journal):
            silent = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in range(3)]
            os.posix_spawn(replay[0], replay, variables, file_actions=silent)


def is_abandoned(journal: str) -> bool:
    """A journal is locked for as long as its process is alive."""
    try:
        with open(journal, "rb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
