"""Record what each of a run's calls changes, and nothing that happens between them.

A file tool says which files it will change, so only those are read. For any other tool the workspace is scanned
before and after, and what a scan finds goes to whoever had a watch open since the scan before it.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from harness_site.auth.caller import Caller
from harness_site.db import db
from harness_site.errors import HarnessError, TooLarge
from harness_site.text import json_text
from runs.models import ChangeNote, FileChange
from runs.toolkit.tool import HARNESS_APP, Call, Tool
from runs.workspace import paths
from runs.workspace.changes import records, versions, watches
from runs.workspace.changes.shadow import TOO_LARGE, Delta, Shadow
from runs.workspace.changes.watches import Held, Watch
from runs.workspace.sandbox.shells import Shells

logger = logging.getLogger(__name__)

_BATCH = 500
IN_BACKGROUND = "changed between calls, by a background shell or by someone else"
OVERLAPPED = "changed while another run's command was running too"
AFTER_CRASH = "changed after Harness stopped in the middle of a call"


class _Lingering:
    """A session's watch for the shells that go on between its calls."""

    held: Held | None = None
    ends_with_session = False

    def close(self) -> None:
        if self.held:
            self.held.close()
        self.held = None


def around(call: Call, tool: Tool, args: Any) -> AbstractAsyncContextManager[None]:
    """Surrounds every tool's handler."""
    may_write = "shell" in tool.tags or tool.app != HARNESS_APP
    if may_write and not tool.read_only and call.caller.run_id:
        return _scanning(call, json_text(args).replace("\\n", " "))
    return nullcontext()


@asynccontextmanager
async def _scanning(call: Call, arguments: str) -> AsyncIterator[None]:
    caller, folder = call.caller, watches.folder_for(call.caller.workspace)
    lingering = call.session.state(_Lingering)

    async def finish() -> None:
        lingering.ends_with_session = False
        if lingering.held:
            lingering.held.release()
            lingering.held = None
            await recover(caller)

    if not lingering.ends_with_session:
        # Pushed ahead of the shells' own ending, so that it comes after it.
        lingering.ends_with_session = True
        call.session.exits.push_async_callback(finish)
    async with watches.locked(folder):
        is_ready = await _settle(caller, scan=True)
        held = Held(folder, Watch(caller.run_id, watches.words_of(arguments))) if is_ready else None
    if not held:
        await db(records.store, [], [_missed(caller.run_id, Path(caller.workspace), "a scan failed; see the log")])
        yield
        return
    try:
        yield
    finally:
        try:
            async with watches.locked(folder):
                commands = call.session.state(Shells).running_commands()
                await _settle(caller)
                held.close()
                lingering.close()
                if commands:
                    words = watches.words_of(" ".join(commands))
                    lingering.held = Held(folder, Watch(caller.run_id, words, background=True))
        finally:
            held.release()


@asynccontextmanager
async def editing(caller: Caller, names: Iterable[str]) -> AsyncIterator[None]:
    """Surrounds a file tool's change to these files."""
    if not caller.run_id:
        yield
        return
    root = paths.Root.of(caller)
    files = await asyncio.to_thread(lambda: {root.resolve(name, write=True) for name in names})
    async with alone(caller, files):
        before, missed = await asyncio.to_thread(_read_all, root, files)
        watch = Watch(caller.run_id, before=before)
        held = Held(watches.folder_for(caller.workspace), watch)
        try:
            yield
            if missed:
                await db(records.store, [], [_missed(caller.run_id, *each) for each in missed.items()])
        finally:
            try:
                await _record_edit(root, watch)
                held.close()
            finally:
                held.release()


@asynccontextmanager
async def alone(caller: Caller, files: set[Path]) -> AsyncIterator[None]:
    """What happens to these files inside is charged to no command that is running meanwhile."""
    async with watches.locked(watches.folder_for(caller.workspace)):
        await _settle(caller)
        try:
            yield
        finally:
            await _settle(caller, leave_out=files)


async def recover(caller: Caller) -> None:
    """Finish the work of any watch that a crash left open."""
    if watches.files_in(folder := watches.folder_for(caller.workspace)):
        async with watches.locked(folder):
            if any(watch.ended_ns for watch in (await asyncio.to_thread(watches.watches_in, folder)).values()):
                await _settle(caller)


def _missed(run_id: str, path: Path | str, reason: str) -> ChangeNote:
    return ChangeNote(run_id=run_id, kind=ChangeNote.Kind.NOT_CAPTURED, subject=str(path), text=reason)


