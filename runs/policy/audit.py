"""The audit log. Each entry is committed before its call goes on; calls that arrive together share a commit."""

import asyncio
import threading
from typing import Any

from django.db import connection
from django.utils import timezone

from harness_site.db import db, insert_rows, transaction
from harness_site.text import json_text, shorten
from runs.models import AuditEntry
from runs.toolkit.tool import Call, Tool

COLUMNS = ("created_at", "tenant", "key", "asked_by", "tool", "tier", "decision", "detail")
MAX_DETAIL_CHARACTERS = 2000
GATHER_SECONDS = 0.002


class _Batch:
    def __init__(self, *, is_busy: bool) -> None:
        self.rows: list[tuple[Any, ...]] = []
        self.is_open = True
        self.lock = threading.Lock()
        self.stored = asyncio.ensure_future(self._gather(is_busy))

    async def _gather(self, is_busy: bool) -> None:
        if is_busy:  # A commit costs as much as a whole call, so among many callers it pays to wait for company.
            await asyncio.sleep(GATHER_SECONDS)
        await db(self._store)

    def add(self, row: tuple[Any, ...]) -> bool:
        with self.lock:
            if self.is_open:
                self.rows.append(row)
            return self.is_open

    def _store(self) -> None:
        with self.lock:
            self.is_open = False
        now = connection.ops.adapt_datetimefield_value(timezone.now())
        with transaction(shared=True):
            insert_rows(AuditEntry, COLUMNS, [(now, *row) for row in self.rows])


_batch: _Batch | None = None


async def audit_record(call: Call, tool: Tool, decision: AuditEntry.Decision, arguments: Any, note: str = "") -> None:
    global _batch
    # What a gateway call is given may have come from the vault, so only a workspace tool's arguments are kept.
    shown = json_text(arguments) if tool.workspace and call.caller.workspace_granted else ""
    detail = shorten(f"{note} {shown}".strip(), MAX_DETAIL_CHARACTERS)
    row = (
        call.caller.tenant,
        call.caller.key,
        call.session.id,
        tool.full_name,
        tool.tier.value,
        decision.value,
        detail,
    )
    while not (_batch and _batch.add(row)):
        _batch = _Batch(is_busy=bool(_batch and len(_batch.rows) > 1))
    await asyncio.shield(_batch.stored)
