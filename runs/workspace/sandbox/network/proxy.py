"""One command's HTTP proxy. It accepts only connections that the keeper announced or the command made."""

import asyncio
import base64
import hmac
import secrets
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import h11

from harness_site.errors import Forbidden, HarnessError, Invalid
from runs.policy.hosts import Destination
from runs.worker.supervisor import failure_log
from runs.workspace.sandbox.network import relay
from runs.workspace.sandbox.network.reach import Reach
from runs.workspace.sandbox.network.relay import Stream
from runs.workspace.sandbox.network.servers import group_sockets

MAX_CONNECTIONS = 256
_ANNOUNCED_SECONDS = 10
_HEAD_SECONDS = 120


@dataclass(frozen=True)
class Tunnel:
    """A connection that has been allowed and made, for a program that ignores the proxy."""

    destination: Destination
    server: Stream


@dataclass(frozen=True)
class Requests:
    """A connection on which a program will send proxy requests."""

    users_proxy: str | None = None
    """Set if the program meant to reach the user's own proxy."""


class Proxy:
    def __init__(self, reach: Reach, on_refusal: Callable[[str], None]) -> None:
        self._reach, self._on_refusal = reach, on_refusal
        self._password = secrets.token_hex(16)
        self._listeners: dict[str, socket.socket] = {}
        self._announced: dict[int, Tunnel | Requests] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def port(self, address: str = "127.0.0.1") -> int:
        """The first call starts listening."""
        if address not in self._listeners:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = self._listeners[address] = socket.create_server((address, 0), family=family, backlog=1024)
            listener.setblocking(False)
            asyncio.get_running_loop().add_reader(listener.fileno(), self._accept, listener)
        port: int = self._listeners[address].getsockname()[1]
        return port

    @property
    def url(self) -> str:
        return f"http://sandbox:{self._password}@127.0.0.1:{self.port()}"

    def expect(self, source_port: int, purpose: Tunnel | Requests) -> None:
        self._forget(source_port)
        self._announced[source_port] = purpose
        asyncio.get_running_loop().call_later(_ANNOUNCED_SECONDS, self._forget, source_port, purpose)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """Work that ends with the proxy."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(failure_log)

    @property
    def is_full(self) -> bool:
        return len(self._tasks) >= MAX_CONNECTIONS

    def close(self) -> list[asyncio.Task[None]]:
        """Returns the cancelled tasks that have not finished yet."""
        for listener in self._listeners.values():
            asyncio.get_running_loop().remove_reader(listener.fileno())
            listener.close()
        self._listeners.clear()
        for source_port in list(self._announced):
            self._forget(source_port)
        return [task for task in self._tasks if task.cancel()]

    def _forget(self, source_port: int, only: Tunnel | Requests | None = None) -> None:
        if (purpose := self._announced.get(source_port)) and (only is None or only is purpose):
            del self._announced[source_port]
            if isinstance(purpose, Tunnel):
                purpose.server.writer.close()

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            connection, peer = listener.accept()
            if peer[1] not in self._announced and self.is_full:
                connection.close()
            else:
                self.spawn(self._serve(connection, peer[1], self._announced.pop(peer[1], None)))

    async def _serve(self, connection: socket.socket, source_port: int, purpose: Tunnel | Requests | None) -> None:
        client = Stream(*await asyncio.open_connection(sock=connection, limit=relay.CHUNK_BYTES))
        try:
            with suppress(OSError, h11.ProtocolError):
                if isinstance(purpose, Tunnel):
                    await self._splice(client, purpose)
                else:
                    await self._answer(client, source_port, purpose)
        finally:
            client.writer.close()

    async def _answer(self, client: Stream, source_port: int, announced: Requests | None) -> None:
        http = h11.Connection(h11.SERVER, max_incomplete_event_size=relay.CHUNK_BYTES)
        async with asyncio.timeout(_HEAD_SECONDS):
            request = await client.next_event(http)
        if not isinstance(request, h11.Request):
            return
        if not (announced or self._has_password(request) or await self._is_from_command(source_port)):
            await _refuse(client, http, 407, "This proxy serves one sandboxed command.")
            return
        try:
            destination, is_tunnel = _target_of(request), request.method == b"CONNECT"
            users_proxy = announced.users_proxy if announced else None
            route = await self._reach.route("https" if is_tunnel else "http", destination, proxy=users_proxy)
            if not is_tunnel:
                await relay.forward(client, http, request, route, destination)
                return
            tunnel = Tunnel(destination, await relay.tunnel(route, destination))
        except HarnessError as error:
            self._on_refusal(error.message)
            await _refuse(client, http, error.status if error.status < 500 else 502, error.message)
            return
        client.unread = http.trailing_data[0]
        await self._splice(client, tunnel, greeting=b"HTTP/1.1 200 Connection established\r\n\r\n")

    async def _splice(self, client: Stream, tunnel: Tunnel, greeting: bytes = b"") -> None:
        try:
            await client.write(greeting)
            await relay.splice(client, tunnel.server, partial(self._check_name, tunnel.destination))
        except (Forbidden, Invalid) as error:
            self._on_refusal(error.message)
        finally:
            tunnel.server.writer.close()

    async def _check_name(self, destination: Destination, name: str) -> None:
        if not destination.is_private and (named := Destination.of(name, destination.port)) != destination:
            await self._reach.permit(named)

    def _has_password(self, request: h11.Request) -> bool:
        expected = base64.b64encode(f"sandbox:{self._password}".encode())
        return hmac.compare_digest(dict(request.headers).get(b"proxy-authorization", b"").rpartition(b" ")[2], expected)

    async def _is_from_command(self, source_port: int) -> bool:
        """Java and browsers take a proxy's address from the environment, but not its password."""
        sockets = await asyncio.to_thread(group_sockets, self._reach.call, status="ESTABLISHED")
        return ("127.0.0.1", source_port) in {(each.ip.removeprefix("::ffff:"), each.port) for each in sockets}


def _target_of(request: h11.Request) -> Destination:
    target = request.target.decode("ascii", "replace")
    with suppress(ValueError):
        url = urlsplit(f"http://{target}" if request.method == b"CONNECT" else target)
        if url.scheme == "http" and url.hostname and "\\" not in url.netloc:
            return Destination.of(url.hostname, url.port or 80)
    raise Invalid("The sandbox's proxy takes http:// URLs, and CONNECT for all others.")


async def _refuse(client: Stream, http: h11.Connection, status: int, message: str) -> None:
    body = f"{message}\n".encode()
    headers = [("Content-Type", "text/plain; charset=utf-8"), ("Content-Length", str(len(body)))]
    headers += [("Connection", "close"), *([("Proxy-Authenticate", 'Basic realm="sandbox"')] * (status == 407))]
    await client.write(http.send(h11.Response(status_code=status, headers=headers)))
    await client.write(http.send(h11.Data(body)))
    # Closing with a request's body unread would reset the connection, and the client would lose this answer.
    client.writer.write_eof()
    async with asyncio.timeout(1):
        while await client.read():
            pass
