"""The Streamable HTTP transport, as a Channels consumer."""

import asyncio
import functools
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from urllib.parse import unquote_to_bytes

from cachetools import TTLCache

from harness_site.auth.caller import Caller
from harness_site.config import config
from harness_site.errors import Invalid, MethodNotAllowed, NotFound, Unauthorized
from harness_site.serving.admission import Limit
from harness_site.serving.consumers import PING, RequestConsumer
from harness_site.text import new_id
from mcp_gateway.server import rpc, subscriptions, surfaces
from mcp_gateway.server.connection import STATELESS_VERSION, Channel, Client, Connection, member
from mcp_gateway.server.local import LocalServer
from mcp_gateway.server.session import HostSession
from runs.worker import supervisor

SESSION_HEADER = surfaces.SESSION_HEADER.encode()
MAX_WAIT_HEADER = surfaces.MAX_WAIT_HEADER.encode()
FOLDER_HEADER = surfaces.FOLDER_HEADER.encode()
MIRRORED_HEADERS = {name: name.encode() for name in ("mcp-protocol-version", "mcp-method", "mcp-name")}
MAX_UNREAD_NOTIFICATIONS = 10_000  # A client that does not read loses later notifications, but never a response.
JSON_TYPE = (b"content-type", b"application/json")
MALFORMED = {rpc.PARSE_ERROR, rpc.INVALID_REQUEST, rpc.HEADER_MISMATCH, rpc.MISSING_CAPABILITY, rpc.UNSUPPORTED_VERSION}
STATELESS_STATUS = {rpc.METHOD_NOT_FOUND: 404, rpc.INVALID_PARAMS: 400}
CANCELLING = ("cancel_run", "tasks/cancel")

_calls = Limit(config.max_open_requests, "MCP calls are in progress (HARNESS_MAX_OPEN_REQUESTS)")
# By key and session id, the least recently used first. Removing one loses only its subscriptions and shell jobs.
_connections: dict[tuple[str, bytes], Connection] = {}
_ended: TTLCache[tuple[str, bytes], bool] = TTLCache(4096, 3600)


@functools.cache
def _server(path: str) -> LocalServer:
    supervisor.exits.push_async_callback(_close_all)
    return LocalServer(surfaces.SERVED[path])


async def _close_all() -> None:
    """Stopping is not cancelling: a cancelled call would cancel its job, which the next daemon should resume."""
    await asyncio.gather(*(connection.session.exits.aclose() for connection in _connections.values()))


def _connection(caller: Caller, session_id: bytes) -> Connection:
    if not (connection := _connections.pop(name := (caller.key, session_id), None)):
        if name in _ended:
            raise NotFound("That session was ended. Send initialize to begin another.", code="session_ended")
        client = Client.of_session_id(session_id.decode("latin-1"))
        connection = Connection(HostSession(), client, shared=not session_id)
        if len(_connections) >= config.max_open_streams:
            _remove_one_idle()
    _connections[name] = connection
    return connection


def _remove_one_idle() -> None:
    """The least recently used connection of the key that has the most."""
    counts = Counter(key for key, _ in _connections)
    if idle := [name for name, connection in _connections.items() if not (connection.streams or connection.requests)]:
        supervisor.spawn(_connections.pop(max(idle, key=lambda name: counts[name[0]])).close())


def headers_mirrored(given: Mapping[bytes, bytes]) -> dict[str, str]:
    """The headers that must agree with the message."""
    return {name: given[raw].decode("latin-1") for name, raw in MIRRORED_HEADERS.items() if raw in given}


