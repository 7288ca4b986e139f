"""The bridge: it connects a stdio host to one of the daemon's HTTP surfaces.

It does the handshake and makes the session's id itself. So it starts without a daemon, and reconnects to a new one.
"""

import asyncio
import base64
import os
import secrets
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import quote

import msgspec

from harness_site.config import config
from harness_site.errors import HarnessError
from harness_site.text import Json
from mcp_gateway.server import rpc, surfaces
from mcp_gateway.server.connection import Channel, Connection, Handler, Request, member
from mcp_gateway.server.daemon import Daemon, Interrupted, Unreachable, body, interrupted
from mcp_gateway.server.protocol import (
    LIST_CHANGES,
    RESOURCE_CHANGE,
    VERSION_KEY,
    Server,
    acknowledgement,
    mirrored_headers,
    subscribed,
)
from mcp_gateway.server.rpc import RpcError, Send
from mcp_gateway.server.surfaces import Surface

RECONNECT_SECONDS = 0.5
REFUSED_SECONDS = 20
"""The pause after a refusal, since an early retry would be refused too."""
RELAYED = (
    *("prompts/get", "completion/complete", "resources/read"),
    *("tasks/get", "tasks/result", "tasks/update", "tasks/cancel"),
)
LISTS = {"prompts/list": "prompts", "resources/list": "resources", "resources/templates/list": "resourceTemplates"}


