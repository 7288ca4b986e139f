"""Which conversations' folders are deleted."""

import os
from datetime import timedelta

import pytest
from django.utils import timezone

from conversations.models import Conversation
from harness_site.auth.caller import HOME_CALLER
from harness_site.config import config
from harness_site.db import db
from runs.models import Run
from runs.shapes import RunRequest
from runs.workspace.changes.storage import changes_prune
from runs.workspace.worktrees.folders import folder_of, folder_rename_for_removal

pytestmark = [pytest.mark.anyio, pytest.mark.django_db(transaction=True)]


def folder_with_run(name, ended_at):
    conversation = Conversation.objects.create(id=name)
    terms = {"caller": HOME_CALLER, "request": RunRequest(prompt=""), "max_steps": 1, "max_cost_usd": 1}
    Run.objects.create(id=f"run_{name}", conversation=conversation, ended_at=ended_at, **terms)
    os.utime(folder := folder_of(name), (0, 0))
    return folder


async def test_an_old_folder_and_a_renamed_one_are_deleted_but_not_one_in_use():
    await db(folder_with_run, "old", timezone.now() - timedelta(days=config.keep_changes_days + 1))
    folder_rename_for_removal(await db(folder_with_run, "continued", None))
    in_use = folder_of("continued")

    await changes_prune()
    assert list(in_use.parent.iterdir()) == [in_use]
