"""The two transports to an MCP server, for the SDK's sessions: a child's pipes, and HTTP. Slow to import."""

import asyncio
import io
import os
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, Self

import anyio
import httpx2
import mcp_types as types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from harness_site import outbound
from harness_site.config import config
from harness_site.errors import HarnessError
from harness_site.text import json_clean, json_decode
from mcp_gateway.apps.output_reader import SECONDS_PER_LINE, OutputReader, error_for, too_long
from runs.toolkit.truncate import decode
from runs.workspace.sandbox import Launch, Process

EXIT_SECONDS = 1
MAX_ERROR_BODY_BYTES = 2000
MAX_UNSENT_MESSAGES = 8
"""How many messages of the largest size may wait for a child that does not read its input."""

_CERTIFICATES = outbound.tls_context()  # Slow, so it is done here, where the import is off the event loop.

Streams = tuple[Any, Any]
Log = Callable[[bytes], None]


class _Stdin:
    """A session's write stream."""

    def __init__(self, pipe: asyncio.WriteTransport) -> None:
        self._pipe = pipe
        self._lines: list[bytes] = []

    async def send(self, item: SessionMessage) -> None:
        if self._pipe.is_closing() or self._pipe.get_write_buffer_size() > MAX_UNSENT_MESSAGES * config.max_body_bytes:
            raise anyio.BrokenResourceError
        if not self._lines:  # Calls that arrive together share one write.
            asyncio.get_running_loop().call_soon(self._flush)
        self._lines.append(item.message.model_dump_json(by_alias=True, exclude_unset=True).encode() + b"\n")

    def _flush(self) -> None:
        lines, self._lines = self._lines, []
        if not self._pipe.is_closing():
            self._pipe.write(b"".join(lines))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._pipe.close()


def _message(line: bytes) -> types.JSONRPCMessage | None:
    """None for a line that is not a message, as when a server logs to stdout."""
    try:
        return types.jsonrpc_message_adapter.validate_python(json_decode(line), by_name=False)
    except (HarnessError, ValidationError):
        error = error_for(line, "it is not valid JSON-RPC")
        return types.JSONRPCError.model_validate_json(error) if error else None


@asynccontextmanager
async def child(launch: Launch, *, log: Log, ended: Callable[[str], None]) -> AsyncIterator[Streams]:
    """Not the SDK's own stdio client: a `Process` stops a wrapper's children too, even if Harness is killed."""
    # The session empties it each time it runs, so it holds only the lines of one read.
    arrived: asyncio.Queue[bytes | None] = asyncio.Queue()
    reader = OutputReader(log)

    def read_stdout(data: bytes) -> None:
        for line in reader.lines(data):
            arrived.put_nowait(line)
        throttle()

    def read_stderr(data: bytes) -> None:
        log(data)
        reader.count(len(data), SECONDS_PER_LINE)
        throttle()

    def throttle() -> None:
        if seconds := reader.pause_seconds:
            process.pause_output(seconds)

    async def messages() -> AsyncIterator[SessionMessage]:
        while (line := await arrived.get()) is not None:
            if message := _message(line):
                yield SessionMessage(message)
            else:
                log(line + b"\n")

    async def watch() -> None:
        await process.exited.wait()
        if not is_closing:
            ended(f"it exited with code {process.exit_code}")
        arrived.put_nowait(None)

    read_fd, write_fd = os.pipe()
    with open(read_fd, "rb", 0) as read_end, open(write_fd, "wb", 0) as write_end:  # noqa: ASYNC230
        process = await Process.start(launch, stdin=read_fd, stdout=read_stdout, stderr=read_stderr)
        read_end.close()
        is_closing, watching = False, asyncio.create_task(watch())
        try:
            pipe, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, write_end)
            try:
                yield messages(), _Stdin(pipe)
            finally:
                is_closing = True
                if not pipe.is_closing() or pipe.get_write_buffer_size():
                    pipe.abort()
                await asyncio.wait([watching], timeout=EXIT_SECONDS)
        finally:
            watching.cancel()
            await process.stop()


