"""The two ways to an MCP server, as the SDK's sessions take them: a child's pipes, and HTTP. Slow to import."""

import asyncio
import math
import os
import re
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, Self

import anyio
import httpx2
import mcp_types as types
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.message import SessionMessage
from pydantic import ValidationError

from harness_site.config import config
from harness_site.errors import HarnessError
from harness_site.text import json_clean, json_decode
from runs.toolkit.truncate import decode
from runs.workspace.sandbox import Launch, Process

EXIT_SECONDS = 1
MAX_ERROR_BODY_BYTES = 2000

_ID = re.compile(rb'"id"\s*:\s*(\d{1,15})\b')
_CERTIFICATES = httpx2.create_ssl_context()

Streams = tuple[Any, Any]


class _Stdin:
    """A session's write stream."""

    def __init__(self, pipe: asyncio.WriteTransport) -> None:
        self._pipe = pipe
        self._lines: list[bytes] = []

    async def send(self, item: SessionMessage) -> None:
        if self._pipe.is_closing():
            raise anyio.BrokenResourceError
        if not self._lines:  # Calls that arrive together share one write, and one waking of the server.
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
    """None for what is no message at all, as when a server logs to stdout."""
    try:
        return types.jsonrpc_message_adapter.validate_python(json_decode(line), by_name=False)
    except (HarnessError, ValidationError):
        is_response = line.startswith(b"{") and b'"jsonrpc"' in line and b'"method"' not in line
        if not (is_response and (id := _ID.search(line))):
            return None
    error = types.ErrorData(code=types.PARSE_ERROR, message="It is not valid JSON-RPC")
    return types.JSONRPCError(jsonrpc="2.0", id=int(id[1]), error=error)


@asynccontextmanager
async def child(
    launch: Launch, *, log: Callable[[bytes], None], ended: Callable[[str], None]
) -> AsyncIterator[Streams]:
    """Not the SDK's own stdio client: a `Process` takes a wrapper's children with it, even if Harness is killed."""
    arrived, incoming = anyio.create_memory_object_stream[SessionMessage](math.inf)
    unfinished = bytearray()
    is_over = False

    def end(reason: str) -> None:
        nonlocal is_over
        if not is_over:
            is_over = True
            ended(reason)
            arrived.close()

    def read(data: bytes) -> None:
        if is_over:
            return
        unfinished.extend(data)
        if len(unfinished) > config.max_body_bytes and unfinished.find(b"\n", 0, config.max_body_bytes + 1) < 0:
            end(f"it sent a message of over {config.max_body_bytes} bytes (HARNESS_MAX_BODY_BYTES)")
        elif b"\n" in data:
            *lines, unfinished[:] = bytes(unfinished).split(b"\n")
            for line in lines:
                if message := _message(line):
                    with suppress(anyio.BrokenResourceError):
                        arrived.send_nowait(SessionMessage(message))
                else:
                    log(line + b"\n")

    async def watch() -> None:
        await process.exited.wait()
        end(f"it exited with code {process.exit_code}")

    theirs, ours = os.pipe()
    with arrived, incoming, open(theirs, "rb", 0) as its_end, open(ours, "wb", 0) as our_end:  # noqa: ASYNC230
        process = await Process.start(launch, stdin=theirs, stdout=read, stderr=log)
        its_end.close()
        watching = asyncio.create_task(watch())
        try:
            pipe, _ = await asyncio.get_running_loop().connect_write_pipe(asyncio.Protocol, our_end)
            try:
                yield incoming, _Stdin(pipe)
            finally:
                is_over = True
                if not pipe.is_closing() or pipe.get_write_buffer_size():
                    pipe.abort()
                await asyncio.wait([watching], timeout=EXIT_SECONDS)
        finally:
            watching.cancel()
            await process.stop()


class Refused(httpx2.RequestError):
    """An HTTP error. The SDK hides a response's status, but hands an exception like this to whoever called."""

    def __init__(self, response: httpx2.Response, body: str) -> None:
        super().__init__(f"HTTP {response.status_code}", request=response.request)
        self.status, self.body = response.status_code, body


class TooLong(httpx2.RequestError):
    pass


def _with_body(response: httpx2.Response, **body: Any) -> httpx2.Response:
    headers = [item for item in response.headers.multi_items() if item[0] != "content-encoding"]
    return httpx2.Response(response.status_code, headers=headers, request=response.request, **body)


async def _read_within_limit(response: httpx2.Response) -> bytes:
    """The SDK bounds the events of a stream, and would read a plain reply of any length."""
    body = bytearray()
    async with aclosing(response), aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > config.max_body_bytes:
                raise TooLong(f"it is over {config.max_body_bytes} bytes (HARNESS_MAX_BODY_BYTES)")
    return bytes(body)


class _CleanEvents(httpx2.AsyncByteStream):
    """JavaScript leaves half a character where it cuts a string, and the SDK would refuse the whole message."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        line = bytearray()
        async with aclosing(self._response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                end = max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1
                if end or len(line) > config.max_body_bytes:
                    yield json_clean(bytes(line) + chunk[:end])
                    line.clear()
                line += chunk[end:]
        yield json_clean(bytes(line))

    async def aclose(self) -> None:
        await self._response.aclose()


def http_client(kind: type[httpx2.AsyncClient] = httpx2.AsyncClient, **options: Any) -> Any:
    # A proxy's loopback is not ours.
    direct = dict.fromkeys(("all://127.0.0.1", "all://localhost", "all://[::1]"))
    return kind(verify=_CERTIFICATES, mounts=direct, **options)


class _Client(httpx2.AsyncClient):
    may_send: Callable[[], bool]

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        # Here, because the SDK also sends requests of its own accord, to reopen a stream or to end a session.
        if not self.may_send():
            raise httpx2.ConnectError("its process has ended", request=request)
        async with asyncio.timeout(EXIT_SECONDS if request.method == "DELETE" else None):
            response = await super().send(request, **options)
        kind = response.headers.get("content-type", "").lower() if response.is_success else ""
        if "json" in kind:
            return _with_body(response, content=json_clean(await _read_within_limit(response)))
        if "event-stream" in kind:
            return _with_body(response, stream=_CleanEvents(response))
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
    auth: httpx2.Auth | None = None,
    sse: bool = False,
    may_send: Callable[[], bool] = lambda: True,
) -> AsyncIterator[Streams]:
    """Each request is made afresh, with these headers and nothing of the caller's."""
    limits = httpx2.Limits(max_connections=None, keepalive_expiry=2)
    client = http_client(_Client, headers=headers, auth=auth, limits=limits, timeout=httpx2.Timeout(None, connect=10))
    client.may_send = may_send
    if sse:
        async with sse_client(url, httpx_client_factory=lambda *_, **__: client) as streams:
            yield streams
    else:
        options: dict[str, Any] = {"max_sse_event_size": config.max_body_bytes, "keep_open_on_network_error": True}
        async with client, streamable_http_client(url, http_client=client, **options) as streams:
            yield streams
