"""`get_run_diff` and `undo_run`."""

from typing import Any

from harness_site.auth.caller import Scope
from harness_site.db import db
from runs import shapes
from runs.services.diff import Diff, DiffQuery, diff_finish_masked, diff_gather
from runs.services.undo import Undone, UndoRequest, run_undo
from runs.toolkit import registry
from runs.toolkit.tool import Call, Tier


class DiffArgs(DiffQuery, kw_only=True):
    run_id: shapes.Id


class UndoArgs(UndoRequest, kw_only=True):
    run_id: shapes.Id


@registry.tool(catalog=False, tags=("runs",), tier=Tier.SAFE, scope=Scope.RUNS_READ, read_only=True)
async def get_run_diff(call: Call, args: DiffArgs) -> Diff:
    """What a run changed, as a unified diff, with its commits and what was not captured. With a next_cursor there
    is more: pass it as cursor."""
    page = await db(diff_gather, caller=call.caller, run_id=args.run_id, query=args, max_bytes=shapes.MAX_RESULT_BYTES)
    return await diff_finish_masked(page)


@registry.tool(catalog=False, tags=("runs",), tier=Tier.CAUTION, scope=Scope.RUNS_WRITE)
async def undo_run(call: Call, args: UndoArgs) -> Undone:
    """Restore the files that an ended run changed. Skips any that someone else also changed, does not change commits,
    and keeps a copy of what it replaces."""
    result = await run_undo(caller=call.caller, run_id=args.run_id, request=args)
    if shapes.size(result) > shapes.MAX_RESULT_BYTES:
        lists: dict[str, list[Any]] = {name: getattr(result, name) for name in ("restored", "skipped", "not_captured")}
        counts = ", ".join(f"{len(entries)} {name}" for name, entries in lists.items())
        result.next = f"{shapes.head(result.next, 1000)} In all: {counts}. get_run_diff lists them.".strip()
        for entries in lists.values():
            del entries[shapes.fitting(entries, 1500) :]
        result.removed = sorted(set(result.removed) & set(result.restored))
    return result
