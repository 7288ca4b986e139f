"""The proxy: the five run tools, over the daemon's REST API."""

import asyncio
import time
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec

from harness_site.errors import HarnessError, NotFound
from harness_site.text import Json
from mcp_gateway.server import dialogs, surfaces
from mcp_gateway.server.bridge import RECONNECT_SECONDS, Bridge
from mcp_gateway.server.connection import Request, current_request
from mcp_gateway.server.daemon import Daemon, Interrupted, Unreachable
from runs import shapes
from runs.toolkit.tool import Call, Result, Tier, define

T = TypeVar("T")

RESTART_SECONDS = 20
"""How long a wait keeps retrying after its daemon has stopped."""


class Proxy(Bridge):
    def __init__(self, daemon: Daemon) -> None:
        super().__init__(surfaces.PROXY, daemon, {"tools/list": self.list_tools, "tools/call": self.call_tool})
        self.tools = {
            name: define(
                getattr(self, name),
                description=shapes.DESCRIPTIONS[name],
                tier=Tier.SAFE,  # The daemon's own gate decides.
                read_only=name not in ("start_run", "continue_run"),
            )
            for name in self.surface.tools
        }

    async def list_tools(self, request: Request) -> Json:
        return surfaces.tool_page(request, self.surface, self.tools.values())

    async def call_tool(self, request: Request) -> Json:
        if not (tool := self.tools.get(name := request.text("name"))):
            raise surfaces.unknown_tool(name, self.tools)
        if request.wants_task and name in surfaces.TASK_TOOLS:
            return await self.relay_call(request)
        current_request.set(request)
        call = Call(request.caller, request.connection.session, max_wait_seconds=request.max_wait_seconds)
        try:
            return surfaces.content(Result(await tool.handler(call, tool.parse(request.params.get("arguments")))))
        except dialogs.InputRequired as needed:
            return needed.result
        except HarnessError as error:
            return surfaces.failure(error, name)

    async def _get(self, kind: type[T], path: str, *, may_start: bool = True, **query: Any) -> T:
        return await self.daemon.json(kind, "GET", path, params=query, may_start=may_start)

    async def _post(self, kind: type[T], path: str, body: Any) -> T:
        headers = {"content-type": "application/json"}
        return await self.daemon.json(kind, "POST", path, content=msgspec.json.encode(body), headers=headers)

    async def start_run(self, call: Call, args: shapes.RunRequest) -> shapes.Started:
        return await self._post(shapes.Started, "/v1/runs", args)

    async def get_run_status(self, call: Call, args: shapes.StatusArgs) -> shapes.RunStatus:
        return await self._get(shapes.RunStatus, _path(args.run_id, "status"), output_offset=args.output_offset)

    async def wait_for_run(self, call: Call, args: shapes.WaitArgs) -> shapes.RunStatus:
        return await dialogs.follow(current_request.get(), self, args.run_id, args.seconds(call.max_wait_seconds))

    async def continue_run(self, call: Call, args: shapes.ContinueArgs) -> shapes.Started:
        return await self._post(shapes.Started, _path(args.run_id, "reply"), {"prompt": args.prompt})

    async def list_runs(self, call: Call, args: shapes.ListRunsArgs) -> shapes.RunPage:
        query = {name: value for name, value in msgspec.structs.asdict(args).items() if value not in (None, "")}
        return shapes.run_page_fit(await self._get(shapes.RunPage, "/v1/runs", **query))

    async def wait(self, run_id: str, seconds: float, seen: str) -> shapes.RunStatus:
        """A run continues after the daemon restarts, so the wait continues too."""
        deadline, retry_until = time.monotonic() + seconds, None
        while True:
            left = max(deadline - time.monotonic(), 0)
            try:
                path = _path(run_id, "status")
                return await self._get(
                    shapes.RunStatus, path, may_start=not retry_until, wait_seconds=f"{left:.3f}", seen=seen
                )
            except Interrupted:
                retry_until = time.monotonic() + RESTART_SECONDS
                if not left:
                    raise
            except Unreachable:
                if not retry_until or time.monotonic() > min(retry_until, deadline):
                    raise
            await asyncio.sleep(RECONNECT_SECONDS)

    async def answer(self, run_id: str, answers: dict[str, str] | str) -> None:
        await self._post(dict, _path(run_id, "input"), {"answers": answers})

    async def decide(self, approval_id: str, allow: bool) -> None:
        await self._post(dict, f"/v1/approvals/{approval_id}/{'approve' if allow else 'deny'}", {})


def _path(run_id: str, action: str) -> str:
    # The server decodes a path before it routes, so quoting would not keep these from naming another route.
    if "/" in run_id or not run_id.strip("."):
        raise NotFound(f"There is no run {run_id!r}. List the runs to find its id.")
    return f"/v1/runs/{quote(run_id)}/{action}"
