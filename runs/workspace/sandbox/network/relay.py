"""Relay a command's bytes to a host that it may reach: directly, or through the user's own proxy."""

import asyncio
import base64
import ssl
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

import h11

from harness_site import outbound
from harness_site.errors import Unavailable
from harness_site.outbound import Route
from runs.policy.hosts import Destination

CHUNK_BYTES = 256 * 1024
PROXY_SECONDS = 30

_TLS_HANDSHAKE = b"\x16\x03"
_MAX_HELLO_BYTES = 64 * 1024
_NOT_FORWARDED = (b"host", b"connection", b"keep-alive", b"proxy-connection", b"proxy-authorization", b"upgrade")

Headers = list[tuple[bytes, bytes]]


@dataclass
class Stream:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter
    unread: bytes = b""
    """What came after the last HTTP message."""

    async def read(self) -> bytes:
        data, self.unread = self.unread, b""
        return data or await self.reader.read(CHUNK_BYTES)

    async def write(self, data: bytes | None) -> None:
        if self.writer.is_closing():
            raise ConnectionResetError
        self.writer.write(data or b"")
        await self.writer.drain()

    async def next_event(self, http: h11.Connection) -> object:
        while (event := http.next_event()) is h11.NEED_DATA:
            http.receive_data(await self.read())
        return event


async def connect(route: Route, destination: Destination) -> Stream:
    """To the route's proxy, if it has one. Raises `Unavailable`."""
    hosts, port, tls = route.hosts, destination.port, None
    if route.proxy:
        try:
            proxy = urlsplit(route.proxy)
            default_port = {"http": 80, "https": 443}[proxy.scheme]
            hosts, port = [proxy.hostname or ""], proxy.port or default_port
            tls = outbound.tls_context() if proxy.scheme == "https" else None
        except (KeyError, ValueError):
            raise Unavailable(outbound.NOT_AN_HTTP_PROXY) from None
    failure: OSError = TimeoutError()
    for host in hosts:
        try:
            async with asyncio.timeout(outbound.CONNECT_SECONDS if host != hosts[-1] else PROXY_SECONDS):
                return Stream(*await asyncio.open_connection(host, port, ssl=tls, limit=CHUNK_BYTES))
        except OSError as error:
            failure = error
    code = "connection_refused" if isinstance(failure, ConnectionRefusedError) else "unreachable"
    target = "the user's proxy" if route.proxy else destination
    raise Unavailable(f"Cannot connect to {target}: {failure.strerror or 'it does not answer'}.", code=code)


def _login(route: Route) -> Headers:
    if not (proxy := urlsplit(route.proxy or "")).username:
        return []
    login = f"{unquote(proxy.username or '')}:{unquote(proxy.password or '')}"
    return [(b"Proxy-Authorization", b"Basic " + base64.b64encode(login.encode()))]


async def tunnel(route: Route, destination: Destination) -> Stream:
    """A connection that carries bytes to the destination itself."""
    server = await connect(route, destination)
    if not route.proxy:
        return server
    http, target = h11.Connection(h11.CLIENT), str(destination).encode()
    answer = None
    try:
        with suppress(OSError, h11.ProtocolError):
            async with asyncio.timeout(PROXY_SECONDS):
                head = h11.Request(method="CONNECT", target=target, headers=[(b"Host", target), *_login(route)])
                await server.write(http.send(head))
                answer = await server.next_event(http)
        if not (isinstance(answer, h11.Response) and answer.status_code < 300):
            outcome = f"answered {answer.status_code}" if isinstance(answer, h11.Response) else "gave no answer"
            raise Unavailable(f"The user's proxy {outcome} for {destination}.", code="unreachable")
    except BaseException:
        server.writer.close()
        raise
    server.unread = http.trailing_data[0]
    return server


async def splice(client: Stream, server: Stream, check_name: Callable[[str], Awaitable[None]]) -> None:
    """Copy both ways, to the end.

    One address often serves many customers' hosts, and a TLS client picks among them by the name in its first
    message. `check_name` may refuse that name before the server has it.
    """

    async def copy(source: Stream, target: Stream) -> None:
        while data := await source.read():
            await target.write(data)
        if target.writer.can_write_eof() and not target.writer.is_closing():
            target.writer.write_eof()

    async def send() -> None:
        client.unread, name = await _read_hello(client)
        if name:
            await check_name(name)
        await copy(client, server)

    await _together(send(), copy(server, client))


async def _read_hello(client: Stream) -> tuple[bytes, str | None]:
    """The client's first bytes, and the server's name in them if they begin a TLS handshake."""
    first, names = await client.read(), list[str | None]()
    if not first or not first.startswith(_TLS_HANDSHAKE[: len(first)]):
        return first, None
    context, incoming = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO()
    context.sni_callback = lambda _, name, __: names.append(name)
    handshake = context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True)
    incoming.write(first)
    with suppress(ssl.SSLError):  # With no certificate the handshake fails, once it has read the name.
        while len(first) < _MAX_HELLO_BYTES:
            with suppress(ssl.SSLWantReadError):
                handshake.do_handshake()
            if names or not (more := await client.read()):
                break
            first += more
            incoming.write(more)
    return first, names[0] if names else None


async def forward(
    client: Stream, with_client: h11.Connection, request: h11.Request, route: Route, destination: Destination
) -> None:
    """Forward one plain HTTP request and its response. A second one could name another host."""
    server, with_server = await connect(route, destination), h11.Connection(h11.CLIENT)
    url = urlsplit(request.target)
    # The host as the command spelled it, which is the name that was checked.
    host, path = url.netloc.rpartition(b"@")[2], (url.path or b"/") + (url.query and b"?" + url.query)
    headers = [(b"Host", host), *_forwarded_headers(request), *_login(route)]
    head = h11.Request(method=request.method, target=b"http://" + host + path if route.proxy else path, headers=headers)

    async def send() -> None:
        try:
            with suppress(OSError):  # A server may answer before it has read the body.
                await server.write(with_server.send(head))
                while with_server.our_state is h11.SEND_BODY:
                    if isinstance(event := await client.next_event(with_client), h11.Data | h11.EndOfMessage):
                        await server.write(with_server.send(event))
        except h11.ProtocolError:  # The client disconnected.
            server.writer.close()

    sending = asyncio.create_task(send())
    try:
        while with_client.our_state in (h11.SEND_RESPONSE, h11.SEND_BODY):
            if isinstance(event := await server.next_event(with_server), h11.Response):
                event = h11.Response(
                    status_code=event.status_code, reason=event.reason, headers=_forwarded_headers(event)
                )
            if not isinstance(event, h11.Event) or isinstance(event, h11.ConnectionClosed):
                return
            await client.write(with_client.send(event))
    finally:
        sending.cancel()
        server.writer.close()


def _forwarded_headers(message: h11.Request | h11.Response) -> Headers:
    kept = [(name, value) for name, value in message.headers.raw_items() if name.lower() not in _NOT_FORWARDED]
    return [*kept, (b"Connection", b"close")]


async def _together(*work: Awaitable[None]) -> None:
    """Until all have ended or one fails."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
