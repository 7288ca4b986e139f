"""`apply_run`."""

from harness_site.auth.caller import Scope
from runs import shapes
from runs.services.apply import Applied, run_apply
from runs.toolkit import registry
from runs.toolkit.tool import Call, Tier


@registry.tool(catalog=False, tags=("runs",), tier=Tier.CAUTION, scope=Scope.RUNS_WRITE)
async def apply_run(call: Call, args: shapes.RunRef) -> Applied:
    """Merge a run's branch into the user's checkout."""
    applied = await run_apply(caller=call.caller, run_id=args.run_id)
    if (kept := shapes.fitting(applied.files, shapes.MAX_RESULT_BYTES // 2)) < len(applied.files):
        applied.next = f"{shapes.head(applied.next, 2000)} In all: {len(applied.files)} files.".strip()
        del applied.files[kept:]
    return applied
