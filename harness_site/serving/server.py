"""Listen on one port with Daphne or uvicorn, until a coroutine returns."""

import asyncio
import errno
import socket
from collections.abc import Callable, Coroutine
from importlib.util import find_spec
from typing import Any

import uvloop

from harness_site.config import LOOPBACK_HOSTS, config
from harness_site.errors import Invalid, Unavailable
from harness_site.serving import Application

Lifetime = Callable[[], Coroutine[Any, Any, None]]


def listen() -> tuple[socket.socket, str]:
    """The bound socket, and the URL at which this machine reaches it."""
    host = "127.0.0.1" if config.host == "localhost" else config.host
    if config.auth_disabled and host not in LOOPBACK_HOSTS:
        raise Invalid(f"HARNESS_AUTH_DISABLED would open {host} to others. Unset it, or listen on 127.0.0.1.")
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, config.port), family=family, backlog=2048)
    except OSError as error:
        problem = "it is already in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise Unavailable(
            f"Cannot listen on {host} port {config.port}: {problem}. "
            f"Set HARNESS_ADDR to another, such as 127.0.0.1:{config.port + 1}."
        ) from None
    listener.setblocking(False)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def serve_with_daphne(application: Application, listener: socket.socket, lifetime: Lifetime) -> None:
    from twisted.internet import asyncioreactor

    # Before Daphne is imported, which would otherwise give Twisted a plain loop.
    loop = uvloop.new_event_loop()
    asyncioreactor.install(loop)
    from daphne import server as daphne

    from harness_site.serving import bounded_daphne

    bounded_daphne.install()

    def start() -> None:
        server.http_factory.log = lambda request: None  # Twisted would format an access log that Daphne discards.
        daphne.reactor.adoptStreamPort(listener.fileno(), listener.family, server.http_factory)
        task.add_done_callback(lambda _: daphne.reactor.crash())

    task = loop.create_task(lifetime())
    server = daphne.Server(
        bounded_daphne.paced(application),
        endpoints=["adopted"],
        signal_handlers=False,
        ready_callable=start,
        request_buffer_size=1 << 18,
    )
    server.endpoints = []  # Daphne requires one, and `start` gives it the socket instead.
    server.run()
    task.result()


def serve_with_uvicorn(application: Application, listener: socket.socket, lifetime: Lifetime) -> None:
    if not find_spec("httptools"):
        raise Invalid("--server uvicorn needs the uvicorn extra: install Harness as '.[uvicorn]'.")
    import uvicorn

    from harness_site.serving.bounded_uvicorn import Protocol

    async def main() -> None:
        options = uvicorn.Config(
            application,
            lifespan="off",
            http=Protocol,
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            date_header=False,
        )
        options.timeout_keep_alive = 75
        options.load()
        # `Server.serve` would take the signals, and wait for open streams to end.
        server = uvicorn.Server(options)
        server.lifespan = options.lifespan_class(options)
        await server.startup(sockets=[listener])
        ticking = asyncio.create_task(server.main_loop())
        await lifetime()
        ticking.cancel()

    uvloop.new_event_loop().run_until_complete(main())


SERVERS = {"daphne": serve_with_daphne, "uvicorn": serve_with_uvicorn}
