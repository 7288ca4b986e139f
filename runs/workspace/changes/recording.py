"""One session's part of a run's record: the logs of its commands, its scans, and when they are stored."""

import asyncio
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from harness_site.auth.caller import Caller
from harness_site.db import OUTAGE, db
from harness_site.errors import HarnessError
from harness_site.text import clean, shorten
from runs.notify.notices import notice_add
from runs.toolkit.tool import Call
from runs.workspace.changes import files, history, logs, naming, records, scan, work
from runs.workspace.changes.logs import Findings, Log
from runs.workspace.changes.naming import Named
from runs.workspace.changes.scan import Scanner
from runs.workspace.sandbox import Peer, enforcement
from runs.workspace.sandbox.keeper.contents import Contents
from runs.workspace.sandbox.keeper.writes import Spec, Writes
from runs.workspace.sandbox.shell import Shell
from runs.workspace.sandbox.shells import Shells

logger = logging.getLogger(__name__)


@asynccontextmanager
async def errors_as_notices(caller: Caller) -> AsyncIterator[None]:
    """A failure to record does not stop the run. A database outage does, and the logs are stored after it."""
    try:
        yield
    except OUTAGE:
        raise
    except Exception as error:
        is_expected = isinstance(error, HarnessError | OSError)
        logger.warning("Cannot record the changes in %s: %s", caller.workspace, error, exc_info=not is_expected)
        cause = error.strerror if isinstance(error, OSError) else str(error) if is_expected else "see the log"
        note = records.missed(caller.run_id, caller.workspace, f"recording failed ({cause})")
        await db(records.store, caller.run_id, [], [note])


async def findings_store(caller: Caller, findings: Findings) -> None:
    for git_dir, lines in findings.reflogs.items():
        async with errors_as_notices(caller):
            findings.has_other_files |= await history.follow(caller, git_dir, lines)
    if findings.deleted:
        names = shorten(", ".join(os.path.relpath(path, caller.workspace) for path in findings.deleted), 300)
        text = f"A command deleted or moved ignored files, which undo does not restore: {clean(names)}."
        await notice_add(
            caller, f"{text} Copies of those that were small enough are in {files.undone_folder() / caller.run_id}"
        )
    if findings.has_other_files:
        await db(work.files_changed_refresh, caller)


