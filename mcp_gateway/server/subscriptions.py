"""Notify a client of changes: on its connection, or since 2026-07-28 on a `subscriptions/listen` stream."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec

from harness_site.auth.caller import Caller
from harness_site.config import config
from harness_site.db import bus
from harness_site.errors import Busy, HarnessError
from harness_site.text import Json
from mcp_gateway.server import resources, rpc
from mcp_gateway.server.connection import Connection, Handler, Request
from mcp_gateway.server.protocol import LIST_CHANGES, RESOURCE_CHANGE, acknowledgement, subscribed
from mcp_gateway.server.rpc import RpcError
from recipes.files import RECIPES_TOPIC
from runs import shapes
from runs.models import Run
from runs.services.status import run_wait
from runs.toolkit import registry

LIST_TOPICS = {"toolsListChanged": registry.CHANGED_TOPIC, "promptsListChanged": RECIPES_TOPIC}


class Filter(msgspec.Struct):
    resource_subscriptions: list[str] = msgspec.field(default=[], name="resourceSubscriptions")


async def _call_on_publish(topic: str, callback: Callable[[], None]) -> None:
    with bus.listen(topic) as listener:
        while await listener.wait():
            callback()


def _subscription_limit_check(count: int) -> None:
    if count > config.max_open_streams:
        raise Busy(f"A client may have {config.max_open_streams} subscriptions (HARNESS_MAX_OPEN_STREAMS).")


def notify_list_changes(connection: Connection) -> None:
    """Only for a client that has sent `initialize`. A stateless client subscribes explicitly."""
    for name, topic in LIST_TOPICS.items() if connection.client else ():
        connection.start(name, partial(_call_on_publish, topic, partial(connection.notify, LIST_CHANGES[name])))


async def subscribe(request: Request) -> Json:
    uri, connection = request.text("uri"), request.connection
    _subscription_limit_check(len(connection.tasks))
    topic = await resources.topic(request, uri)
    connection.start(
        f"resource {uri}", partial(_call_on_publish, topic, partial(connection.notify, RESOURCE_CHANGE, {"uri": uri}))
    )
    return {}


async def unsubscribe(request: Request) -> Json:
    request.connection.stop(f"resource {request.text('uri')}")
    return {}


async def listen(request: Request) -> Json:
    wanted = request.params.get("notifications")
    try:
        uris = msgspec.convert(wanted, Filter).resource_subscriptions
    except msgspec.ValidationError as error:
        raise RpcError(rpc.INVALID_PARAMS, f'"notifications" is not a filter: {error}') from None
    _subscription_limit_check(len(uris))
    assert isinstance(wanted, dict)
    agreed: Json = {name: True for name in LIST_TOPICS if wanted.get(name) is True}
    notifications = [(LIST_TOPICS[name], subscribed(request, LIST_CHANGES[name])) for name in agreed]
    for uri in dict.fromkeys(uris):
        with suppress(RpcError, HarnessError):  # The acknowledgement leaves out what the caller cannot read.
            notifications.append(
                (await resources.topic(request, uri), subscribed(request, RESOURCE_CHANGE, {"uri": uri}))
            )
            agreed.setdefault("resourceSubscriptions", []).append(uri)
    async with asyncio.TaskGroup() as group:
        for topic, message in notifications:
            group.create_task(_call_on_publish(topic, partial(request.send, message)))
        request.send(acknowledgement(request, agreed))
        return await asyncio.Future[Json]()  # Until the client cancels.


def run_outcome(status: shapes.RunStatus) -> Json:
    return {name: getattr(status, name) for name in ("run_id", "status", "stop_reason", "cost_usd", "error")}


def notify_run_changes(connection: Connection, caller: Caller, status: shapes.RunStatus) -> None:
    """Send `run/event` at each change from this status, and `run/completed` at the end."""

    async def follow(status: shapes.RunStatus) -> None:
        while True:
            others = tuple(other for other in Run.Status.values if other != status.status)
            status = await run_wait(caller=caller, run_id=status.run_id, seconds=None, until=others)
            if status.status in Run.ENDED:
                return connection.notify("run/completed", run_outcome(status))
            change = {"run_id": status.run_id, "event_type": "status_changed", "status": status.status}
            connection.notify("run/event", change)

    _subscription_limit_check(len(connection.tasks))
    connection.start(f"run {status.run_id}", partial(follow, status))


HANDLERS: dict[str, Handler] = {
    "resources/subscribe": subscribe,
    "resources/unsubscribe": unsubscribe,
    "subscriptions/listen": listen,
}
