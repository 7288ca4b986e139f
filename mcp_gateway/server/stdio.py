"""The stdio transport: one message a line, on file descriptors that no other code uses."""

import asyncio
import functools
import gc
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from harness_site.auth.caller import Caller
from harness_site.config import config
from mcp_gateway.server import rpc
from mcp_gateway.server.connection import Channel, Connection
from mcp_gateway.server.protocol import Server

# A script may send its requests and close stdin at once; but do not wait long for a host that has exited.
GRACE_SECONDS = 1.5


@functools.cache
def take_pipes() -> tuple[int, int]:
    """Take the protocol's pipes. From here on `print` goes to stderr, and a child's stdin is empty."""
    if not (sys.stdin and sys.stdout):
        raise SystemExit(0)  # The host has already exited.
    pipes = os.dup(0), os.dup(1)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)
    sys.stdout.flush()
    sys.stdout = sys.stderr
    return pipes


def _read(descriptor: int, deliver: Callable[[bytes | None], object]) -> None:
    """Deliver each line, cut just past the limit, and then None. A thread, since stdin may be a plain file."""
    with suppress(RuntimeError), open(descriptor, "rb") as file:  # RuntimeError: the loop has closed.
        with suppress(OSError):
            while line := file.readline(config.max_body_bytes + 1):
                rest = line
                while rest and not rest.endswith(b"\n"):
                    rest = file.readline(config.max_body_bytes)
                deliver(line)
        deliver(None)


def _write(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    with suppress(OSError):  # The host has exited, and stdin will close soon.
        while rest:
            rest = rest[os.write(descriptor, rest) :]


async def serve(server: Server, connection: Connection, caller: Caller) -> None:
    """Serve the host until it closes stdin or signals."""
    incoming, outgoing = take_pipes()
    gc.freeze()
    gc.enable()
    loop = asyncio.get_running_loop()
    ended = asyncio.Event()
    working: set[asyncio.Task[None]] = set()
    # A host that is slow to read must not stall the loop, on which runs may be working.
    writer = ThreadPoolExecutor(1, thread_name_prefix="stdout")

    def send(message: Any) -> None:
        writer.submit(_write, outgoing, rpc.encode(message) + b"\n")

    channel = Channel(connection, caller, send)

    async def answer(line: bytes) -> None:
        try:
            if len(line.removesuffix(b"\n")) > config.max_body_bytes:
                limit = f"A message may have {config.max_body_bytes} bytes (HARNESS_MAX_BODY_BYTES)."
                raise rpc.RpcError(rpc.INVALID_REQUEST, limit)
            response = await server.handle(rpc.decode(line), channel)
        except rpc.RpcError as error:
            response = error.response()
        if response:
            send(response)

    def arrived(line: bytes | None) -> None:
        if line is None:
            ended.set()
        elif line.strip() and not ended.is_set():
            working.add(task := loop.create_task(answer(line)))
            task.add_done_callback(working.discard)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        loop.add_signal_handler(number, ended.set)
    arguments = incoming, lambda line: loop.call_soon_threadsafe(arrived, line)
    threading.Thread(target=_read, args=arguments, name="stdin", daemon=True).start()
    with writer, connection.listening(send):
        await ended.wait()
        connection.cancel_requests(lambda request: request.method == "subscriptions/listen")
        if working:
            await asyncio.wait(working, timeout=GRACE_SECONDS)
        for task in working:
            task.cancel()
        await asyncio.gather(*working, return_exceptions=True)
        await connection.close()