class Recording:
    """Kept in `Session.state`."""

    def __init__(self) -> None:
        self.calls: set[str] = set()
        """The calls in progress. A shell that starts outside them, such as a check's, is not the agent's work."""
        self.is_open = False
        self.written: dict[str, str] | None = None
        """The files written since the last command began, as in `Findings`. None if it had no listener."""
        self._lock = asyncio.Lock()
        self._logs: list[Log] = []
        self._used_bytes: list[int] = []
        self._reftables: dict[str, int] = {}
        """By git folder, how long a reflog that only git can read was when last seen."""
        self._scanner: Scanner | None = None
        self._scanned_calls: dict[str, Named] = {}
        self._scanned_shells: list[tuple[Shell, Named]] = []

    def open(self, call: Call) -> None:
        self.is_open = True
        call.session.state(Shells).peers[Writes.name] = self._before_shell
        call.session.exits.push_async_callback(self._close, call.caller)

    async def _contents(self, caller: Caller) -> tuple[str, tuple[int, int]]:
        if not self._used_bytes:
            self._used_bytes = [await asyncio.to_thread(files.used_bytes, caller.run_id), 0]
        return str(files.contents_folder(caller.run_id)), (self._used_bytes[0], self._used_bytes[1])

    async def _before_shell(self, call: Call, shell: Shell) -> Peer | None:
        caller = call.caller
        if call.id not in self.calls:
            return None
        self.written = None
        # A listener prevents a command from gaining privileges, so an unconfined command gets no listener.
        is_unconfined = shell.unsandboxed or (
            caller.permissions.sandbox != "workspace" and caller.permissions.network == "allow"
        )
        async with errors_as_notices(caller):
            tree = await asyncio.to_thread(files.tree_of, caller)
            if (length := await history.reftable_length(caller, tree["git_dir"])) is not None:
                self._reftables[tree["git_dir"]] = length
            if is_unconfined or not enforcement().listener:
                named = await asyncio.to_thread(naming.in_command, caller.workspace, shell.command)
                await self.scan(call, named)
                # A background shell runs for too long for the file names in its command to prove who changed a file.
                self._scanned_shells.append((shell, Named(runs_git=named.runs_git)))
                return None
            contents, used_bytes = await self._contents(caller)
            path = files.pending_path(caller.run_id, logs.SUFFIX)
            # A clone's ignored files were made by its setup, or copied from the user's.
            copies = "" if caller.origin else str(files.undone_folder() / caller.run_id)
            spec = Spec(tree=tree, log=str(path), contents=contents, used_bytes=used_bytes, ignored_copies=copies)
            peer = _Keeper(spec, Log(caller, path))
            self._logs.append(peer.log)
            self.written = {}
            return peer
        return None

    async def scan(self, call: Call, named: Named) -> None:
        """Watch the workspace until this call has ended."""
        self._scanned_calls[call.id] = named
        await self.collect(call.caller, rescan=True)

    async def collect(self, caller: Caller, *, rescan: bool = False) -> None:
        """Store what is known by now."""
        if rescan or self._lock.locked() or any(log.has_lost_writer or log.has_more() for log in self._logs):
            # A cancel must not leave the changes half stored. The session's end waits for the lock.
            await asyncio.shield(self._collect(caller, rescan))

    async def _collect(self, caller: Caller, rescan: bool) -> None:
        async with self._lock:
            findings = Findings()
            async with errors_as_notices(caller):
                for log in list(self._logs):
                    await (log.finish(findings) if log.has_lost_writer else log.store(findings))
                    if log.is_closed:
                        self._logs.remove(log)
            if rescan:
                async with errors_as_notices(caller):
                    await self._rescan(caller, findings)
            for git_dir in self._reftables.keys() & findings.reflogs.keys():
                async with errors_as_notices(caller):
                    findings.reflogs[git_dir], length = await history.reftable_lines(
                        caller, git_dir, self._reftables[git_dir]
                    )
                    self._reftables[git_dir] = length
            self._used_bytes = [used + kept for used, kept in zip(self._used_bytes, findings.kept_bytes, strict=False)]
            if self.written is not None:
                self.written |= findings.written
            await findings_store(caller, findings)

    async def _rescan(self, caller: Caller, findings: Findings) -> None:
        if not self._scanner:
            path = files.pending_path(caller.run_id, scan.SUFFIX)
            self._scanner = Scanner(caller, Contents(*await self._contents(caller)), path)
        # Checked before the scan, so that the next scan sees the last writes of a shell that ends during this one.
        self._scanned_shells = [(shell, named) for shell, named in self._scanned_shells if _is_running(shell)]
        if was_watching := self._scanner.is_watching:
            await self._scanner.end(findings)
        if writers := [*self._scanned_calls.values(), *(named for _, named in self._scanned_shells)]:
            await self._scanner.begin(Named.joined(writers), is_fresh=was_watching)

    async def call_ended(self, call: Call) -> None:
        self.calls.discard(call.id)
        was_scanned = self._scanned_calls.pop(call.id, None) is not None
        await self.collect(call.caller, rescan=was_scanned or self._has_scanned_shell_ended())

    def _has_scanned_shell_ended(self) -> bool:
        return not all(_is_running(shell) for shell, _ in self._scanned_shells)

    async def _close(self, caller: Caller) -> None:
        """The shells have usually ended by now. Later writes of any that have not are left for `recover`."""
        self.is_open = False
        try:
            await self.collect(caller, rescan=bool(self._scanned_shells))
        finally:
            if self._scanner:
                self._scanner.close(keep=self._scanner.is_watching)
            self._scanner, self._scanned_shells, self._logs, self._used_bytes = None, [], [], []


class _Keeper(Peer):
    def __init__(self, spec: Spec, log: Log) -> None:
        super().__init__(Writes.name, spec)
        self.log = log

    def ended(self) -> None:
        self.log.has_lost_writer = True


def _is_running(shell: Shell) -> bool:
    return hasattr(shell, "process") and not shell.process.gone.is_set()
