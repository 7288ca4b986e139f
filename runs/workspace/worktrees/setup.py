"""Run a project's `setup` in a new clone, or reuse what it installed for an earlier one."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from runs.notify.notices import notice_add
from runs.workspace.secrets.known import unchanged_folders_skipped
from runs.workspace.worktrees import commits, files, installs
from runs.workspace.worktrees.clones import Clone
from runs.workspace.worktrees.git import some
from runs.workspace.worktrees.inputs import Sources
from runs.workspace.worktrees.parts import Part

MAX_FILES_LISTED = 200
"""A folder that setup made with more files than this is left out as a whole."""

_running: dict[tuple[Path, str], asyncio.Event] = {}


async def clone_set_up(clone: Clone, run_command: Callable[[], Awaitable[object]]) -> bool:
    """Returns whether an earlier install was reused. After a failure or a crash, the next call starts it again."""
    top = await Part.top_of(clone)
    checked_out = await top.with_submodules()
    kept, is_repeated = await installs.place_for(checked_out), clone.state.has_setup_begun
    sources = await Sources.of(top)
    clone.state.has_setup_begun = True
    clone.save()
    # Attempts start together, and all but the first may need no install of their own.
    if first := _running.get(key := (kept, sources.commits)):
        await first.wait()
    else:
        _running[key] = asyncio.Event()
    try:
        if not (is_reused := not is_repeated and await installs.restore(top, kept, sources)):
            async with (
                unchanged_folders_skipped(clone.run.caller.replace(workspace=str(clone.path))),
                sources.watched() as used,
            ):
                await run_command()
        if changed := await commits.tracked_restore(top, clone.state.start):
            await notice_add(clone.run.caller, f"setup changed {some(changed)}, which git tracks. That was reverted.")
        parts = await top.with_submodules()
        # A submodule that setup has checked out would be missing from the copy.
        if not (is_reused or is_repeated) and len(parts) == len(checked_out):
            await installs.keep(parts, kept, sources, used)
    finally:
        if not first:
            _running.pop(key).set()
    for part in parts:
        await _leave_out_leftovers(part)
    clone.state.needs_setup = False
    clone.save()
    return is_reused


async def _leave_out_leftovers(part: Part) -> None:
    """Exclude setup's files that git does not ignore. File by file, since the agent may add to the same folders."""
    left: list[str] = []
    entries = await part.git.names("ls-files", "--others", "--exclude-standard", "--directory", "--no-empty-directory")
    new = await commits.new_files(part.git)
    for entry in entries:
        inside = [path for path in new if path.startswith(entry)] if entry.endswith("/") else [entry]
        left += inside if 0 < len(inside) <= MAX_FILES_LISTED else [entry]
    for path in left:
        part.clone.state.leftovers[part.name_of(path)] = await asyncio.to_thread(commits.digest_of, part.path / path)
    await asyncio.to_thread(files.exclude, part.git_dir, left)
