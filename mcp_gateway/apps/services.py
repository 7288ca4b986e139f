"""A caller's apps, of every kind."""

import functools

from harness_site.caller import DEFAULT_TENANT, Caller, Scope
from harness_site.config import config
from mcp_gateway.apps.app import BUILT_IN_NAMES, App, Kind
from runs import names
from runs.tool import HARNESS_APP, Tool


@functools.cache
def _built_in() -> dict[str, App]:
    capabilities = names.built_in_capabilities()
    return {app: App(app, name, capabilities.get(app), config.port) for app, name in BUILT_IN_NAMES.items()}


async def apps_known(caller: Caller) -> dict[str, App]:
    """By bundleId, from memory."""
    return {name: app for name, app in _built_in().items() if name == HARNESS_APP or caller.tenant == DEFAULT_TENANT}


async def app_tools(caller: Caller) -> list[Tool]:
    """The tools of the apps that come and go."""
    apps = await apps_known(caller)
    return [tool for app in apps.values() if app.kind is not Kind.BUILT_IN for tool in app.tools.values()]


async def app_list(caller: Caller) -> list[App]:
    """Every app as it is now, those that are down too."""
    caller.require(Scope.TOOLS_CALL)
    return list((await apps_known(caller)).values())


async def app_get(caller: Caller, name: str) -> App:
    """By bundleId, or its last label."""
    caller.require(Scope.TOOLS_CALL)
    return (await apps_known(caller))[await names.app_resolve(caller, name)]


async def app_restart(caller: Caller, bundle_id: str) -> App:
    """Returns once it is up again. Raises `cannot_restart` for an app that Harness did not launch."""
    await (await app_get(caller, bundle_id)).restart()
    return await app_get(caller, bundle_id)
