"""Record what each of a run's calls changes, and no changes made by others.

A command's keeper is notified just before each write, and a file tool declares which files it will change. Both write a
log, which is stored after the call. For other servers' tools, and for commands without a listener, the workspace is
scanned. A failure to record is reported in the run's notices, and the run continues.
"""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from harness_site.auth.caller import Caller
from harness_site.db import db
from harness_site.errors import HarnessError
from runs.toolkit.tool import HARNESS_APP, Call, Tool
from runs.workspace import paths
from runs.workspace.changes import files, history, logs, naming, storage, work
from runs.workspace.changes.edits import Edit
from runs.workspace.changes.logs import Findings, Log
from runs.workspace.changes.recording import Recording, errors_as_notices, findings_store
from runs.workspace.changes.scan import Scanner
from runs.workspace.sandbox.keeper.contents import Contents, Unrecorded
from runs.workspace.sandbox.keeper.keeper import GRACE_SECONDS


@asynccontextmanager
async def around(call: Call, tool: Tool, args: Any) -> AsyncIterator[None]:
    """Wraps every tool's handler."""
    if tool.read_only or not call.caller.run_id:
        yield
        return
    recording = call.session.state(Recording)
    if not recording.is_open:
        recording.open(call)
    recording.calls.add(call.id)
    try:
        if not tool.writes and (tool.app != HARNESS_APP or tool.is_plugin):
            await recording.scan(call, naming.in_arguments(call.caller.workspace, args))
        else:
            await recording.collect(call.caller)  # So that a background shell's earlier changes come first.
        async with editing(call.caller, tool.writes(args)) if tool.writes else nullcontext():
            yield
    finally:
        await recording.call_ended(call)


@asynccontextmanager
async def editing(caller: Caller, names: Iterable[str]) -> AsyncIterator[None]:
    """Wraps a file tool's change to these files."""
    if not caller.run_id:
        yield
        return
    root = paths.Root.of(caller)
    targets = await asyncio.to_thread(lambda: {root.resolve(name, write=True) for name in names})
    edit = None
    async with errors_as_notices(caller):
        edit = await asyncio.to_thread(Edit, caller, targets)
    try:
        yield
    finally:
        if edit:
            await asyncio.shield(_edit_store(caller, edit))


async def _edit_store(caller: Caller, edit: Edit) -> None:
    async with errors_as_notices(caller):
        await paths.changing(edit.end)  # Waits for a write that continues after its call was cancelled.
        await edit.log.finish(findings := Findings())
        await findings_store(caller, findings)


def may_have_written(call: Call, path: Path) -> bool:
    """False if the file, as it is now, is known not to be the work of the command that has just run. Blocks."""
    if (written := call.session.state(Recording).written) is None or not path.is_relative_to(call.caller.workspace):
        return True
    if digest := written.get(str(path)):
        with suppress(Unrecorded):
            return (now := files.current(path)) is not None and now.digest == digest
    return str(path) in written or any(f"{folder}/" in written for folder in path.parents)


async def recover(caller: Caller) -> None:
    """Store the changes left by a crash or by the run's last shells, and clean up. No session may be active."""
    if not files.record_folder(caller.run_id).exists():
        return
    findings = Findings()
    for path in await asyncio.to_thread(files.pending_files, caller.run_id):
        async with errors_as_notices(caller):
            await (_recover_log if path.suffix == logs.SUFFIX else _recover_scan)(caller, path, findings)
    await findings_store(caller, findings)
    async with errors_as_notices(caller):
        tree = await asyncio.to_thread(files.tree_of, caller) if os.path.isdir(caller.workspace) else None
        if tree and await history.follow_open_merge(caller, tree):
            await db(work.files_changed_refresh, caller)
    await storage.record_tidy(caller.run_id)


async def _recover_log(caller: Caller, path: Path, findings: Findings) -> None:
    log, deadline = Log(caller, path, await db(logs.position_of, path)), time.monotonic() + GRACE_SECONDS + 3
    # The keeper of a daemon that has just died is still ending its command.
    while (has_writer := log.has_writer()) and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    await (log.store(findings) if has_writer else log.finish(findings))


async def _recover_scan(caller: Caller, path: Path, findings: Findings) -> None:
    with suppress(BlockingIOError):  # A job that the run started is still using it.
        scanner = Scanner(caller, Contents(str(files.contents_folder(caller.run_id))), path)
        try:
            await scanner.recover(findings)
        except BaseException as error:
            scanner.close(keep=not isinstance(error, HarnessError | OSError))
            raise
        scanner.close()
