"""Serve Django's ordinary views (DRF and the admin) on a few long-lived threads.

Django's own ASGI handler starts a thread, and so a database connection, for each request.
"""

import asyncio
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from django.conf import settings
from django.core import signals
from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.base import BaseHandler

from harness_site.serving.consumers import Headers, LeanConsumer

_threads = ThreadPoolExecutor(8, thread_name_prefix="web")
_handler = BaseHandler()
_handler.load_middleware()


class DjangoConsumer(LeanConsumer):
    async def handle(self, body: bytes) -> None:
        await self.send_whole(*await asyncio.get_running_loop().run_in_executor(_threads, self._respond, body))

    def _respond(self, body: bytes) -> tuple[int, bytes, Headers]:
        if settings.SECURE_SSL_REDIRECT and self.headers.get(b"x-forwarded-proto") != b"http":
            self.scope["scheme"] = "https"
        signals.request_started.send(sender=type(self), scope=self.scope)
        with closing(_handler.get_response(ASGIRequest(self.scope, io.BytesIO(body)))) as response:
            del response["Content-Length"]
            cookies = [("Set-Cookie", cookie.OutputString()) for cookie in response.cookies.values()]
            headers = [(name.encode(), value.encode("latin-1")) for name, value in [*response.items(), *cookies]]
            return response.status_code, b"".join(response), headers
