"""The places in which a session's commands have changed git's hooks or settings, with what was there before.

It is on disk before the change is made, so another process can finish the check after a crash. All of it blocks.
"""

import fcntl
import marshal
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import BinaryIO

from harness_site import home
from harness_site.config import config
from harness_site.errors import HarnessError
from runs.workspace.sandbox.hooks.files import Disabler, Entries, entries_in, entries_near_top, unshare
from runs.workspace.sandbox.keeper.git_writes import Change, is_git_folder
from runs.workspace.sandbox.machine import is_under

FOLDER = "git-guard"
_CALL_SECONDS = 1
"""A system call that the keeper has allowed is assumed to have returned after this long."""


@dataclass
class State:
    lineage: Sequence[str]
    roots: Sequence[str]
    before: Entries = field(default_factory=dict)
    places: dict[str, tuple[float, set[str]]] = field(default_factory=dict)
    """Each with the time of its last change, and the commands that may still have it open."""
    is_scanned: bool = False
    """Where no keeper reports writes, all repositories near the top are compared, whoever changed them."""
    notes: list[str] = field(default_factory=list)
    """The notes that have not been reported yet."""


class Journal:
    def __init__(self, state: State, file: BinaryIO | None = None) -> None:
        self.state, self._file = state, file
        self.path = Path(file.name) if file else config.home / FOLDER / secrets.token_hex(8)
        self._lock = Lock()
        self._changing: dict[str, set[str]] = {}

    @property
    def is_empty(self) -> bool:
        return not (self.state.places or self.state.is_scanned)

    def scan(self) -> None:
        """Record everything that is there now as the user's."""
        with self._lock:
            self.state.before, self.state.is_scanned = entries_near_top(self.state.roots), True
            self._save()

    def stop_scanning(self) -> None:
        with self._lock:
            self.state.before, self.state.is_scanned = {}, False
            self._save()

    def note(self, command: str, changes: Sequence[Change]) -> None:
        """The command is about to make these changes."""
        with self._lock:
            moved_in = [target for target, source, _ in changes if source and self._move(command, source, target)]
            for place, source, stays_open in changes:
                # A git folder keeps its hooks when it is renamed to `.git`.
                if place in moved_in or not (source or self._is_moved_git_folder(place, changes)):
                    self._add(command, place, stays_open=stays_open)
            self._save()

    def _move(self, command: str, source: str, target: str) -> bool:
        """Returns whether the folder comes from a place that is not guarded."""
        state = self.state
        for place, (_, holders) in list(state.places.items()):
            if is_under(place, source) or is_under(source, place):
                moved = target + place.removeprefix(source) if is_under(place, source) else target
                state.places[moved] = time.time(), set(holders)
                self._changing.setdefault(moved, set()).add(command)
        state.before |= {target + old[len(source) :]: was for old, was in state.before.items() if is_under(old, source)}
        return not any(is_under(source, root) for root in state.roots)

    def _is_moved_git_folder(self, place: str, changes: Sequence[Change]) -> bool:
        sources = (source for target, source, _ in changes if target == place and source)
        return place.endswith("/.git") and any(map(is_git_folder, sources))

    def _add(self, command: str, place: str, *, stays_open: bool) -> None:
        state = self.state
        if not self._covers(place):
            state.before |= {path: entry for path, entry in entries_in(place).items() if not self._covers(path)}
        holders = state.places.get(place, (0, set[str]()))[1]
        state.places[place] = time.time(), holders | {command} if stays_open else holders
        self._changing.setdefault(place, set()).add(command)

    def _covers(self, path: str) -> bool:
        return any(each in self.state.places for each in (path, *map(str, Path(path).parents)))

    def sweep(self, running: set[str]) -> list[str]:
        """Disable what has been added, and forget the places that the running commands have finished with."""
        with self._lock:
            state, began = self.state, time.time()
            try:
                self._disable_changed()
            except HarnessError as error:
                state.notes.append(
                    f"Git's hooks and settings could NOT be checked; the user must do so. {error.message}"
                )
            for place, (at, holders) in list(state.places.items()):
                may_be_changing = began - at < _CALL_SECONDS and running & self._changing.get(place, set())
                if not (may_be_changing or running & holders):
                    del state.places[place]
                    self._changing.pop(place, None)
            if not state.is_scanned:
                state.before = {path: entry for path, entry in state.before.items() if self._covers(path)}
            self._save()
            return list(state.notes)

    def _disable_changed(self) -> None:
        state = self.state
        now = entries_near_top(state.roots) if state.is_scanned else {}
        for place in state.places:
            now |= (found := entries_in(place))
            for path, entry in found.items():
                unshare(path, entry)
        changed = {path: entry for path, entry in now.items() if entry != state.before.get(path)}
        disabler = Disabler(state.roots, state.before, changed, is_sure=not state.is_scanned)
        who = "It changed while a command ran" if state.is_scanned else "A command wrote it"
        for path, entry in changed.items():
            if note := disabler.disable(path, entry):
                state.notes.append(f"{note} {who}, and git would obey it outside the sandbox.")

    def told(self, notes: Sequence[str]) -> None:
        with self._lock:
            self.state.notes = [note for note in self.state.notes if note not in notes]
            self._save()

    def _save(self) -> None:
        if self.is_empty and not self.state.notes:
            if self._file:
                self.path.unlink(missing_ok=True)
            self.close()
            return
        with suppress(OSError):  # With a full disk the check is still made, unless Harness is also killed.
            if not self._file:
                home.path(FOLDER).mkdir(exist_ok=True)
                self._file = open(self.path, "wb", buffering=0)  # noqa: SIM115 - The lock lasts while it is open.
                fcntl.flock(self._file, fcntl.LOCK_EX)
            os.pwrite(self._file.fileno(), marshal.dumps(vars(self.state)), 0)

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


def abandoned() -> Iterator[Journal]:
    """The journals of dead processes, each after its check. A journal keeps its notes until they are `told`."""
    for path in config.home.glob(f"{FOLDER}/*"):
        with suppress(OSError, EOFError, ValueError), open(path, "r+b", buffering=0) as file:
            if home.try_lock(file) and path.exists():
                journal = Journal(State(**marshal.loads(file.read())), file)
                journal.sweep(set())
                journal.stop_scanning()
                yield journal
