"""The client, the state that lasts between its requests, and one request's context."""

import asyncio
import base64
import hashlib
import logging
import re
import secrets
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from harness_site.auth.caller import Caller
from harness_site.config import config
from harness_site.errors import HarnessError
from harness_site.text import Json
from mcp_gateway.server.rpc import INVALID_PARAMS, RpcError, Send, notification
from runs.toolkit.tool import Session

logger = logging.getLogger(__name__)

STATELESS_VERSION = "2026-07-28"
HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
TASKS_EXTENSION = "io.modelcontextprotocol/tasks"

# These abandon a call after a fixed time, as little as 60 s, and discard its answer.
FIXED_TIMEOUT_HOSTS = re.compile(r"claude.?(ai|desktop)|local-agent|cursor|\bzed|codex|gemini|windsurf|devin", re.I)
LONG_TIMEOUT_HOSTS = re.compile(r"claude.?code", re.I)
# The TypeScript SDK, on which most other hosts are built, times out after 60 s by default.
DEFAULT_WAIT_SECONDS = 45


def member(value: Any, name: str) -> Any:
    """A field of what should be a JSON object, or None."""
    return value.get(name) if isinstance(value, dict) else None


class Client(msgspec.Struct, frozen=True, array_like=True):
    """A client's version and capabilities. The defaults are MCP's for a client that has sent none."""

    version: str = "2025-03-26"
    name: str = ""
    shows_forms: bool = False
    opens_urls: bool = False
    supports_tasks: bool = False

    @classmethod
    def of(cls, version: str, info: Any, capabilities: Any) -> Self:
        elicitation = member(capabilities, "elicitation")
        return cls(
            version,
            str(member(info, "name") or "")[:64],
            shows_forms=elicitation == {} or member(elicitation, "form") is not None,
            opens_urls=member(elicitation, "url") is not None,
            supports_tasks=member(member(capabilities, "extensions"), TASKS_EXTENSION) is not None,
        )

    def new_session_id(self) -> str:
        """An id that carries the handshake, so that any process can continue the session, after a restart too."""
        return f"{secrets.token_hex(16)}.{base64.urlsafe_b64encode(msgspec.json.encode(self)).decode()}"

    @classmethod
    def of_session_id(cls, session_id: str) -> Self | None:
        try:
            return msgspec.json.decode(base64.urlsafe_b64decode(session_id.partition(".")[2]), type=cls)
        except ValueError:
            return None


class Connection:
    """A stdio process, an HTTP session, or all of one key's requests that name no session."""

    def __init__(self, session: Session, client: Client | None = None, *, shared: bool = False) -> None:
        self.session = session
        self.client = client
        """From `initialize`."""
        self.shared = shared
        """Several clients may share this connection."""
        self.requests: dict[Any, list[Request]] = {}
        """In progress, by id. Some hosts give every request the same one."""
        self.replies: dict[str, asyncio.Future[Json]] = {}
        """Awaited from the client, by the id of our request."""
        self.tasks: dict[str, asyncio.Task[Any]] = {}
        self.dialogs_shown: set[str] = set()
        self.streams: list[Send] = []
        self._backlog: deque[Json] = deque(maxlen=256)

    def notify(self, method: str, params: Json | None = None) -> None:
        """Send a notification that belongs to no request, now or when it next listens."""
        message = notification(method, params)
        if not self.streams:
            self._backlog.append(message)
        # MCP forbids sending one client a message twice.
        for send in self.streams if self.shared else self.streams[-1:]:
            send(message)

    @contextmanager
    def listening(self, send: Send) -> Iterator[None]:
        self.streams.append(send)
        try:
            while self._backlog:
                send(self._backlog.popleft())
            yield
        finally:
            self.streams.remove(send)

    def start(self, name: str, work: Callable[[], Coroutine[Any, Any, Any]]) -> asyncio.Task[Any]:
        """Start work that may continue until the connection closes. One of each name runs at a time."""

        def finished(task: asyncio.Task[Any]) -> None:
            if self.tasks.get(name) is task:
                del self.tasks[name]
            error = None if task.cancelled() else task.exception()
            if error and not isinstance(error, HarnessError | RpcError):
                logger.error("%s failed", name, exc_info=error)

        if name not in self.tasks:
            self.tasks[name] = asyncio.create_task(work())
            self.tasks[name].add_done_callback(finished)
        return self.tasks[name]

    def stop(self, name: str) -> None:
        if task := self.tasks.pop(name, None):
            task.cancel()

    def cancel_requests(self, chosen: Callable[["Request"], bool]) -> None:
        for requests in self.requests.values():
            for request in requests:
                if chosen(request):
                    request.cancel()

    async def close(self) -> None:
        self.cancel_requests(lambda _: True)
        tasks = list(self.tasks.values())
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self.session.exits.aclose()


