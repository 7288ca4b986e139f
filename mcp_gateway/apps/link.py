"""One session with an MCP server, through the official client, and what its failures mean. Slow to import."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

import httpx2
import mcp_types as types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.client.session import ClientSession
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from harness_site import home
from harness_site.text import clean, json_decode
from mcp_gateway.apps.app import DEPTH_KEY, IDENTITY_KEY, TEXT_IS_JSON, Failure
from mcp_gateway.apps.foreign_schemas import ANY_OBJECT
from mcp_gateway.apps.transports import Refused, Streams, TooLong
from mcp_gateway.models import ListedTool
from runs.toolkit.tool import Result

MAX_PAGES = 100
CLIENT = types.Implementation(name="harness", version="1.0.0")

# It logs a traceback, with the message's text, for each fault of a server. Those are reported to the caller instead.
for _name in ("mcp", "client"):
    logging.getLogger(_name).setLevel(logging.CRITICAL)


class Link:
    def __init__(self, session: ClientSession) -> None:
        self.session = session
        self.calls = 0
        self.is_retired = False
        """It takes no more calls, and is closed once those under way have ended."""
        self.tools_changed = False
        self.woken = asyncio.Event()

    def retire(self) -> None:
        self.is_retired = True
        self.woken.set()

    @property
    def is_harness(self) -> bool:
        return bool(self.session.server_info and self.session.server_info.title == "Harness")

    @property
    def may_be_ourselves(self) -> bool:
        """Only a daemon says which Harness it is. A bridge cannot, since it shakes hands without one."""
        greeting = self.session.initialize_result
        identity = (greeting.meta or {}).get(IDENTITY_KEY) if greeting else None
        return self.is_harness and identity in (None, home.identity())

    async def greet(self) -> None:
        """The handshake first: some servers ignore or quit on anything else, and none does so on `initialize`."""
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

    async def list_tools(self) -> list[ListedTool]:
        try:
            pages = await self._pages(self.session.list_tools)
        except MCPError as error:
            has_tools = self._offers("tools") and error.code != types.METHOD_NOT_FOUND
            if has_tools or failure_of(error).code != "server_error":
                raise
            return []
        return list({tool.name: _listed(tool) for page in pages for tool in page.tools}.values())

    async def call_tool(self, name: str, arguments: dict[str, Any], seconds: float, depth: int = 0) -> Result:
        meta: Any = {DEPTH_KEY: depth + 1} if self.is_harness else None
        result = await self.session.call_tool(name, arguments, seconds, meta=meta)
        text = clean("\n".join(block.text for block in result.content if block.type == "text"))
        blocks = tuple(_json(block) for block in result.content if block.type != "text")
        if result.is_error:
            raise Failure("server_error", text or str(result.structured_content or "It gave no reason."), blocks=blocks)
        if (result.meta or {}).get(TEXT_IS_JSON):
            return Result(json_decode(text), blocks)
        return Result(text if result.structured_content is None else result.structured_content, blocks)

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

    async def read_resource(self, uri: str) -> list[dict[str, Any]]:
        return [_json(part) for part in (await self.session.read_resource(uri)).contents]


@asynccontextmanager
async def linked(transport: AbstractAsyncContextManager[Streams]) -> AsyncIterator[Link]:
    """The SDK's task groups must be entered and left by one task."""

    async def hear(message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            link.tools_changed = True
            link.woken.set()

    class Dispatcher(JSONRPCDispatcher[Any]):
        async def run(self, *arguments: Any, **options: Any) -> None:
            await super().run(*arguments, **options)
            link.retire()  # Its stream has ended. A session would say so only to the next call, as if it were lost.

        async def send_raw_request(self, method: str, *arguments: Any, **options: Any) -> dict[str, Any]:
            result = await super().send_raw_request(method, *arguments, **options)
            if method == "tools/list" and isinstance(result.get("tools"), list):
                return _usable(result, link.session.protocol_version or "")
            return {"content": []} | result if result.get("structuredContent") is not None else result

    async with transport as streams:
        options: dict[str, Any] = {"client_info": CLIENT, "message_handler": hear, "validate_tool_results": False}
        link = Link(ClientSession(dispatcher=Dispatcher(*streams), **options))
        async with link.session:
            await link.greet()
            yield link


def _usable(page: dict[str, Any], version: str) -> dict[str, Any]:
    """The SDK refuses a whole list for one malformed tool. Such a tool is cut down to what can be used, or left out."""

    def is_valid(tool: Any) -> bool:
        try:
            validate_server_result("tools/list", version, page | {"tools": [tool]})
        except ValidationError:
            return False
        return True

    def mended(tool: Any) -> Any:
        if is_valid(tool):
            return tool
        if not (isinstance(tool, dict) and isinstance(tool.get("name"), str)):
            return None
        about = {"name": tool["name"], "description": str(tool.get("description") or "")}
        schema = tool.get("inputSchema")
        typed = about | {"inputSchema": schema | {"type": "object"}} if isinstance(schema, dict) else None
        return typed if is_valid(typed) else about | {"inputSchema": ANY_OBJECT}

    return page | {"tools": list(filter(None, map(mended, page["tools"])))}


def _json(model: Any) -> dict[str, Any]:
    dumped: dict[str, Any] = model.model_dump(by_alias=True, mode="json", exclude_none=True)
    return dumped


def _listed(tool: types.Tool) -> ListedTool:
    hints = tool.annotations or types.ToolAnnotations()
    description = clean(tool.description or tool.title or "")
    read_only, destructive = hints.read_only_hint is True, hints.destructive_hint is not False
    return ListedTool(clean(tool.name), description, tool.input_schema, read_only, destructive)


def failure_of(error: BaseException) -> Failure:
    """What an exception out of the SDK says of the server."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    match error:
        case Failure():
            return error
        case TimeoutError() | RequestTimeoutError():
            return Failure("timeout")
        case AuthorizationRequiredError():
            return Failure(
                "unauthorized", "it asks for a sign-in", status=401, needs_sign_in=True, challenge=error.challenge
            )
        case OAuthError():
            return Failure("unauthorized", f"the sign-in failed ({error})", status=401)
        case Refused(status=401 | 403):
            return Failure("unauthorized", f"it answered HTTP {error.status}", status=error.status)
        case Refused():
            # The protocol's answer to a session that a restart has lost is 404. Many servers say 400.
            is_lost = error.status in (400, 404) and "mcp-session-id" in error.request.headers
            return Failure("server_error", error.body or str(error), status=error.status, undelivered=is_lost)
        case TooLong():
            return Failure("invalid_response", str(error))
        case httpx2.ConnectError() | httpx2.ConnectTimeout() | httpx2.ProxyError():
            return Failure("app_unreachable", f"cannot connect ({error or 'timed out'})", undelivered=True)
        case ConnectionClosedError() | httpx2.HTTPError() | OSError():
            return Failure("app_unreachable", "the connection was lost")
        case MCPError() if error.code == types.PARSE_ERROR:
            return Failure("invalid_response", "it is not valid JSON-RPC")
        case MCPError() if error.message.startswith(("Unexpected content type", "SSE stream failed")):
            return Failure("invalid_response", error.message)
        case MCPError():
            return Failure("server_error", clean(error.message))
        case ValidationError():
            first = error.errors()[0]
            return Failure("invalid_response", f"{'.'.join(map(str, first['loc']))}: {first['msg']}")
    return Failure("invalid_response", str(error) or type(error).__name__)
