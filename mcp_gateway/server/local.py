"""The server in a process that has Django: the daemon, or `mcp_stdio`. Its tools go through the gate."""

import dataclasses
from contextlib import suppress

from harness_site import home
from harness_site.auth.caller import Caller
from harness_site.config import config
from harness_site.db import db
from harness_site.errors import Forbidden, HarnessError
from harness_site.text import Json
from mcp_gateway.apps.app import DEPTH_KEY, IDENTITY_KEY
from mcp_gateway.server import dialogs, prompts, resources, subscriptions, surfaces, tasks
from mcp_gateway.server.connection import Request, current_request, member
from mcp_gateway.server.protocol import Server
from mcp_gateway.server.session import HostSession, LocalRuns
from mcp_gateway.server.surfaces import Surface
from runs import gate, shapes
from runs.toolkit import registry
from runs.toolkit.tool import HARNESS_APP, Call, Tool
from runs.workspace.workspaces import workspace_resolve


class LocalServer(Server):
    def __init__(self, surface: Surface) -> None:
        tools = {"tools/list": self.list_tools, "tools/call": self.call_tool}
        for_runs = tasks.HANDLERS if surface.has_runs else {}
        super().__init__(surface, tools | prompts.HANDLERS | resources.HANDLERS | subscriptions.HANDLERS | for_runs)
        self.tools_by_name = {name: registry.get(name) for name in surface.tools}
        if waiting := self.tools_by_name.get("wait_for_run"):
            self.tools_by_name["wait_for_run"] = dataclasses.replace(waiting, handler=_wait_for_run)

    async def initialize(self, request: Request) -> Json:
        result = await super().initialize(request)
        return result | {"_meta": {IDENTITY_KEY: home.identity()}} if self.surface.path else result

    async def tools(self, caller: Caller, *wanted: str) -> dict[str, Tool]:
        return await registry.catalog(caller, wanted=wanted) if self.surface is surfaces.CATALOG else self.tools_by_name

    async def list_tools(self, request: Request) -> Json:
        subscriptions.notify_list_changes(request.connection)
        return surfaces.tool_page(request, self.surface, (await self.tools(request.caller)).values())

    async def call_tool(self, request: Request) -> Json:
        name, arguments, caller = request.text("name"), request.params.get("arguments"), request.caller
        tools = await self.tools(caller, name)
        if not (tool := tools.get(name)):
            raise surfaces.unknown_tool(name, tools)
        session = request.connection.session
        assert isinstance(session, HostSession)
        current_request.set(request)
        seconds = request.max_wait_seconds
        if tool.app != HARNESS_APP:
            tool = session.within(seconds, tool)
        as_task = name in surfaces.TASK_TOOLS and request.wants_task
        try:
            if (depth := member(request.params.get("_meta"), DEPTH_KEY)) is not None:
                caller = _with_depth(caller, depth)
            if name == "start_run" and request.channel.launch_folder:
                caller = await db(_with_launch_folder, caller, request.channel.launch_folder)
            caller = caller.in_trace(member(request.params.get("_meta"), "traceparent"))
            call = Call(caller, session, session.call_id(request, tool), max_wait_seconds=seconds)
            result = await gate.call(call, tool, {} if arguments is None else arguments)
        except dialogs.InputRequired as needed:
            return needed.result
        except HarnessError as error:
            if as_task and not request.stateless:
                raise  # This client expects a task or an error, not a result.
            return surfaces.failure(error, name)
        return await tasks.created(request, result.value.run_id) if as_task else surfaces.content(result)


async def _wait_for_run(call: Call, args: shapes.WaitArgs) -> shapes.RunStatus:
    request = current_request.get()
    if request.wants_task:
        return await LocalRuns(call).wait(args.run_id, 0, "")
    return await dialogs.follow(request, LocalRuns(call), args.run_id, args.seconds(call.max_wait_seconds))


def _with_depth(caller: Caller, depth: object) -> Caller:
    if not (isinstance(depth, int) and 0 <= depth <= config.max_subagent_depth):
        raise Forbidden(
            f"A call may be forwarded at most {config.max_subagent_depth} times (HARNESS_MAX_SUBAGENT_DEPTH).",
            code="too_deep",
        )
    return caller.replace(depth_before=depth)


def _with_launch_folder(caller: Caller, folder: str) -> Caller:
    """Make the folder a run's default, if it may be a workspace. One that is not registered still needs approval."""
    with suppress(HarnessError):
        return caller.replace(workspace=str(workspace_resolve(caller=caller, wanted=folder)[0]))
    return caller
