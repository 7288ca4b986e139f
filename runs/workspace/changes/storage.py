"""What is kept in Harness's home for diffs, undo and clones, and when it goes."""

import asyncio
import shutil
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

from django.utils import timezone

from harness_site import home
from harness_site.auth.keys import digest
from harness_site.config import config
from harness_site.db import db, transaction
from runs.models import ChangeNote, FileChange, Run
from runs.workspace.changes import watches

SHADOW_IDLE_DAYS = 7


def path_of(conversation_id: str) -> Path:
    return config.home / "conversations" / digest(conversation_id)[:16]


def folder_of(conversation_id: str) -> Path:
    """Holds the conversation's clones, and the files that an undo replaced."""
    (folder := path_of(conversation_id)).mkdir(parents=True, exist_ok=True)
    if not (folder / "id").exists():
        home.write_private(folder / "id", conversation_id)
    return folder


def conversations_forget(conversation_ids: Iterable[str]) -> None:
    """For deleted conversations, whose rows have gone with their runs."""
    for conversation_id in conversation_ids:
        shutil.rmtree(path_of(conversation_id), ignore_errors=True)


async def changes_prune() -> None:
    """Delete what belongs to old runs and deleted conversations, and the shadows of idle workspaces."""
    while await db(_expire_rows):
        pass
    for file in await asyncio.to_thread(list, config.home.glob("conversations/*/id")):
        with suppress(FileNotFoundError):
            if await db(_is_done_with, file.read_bytes().decode()):
                await asyncio.to_thread(shutil.rmtree, file.parent, ignore_errors=True)
    for state in await asyncio.to_thread(list, config.home.glob("changes/*/state")):
        async with watches.locked(folder := state.parent):
            if not watches.files_in(folder) and time.time() - state.stat().st_mtime > SHADOW_IDLE_DAYS * 86_400:
                await asyncio.to_thread(shutil.rmtree, folder / "git", ignore_errors=True)
                state.unlink()


@transaction()
def _expire_rows() -> bool:
    """One run's worth."""
    before = timezone.now() - timedelta(days=config.keep_changes_days)
    old = FileChange.objects.filter(updated_at__lt=before, run__ended_at__lt=before)
    if not (run := Run.objects.filter(id__in=old.values("run_id")[:1]).first()):
        return False
    run.file_changes.all().delete()
    reason = f"changes are kept for {config.keep_changes_days:g} days (HARNESS_KEEP_CHANGES_DAYS)"
    ChangeNote.objects.update_or_create(run=run, subject=run.caller.workspace, defaults={"text": reason})
    return True


def _is_done_with(conversation_id: str) -> bool:
    if not (last := Run.objects.filter(conversation_id=conversation_id).order_by("id").last()):
        return True
    is_undelivered = bool(last.request.workspace_type and last.caller.origin and not last.branch)
    before = timezone.now() - timedelta(days=config.keep_changes_days)
    # An undo adds to the folder after the last run has ended.
    is_idle = path_of(conversation_id).stat().st_mtime < before.timestamp()
    return is_idle and last.ended_at is not None and last.ended_at < before and not is_undelivered
