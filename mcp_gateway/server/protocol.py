"""The protocol core: a message in, messages out. It depends on no transport, nor on Django.

A request whose `_meta` names a protocol version is stateless (2026-07-28). Any other is of a version with a handshake,
and is served whether or not `initialize` came first.
"""

import asyncio
import base64
import logging
from collections.abc import Mapping
from typing import Any

from harness_site.config import config
from harness_site.errors import HarnessError, internal_error
from harness_site.text import Json
from mcp_gateway.server import rpc
from mcp_gateway.server.connection import (
    HANDSHAKE_VERSIONS,
    STATELESS_VERSION,
    TASKS_EXTENSION,
    Channel,
    Client,
    Handler,
    Request,
    member,
)
from mcp_gateway.server.rpc import RpcError
from mcp_gateway.server.surfaces import Surface

logger = logging.getLogger(__name__)

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"
CAPABILITIES_KEY = "io.modelcontextprotocol/clientCapabilities"
CLIENT_KEY = "io.modelcontextprotocol/clientInfo"
SERVER_KEY = "io.modelcontextprotocol/serverInfo"
SUBSCRIPTION_KEY = "io.modelcontextprotocol/subscriptionId"
VERSIONS = (STATELESS_VERSION, *HANDSHAKE_VERSIONS)
BATCH_VERSIONS = ("2025-03-26", "2024-11-05")

HANDSHAKE_ONLY = frozenset(
    {"initialize", "ping", "logging/setLevel", "resources/subscribe", "resources/unsubscribe", "tasks/result"}
)
STATELESS_ONLY = frozenset({"subscriptions/listen", "tasks/update"})
NAME_PARAMETER = {
    "tools/call": "name",
    "prompts/get": "name",
    "resources/read": "uri",
    **dict.fromkeys(("tasks/get", "tasks/update", "tasks/cancel"), "taskId"),
}
LIST_CHANGES = {
    "toolsListChanged": "notifications/tools/list_changed",
    "promptsListChanged": "notifications/prompts/list_changed",
}
RESOURCE_CHANGE = "notifications/resources/updated"
CACHE_MILLISECONDS = {
    "server/discover": 3_600_000,
    "resources/templates/list": 3_600_000,
    "tools/list": 60_000,
    **dict.fromkeys(("prompts/list", "resources/list", "resources/read"), 0),
}


class Server:
    def __init__(self, surface: Surface, handlers: Mapping[str, Handler]) -> None:
        self.surface = surface
        self.info = {"name": surface.name, "version": surface.version, "title": "Harness"}
        self.handlers: dict[str, Handler] = {
            "initialize": self.initialize,
            "server/discover": self.discover,
            "ping": _empty_result,
            "logging/setLevel": _empty_result,
            **handlers,
        }

    async def handle(self, message: Any, channel: Channel) -> Json | list[Json] | None:
        """The response. There is none to a notification, a response or a request that was cancelled."""
        if message and isinstance(message, list) and (channel.connection.client or Client()).version in BATCH_VERSIONS:
            if len(message) > config.max_page_size:
                limit = f"A batch may have {config.max_page_size} messages (HARNESS_MAX_PAGE_SIZE)."
                return RpcError(rpc.INVALID_REQUEST, limit).response()
            responses = await asyncio.gather(*(self._handle_one(item, channel) for item in message))
            return [response for response in responses if response] or None
        return await self._handle_one(message, channel)

    async def _handle_one(self, message: Any, channel: Channel) -> Json | None:
        try:
            if member(message, "jsonrpc") != "2.0":
                raise RpcError(rpc.INVALID_REQUEST, 'A message is one JSON object with "jsonrpc": "2.0".')
            if "method" not in message and ("result" in message or "error" in message):
                await self.replied(message, channel)
            elif not isinstance(message.get("method"), str):
                raise RpcError(rpc.INVALID_REQUEST, 'A request needs a "method" string.')
            elif "id" not in message:
                await self.notified(message, channel)
            else:
                return await self._respond(_request(message, channel))
            return None
        except RpcError as error:
            failure = error
        except HarnessError as error:
            failure = RpcError.of(error)
        except Exception:
            logger.exception("%s failed", message.get("method"))
            failure = RpcError.of(internal_error())
        return failure.response(member(message, "id"))

    async def _respond(self, request: Request) -> Json | None:
        stateless = request.stateless
        handler = self.handlers.get(request.method)
        if not handler or request.method in (HANDSHAKE_ONLY if stateless else STATELESS_ONLY):
            raise RpcError(rpc.METHOD_NOT_FOUND, f"Method not found: {request.method[:100]}")
        in_progress = request.connection.requests
        in_progress.setdefault(request.id, []).append(request)
        request.task = task = asyncio.current_task()
        try:
            result = await handler(request)
        except asyncio.CancelledError:
            if request.cancelled and task and not task.uncancel():
                return None
            raise
        except (HarnessError, RpcError):
            if request.cancelled:
                return None
            raise
        finally:
            request.answered = True
            in_progress[request.id].remove(request)
            if not in_progress[request.id]:
                del in_progress[request.id]
        if stateless or request.method == "server/discover":
            result.setdefault("resultType", "complete")
            result.setdefault("_meta", {})[SERVER_KEY] = self.info
            if request.method in CACHE_MILLISECONDS:
                result = {"ttlMs": CACHE_MILLISECONDS[request.method], "cacheScope": "private"} | result
        return None if request.cancelled else {"jsonrpc": "2.0", "id": request.id, "result": result}

    async def replied(self, message: Json, channel: Channel) -> None:
        reply = channel.connection.replies.get(str(message.get("id")))
        if reply and not reply.done():
            reply.set_result(message)

    async def notified(self, message: Json, channel: Channel) -> None:
        id = member(message.get("params"), "requestId")
        if message["method"] == "notifications/cancelled" and rpc.is_id(id):
            # Over HTTP a stateless client cancels by disconnecting, so a stateless request with this id is another
            # client's.
            requests = channel.connection.requests.get(id, ())
            meant = [request for request in requests if not (request.stateless and channel.connection.shared)]
            if len(meant) == 1:
                await self.cancel(meant[0])

    async def cancel(self, request: Request) -> None:
        request.cancel()

    def offers(self) -> Json:
        changing = {"listChanged": True}
        return {"tools": changing, "prompts": changing, "resources": {"subscribe": True}, "completions": {}}

    async def initialize(self, request: Request) -> Json:
        asked = request.params.get("protocolVersion")
        version = asked if asked in HANDSHAKE_VERSIONS else HANDSHAKE_VERSIONS[0]
        client = Client.of(version, request.params.get("clientInfo"), request.params.get("capabilities"))
        if not request.connection.shared:
            request.connection.client = client
        tasks: Json = {"tasks": {"cancel": {}, "requests": {"tools": {"call": {}}}}} if self.surface.has_runs else {}
        return {
            "protocolVersion": version,
            "capabilities": self.offers() | {"logging": {}} | (tasks if version == HANDSHAKE_VERSIONS[0] else {}),
            "serverInfo": self.info,
            "instructions": self.surface.instructions,
        }

    async def discover(self, request: Request) -> Json:
        tasks: Json = {"extensions": {TASKS_EXTENSION: {}}} if self.surface.has_runs else {}
        return {
            "supportedVersions": VERSIONS,
            "capabilities": self.offers() | tasks,
            "instructions": self.surface.instructions,
        }


