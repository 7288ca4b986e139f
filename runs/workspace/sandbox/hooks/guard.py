"""Disables the hooks and git settings that a shell adds: they run later, outside the sandbox, and no diff shows them.

Landlock cannot keep a file read-only inside a writable folder. So the keeper reports each write to such a file just
before it happens, and the file is compared afterwards. Without a seccomp listener, all repositories near the top are
compared.
"""

import asyncio
import logging
import os
import secrets
import sys

from harness_site.auth.caller import Caller, owner
from harness_site.config import config
from runs.notify.notices import notice_add
from runs.workspace.paths import Root
from runs.workspace.sandbox.enforcement import enforcement
from runs.workspace.sandbox.hooks.journal import Journal, State, abandoned
from runs.workspace.sandbox.keeper.git_writes import Change
from runs.workspace.sandbox.layout import layout
from runs.workspace.sandbox.process import Peer
from runs.workspace.workspaces import workspace_extras

logger = logging.getLogger(__name__)

_REPLAY = f"import django; django.setup(); from {abandoned.__module__} import abandoned; list(abandoned())"
_KEPT_VARIABLES = ("HOME", "PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


class _Writes(Peer):
    def __init__(self, journal: Journal, running: dict[str, bool], *, unsandboxed: bool) -> None:
        variables = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
        variables |= {"HARNESS_HOME": str(config.home), "DJANGO_SETTINGS_MODULE": "harness_site.settings"}
        replay = [sys.executable, "-P", "-c", _REPLAY]
        roots = list(journal.state.roots) if enforcement().listener else []
        super().__init__("git_writes", (roots, str(journal.path), replay, variables))
        self._journal, self._running, self._id = journal, running, secrets.token_hex(4)
        running[self._id] = unsandboxed
        self._in_order = asyncio.Lock()
        self._noting: set[asyncio.Task[None]] = set()

    def receive(self, message: list[Change]) -> None:
        self._noting.add(task := asyncio.create_task(self._note(message)))
        task.add_done_callback(self._noting.discard)

    async def _note(self, changes: list[Change]) -> None:
        async with self._in_order:
            try:
                await asyncio.to_thread(self._journal.note, self._id, changes)
            finally:
                self.send(None)

    def ended(self) -> None:
        self._running.pop(self._id, None)


class GitGuard:
    """One for each session."""

    def __init__(self) -> None:
        self._journals: dict[str, Journal] = {}
        self._running: dict[str, bool] = {}
        """Whether each command is unsandboxed."""
        self._sweeping = asyncio.Lock()
        self._notes: list[str] = []

    async def peer(self, caller: Caller, *, unsandboxed: bool) -> Peer | None:
        """For a command that is about to start. A command approved to run unsandboxed may install hooks."""
        if caller.permissions.sandbox != "workspace" or (unsandboxed and enforcement().listener):
            return None
        if not (journal := self._journals.get(caller.workspace)):
            await finish_abandoned()
            workspace, extras = str(Root.of(caller).path), await workspace_extras(caller)
            place = await asyncio.to_thread(layout, workspace, caller.origin)
            roots = [workspace, *place.outer_git, *map(os.path.realpath, extras.write_paths)]
            journal = self._journals[caller.workspace] = Journal(State(list(caller.lineage), roots))
        peer = _Writes(journal, self._running, unsandboxed=unsandboxed)
        if not enforcement().listener:
            await self.sweep()
        return peer

    async def sweep(self) -> None:
        """Disable the hooks and settings that have been added."""
        async with self._sweeping:
            for journal in list(self._journals.values()):
                is_watched = bool(self._running)  # Read first: a command that ends during the check needs another.
                if not journal.is_empty:
                    notes = await asyncio.to_thread(journal.sweep, set(self._running))
                    self._notes += [note for note in notes if note not in self._notes]
                    await _add_notices(journal, notes)
                # What changes between commands was changed by the user.
                must_scan = not enforcement().listener and is_watched and not any(self._running.values())
                if must_scan != journal.state.is_scanned:
                    await asyncio.to_thread(journal.scan if must_scan else journal.stop_scanning)

    def take_notes(self) -> list[str]:
        """Notes for the model on what has been disabled since the last call."""
        notes, self._notes = self._notes, []
        return notes and [*notes, "Tell the user if these are wanted."]


async def _add_notices(journal: Journal, notes: list[str]) -> None:
    for note in notes:
        logger.warning("%s", note)
        await notice_add(owner().replace(lineage=tuple(journal.state.lineage)), note)
    if notes:
        await asyncio.to_thread(journal.told, notes)


async def finish_abandoned() -> None:
    """Finish the checks that a killed process left incomplete, and notify their runs."""
    journals = abandoned()
    while journal := await asyncio.to_thread(next, journals, None):
        await _add_notices(journal, journal.state.notes)
