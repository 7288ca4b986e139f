"""Put back what a run changed, wherever nobody else has changed it too."""

import asyncio
import os
import stat
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from harness_site.auth.caller import Caller
from harness_site.db import bus, db, transaction
from harness_site.errors import Conflict, HarnessError
from harness_site.text import new_id
from runs.models import FileChange, Run
from runs.notify.events import ENDED_RUNS_TOPIC
from runs.services.diff import LeftOut, not_captured
from runs.services.runs import run_get_to_direct
from runs.workspace import paths
from runs.workspace.changes import capture, records, storage, versions, worktrees
from runs.workspace.changes.records import Stretch

_BATCH = 200


class Undone(Struct, omit_defaults=True):
    restored: list[str]
    skipped: list[LeftOut]
    not_captured: list[LeftOut] = []
    """What stays as it is, because it was never recorded."""
    kept_in: str = ""
    """The folder that holds a copy of each file that was replaced or removed."""
    next: str = ""


async def run_undo(*, caller: Caller, run_id: str) -> Undone:
    run, run_ids, keeper = await db(_undoable, caller, run_id)
    root, result = paths.Root(Path(run.caller.workspace)), Undone([], [])
    if not root.path.is_dir():
        raise Conflict(f"The run's workspace {root.path} no longer exists.", code="workspace_gone")
    kept = await asyncio.to_thread(storage.folder_of, run.conversation_id) / new_id("undone")
    touched: set[Path] = set()
    async with capture.alone(run.caller, touched):
        found = await db(records.stretches, records.changes_of(run, run_ids).filter(undone=False))
        # Removals first, since a file may have taken the place of a folder.
        waiting = sorted(found.items(), key=lambda item: item[1][0][0].before is not None)
        while waiting:
            batch, waiting = waiting[:_BATCH], waiting[_BATCH:]
            data = await db(records.contents, [of_file[0] for _, of_file in batch])
            done = []
            for (name, of_file), (before, _) in zip(batch, data, strict=True):
                try:
                    await asyncio.to_thread(_restore, root, Path(name), of_file, before, kept)
                except HarnessError as error:
                    result.skipped.append(LeftOut(root.show(Path(name)), error.message))
                else:
                    done.append(name)
                    touched.add(Path(name))
            await db(_mark_undone, run_ids, done)
            result.restored += [root.show(Path(name)) for name in done]
    result.restored.sort()
    result.not_captured = await db(not_captured, run, run_ids)
    result.kept_in = str(kept) if kept.exists() else ""
    if result.restored and keeper:
        result.next = await worktrees.deliver(keeper, f"Undo {run.id}")
        await db(_save_branch, keeper)
    return result


def _undoable(caller: Caller, run_id: str) -> tuple[Run, list[str], Run | None]:
    run = run_get_to_direct(caller=caller, run_id=run_id)
    run_ids, keeper = records.family([run.id]), worktrees.clone_keeper(run)
    # Delivering a clone's undo would also commit the half-done work of the conversation's next run.
    sharing = Run.objects.filter(conversation_id=keeper.conversation_id) if keeper else Run.objects.none()
    if active := (Run.objects.filter(id__in=run_ids) | sharing).filter(status__in=Run.UNFINISHED).first():
        raise Conflict(
            f"Run {active.id} is {active.status}. Wait for it to end, or cancel it.", code="run_not_completed"
        )
    return run, run_ids, keeper


def _restore(root: paths.Root, path: Path, stretches: list[Stretch], packed: bytes, kept: Path) -> None:
    (first, last), *later = stretches
    if later:
        raise Conflict("someone else also changed it, between the run's own changes")
    if last.doubt:
        raise Conflict("something else that was running at the time may have made this change")
    root.resolve(str(path.parent / "any"), write=True)  # The entry itself may be a link, which is not followed.
    with paths.changing():
        if (status := paths.status_of(path)) and stat.S_ISDIR(status.st_mode):
            raise Conflict("a folder has taken its place")
        now, data = versions.read(path)
        if versions.same(now, first.before):
            return
        if not versions.same(now, last.after):
            raise Conflict("someone else has changed it since")
        if now:
            versions.write(kept / path.relative_to(root.path), now, data)
        versions.write(path, first.before, packed)
        if not first.before:
            _remove_emptied(path.parent, root.path)


def _remove_emptied(folder: Path, top: Path) -> None:
    with suppress(HarnessError):
        while folder != top:
            with paths.parent_of(folder) as parent:
                os.rmdir(folder.name, dir_fd=parent)
            folder = folder.parent


@transaction()
def _mark_undone(run_ids: list[str], names: list[str]) -> None:
    FileChange.objects.filter(run_id__in=run_ids, path__in=names).update(undone=True)


@transaction()
def _save_branch(run: Run) -> None:
    run.save(update_fields=["branch"])
    bus.publish(ENDED_RUNS_TOPIC)
