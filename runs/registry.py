"""Every tool, keyed by (app, name). A surface is a selection from here."""

import functools
import importlib
import importlib.util
import pkgutil
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, TypeVar

from django.conf import settings

from harness_site.caller import DEFAULT_TENANT, Caller
from runs.tool import HARNESS_APP, Handler, Tool, define

H = TypeVar("H", bound=Handler)
Source = Callable[[Caller], Awaitable[Iterable[Tool]]]

CHANGED_TOPIC = "tools"
"""Published when a source's tools have changed."""

_built_in: dict[tuple[str, str], Tool] = {}
_sources: list[Source] = []


def add(ready: Tool) -> None:
    """Register a built-in tool that is already made."""
    if _built_in.setdefault((ready.app, ready.name), ready) is not ready:
        raise ValueError(f"Two tools are named {ready.full_name}.")


def tool(**options: Any) -> Callable[[H], H]:
    """Register a function as a built-in tool. The options are `Tool`'s fields, and `catalog=False`."""

    def register(handler: H) -> H:
        add(define(handler, **options))
        return handler

    return register


def source(function: Source) -> Source:
    """Register a supplier of tools that come and go. Each step of each run asks it, so it answers from memory."""
    _sources.append(function)
    return function


@functools.cache
def built_in() -> dict[tuple[str, str], Tool]:
    """Import each app's `tools` package, whose modules register themselves."""
    for app in settings.HARNESS_APPS:
        if spec := importlib.util.find_spec(f"{app}.tools"):
            for module in pkgutil.iter_modules(spec.submodule_search_locations):
                importlib.import_module(f"{spec.name}.{module.name}")
    # Sorted, so that a prompt's prefix does not depend on the order of imports.
    return dict(sorted(_built_in.items()))


def get(name: str) -> Tool:
    """One of Harness's own tools."""
    return built_in()[HARNESS_APP, name]


async def tools(caller: Caller) -> list[Tool]:
    """All that the caller's tenant has, switched on or not."""
    # A built-in app keeps data, so like any other app it is the default tenant's.
    found = [each for each in built_in().values() if each.app == HARNESS_APP or caller.tenant == DEFAULT_TENANT]
    for supplier in _sources:
        found.extend(await supplier(caller))
    return found


def is_allowed(caller: Caller, tool: Tool) -> bool:
    allowed = caller.allowed_tools
    return allowed is None or tool.catalog_name in allowed or tool.full_name in allowed


async def catalog(caller: Caller) -> dict[str, Tool]:
    """What a run or `mcp_stdio` offers this caller, by the name that a model uses."""
    return {
        tool.catalog_name: tool
        for tool in await tools(caller)
        if tool.catalog_name and tool.enabled and is_allowed(caller, tool)
    }