class Bridge(Server):
    def __init__(self, surface: Surface, daemon: Daemon, handlers: Mapping[str, Handler] = {}) -> None:
        relayed: dict[str, Handler] = {
            **dict.fromkeys(RELAYED, self.relay),
            **dict.fromkeys([*LISTS, "tools/list"], self.relay_list),
            **dict.fromkeys(("resources/subscribe", "resources/unsubscribe"), self.relay_subscription),
            "tools/call": self.relay_call,
            "subscriptions/listen": self.relay_listen,
        }
        super().__init__(surface, relayed | dict(handlers))
        self.daemon = daemon
        self.headers = {surfaces.SESSION_HEADER: secrets.token_hex(16)}
        if config.max_wait_seconds:
            self.headers[surfaces.MAX_WAIT_HEADER] = str(config.max_wait_seconds)
        if surface is surfaces.ALL:
            with suppress(FileNotFoundError):
                self.headers[surfaces.FOLDER_HEADER] = quote(os.getcwdb())
        self.subscriptions: dict[str, Json] = {}
        """The requests that a daemon must be sent again after a restart, by what they subscribe to."""
        self.has_missed_changes = False
        """Set when the daemon was unreachable, until the host has been notified."""

    async def initialize(self, request: Request) -> Json:
        result = await super().initialize(request)
        assert request.connection.client
        self.headers[surfaces.SESSION_HEADER] = request.connection.client.new_session_id()
        request.connection.stop("listen")
        return result

    async def close(self) -> None:
        if self.daemon.reached:
            with suppress(HarnessError):
                async with self.daemon.open(
                    "DELETE", self.surface.path, headers=self.headers, may_start=False, timeout=1
                ):
                    pass
        await self.daemon.close()

    async def _exchange(self, message: Json, *, may_start: bool = True) -> AsyncIterator[Json]:
        """Post one message, and yield those that come back."""
        headers = self.headers | {"accept": "application/json, text/event-stream", "content-type": "application/json"}
        if member(member(message.get("params"), "_meta"), VERSION_KEY):
            mirrored = mirrored_headers(message["method"], message["params"])
            headers |= {name: _header_text(value) for name, value in mirrored.items()}
        options: dict[str, Any] = {"headers": headers, "content": rpc.encode(message), "may_start": may_start}
        async with self.daemon.open("POST", self.surface.path, **options) as response:
            if response.headers.get("content-type", "").startswith("text/event-stream"):
                async for event in _events(response):
                    yield event
            elif response.status_code != 202:
                yield await body(response, Json)

    async def _ask(self, message: Json, send: Send, *, may_start: bool = True) -> Json:
        response = None
        async for received in self._exchange(message, may_start=may_start):
            if "method" in received:
                send(received)
            else:
                response = received
        if response is None:
            raise interrupted()
        if "error" in response:
            raise RpcError(**response["error"])
        result: Json = response["result"]
        return result

    async def relay(self, request: Request) -> Json:
        if request.connection.client:
            self._listen(request.connection)
        return await self._ask(_message(request), request.send)

    async def _post_one_way(self, message: Json) -> None:
        with suppress(HarnessError):  # A daemon that has stopped does not need the message.
            async for _ in self._exchange(message, may_start=False):
                pass

    async def replied(self, message: Json, channel: Channel) -> None:
        if str(message.get("id")) in channel.connection.replies:
            await super().replied(message, channel)
        else:
            await self._post_one_way(message)

    async def cancel(self, request: Request) -> None:
        request.cancelled = True
        if not request.stateless:  # Before disconnecting, which in this protocol version would leave the job running.
            await self._post_one_way(rpc.notification("notifications/cancelled", {"requestId": request.id}))
        request.cancel()

    async def relay_call(self, request: Request) -> Json:
        try:
            result = await self.relay(request)
        except HarnessError as error:
            if "task" in request.params:
                raise
            return surfaces.failure(error, request.text("name"))
        if request.params["name"] == "subscribe_run" and "stream_id" in (value := result.get("structuredContent", {})):
            self.subscriptions[value["run_id"]] = _message(request)
            self._listen(request.connection)
        return result

    async def relay_list(self, request: Request) -> Json:
        """A host drops a server that fails a list request at start-up, so answer even without the daemon."""
        try:
            return await self.relay(request)
        except HarnessError as error:
            print(error.message, file=sys.stderr)
        self.has_missed_changes = True
        if request.method in LISTS:
            return {LISTS[request.method]: []}
        # The tools' definitions need Django, which this process never loads.
        command = sys.executable, "-P", "-m", "harness_site", "mcp_tools", self.surface.path
        child = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        return {"tools": rpc.decode((await child.communicate())[0])}

    async def relay_subscription(self, request: Request) -> Json:
        uri = request.text("uri")
        try:
            await self.relay(request)
        except Unreachable:
            self.has_missed_changes = True
        if request.method == "resources/subscribe":
            self.subscriptions[uri] = _message(request)
        else:
            self.subscriptions.pop(uri, None)
        return {}

    async def relay_listen(self, request: Request) -> Json:
        """Keep a stateless subscription open across the daemon's restarts."""
        wanted = request.params.get("notifications")
        acknowledged = False

        def send(message: Json) -> None:
            nonlocal acknowledged
            if message["method"] != "notifications/subscriptions/acknowledged" or not acknowledged:
                request.send(message)
            else:  # A new daemon, which cannot say what changed in between.
                agreed = message["params"]["notifications"]
                for name in LIST_CHANGES.keys() & agreed.keys():
                    request.send(subscribed(request, LIST_CHANGES[name]))
                for uri in agreed.get("resourceSubscriptions", ()):
                    request.send(subscribed(request, RESOURCE_CHANGE, {"uri": uri}))
            acknowledged = True

        while True:
            with suppress(Unreachable, Interrupted):
                return await self._ask(_message(request), send, may_start=not acknowledged)
            if not acknowledged:
                send(acknowledgement(request, wanted if isinstance(wanted, dict) else {}))
            await asyncio.sleep(RECONNECT_SECONDS)

    def _listen(self, connection: Connection) -> None:
        connection.start("listen", lambda: self._forward_notifications(connection))

    async def _forward_notifications(self, connection: Connection) -> None:
        headers = self.headers | {"accept": "text/event-stream"}
        while True:
            try:
                async with self.daemon.open("GET", self.surface.path, headers=headers, may_start=False) as response:
                    if self.has_missed_changes:
                        await self._resubscribe(connection)
                    async for message in _events(response):
                        if message["method"] == "run/completed":
                            self.subscriptions.pop(message["params"]["run_id"], None)
                        connection.notify(message["method"], message.get("params"))
            except (Unreachable, Interrupted):
                pass
            except HarnessError:
                await asyncio.sleep(REFUSED_SECONDS)
            self.has_missed_changes = True
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _resubscribe(self, connection: Connection) -> None:
        """Subscribe again, and notify the host of everything that may have changed meanwhile."""
        self.has_missed_changes = False
        for subject, message in list(self.subscriptions.items()):
            with suppress(RpcError):
                answer = (await self._ask(message, lambda _: None, may_start=False)).get("structuredContent", {})
                if message["method"] == "resources/subscribe":
                    connection.notify(RESOURCE_CHANGE, {"uri": subject})
                elif answer.pop("already_completed", False) and self.subscriptions.pop(subject, None):
                    connection.notify("run/completed", answer)
        for method in LIST_CHANGES.values() if connection.client else ():
            connection.notify(method)


def _message(request: Request) -> Json:
    return {"jsonrpc": "2.0", "id": request.id, "method": request.method, "params": request.params}


def _header_text(value: str) -> str:
    plain = value.isascii() and value.isprintable() and value == value.strip() and not value.startswith("=?")
    return value if plain else f"=?base64?{base64.b64encode(value.encode()).decode()}?="


async def _events(response: Any) -> AsyncIterator[Json]:
    import httpx2

    async for event in httpx2.EventSource(response, max_event_size=None):
        if event.data:
            yield msgspec.json.decode(event.data)
