"""The run tools: how a host starts and follows runs."""

from collections.abc import Callable
from functools import partial

import msgspec

from harness_site.auth.caller import Scope
from harness_site.db import db
from runs import shapes
from runs.models import Run
from runs.services.questions import question_answer, run_reply
from runs.services.runs import run_cancel, run_list, run_start, run_steer
from runs.services.status import run_page, run_started, run_status, run_wait
from runs.toolkit import registry
from runs.toolkit.tool import Call, Handler, Tier


def _run_tool(handler: Handler, *, changes: bool) -> Handler:
    return registry.tool(
        description=shapes.DESCRIPTIONS[handler.__name__],
        catalog=False,
        tags=("runs",),
        tier=Tier.CAUTION if changes else Tier.SAFE,
        scope=Scope.RUNS_WRITE if changes else Scope.RUNS_READ,
        read_only=not changes,
    )(handler)


reads = partial(_run_tool, changes=False)
changes = partial(_run_tool, changes=True)


async def _start(call: Call, service: Callable[..., Run], **arguments: object) -> shapes.Started:
    """A job's step writes under the job's lease. So a cancel of the job either prevents the run or finds it."""
    start = partial(service, caller=call.caller, job_id=call.session.job_id, **arguments)
    return run_started(await (call.session.write(start) if call.session.job_id else db(start)))


@changes
async def start_run(call: Call, args: shapes.RunRequest) -> shapes.Started:
    return await _start(call, run_start, request=args)


@reads
async def get_run_status(call: Call, args: shapes.StatusArgs) -> shapes.RunStatus:
    return await run_status(caller=call.caller, run_id=args.run_id, output_offset=args.output_offset)


@reads
async def wait_for_run(call: Call, args: shapes.WaitArgs) -> shapes.RunStatus:
    seconds = args.seconds(call.max_wait_seconds)
    async with call.session.awaiting_work():
        return await run_wait(caller=call.caller, run_id=args.run_id, seconds=seconds)


@changes
async def continue_run(call: Call, args: shapes.ContinueArgs) -> shapes.Started:
    return await _start(call, run_reply, run_id=args.run_id, prompt=args.prompt)


@reads
async def list_runs(call: Call, args: shapes.ListRunsArgs) -> shapes.RunPage:
    page = await db(run_list, caller=call.caller, **msgspec.structs.asdict(args))
    return shapes.run_page_fit(run_page(*page))


@changes
async def steer_run(call: Call, args: shapes.SteerArgs) -> shapes.Acknowledged:
    await db(run_steer, caller=call.caller, run_id=args.run_id, message=args.message)
    return shapes.Acknowledged("accepted", args.run_id)


@changes
async def submit_user_input(call: Call, args: shapes.InputArgs) -> shapes.Acknowledged:
    await db(question_answer, caller=call.caller, run_id=args.run_id, answers=args.input)
    return shapes.Acknowledged("accepted", args.run_id)


@changes
async def cancel_run(call: Call, args: shapes.RunRef) -> shapes.Acknowledged:
    await db(run_cancel, caller=call.caller, run_id=args.run_id)
    return shapes.Acknowledged("cancelling", args.run_id)
