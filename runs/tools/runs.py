"""The run tools: how a host starts and follows runs."""

from functools import partial

import msgspec

from harness_site.caller import Scope
from harness_site.db import db
from runs import registry, services, watch, wire
from runs.models import Run
from runs.questions import question_answer
from runs.tool import Call, Handler, Tier


def _run_tool(handler: Handler, *, changes: bool) -> Handler:
    return registry.tool(
        description=wire.DESCRIPTIONS[handler.__name__],
        catalog=False,
        tags=("runs",),
        tier=Tier.CAUTION if changes else Tier.SAFE,
        scope=Scope.RUNS_WRITE if changes else Scope.RUNS_READ,
        read_only=not changes,
    )(handler)


reads = partial(_run_tool, changes=False)
changes = partial(_run_tool, changes=True)


@changes
async def start_run(call: Call, args: wire.RunRequest) -> wire.Started:
    return watch.run_started(await db(services.run_start, caller=call.caller, request=args))


@reads
async def get_run_status(call: Call, args: wire.StatusArgs) -> wire.RunStatus:
    return await watch.run_status(caller=call.caller, run_id=args.run_id, output_offset=args.output_offset)


@reads
async def wait_for_run(call: Call, args: wire.WaitArgs) -> wire.RunStatus:
    seconds = args.seconds(call.max_wait_seconds)
    async with call.session.awaiting_work():
        return await watch.run_wait(caller=call.caller, run_id=args.run_id, seconds=seconds)


@changes
async def continue_run(call: Call, args: wire.ContinueArgs) -> wire.Started:
    run = await db(services.run_get, caller=call.caller, run_id=args.run_id, scope=Scope.RUNS_WRITE)
    if run.status == Run.Status.WAITING_FOR_USER:
        await db(question_answer, caller=call.caller, run_id=run.id, answers=args.prompt)
        run.status = Run.Status.RUNNING
    else:
        run = await db(services.run_continue, caller=call.caller, run_id=run.id, prompt=args.prompt, queue=True)
    return watch.run_started(run)


@reads
async def list_runs(call: Call, args: wire.ListRunsArgs) -> wire.RunPage:
    page = await db(services.run_list, caller=call.caller, **msgspec.structs.asdict(args))
    return wire.run_page_fit(watch.run_page(*page))


@changes
async def steer_run(call: Call, args: wire.SteerArgs) -> wire.Acknowledged:
    await db(services.run_steer, caller=call.caller, run_id=args.run_id, message=args.message)
    return wire.Acknowledged("accepted", args.run_id)


@changes
async def submit_user_input(call: Call, args: wire.InputArgs) -> wire.Acknowledged:
    await db(question_answer, caller=call.caller, run_id=args.run_id, answers=args.input)
    return wire.Acknowledged("accepted", args.run_id)


@changes
async def cancel_run(call: Call, args: wire.RunRef) -> wire.Acknowledged:
    await db(services.run_cancel, caller=call.caller, run_id=args.run_id)
    return wire.Acknowledged("cancelling", args.run_id)
