"""How a capability is defined, and where an app keeps its data."""

import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from harness_site import home
from runs.tool import Args, Handler, Tier, Tool, define

F = TypeVar("F", bound=Callable[..., Awaitable[Any]])

KNOWN: dict[str, Tool] = {}
"""By name, and not yet bound to an app."""


class NoArgs(Args):
    pass


def capability(name: str, tier: Tier, **options: Any) -> Callable[[F], F]:
    """Define `async def handler(call, args, app)`, where `app` is the bundleId. The options are `Tool`'s fields."""

    def register(handler: F) -> F:
        KNOWN[name] = define(handler, name=name, tier=tier, catalog=False, **options)
        return handler

    return register


def bound(handler: Callable[..., Awaitable[Any]], app: str) -> Handler:
    return functools.partial(handler, app=app)


def data_folder(app: str) -> Path:
    folder = home.path("apps") / app
    folder.mkdir(parents=True, exist_ok=True)
    return folder