async def _empty_result(request: Request) -> Json:
    return {}


def _request(message: Json, channel: Channel) -> Request:
    id, method, params = message["id"], message["method"], message.get("params")
    if not rpc.is_id(id):
        raise RpcError(rpc.INVALID_REQUEST, "A request's id is a string or an integer.")
    if params is None:
        params = {}
    elif not isinstance(params, dict):
        raise RpcError(rpc.INVALID_PARAMS, '"params" must be an object.')
    meta, headers = params.get("_meta"), channel.headers
    header_version = headers.get("mcp-protocol-version") if headers else None
    # An `initialize` is always answered, with another version if necessary, whatever its header says.
    header_counts = method != "initialize"
    version = member(meta, VERSION_KEY)
    if version is None and not (header_counts and header_version == STATELESS_VERSION):
        if header_counts and header_version and header_version not in VERSIONS:
            raise _unsupported(header_version)
        return Request(id, method, params, channel.connection.client or Client(), channel)

    capabilities = member(meta, CAPABILITIES_KEY)
    if not isinstance(version, str) or not isinstance(capabilities, dict):
        raise RpcError(rpc.INVALID_PARAMS, f"params._meta needs {VERSION_KEY} and {CAPABILITIES_KEY}.")
    if headers is not None:
        for name, value in mirrored_headers(method, params).items():
            if (given := headers.get(name, "")) != value and _header_value(given) != value:
                raise RpcError(rpc.HEADER_MISMATCH, f"The {name} header must be {value[:200]!r}, as in the body.")
    if version not in VERSIONS:
        raise _unsupported(version)
    return Request(id, method, params, Client.of(version, member(meta, CLIENT_KEY), capabilities), channel)


def _unsupported(version: str) -> RpcError:
    data = {"supported": VERSIONS, "requested": version}
    return RpcError(rpc.UNSUPPORTED_VERSION, f"Unsupported protocol version. Use one of {', '.join(VERSIONS)}.", data)


def mirrored_headers(method: str, params: Json) -> dict[str, str]:
    """What a stateless request repeats in its HTTP headers."""
    headers = {"mcp-protocol-version": params["_meta"][VERSION_KEY], "mcp-method": method}
    if isinstance(name := params.get(NAME_PARAMETER.get(method, "")), str):
        headers["mcp-name"] = name
    return headers


def _header_value(value: str) -> str | None:
    if not (value.startswith("=?base64?") and value.endswith("?=")):
        return value.strip()
    try:
        return base64.b64decode(value[9:-2], validate=True).decode()
    except ValueError:
        return None


def subscribed(request: Request, method: str, params: Json | None = None) -> Json:
    """A notification on the stream that a `subscriptions/listen` request opened."""
    return rpc.notification(method, {**(params or {}), "_meta": {SUBSCRIPTION_KEY: request.id}})


def acknowledgement(request: Request, agreed: Json) -> Json:
    return subscribed(request, "notifications/subscriptions/acknowledged", {"notifications": agreed})
