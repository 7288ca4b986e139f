"""The REST routes under `/v1/mcp/servers`."""

import msgspec
from django.urls import path
from msgspec import Struct
from rest_framework.views import APIView

from harness_site.auth.caller import Caller, Scope
from harness_site.db import on_loop
from harness_site.rest.api import endpoint
from mcp_gateway.apps import servers
from mcp_gateway.apps.app import Status
from mcp_gateway.apps.configured import ServerApp
from mcp_gateway.apps.server_spec import Seconds, ServerSpec
from runs.toolkit.tool import Args, Tier


class ToolView(Struct):
    name: str
    catalog_name: str
    description: str
    tier: Tier
    read_only: bool
    enabled: bool


class ServerView(Struct, kw_only=True, omit_defaults=True):
    name: str
    status: Status
    error: str | None
    enabled: bool
    shared: bool
    tier: str | None
    timeout_seconds: float
    tools: list[ToolView]
    # The remaining fields need the `admin` scope.
    tenant: str | None = None
    command: str | None = None
    args: list[str] | None = None
    cwd: str | None = None
    url: str | None = None
    env_names: list[str] | None = None
    header_names: list[str] | None = None
    stderr_tail: str | None = None
    warnings: list[str] | None = None


class ServerPage(Struct):
    servers: list[ServerView]


class ServerChange(Args):
    """Omitted fields are unchanged. In `env` and `headers`, null removes an entry. A `tier` of "" removes the tier."""

    command: str | None = None
    args: list[str] | None = None
    env: dict[str, str | None] | None = None
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str | None] | None = None
    sse: bool | None = None
    tier: str | None = None
    timeout_seconds: Seconds | None = None
    enabled: bool | None = None
    shared: bool | None = None
    tenant: str | None = None


class ToolSetting(Args):
    tier: Tier | None = None
    enabled: bool = True


def _view(caller: Caller, app: ServerApp) -> ServerView:
    server = app.server
    view = ServerView(
        name=server.name,
        status=app.status,
        error=app.error or None,
        enabled=server.enabled,
        shared=server.shared,
        tier=server.tier or None,
        timeout_seconds=server.timeout_seconds,
        tools=[msgspec.convert(tool, ToolView, from_attributes=True) for tool in app.tools.values()],
    )
    if caller.can(Scope.ADMIN):
        view.tenant, view.stderr_tail, view.warnings = server.tenant, app.stderr_tail, app.clashes
        if server.url:
            view.url, view.header_names = server.shown, list(server.headers)
        else:
            view.command, view.args, view.cwd = server.command, server.args, server.cwd
            view.env_names = list(server.env)
    return view


class ServersApi(APIView):
    @endpoint()
    def get(self, caller: Caller) -> ServerPage:
        """List the MCP servers, with their tools. The values of variables and headers are never shown."""
        return ServerPage([_view(caller, app) for app in on_loop(servers.server_list(caller=caller))])

    @endpoint(201)
    def post(self, caller: Caller, body: ServerSpec) -> ServerView:
        """Add a server, connect to it once and store its tools. Needs the `admin` scope."""
        return _view(caller, on_loop(servers.server_add(caller=caller, spec=body)))


class ServerApi(APIView):
    @endpoint()
    def get(self, caller: Caller, name: str) -> ServerView:
        """One server."""
        return _view(caller, on_loop(servers.server_get(caller=caller, name=name)))

    @endpoint()
    def patch(self, caller: Caller, name: str, body: ServerChange) -> ServerView:
        """Change a server. Its grants end if its command or URL changes. Needs the `admin` scope."""
        changes = {field: value for field, value in msgspec.structs.asdict(body).items() if value is not None}
        return _view(caller, on_loop(servers.server_change(caller=caller, name=name, changes=changes)))

    @endpoint(204)
    def delete(self, caller: Caller, name: str) -> None:
        """Stop and remove a server. Needs the `admin` scope."""
        on_loop(servers.server_remove(caller=caller, name=name))


class ServerToolApi(APIView):
    @endpoint()
    def put(self, caller: Caller, name: str, tool: str, body: ToolSetting) -> ServerView:
        """Set one tool's tier, and enable or disable it. Needs the `admin` scope."""
        setting = servers.server_tool_set(caller=caller, name=name, tool=tool, tier=body.tier, enabled=body.enabled)
        return _view(caller, on_loop(setting))


urlpatterns = [
    path("mcp/servers", ServersApi.as_view()),
    path("mcp/servers/<str:name>", ServerApi.as_view()),
    path("mcp/servers/<str:name>/tools/<path:tool>", ServerToolApi.as_view()),
]
