"""How a capability is defined, and where an app keeps its data."""

import functools
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any, TypeVar

from harness_site import home
from harness_site.errors import HarnessError
from mcp_gateway.apps.app import AppError
from runs.toolkit.queues import OwnThreads
from runs.toolkit.tool import Args, Call, Handler, Tier, Tool, define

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
    """The handler for one app. Its failures are reported like those of any other app."""

    async def handle(call: Call, args: Any) -> Any:
        try:
            return await handler(call, args, app)
        except HarnessError as error:
            if error.code == "invalid_arguments":
                raise
            details = {"bundleId": app, "status": error.status, "body": error.message, "reason": error.code}
            raise AppError(error.message, code="server_error", **details) from None

    return handle


@functools.cache
def threads_of(app: str, kind: str) -> OwnThreads:
    """A slow call then delays only calls of the same kind to the same app."""
    return OwnThreads(f"{app}.{kind}", 2)


def data_folder(app: str) -> Path:
    folder = home.path("apps") / app
    folder.mkdir(parents=True, exist_ok=True)
    return folder
