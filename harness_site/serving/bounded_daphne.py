"""Bound Daphne's buffers.

It stores a whole body before it calls the application, so this applies `admission` while the body arrives.
It also stores all that is sent to a client that does not read, so this makes the application wait.
"""

import asyncio
import io
from contextlib import ExitStack
from http import HTTPStatus
from typing import Any

import msgspec
from daphne import http_protocol

from harness_site.config import config
from harness_site.errors import HarnessError, Unavailable
from harness_site.serving import Application
from harness_site.serving.admission import ANONYMOUS_BYTES, body_too_large, upload_bytes, uploader

# Closing on a client that is still sending resets the connection, and the client may lose the answer.
LINGER_SECONDS = 2


class Writable(asyncio.Event):
    """Set while the connection's buffer has room. Twisted calls it as a push producer."""

    pauseProducing = asyncio.Event.clear  # noqa: N815
    resumeProducing = stopProducing = asyncio.Event.set  # noqa: N815


class Request(http_protocol.WebRequest):  # type: ignore[misc]
    _checking: asyncio.Task[None] | None = None
    _upload: ExitStack | None = None
    _is_refused = _is_complete = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        # Django parses the form, once it accepts the request.
        super().__init__(*args, **kwargs, parsePOSTFormSubmission=False)

    def gotLength(self, length: int | None) -> None:  # noqa: N802
        self.content = io.BytesIO()
        self.requestHeaders.removeHeader(b"daphne-root-path")  # It would let any client change our links.
        self._length = length
        if length and length > config.max_body_bytes:
            self._refuse(body_too_large())

    def handleContentChunk(self, data: bytes) -> None:  # noqa: N802
        if self._is_refused:
            return
        self.content.write(data)
        if self.content.tell() > config.max_body_bytes:
            self._refuse(body_too_large())
        elif self.content.tell() > ANONYMOUS_BYTES and not self._checking:
            self.transport.pauseProducing()
            self._checking = asyncio.get_running_loop().create_task(self._check(self.transport))

    def requestReceived(self, *request_line: bytes) -> None:  # noqa: N802
        self._is_complete = True
        self._end_upload()
        if not self._is_refused:
            super().requestReceived(*request_line)

    def connectionLost(self, reason: Any) -> None:  # noqa: N802
        self._end_upload()
        super().connectionLost(reason)

    def finish(self) -> None:
        if self.producer and self.channel:
            self.unregisterProducer()
        application = self.server.connections[self].get("application_instance")
        super().finish()
        if application:
            # Daphne would keep each request, with its body, until its next sweep.
            application.add_done_callback(lambda _: self.server.connections.pop(self, None))

    def _end_upload(self) -> None:
        if self._upload:
            self._upload.close()

    async def _check(self, transport: Any) -> None:
        try:
            sender = await uploader(
                {name.lower(): values[-1] for name, values in self.requestHeaders.getAllRawHeaders()}
            )
            if self.channel and not self._is_complete:
                self._upload = ExitStack()
                self._upload.enter_context(upload_bytes.held_by(sender, self._length or config.max_body_bytes))
        except Exception as error:
            # If the body is complete by now, it goes to the application, which makes the same check.
            if self.channel and not (self._is_complete or self._is_refused):
                self._refuse(error if isinstance(error, HarnessError) else Unavailable("The key cannot be checked."))
        transport.resumeProducing()

    def _refuse(self, error: HarnessError) -> None:
        self._is_refused = True
        self.content.truncate(0)
        self.requestHeaders.removeHeader(b"expect")
        body = msgspec.json.encode(error.as_json())
        headers = {"Content-Type": "application/json", "Content-Length": len(body), "Connection": "close"}
        lines = [f"HTTP/1.1 {error.status} {HTTPStatus(error.status).phrase}"]
        lines += (f"{name}: {value}" for name, value in (headers | error.headers).items())
        self.transport.write("\r\n".join(lines).encode() + b"\r\n\r\n" + body)
        asyncio.get_running_loop().call_later(LINGER_SECONDS, self.transport.abortConnection)


def paced(application: Application) -> Application:
    async def serve(scope: Any, receive: Any, send: Any) -> None:
        request = send.args[0]  # Daphne binds `send` to the request.

        async def send_when_read(message: Any) -> None:
            if not (message.get("more_body") and request.channel):
                await send(message)
                return
            if not request.producer:
                request.registerProducer(Writable(), streaming=True)
            writable = request.producer
            writable.set()  # The write clears it if the buffer is full.
            await send(message)
            await writable.wait()

        await application(scope, receive, send_when_read)

    return serve


def install() -> None:
    http_protocol.WebRequest = Request
