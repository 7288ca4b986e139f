"""Serve Django's ordinary views (DRF and the admin) on a few long-lived threads.

Django's own ASGI handler starts a thread, and so a database connection, for each request.

Each view runs in a greenlet. When it calls `on_loop`, the greenlet is suspended and its thread serves other requests.
"""

import asyncio
import io
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from django.conf import settings
from django.core import signals
from django.core.handlers.asgi import ASGIRequest
from django.core.handlers.base import BaseHandler
from django.db import connection
from greenlet import getcurrent, greenlet

from harness_site.config import MIB, config
from harness_site.db import view_suspender
from harness_site.serving.admission import Limit
from harness_site.serving.consumers import Headers, RequestConsumer

THREADS = 8
THREADS_PER_SENDER = 6

_handler = BaseHandler()
_handler.load_middleware()

_requests = Limit(config.max_open_requests, "requests are in progress (HARNESS_MAX_OPEN_REQUESTS)")
_waits = Limit(config.max_waiting_requests, "slow requests are in progress (HARNESS_MAX_WAITING_REQUESTS)")
_downloads = Limit(40, "large answers have not been read yet")

_load = {ThreadPoolExecutor(1, thread_name_prefix="web"): 0 for _ in range(THREADS)}
"""For each thread, the number of views that run on it or are about to."""
_free_threads = asyncio.Semaphore(THREADS)
_senders_threads: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
_tasks: set[asyncio.Task[None]] = set()


def _suspend(coroutine: Coroutine[Any, Any, Any]) -> Any:
    assert not connection.in_atomic_block, "The thread's next view would run inside this transaction."
    return getcurrent().parent.switch(coroutine)


class DjangoConsumer(RequestConsumer):
    _thread: ThreadPoolExecutor | None = None
    _view: greenlet

    async def handle(self, body: bytes) -> None:
        _tasks.add(task := asyncio.create_task(self._answer(body)))
        task.add_done_callback(_tasks.discard)
        try:
            await asyncio.shield(task)
        finally:
            if not self._thread:  # A view that has begun is finished, even if its client has left.
                task.cancel()

    async def _answer(self, body: bytes) -> None:
        with _requests.held_by(self.sender):
            result = await self._on_thread(partial(self._begin, body))
            while not self._view.dead:
                result = await self._on_thread(await self._wait_for(result))
        status, content, headers = result
        is_download = len(content) > MIB and self.scope["method"] == "GET"
        with _downloads.held_by(self.sender) if is_download else nullcontext():
            await self.send_whole(status, content, headers)

    async def _on_thread(self, function: Callable[[], Any]) -> Any:
        async with _senders_threads.setdefault(self.sender, asyncio.Semaphore(THREADS_PER_SENDER)), _free_threads:
            # A greenlet can continue only on the thread where it began.
            self._thread = thread = self._thread or min(_load, key=_load.__getitem__)
            _load[thread] += 1
            try:
                return await asyncio.get_running_loop().run_in_executor(thread, function)
            finally:
                _load[thread] -= 1

    async def _wait_for(self, coroutine: Coroutine[Any, Any, Any]) -> Callable[[], Any]:
        """Returns the call that continues the view, with the coroutine's result or exception."""
        try:
            with closing(coroutine), _waits.held_by(self.sender):
                return partial(self._view.switch, await coroutine)
        except Exception as error:
            return partial(self._view.throw, error)

    def _begin(self, body: bytes) -> Any:
        self._view = greenlet(self._respond)
        return self._view.switch(body)

    def _respond(self, body: bytes) -> tuple[int, bytes, Headers]:
        view_suspender.set(_suspend)
        if settings.SECURE_SSL_REDIRECT and self.headers.get(b"x-forwarded-proto") != b"http":
            self.scope["scheme"] = "https"
        signals.request_started.send(sender=type(self), scope=self.scope)
        with closing(_handler.get_response(ASGIRequest(self.scope, io.BytesIO(body)))) as response:
            del response["Content-Length"]
            cookies = [("Set-Cookie", cookie.OutputString()) for cookie in response.cookies.values()]
            headers = [(name.encode(), value.encode("latin-1")) for name, value in [*response.items(), *cookies]]
            return response.status_code, b"".join(response), headers