class Refused(httpx2.RequestError):
    """An HTTP error. The SDK hides a response's status, but passes this kind of exception to the caller."""

    def __init__(self, response: httpx2.Response, body: str) -> None:
        super().__init__(f"HTTP {response.status_code}", request=response.request)
        self.status, self.body = response.status_code, body


class Unreadable(httpx2.RequestError):
    """A response that is too long, or not MCP."""


def _with_body(response: httpx2.Response, **body: Any) -> httpx2.Response:
    headers = [item for item in response.headers.multi_items() if item[0] != "content-encoding"]
    return httpx2.Response(response.status_code, headers=headers, request=response.request, **body)


async def _read_within_limit(response: httpx2.Response) -> bytes:
    """The SDK limits the events of a stream, and would read a plain reply of any length."""
    body = bytearray()
    async with aclosing(response), aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > config.max_body_bytes:
                raise Unreadable(too_long())
    return bytes(body)


class _Events(httpx2.AsyncByteStream):
    def __init__(self, response: httpx2.Response, log: Log) -> None:
        self._response, self._log = response, log

    async def __aiter__(self) -> AsyncIterator[bytes]:
        reader = OutputReader(self._log, is_events=True)
        newlines = io.IncrementalNewlineDecoder(None, translate=True)
        async with aclosing(self._response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                if lines := reader.lines(newlines.decode(chunk.decode("latin-1")).encode("latin-1")):
                    # JavaScript leaves a lone surrogate where it cuts a string, and the SDK would refuse the message.
                    yield json_clean(b"\n".join(lines) + b"\n")
                await asyncio.sleep(reader.pause_seconds)

    async def aclose(self) -> None:
        await self._response.aclose()


def http_client(kind: type[httpx2.AsyncClient] = httpx2.AsyncClient, **options: Any) -> Any:
    # Through a proxy, a loopback address would mean the proxy's machine.
    direct = dict.fromkeys(("all://127.0.0.1", "all://localhost", "all://[::1]"))
    return kind(verify=_CERTIFICATES, mounts=direct, **options)


def _is_request(request: httpx2.Request) -> bool:
    return request.method == "POST" and {"id", "method"} <= json_decode(request.content).keys()


class _Client(httpx2.AsyncClient):
    may_send: Callable[[], bool]
    log: Log
    is_sse: bool

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        # Here, because the SDK also sends requests by itself, to reopen a stream or to end a session.
        if not self.may_send():
            raise httpx2.ConnectError("its process has ended", request=request)
        async with asyncio.timeout(EXIT_SECONDS if request.method == "DELETE" else None):
            response = await super().send(request, **options)
        kind = response.headers.get("content-type", "").lower() if response.is_success else ""
        if "json" in kind:
            return _with_body(response, content=json_clean(await _read_within_limit(response)))
        if "event-stream" in kind:
            return _with_body(response, stream=_Events(response, self.log))
        if response.status_code == 200 and not self.is_sse and _is_request(request):
            await response.aclose()
            raise Unreadable(f"its content type is {kind or 'missing'}")
        if not response.is_error or (request.method == "GET" and "mcp-session-id" in request.headers):
            return response
        try:
            raise Refused(response, decode(await anext(response.aiter_bytes(MAX_ERROR_BODY_BYTES), b"")))
        finally:
            await response.aclose()


@asynccontextmanager
async def http(
    url: str,
    headers: dict[str, str],
    *,
    log: Log,
    auth: httpx2.Auth | None = None,
    sse: bool = False,
    may_send: Callable[[], bool] = lambda: True,
) -> AsyncIterator[Streams]:
    """Each request has these headers and nothing of the caller's."""
    limits = httpx2.Limits(max_connections=None, keepalive_expiry=2)
    client = http_client(_Client, headers=headers, auth=auth, limits=limits, timeout=httpx2.Timeout(None, connect=10))
    client.may_send, client.log, client.is_sse = may_send, log, sse
    options: dict[str, Any] = {"max_sse_event_size": 2 * config.max_body_bytes}  # `OutputReader` limits each line.
    if sse:
        async with sse_client(url, httpx_client_factory=lambda *_, **__: client, **options) as streams:
            yield streams
    else:
        options["keep_open_on_network_error"] = True
        async with client, streamable_http_client(url, http_client=client, **options) as streams:
            yield streams
