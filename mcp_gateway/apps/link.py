"""One session with an MCP server, through the official client. Slow to import."""

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self

import mcp_types as types
from mcp.client.session import ClientSession
from mcp.client.subscriptions import listen
from mcp.shared.exceptions import MCPError
from mcp.shared.message import SessionMessage
from mcp_types.methods import validate_server_result
from pydantic import TypeAdapter, ValidationError

from harness_site import home
from harness_site.text import Json, clean
from harness_site.upgrades import VERSION
from mcp_gateway.apps.app import DEPTH_KEY, IDENTITY_KEY, Failure, Roots
from mcp_gateway.apps.failures import failure_of
from mcp_gateway.apps.foreign_schemas import ANY_OBJECT
from mcp_gateway.apps.pending import PendingCall, PendingCalls, UnknownCall
from mcp_gateway.apps.results import result_of
from mcp_gateway.apps.transports import Streams
from mcp_gateway.models import ListedTool
from runs.toolkit.tool import Result

MAX_PAGES = 100
MAX_INPUT_ROUNDS = 20
RETRY_PAUSE_SECONDS = 0.25
MAX_LISTEN_PAUSE_SECONDS = 60
ROOTS_SECONDS = 0.25
"""Servers apply new roots in the background, and do not say when they have. The next call waits this long."""
CLIENT = types.Implementation(name="harness", version=VERSION)
AS_SENT: TypeAdapter[Any] = TypeAdapter(Any)
"""For a result that is forwarded unchanged. The SDK has already checked it against the protocol's schema."""