class McpConsumer(RequestConsumer):
    _outbox: asyncio.Queue[bytes | None] | None = None
    _streaming: asyncio.Task[None] | None = None
    _timer: asyncio.TimerHandle | None = None
    _channel: Channel | None = None
    _may_stream = False

    async def handle(self, body: bytes) -> None:
        caller = await self.authenticate()
        session_id = self.headers.get(SESSION_HEADER, b"")
        if self.scope["method"] == "POST":
            await self._post(caller, session_id, body)
        elif self.scope["method"] == "GET":
            await self._get(caller, _connection(caller, session_id))
        elif self.scope["method"] == "DELETE" and session_id:
            _ended[caller.key, session_id] = True
            if connection := _connections.pop((caller.key, session_id), None):
                await connection.close()
            await self.send_whole(200, b"")
        else:
            raise MethodNotAllowed("This route takes POST and GET, and DELETE with an Mcp-Session-Id.")

    async def _get(self, caller: Caller, connection: Connection) -> None:
        subscriptions.notify_list_changes(connection)
        self._outbox = asyncio.Queue()
        with self.counted_as_stream():
            name = new_id("stream")
            self._streaming = connection.start(name, self._stream)
            try:
                with connection.listening(self._send):
                    await asyncio.wait([self._streaming])
            finally:
                connection.stop(name)
        await self.send_body(b"")

    async def _post(self, caller: Caller, session_id: bytes, body: bytes) -> None:
        try:
            message = rpc.decode(body)
        except rpc.RpcError as error:
            return await self.send_whole(400, rpc.encode(error.response()), [JSON_TYPE])
        method, accept = member(message, "method"), self.headers.get(b"accept", b"").lower()
        streams = method == "subscriptions/listen" or b"text/event-stream" in accept
        connection = Connection(HostSession()) if method == "initialize" else _connection(caller, session_id)
        self._channel = channel = self._open_channel(connection, caller, streams)
        self._may_stream = streams
        try:
            with self._counted(caller, message):
                response = await _server(self.scope["path"].removesuffix("/")).handle(message, channel)
            if self._streaming and self._outbox:
                if response:
                    self._send(response)
                self._outbox.put_nowait(None)
                await self._streaming
                if self.has_answered:
                    await self.send_body(b"")
                    return None
        finally:
            self._may_stream = False
            if self._timer:
                self._timer.cancel()
            if self._streaming:
                self._streaming.cancel()
        new_client = connection.client if method == "initialize" else None
        headers = [(SESSION_HEADER, new_client.new_session_id().encode())] if new_client else []
        return await self._reply(response, headers, accept)

    def _counted(self, caller: Caller, message: Any) -> AbstractContextManager[None]:
        """Replies, notifications and cancels are never refused, since they end what is in progress."""
        if isinstance(message, list):
            return _calls.held_by(caller.key, min(len(message), config.max_page_size) or 1)
        method = member(message, "method")
        if method == "subscriptions/listen":
            return self.counted_as_stream()
        name = member(message.get("params"), "name") if method == "tools/call" else method
        return _calls.held_by(caller.key) if name and "id" in message and name not in CANCELLING else nullcontext()

    async def _reply(self, response: Any, headers: list[tuple[bytes, bytes]], accept: bytes) -> None:
        status = self._status(member(member(response, "error"), "code"))
        if response is None:
            await self.send_whole(202, b"")
        elif status == 200 and b"application/" not in accept and b"*/*" not in accept and b"text/" in accept:
            await self.start_events(headers, _event(response))
            await self.send_body(b"")
        else:
            await self.send_whole(status, rpc.encode(response), [JSON_TYPE, *headers])

    def _open_channel(self, connection: Connection, caller: Caller, streams: bool) -> Channel:
        given = self.headers
        channel = Channel(
            connection, caller, self._send if streams else None, headers_mirrored(given), self.scope["path"]
        )
        if folder := given.get(FOLDER_HEADER):
            channel.launch_folder = os.fsdecode(unquote_to_bytes(folder)).replace("\0", "")
        if seconds := given.get(MAX_WAIT_HEADER):
            try:
                channel.max_wait_seconds = float(seconds)
                if not channel.max_wait_seconds > 0:
                    raise ValueError
            except ValueError:
                raise Invalid(f"The {surfaces.MAX_WAIT_HEADER} header must be a positive number.") from None
        return channel

    def _status(self, code: int | None) -> int:
        if code in MALFORMED:
            return 400
        is_stateless = self.headers.get(b"mcp-protocol-version") == STATELESS_VERSION.encode()
        return STATELESS_STATUS.get(code, 200) if code and is_stateless else 200

    def on_slow(self) -> None:
        """A slow response becomes a stream, whose pings keep clients and proxies from timing out."""
        if self._may_stream:
            self._timer = asyncio.get_running_loop().call_later(config.sse_keepalive_seconds, self._start_streaming)

    def on_revoked(self) -> None:
        if channel := self._channel:
            channel.connection.cancel_requests(lambda request: request.channel is channel)

    def _start_streaming(self) -> asyncio.Queue[bytes | None]:
        if self._outbox is None:
            self._outbox = asyncio.Queue()
            self._streaming = asyncio.create_task(self._stream())
        return self._outbox

    def _send(self, message: Any) -> None:
        outbox = self._start_streaming()
        if outbox.qsize() < MAX_UNREAD_NOTIFICATIONS or isinstance(message, list) or "id" in message:
            outbox.put_nowait(_event(message))

    async def _stream(self) -> None:
        assert self._outbox
        try:
            await self.start_events()
            while frame := await self._next_frame(self._outbox):
                await self.send_events(frame)
        except Unauthorized:
            self.on_revoked()

    async def _next_frame(self, outbox: asyncio.Queue[bytes | None]) -> bytes | None:
        try:
            async with asyncio.timeout(config.sse_keepalive_seconds):
                return await outbox.get()
        except TimeoutError:
            return PING


def _event(message: Any) -> bytes:
    return b"event: message\ndata: %b\n\n" % rpc.encode(message)
