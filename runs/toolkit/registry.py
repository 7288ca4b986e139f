"""Every tool, keyed by (app, name). Each endpoint offers a selection from here."""

import difflib
import functools
import importlib
import importlib.util
import pkgutil
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

from django.conf import settings

from harness_site.auth.caller import DEFAULT_TENANT, Caller
from harness_site.errors import Invalid
from harness_site.text import shorten
from runs.toolkit.tool import HARNESS_APP, Handler, Tool, define

H = TypeVar("H", bound=Handler)

CHANGED_TOPIC = "tools"
"""Published when a source's tools have changed."""
SERVER_PREFIX = "mcp_"
"""The prefix of the catalog name of each tool of an MCP server."""


class Named(Protocol):
    """What resolution needs to know of an app."""

    bundle_id: str
    tools: dict[str, Tool]

    @property
    def is_gone(self) -> bool:
        """Its process has ended, so another app with the same short name is preferred."""

    async def look_for(self, capability: str) -> Tool | None:
        """Ask the app for a capability that is not in `tools`. Raises if the app is down."""


Apps = Mapping[str, Named]


class Source(NamedTuple):
    """Supplies the tools that are not built in. Called at each step of each run, so it must use a cache."""

    tools: Callable[[Caller, Sequence[str]], Awaitable[Iterable[Tool]]]
    apps: Callable[[Caller], Awaitable[Apps]]


_built_in: dict[tuple[str, str], Tool] = {}
_sources: list[Source] = []


def add(ready: Tool) -> None:
    """Register a built-in tool that is already made."""
    if _built_in.setdefault((ready.app, ready.name), ready) is not ready:
        raise ValueError(f"Two tools are named {ready.full_name}.")


def tool(**options: Any) -> Callable[[H], H]:
    """Register a function as a built-in tool. The options are `Tool`'s fields, and `catalog=False`."""
    plugins = tuple(f"{app}." for app in settings.HARNESS_PLUGINS)

    def register(handler: H) -> H:
        add(define(handler, is_plugin=handler.__module__.startswith(plugins), **options))
        return handler

    return register


def source_add(source: Source) -> None:
    _sources.append(source)


@functools.cache
def built_in() -> dict[tuple[str, str], Tool]:
    """Import each app's `tools` module, or each module of that package. They register themselves."""
    for app in settings.HARNESS_APPS:
        is_package = hasattr(importlib.import_module(app), "__path__")
        if is_package and (spec := importlib.util.find_spec(f"{app}.tools")):
            importlib.import_module(spec.name)
            for module in pkgutil.iter_modules(spec.submodule_search_locations or ()):
                importlib.import_module(f"{spec.name}.{module.name}")
    # Sorted, so that a prompt's prefix does not depend on the order of imports.
    return dict(sorted(_built_in.items()))


def get(name: str) -> Tool:
    """One of Harness's own tools."""
    return built_in()[HARNESS_APP, name]


async def tools(caller: Caller, *, wanted: Sequence[str] = ()) -> list[Tool]:
    """All the tools of the caller's tenant, enabled or not. Waits for a slow source if it has `wanted` names."""
    # A built-in app stores data, so like any other app it belongs to the default tenant.
    found = [each for each in built_in().values() if each.app == HARNESS_APP or caller.tenant == DEFAULT_TENANT]
    for source in _sources:
        found.extend(await source.tools(caller, wanted))
    return found


async def apps(caller: Caller) -> Apps:
    """The caller's apps, by bundleId."""
    built_in()  # Loads the packages that add sources.
    return {name: app for source in _sources for name, app in (await source.apps(caller)).items()}


def is_allowed(caller: Caller, tool: Tool) -> bool:
    allowed = caller.allowed_tools
    return allowed is None or tool.catalog_name in allowed or tool.full_name in allowed


def names_check(allowed_tools: Iterable[str]) -> None:
    """Reject unknown names of built-in tools. Apps may start later, so their tools are not checked."""
    ours = [name for name in allowed_tools if name.startswith(f"{HARNESS_APP}.") or "." not in name]
    _require([name for name in ours if not name.startswith(SERVER_PREFIX)], built_in().values())


async def server_names_check(caller: Caller, allowed_tools: Iterable[str]) -> None:
    """Reject unknown names of MCP servers' tools. The servers' tools may have to be listed first."""
    wanted = [name for name in allowed_tools if name.startswith(SERVER_PREFIX) and "." not in name]
    _require(wanted, await tools(caller, wanted=wanted))


def _require(names: Iterable[str], among: Iterable[Tool]) -> None:
    known = {name for tool in among for name in (tool.catalog_name, tool.full_name) if name}
    for name in names:
        if name not in known:
            like = difflib.get_close_matches(name := shorten(name, 100), known, n=1)
            advice = f"Did you mean {like[0]}?" if like else "Use the names in the catalog."
            raise Invalid(f"allowed_tools has {name!r}, and there is no such tool. {advice}", code="tool_not_found")


async def catalog(caller: Caller, *, wanted: Sequence[str] = ()) -> dict[str, Tool]:
    """What a run or `mcp_stdio` offers this caller, by the name that a model uses."""
    return {
        tool.catalog_name: tool
        for tool in await tools(caller, wanted=wanted)
        if tool.catalog_name and tool.enabled and is_allowed(caller, tool)
    }
