"""What is kept in Harness's home for diffs, undo and clones, and when it is deleted."""

import asyncio
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

from django.utils import timezone

from conversations.models import Conversation
from harness_site.config import config
from harness_site.db import db, db_batch, lock_rows, transaction
from harness_site.db.backups import RECORDS
from runs.models import ChangeNote, FileChange, Run
from runs.models.changes import ChangeLog
from runs.workspace.changes import files
from runs.workspace.changes.records import ROWS_AT_ONCE, lock_if_exists
from runs.workspace.worktrees.folders import folder_remove, folder_rename_for_removal, holds_undelivered_work, path_of


def conversations_forget(conversation_ids: Iterable[str]) -> None:
    """For deleted conversations, whose rows have gone with their runs. ORM code."""
    for conversation_id in conversation_ids:
        _folder_remove(path_of(conversation_id))
    _records_remove(_records_without_a_run())


async def folder_remove_if(is_unused: Callable[[], bool], conversation_id: str, folder: Path) -> None:
    """`is_unused` is ORM code. No run can start in the conversation until the folder has been renamed."""

    @transaction()
    def rename() -> Path | None:
        lock_rows(Conversation, [conversation_id])
        return folder_rename_for_removal(folder) if is_unused() else None

    if await db(is_unused) and (renamed := await db(rename)):
        await asyncio.to_thread(_folder_remove, renamed)


def _folder_remove(folder: Path) -> None:
    for kept in folder.glob("undone_*"):  # Where 1.0.0 kept what an undo replaced.
        files.undone_folder().mkdir(exist_ok=True)
        kept.rename(files.undone_folder() / kept.name)
    folder_remove(folder)


def _recorded_runs() -> list[str]:
    return [path.name for path in config.home.glob(f"{RECORDS}/*")]


def _records_without_a_run() -> set[str]:
    run_ids = _recorded_runs()
    return set(run_ids) - Run.objects.only("id").in_bulk(run_ids).keys()


def _records_remove(run_ids: Iterable[str]) -> None:
    for run_id in run_ids:
        shutil.rmtree(files.record_folder(run_id), ignore_errors=True)


async def record_tidy(run_id: str) -> None:
    """Delete the contents that no row of the run refers to, unless something is still being recorded."""

    def needed() -> set[str]:
        with transaction():
            ChangeLog.objects.filter(run_id=run_id).delete()
        pairs = FileChange.objects.filter(run_id=run_id).values_list("before", "after").iterator()
        return {version.digest for pair in pairs for version in pair if version}

    def delete_others(digests: set[str]) -> None:
        with suppress(OSError):
            for name in set(os.listdir(folder := files.contents_folder(run_id))) - digests:
                (folder / name).unlink()
            folder.rmdir()
        with suppress(OSError):
            files.record_folder(run_id).rmdir()

    if not files.pending_files(run_id):
        await asyncio.to_thread(delete_others, await db(needed))


async def changes_prune() -> None:
    """Delete what belongs to old runs and deleted conversations, and what old undos replaced."""
    while await db_batch(_expire_rows):
        pass
    await asyncio.to_thread(_records_remove, await db_batch(_records_expired))
    for file in await asyncio.to_thread(list, config.home.glob("conversations/*/id")):
        with suppress(FileNotFoundError):
            conversation_id = file.read_bytes().decode()
            await folder_remove_if(partial(_has_expired, conversation_id, file.parent), conversation_id, file.parent)
    await asyncio.to_thread(_folders_prune)


def _kept_since() -> datetime:
    return timezone.now() - timedelta(days=min(config.keep_changes_days, 36_500))


def _records_expired() -> list[str]:
    run_ids, since = _recorded_runs(), _kept_since()
    runs = Run.objects.only("ended_at").in_bulk(run_ids)
    return [id for id in run_ids if id not in runs or (runs[id].ended_at or since) < since]


def _folders_prune() -> None:
    shutil.rmtree(config.home / "changes", ignore_errors=True)  # The copies of workspaces that 1.0.0 compared with.
    for kept in files.undone_folder().glob("*"):
        with suppress(FileNotFoundError):
            if kept.stat().st_mtime < _kept_since().timestamp():
                shutil.rmtree(kept, ignore_errors=True)


@transaction()
def _expire_rows() -> bool:
    """Delete one batch of one run's expired rows."""
    before = _kept_since()
    old = FileChange.objects.filter(updated_at__lt=before, run__ended_at__lt=before)
    if not (run := Run.objects.filter(id__in=old.values("run_id")[:1]).first()):
        return False
    if not lock_if_exists(run.id):
        return True
    FileChange.objects.filter(id__in=list(run.file_changes.values_list("id", flat=True)[:ROWS_AT_ONCE])).delete()
    reason = f"changes are kept for {config.keep_changes_days:g} days (HARNESS_KEEP_CHANGES_DAYS)"
    ChangeNote.objects.update_or_create(run=run, subject=run.caller.workspace, defaults={"text": reason})
    return True


def _has_expired(conversation_id: str, folder: Path) -> bool:
    if folder.suffix == ".old":  # It was renamed for deletion, and then its process stopped.
        return True
    if not (last := Run.objects.filter(conversation_id=conversation_id).order_by("id").last()):
        return True
    before = _kept_since()
    # An undo changes a clone after the last run has ended.
    is_idle = folder.stat().st_mtime < before.timestamp()
    return is_idle and last.ended_at is not None and last.ended_at < before and not holds_undelivered_work(last)
