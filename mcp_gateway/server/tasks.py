"""Runs as MCP tasks. A task's id is its run's, so there is nothing more to store."""

import math

from harness_site.db import db
from harness_site.text import Json
from mcp_gateway.server import dialogs, rpc, surfaces
from mcp_gateway.server.connection import TASKS_EXTENSION, Handler, Request, member
from mcp_gateway.server.rpc import RpcError
from mcp_gateway.server.session import LocalRuns
from runs import gate, shapes
from runs.models import Run
from runs.services.runs import run_get
from runs.services.status import run_status, run_wait
from runs.toolkit import registry
from runs.toolkit.tool import Call, Result

POLL_MILLISECONDS = 1000
CANCEL_SECONDS = 20


def _runs(request: Request) -> LocalRuns:
    return LocalRuns(Call(request.caller, request.connection.session))


async def _status(request: Request) -> shapes.RunStatus:
    if request.stateless and not request.client.supports_tasks:
        needed: Json = {"requiredCapabilities": {"extensions": {TASKS_EXTENSION: {}}}}
        raise RpcError(rpc.MISSING_CAPABILITY, f"Declare the extension {TASKS_EXTENSION} to use tasks.", needed)
    return await run_status(caller=request.caller, run_id=request.text("taskId"))


def _result(status: shapes.RunStatus) -> Json:
    return surfaces.content(Result(status, failed=status.status != Run.Status.COMPLETED))


async def _task(request: Request, run_id: str, state: str, message: str) -> Json:
    run = await db(run_get, caller=request.caller, run_id=run_id)
    unit = "Ms" if request.stateless else ""
    return {
        "taskId": run.id,
        "status": state,
        "statusMessage": message,
        "createdAt": run.created_at,
        "lastUpdatedAt": run.updated_at,
        f"ttl{unit}": None,
        f"pollInterval{unit}": POLL_MILLISECONDS,
    }


async def _describe(request: Request, status: shapes.RunStatus) -> Json:
    state, details = "working", {}
    if not request.stateless:
        if status.status in Run.ENDED:
            state = status.status
        elif status.awaited:
            state = "input_required"
    elif status.status == Run.Status.CANCELLED:
        state = "cancelled"
    elif status.status in Run.ENDED:  # In 2026-07-28 only a protocol error makes a task fail.
        state, details = "completed", {"result": _result(status) | {"resultType": "complete"}}
    elif dialog := dialogs.run_dialog(status, request):
        state, details = "input_required", {"inputRequests": dialog.input_requests}
    return await _task(request, status.run_id, state, dialogs.summary(status)) | details


async def created(request: Request, run_id: str) -> Json:
    task = await _task(request, run_id, "working", f"Run {run_id} has started.")
    return task | {"resultType": "task"} if request.stateless else {"task": task}


async def get(request: Request) -> Json:
    return await _describe(request, await _status(request))


async def update(request: Request) -> Json:
    if dialog := dialogs.run_dialog(await _status(request), request):
        await dialog.apply(_runs(request), member(request.params.get("inputResponses"), dialog.key))
    return {}


async def result(request: Request) -> Json:
    run_id, seen = request.text("taskId"), ""
    while (status := await dialogs.follow(request, _runs(request), run_id, math.inf, seen)).status not in Run.ENDED:
        seen = status.awaited
    return _result(status) | {"_meta": {dialogs.RELATED_TASK_KEY: {"taskId": run_id}}}


async def cancel(request: Request) -> Json:
    status = await _status(request)
    if not (request.stateless and status.status in Run.ENDED):
        await gate.call(_runs(request).call, registry.get("cancel_run"), {"run_id": status.run_id})
    if request.stateless:
        return {}
    ended = await run_wait(caller=request.caller, run_id=status.run_id, seconds=CANCEL_SECONDS, until=Run.ENDED)
    return await _describe(request, ended)


HANDLERS: dict[str, Handler] = {
    "tasks/get": get,
    "tasks/update": update,
    "tasks/result": result,
    "tasks/cancel": cancel,
}