@dataclass(slots=True)
class Channel:
    """A transport's information about one message."""

    connection: Connection
    caller: Caller
    send: Send | None
    """Sends messages before the response. None where the client accepts no stream."""
    headers: dict[str, str] | None = None
    path: str = ""
    max_wait_seconds: float | None = None
    launch_folder: str = ""


@dataclass(slots=True, eq=False)
class Request:
    id: int | str
    method: str
    params: Json
    client: Client
    channel: Channel
    task: asyncio.Task[Any] | None = None
    cancelled: bool = False
    answered: bool = False
    progress_done: float = -1
    output_at: float = 0

    @property
    def caller(self) -> Caller:
        return self.channel.caller

    @property
    def connection(self) -> Connection:
        return self.channel.connection

    @property
    def stateless(self) -> bool:
        return self.client.version == STATELESS_VERSION

    @property
    def max_wait_seconds(self) -> float | None:
        """How long this call may block."""
        if seconds := self.channel.max_wait_seconds or config.max_wait_seconds:
            return seconds
        arguments, host = self.params.get("arguments"), self.client.name
        sets_timeout = (
            member(arguments, "timeout_seconds")
            or member(arguments, "wait_seconds")
            or member(member(arguments, "args"), "timeoutMs")  # wh_cortex job.wait
        )
        may_wait_long = not FIXED_TIMEOUT_HOSTS.search(host) if sets_timeout else LONG_TIMEOUT_HOSTS.search(host)
        return None if may_wait_long else DEFAULT_WAIT_SECONDS

    @property
    def progress_token(self) -> Any:
        return member(self.params.get("_meta"), "progressToken")

    @property
    def wants_task(self) -> bool:
        return self.client.supports_tasks if self.stateless else isinstance(self.params.get("task"), dict)

    @property
    def was_cancelled_by_client(self) -> bool:
        """Read this after the task is cancelled. Before 2026-07-28, disconnecting does not cancel."""
        return self.cancelled or self.stateless

    @property
    def fingerprint(self) -> bytes:
        """The same for each call of one tool with the same arguments."""
        call = [self.params.get("name"), self.params.get("arguments")]
        return hashlib.sha256(msgspec.json.encode(call, order="sorted")).digest()

    def text(self, name: str) -> str:
        """A parameter that must be a string."""
        if not isinstance(value := self.params.get(name), str):
            raise RpcError(INVALID_PARAMS, f"{self.method} needs the string parameter {name!r}.")
        return value

    def cancel(self) -> None:
        self.cancelled = True
        if self.task and not self.answered and not self.task.cancelling():
            self.task.cancel()

    def send(self, message: Json) -> None:
        if self.channel.send and not (self.cancelled or self.answered):
            self.channel.send(message)

    def progress(self, message: str, done: float = -1, total: float | None = None) -> None:
        """MCP requires the number to increase, so a number that does not is replaced by a count."""
        if (token := self.progress_token) is not None:
            if done <= self.progress_done:
                done, total = max(self.progress_done, 0) + 1, None
            self.progress_done = done
            params = {"progressToken": token, "progress": done, "total": total, "message": message or None}
            self.send(notification("notifications/progress", {k: v for k, v in params.items() if v is not None}))

    async def ask(self, method: str, params: Json) -> Json:
        """Send the client a request of our own. An error comes back as an empty result."""
        id = secrets.token_hex(8)
        reply = self.connection.replies[id] = asyncio.get_running_loop().create_future()
        self.send({"jsonrpc": "2.0", "id": id, "method": method, "params": params})
        try:
            result = (await reply).get("result")
            return result if isinstance(result, dict) else {}
        except asyncio.CancelledError:
            if self.answered or self.cancelled:
                self.connection.notify("notifications/cancelled", {"requestId": id})
            else:
                self.send(notification("notifications/cancelled", {"requestId": id}))
            raise
        finally:
            del self.connection.replies[id]


Handler = Callable[[Request], Awaitable[Json]]
current_request: ContextVar[Request] = ContextVar("current_request")
"""The `tools/call` that a tool is answering."""