def _read_all(root: paths.Root, files: Iterable[Path]) -> tuple[dict[bytes, versions.Content], dict[Path, str]]:
    contents, missed = {}, {}
    # The lock waits out a write that goes on in its thread after its call was cancelled.
    with paths.changing():
        for path in files:
            if not path.is_relative_to(root.path):
                missed[path] = "outside the workspace"
                continue
            try:
                contents[os.fsencode(path)] = versions.read(path)
            except HarnessError as error:
                missed[path] = TOO_LARGE if isinstance(error, TooLarge) else error.message
    return contents, missed


async def _record_edit(root: paths.Root, watch: Watch) -> None:
    before = watch.before or {}
    after, missed = await asyncio.to_thread(_read_all, root, [Path(os.fsdecode(name)) for name in before])
    changes = []
    for name, (version, data) in after.items():
        if not versions.same(before[name][0], version):
            path = Path(os.fsdecode(name))
            if watch.ended_ns and watches.changed_at_ns(path) > watch.ended_ns:
                missed[path] = AFTER_CRASH
                continue
            change = FileChange(run_id=watch.run_id, path=str(path), after=version, after_data=data)
            change.before, change.before_data = before[name]
            changes.append(change)
    if changes or missed:
        await db(records.store, changes, [_missed(watch.run_id, *each) for each in missed.items()])


async def _settle(caller: Caller, *, scan: bool = False, leave_out: Iterable[Path] = ()) -> bool:
    """Give out what has changed since the last scan. Without `scan`, that is skipped if no command is watching."""
    folder, root = watches.folder_for(caller.workspace), paths.Root.of(caller)
    found = await asyncio.to_thread(watches.watches_in, folder) if watches.files_in(folder) else {}
    commands, accounted = [], set(leave_out)
    for watch in found.values():
        if watch.before is None:
            commands.append(watch)
        else:  # A file tool holds the lock for as long as its watch, so this one's process died.
            await _record_edit(root, watch)
            accounted |= {Path(os.fsdecode(name)) for name in watch.before}
    succeeded = True
    if commands or scan:
        shadow = Shadow(folder, caller)
        try:
            await _scan(shadow, may_reset=not commands)
            if commands:
                await _give_out(root.path, shadow, commands, accounted)
            await asyncio.to_thread(shadow.save)
        except (HarnessError, OSError) as error:
            # The work matters more than its record, so the call goes on.
            logger.warning("Cannot scan %s for changes: %s", caller.workspace, error)
            await db(records.store, [], [_missed(watch.run_id, root.path, str(error)) for watch in commands])
            await asyncio.to_thread(shadow.forget)
            succeeded = False
    for path, watch in found.items():
        if watch.ended_ns:
            path.unlink()
    return succeeded


async def _scan(shadow: Shadow, *, may_reset: bool) -> None:
    with suppress(HarnessError):  # Git gives up on a file that changes while it reads it.
        return await shadow.scan(may_reset=may_reset)
    return await shadow.scan(may_reset=False)


async def _give_out(root: Path, shadow: Shadow, commands: list[Watch], accounted: set[Path]) -> None:
    delta = await shadow.delta()
    changes, notes = await asyncio.to_thread(_attribute, root, delta, commands, accounted)
    while changes:
        batch, changes = changes[:_BATCH], changes[_BATCH:]
        data = await shadow.contents([each.digest for one in batch for each in (one.before, one.after) if each])
        for change in batch:
            change.before_data = data[change.before.digest] if change.before else b""
            change.after_data = data[change.after.digest] if change.after else b""
        await db(records.store, batch, [], since_ns=delta.since_ns, more=bool(changes))
    if notes:
        await db(records.store, [], notes)


def _attribute(
    root: Path, delta: Delta, commands: list[Watch], accounted: set[Path]
) -> tuple[list[FileChange], list[ChangeNote]]:
    runs = {watch.run_id for watch in commands}
    changes = []
    notes = [
        _missed(run_id, os.path.join(root, name), reason)
        for name, reason in delta.missed.items()
        for run_id in runs
        if root / name not in accounted
    ]
    for name, before, after in delta.changed:
        if (path := root / name) in accounted:
            continue
        suspects = [each for each in commands if not each.ended_ns or watches.changed_at_ns(path) <= each.ended_ns]
        run_id, is_certain = watches.author(suspects, path.name)
        if run_id:
            changes.append(FileChange(run_id=run_id, path=str(path), before=before, after=after, doubt=not is_certain))
            continue
        for watch in suspects or commands:
            reason = AFTER_CRASH if not suspects else IN_BACKGROUND if watch.background else OVERLAPPED
            notes.append(_missed(watch.run_id, path, reason))
    if committer := watches.author(commands, "commit")[0]:
        for commit in delta.commits:
            digest, _, subject = commit.partition(" ")
            notes.append(ChangeNote(run_id=committer, kind=ChangeNote.Kind.COMMIT, subject=digest, text=subject))
    return changes, notes
