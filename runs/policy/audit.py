"""The audit log. Each entry is committed before its call proceeds; calls that arrive together share a commit."""

import asyncio
import threading
from typing import Any

from django.db import connection
from django.utils import timezone

from harness_site.auth.caller import Caller
from harness_site.db import db, insert_rows, transaction
from harness_site.text import json_text, shorten
from runs.models import AuditEntry
from runs.toolkit.tool import Call, Tier, Tool

COLUMNS = ("created_at", "tenant", "key", "asked_by", "tool", "tier", "decision", "detail")
MAX_DETAIL_CHARACTERS = 2000
GATHER_SECONDS = 0.002

Row = tuple[str, ...]


class _Batch:
    def __init__(self, *, is_busy: bool) -> None:
        self.rows: list[Row] = []
        self.is_open = True
        self.lock = threading.Lock()
        self.stored = asyncio.ensure_future(self._gather(is_busy))

    async def _gather(self, is_busy: bool) -> None:
        if is_busy:  # A commit costs as much as a whole call, so under load wait briefly to batch rows.
            await asyncio.sleep(GATHER_SECONDS)
        await db(self._store)

    def add(self, row: Row) -> bool:
        with self.lock:
            if self.is_open:
                self.rows.append(row)
            return self.is_open

    def _store(self) -> None:
        with self.lock:
            self.is_open = False
        with transaction():
            _insert(self.rows)


_batch: _Batch | None = None


async def audit_record(call: Call, tool: Tool, decision: AuditEntry.Decision, arguments: Any, note: str = "") -> None:
    # A gateway call's arguments may contain vault values, so only a workspace tool's arguments are stored.
    shown = json_text(arguments) if tool.workspace and call.caller.workspace_granted else ""
    await audit_add(call, tool.full_name, decision, f"{note} {shown}".strip(), tool.tier)


async def audit_add(
    call: Call, name: str, decision: AuditEntry.Decision, detail: str, tier: Tier = Tier.DANGEROUS
) -> None:
    global _batch
    row = _row(call.caller, call.session.id, name, tier, decision, detail)
    while not (_batch and _batch.add(row)):
        _batch = _Batch(is_busy=bool(_batch and len(_batch.rows) > 1))
    await asyncio.shield(_batch.stored)


def audit_store(caller: Caller, name: str, decision: AuditEntry.Decision, detail: str) -> None:
    """For what a person does outside any call. Call it in the transaction that makes the change."""
    _insert([_row(caller, "", name, Tier.DANGEROUS, decision, detail)])


def _row(caller: Caller, asked_by: str, name: str, tier: Tier, decision: AuditEntry.Decision, detail: str) -> Row:
    return caller.tenant, caller.key, asked_by, name, tier.value, decision.value, shorten(detail, MAX_DETAIL_CHARACTERS)


def _insert(rows: list[Row]) -> None:
    now = connection.ops.adapt_datetimefield_value(timezone.now())
    insert_rows(AuditEntry, COLUMNS, [(now, *row) for row in rows])