# The SDK would log each server error with a traceback and the message's text. The caller gets the error instead.
for _name in ("mcp", "client"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class Link:
    def __init__(self, streams: Streams, roots: Roots, *, is_bound: bool) -> None:
        self.session = ClientSession(
            _Incoming(streams[0], self),
            streams[1],
            client_info=CLIENT,
            elicitation_callback=self._elicit,
            list_roots_callback=self._list_roots,
        )
        self.roots = roots
        self.is_bound = is_bound
        """The server keeps the roots that it has asked for, so only callers with these roots may use the link."""
        self.calls = 0
        self.is_retired = False
        """It takes no more calls, and is closed once those in progress have ended."""
        self.tools_changed = False
        self.changed = asyncio.Event()
        self.pending = PendingCalls()
        self._tokens = itertools.count(1)
        self._serial = asyncio.Lock()
        self._roots_applied_at = 0.0
        self._roots_of_calls: dict[int, Roots] = {}
        """Includes the calls that are waiting to be sent."""

    def retire(self) -> None:
        self.is_retired = True
        self.changed.set()

    def relist(self) -> None:
        self.tools_changed = True
        self.changed.set()

    @property
    def is_harness(self) -> bool:
        return bool(self.session.server_info and self.session.server_info.title == "Harness")

    @property
    def may_be_this_harness(self) -> bool:
        """Only a daemon reports its identity. A bridge answers `initialize` without its daemon."""
        result = self.session.initialize_result
        identity = (result.meta or {}).get(IDENTITY_KEY) if result else None
        return self.is_harness and identity in (None, home.identity())

    async def negotiate(self) -> None:
        """Try `initialize` first: some servers ignore any other first request, or exit on it."""
        try:
            await self.session.initialize()
        except MCPError as refusal:
            failure = failure_of(refusal)
            if failure.code != "server_error":
                raise
            try:
                await self.session.discover()
            except (MCPError, ValidationError):
                raise failure from None

    async def _pages(self, fetch: Callable[..., Awaitable[Any]]) -> list[Any]:
        pages = [await fetch()]
        followed = set()
        while (cursor := pages[-1].next_cursor) and cursor not in followed and len(pages) < MAX_PAGES:
            followed.add(cursor)
            pages.append(await fetch(params=types.PaginatedRequestParams(cursor=cursor)))
        return pages

    def _offers(self, kind: str) -> bool:
        return getattr(self.session.server_capabilities, kind, None) is not None

    @property
    def reports_changes(self) -> bool:
        offers = self.session.server_capabilities
        return bool(offers and offers.tools and offers.tools.list_changed)

    async def list_tools(self) -> list[ListedTool]:
        try:
            pages = await self._pages(self.session.list_tools)
        except MCPError as error:
            has_tools = self._offers("tools") and error.code != types.METHOD_NOT_FOUND
            if has_tools or failure_of(error).code != "server_error":
                raise
            return []
        return list({tool.name: _listed(tool) for page in pages for tool in page.tools}.values())

    async def listen_for_changes(self) -> None:
        """From 2026-07-28 on, a server reports changes only on a stream that the client opens."""
        pause = RETRY_PAUSE_SECONDS
        while self.reports_changes and self.session.discover_result:
            with suppress(Exception):  # The next call reports what is wrong with the server.
                async with listen(self.session, tools_list_changed=True) as changes:
                    self.relist()  # They may have changed while no stream was open.
                    async for _ in changes:  # `_Incoming` acts on them.
                        pause = RETRY_PAUSE_SECONDS
            await asyncio.sleep(pause := min(2 * pause, MAX_LISTEN_PAUSE_SECONDS))

    async def call_tool(self, pending: PendingCall, arguments: Json) -> Result:
        meta = {DEPTH_KEY: pending.call.caller.depth + 1} if self.is_harness else {}
        params = {"name": pending.name, "arguments": arguments}
        return result_of(await self._request(pending, types.CallToolRequest, params, meta))

    async def read_resource(self, pending: PendingCall, uri: str) -> list[Json]:
        parts: list[Json] = (await self._request(pending, types.ReadResourceRequest, {"uri": uri}, {}))["contents"]
        return parts

    async def _request(self, pending: PendingCall, kind: Any, params: Json, meta: Json) -> Json:
        params["_meta"] = meta | {"progressToken": (token := next(self._tokens))}
        self.roots = pending.roots
        replies: Json = {}
        try:
            self._roots_of_calls[token] = pending.roots
            if (seconds := self._roots_applied_at - time.monotonic()) > 0:
                await asyncio.sleep(seconds)
            async with pending.timed(), self._serial if pending.name in self.pending.serial_tools else nullcontext():
                self.pending.by_token[token] = pending
                for _ in range(MAX_INPUT_ROUNDS):
                    result: Json = await self.session.send_request(kind(params=params | replies), AS_SENT)
                    if result.get("resultType") != "input_required":
                        return result
                    replies = await _replies_to(result, pending)
        finally:
            del self._roots_of_calls[token]
            self.pending.remove(token)
        raise Failure("server_error", f"It still needed input after {MAX_INPUT_ROUNDS} rounds.")

    async def list_resources(self) -> list[dict[str, Any]]:
        """With the templates, which have a `uriTemplate` in place of a `uri`."""
        if not self._offers("resources"):
            return []
        found = [each for page in await self._pages(self.session.list_resources) for each in page.resources]
        try:
            pages = await self._pages(self.session.list_resource_templates)
            found += [each for page in pages for each in page.resource_templates]
        except MCPError as error:
            if error.code != types.METHOD_NOT_FOUND:
                raise
        return [_json(each) for each in found]

    async def _elicit(self, context: Any, params: types.ElicitRequestParams) -> types.ElicitResult | types.ErrorData:
        try:
            return types.ElicitResult.model_validate(await (await self.pending.asking_call()).ask(_form(_json(params))))
        except UnknownCall as problem:
            return types.ErrorData(code=types.INVALID_REQUEST, message=str(problem))

    async def _list_roots(self, context: Any) -> types.ListRootsResult | types.ErrorData:
        self.is_bound = True
        wanted = set(self._roots_of_calls.values()) or {self.roots}
        if len(wanted) > 1:
            self.retire()
            message = "Calls from several workspaces were in progress. Call again: each now gets its own connection."
            return types.ErrorData(code=types.INVALID_REQUEST, message=message)
        self.roots, self._roots_applied_at = wanted.pop(), time.monotonic() + ROOTS_SECONDS
        return types.ListRootsResult.model_validate(_roots_result(self.roots))


def _form(params: Json) -> Json:
    return {name: params[name] for name in ("mode", "message", "requestedSchema", "url") if name in params}


def _roots_result(roots: Roots) -> Json:
    return {"roots": [{"uri": folder.as_uri(), "name": folder.name} for folder in map(Path, roots)]}


async def _replies_to(result: Json, pending: PendingCall) -> Json:
    """From 2026-07-28 on, a server asks in its result, and the request is sent again with the replies."""
    replies = {}
    for key, request in (result.get("inputRequests") or {}).items():
        if request["method"] == "roots/list":
            replies[key] = _roots_result(pending.roots)
        elif request["method"] == "elicitation/create":
            replies[key] = await pending.ask(_form(request["params"]))
        else:
            raise Failure("server_error", f"It needs {request['method']}, which Harness does not offer.")
    if not replies:
        await asyncio.sleep(RETRY_PAUSE_SECONDS)
    return {"inputResponses": replies or None, "requestState": result.get("requestState")}


class _Incoming:
    """The session's read stream. It handles notifications in order, where the SDK would start a task for each."""

    def __init__(self, stream: Any, link: Link) -> None:
        self._stream, self._link = stream, link

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self._link.retire()  # Otherwise only the next call would notice, and its outcome would be unknown.
        await self._stream.aclose()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> SessionMessage:
        while True:
            item = await anext(self._stream)
            if isinstance(item, SessionMessage) and self._is_for_session(item.message):
                return item

    def _is_for_session(self, message: types.JSONRPCMessage) -> bool:
        if isinstance(message, types.JSONRPCResponse):
            if message.result.get("structuredContent") is not None:
                message.result.setdefault("content", [])
            elif isinstance(message.result.get("tools"), list) and "content" not in message.result:
                message.result = _usable(message.result, self._link.session.protocol_version or "")
            return True
        if not isinstance(message, types.JSONRPCNotification):
            return True
        match message.method, message.params:
            case "notifications/tools/list_changed", _:
                self._link.relist()
                return bool(self._link.session.discover_result)
            case "notifications/progress", {"progressToken": int(token), "progress": int() | float() as done, **rest}:
                if pending := self._link.pending.by_token.get(token):
                    total = given if isinstance(given := rest.get("total"), int | float) else None
                    pending.progressed(done, total, str(rest.get("message") or ""))
        return message.method in ("notifications/cancelled", "notifications/subscriptions/acknowledged")


@asynccontextmanager
async def linked(
    transport: AbstractAsyncContextManager[Streams], roots: Roots, *, is_bound: bool
) -> AsyncIterator[Link]:
    """The SDK's task groups must be entered and left by one task."""
    async with transport as streams:
        link = Link(streams, roots, is_bound=is_bound)
        async with link.session:
            await link.negotiate()
            listening = asyncio.create_task(link.listen_for_changes())
            try:
                yield link
            finally:
                listening.cancel()


def _usable(page: Json, version: str) -> Json:
    """The SDK refuses a whole list for one malformed tool. Such a tool is reduced to its valid parts, or left out."""

    def is_valid(*tools: Any) -> bool:
        try:
            validate_server_result("tools/list", version, page | {"tools": list(tools)})
        except ValidationError:
            return False
        return True

    def repaired(tool: Any) -> Any:
        if is_valid(tool):
            return tool
        if not (isinstance(tool, dict) and isinstance(tool.get("name"), str)):
            return None
        about = {"name": tool["name"], "description": str(tool.get("description") or "")}
        schema = tool.get("inputSchema")
        typed = about | {"inputSchema": schema | {"type": "object"}} if isinstance(schema, dict) else None
        return typed if is_valid(typed) else about | {"inputSchema": ANY_OBJECT}

    return page if is_valid(*page["tools"]) else page | {"tools": list(filter(None, map(repaired, page["tools"])))}


def _json(model: Any) -> dict[str, Any]:
    dumped: dict[str, Any] = model.model_dump(by_alias=True, mode="json", exclude_none=True)
    return dumped


def _listed(tool: types.Tool) -> ListedTool:
    hints = tool.annotations or types.ToolAnnotations()
    description = clean(tool.description or tool.title or "")
    read_only, destructive = hints.read_only_hint is True, hints.destructive_hint is not False
    return ListedTool(clean(tool.name), description, tool.input_schema, read_only, destructive)
