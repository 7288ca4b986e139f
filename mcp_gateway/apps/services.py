"""A caller's apps, of every kind."""

import asyncio
import functools
from collections.abc import Sequence
from urllib.parse import urlsplit

from harness_site import home
from harness_site.auth.caller import DEFAULT_TENANT, Caller, Scope
from harness_site.config import config
from mcp_gateway.apps.app import BUILT_IN_NAMES, App, Kind
from mcp_gateway.apps.configured import ServerApp, servers_known, servers_list_untried
from mcp_gateway.apps.declared import environment_problems
from mcp_gateway.apps.port_files import port_file_apps, port_file_problems
from runs.toolkit import names
from runs.toolkit.tool import HARNESS_APP, Tool


@functools.cache
def _built_in() -> dict[str, App]:
    capabilities = names.built_in_capabilities()
    port = urlsplit(running.url).port if (running := home.daemon_running()) else config.port
    return {app: App(app, name, capabilities.get(app), port) for app, name in BUILT_IN_NAMES.items()}


async def apps_known(caller: Caller) -> dict[str, App]:
    """By bundleId, from memory."""
    is_default = caller.tenant == DEFAULT_TENANT
    apps = {name: app for name, app in _built_in().items() if is_default or name == HARNESS_APP}
    for name, app in (await port_file_apps()).items():
        if is_default or app.file.shared:
            apps[name] = app
    return apps | {name: app for name, app in (await servers_known()).items() if app.server.serves(caller)}


async def app_tools(caller: Caller, wanted: Sequence[str]) -> list[Tool]:
    """The tools of the apps that are not built in."""
    apps = [app for app in (await apps_known(caller)).values() if app.kind is not Kind.BUILT_IN]
    await servers_list_untried((app for app in apps if isinstance(app, ServerApp)), wanted)
    return [tool for app in apps for tool in app.tools.values()]


async def app_list(caller: Caller) -> list[App]:
    """Every app in its current state, even those that are down. It starts no server whose tools are known."""
    caller.require(Scope.TOOLS_CALL)
    await port_file_apps(rescan=True)
    apps = list((await apps_known(caller)).values())
    await asyncio.gather(*(app.refresh() for app in apps))
    return apps


async def app_problems(caller: Caller) -> list[str]:
    """Errors in port-files and in `HARNESS_MCP_SERVERS`."""
    if caller.tenant != DEFAULT_TENANT:
        return []
    apps = await apps_known(caller)
    hidden = [app for name, app in (await port_file_apps()).items() if apps.get(name) is not app]
    return [
        *port_file_problems(),
        *(f"{app.path} is ignored: {app.bundle_id} is the name of a configured server." for app in hidden),
        *environment_problems,
        *(clash for app in apps.values() if isinstance(app, ServerApp) for clash in app.clashes),
    ]


async def app_get(caller: Caller, name: str) -> App:
    """By bundleId, or its last label."""
    caller.require(Scope.TOOLS_CALL)
    bundle_id = await names.app_resolve(caller, name)
    return (await apps_known(caller))[bundle_id]


async def app_restart(caller: Caller, bundle_id: str) -> App:
    """Returns once it is up again. Raises `cannot_restart` for an app that Harness did not launch."""
    app = await app_get(caller, bundle_id)
    tenant = app.server.tenant if isinstance(app, ServerApp) else DEFAULT_TENANT
    if tenant != caller.tenant and app.kind is not Kind.BUILT_IN:
        caller.require(Scope.ADMIN)  # It would interrupt the calls of every tenant that shares it.
    await app.restart()
    return app
