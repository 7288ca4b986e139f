"""Serve a manifest's capabilities from a process of their own, as an app that the gateway finds by its port-file.

The gateway asks for consent. Here, as with any such app, a call needs only the port-file's token.
"""

import asyncio
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness_site import home
from harness_site.auth.caller import Caller, Scope
from harness_site.config import config
from harness_site.errors import Conflict, Forbidden, HarnessError, Invalid, MethodNotAllowed, NotFound, Unauthorized
from harness_site.serving.consumers import Message, Receive, RequestConsumer, Send
from harness_site.text import Json, json_text
from mcp_gateway.apps.announcement import Declared, PortFile, port_file_folder
from mcp_gateway.apps.app import TEXT_IS_JSON
from mcp_gateway.capabilities import capability_tools
from mcp_gateway.capabilities.base import data_folder
from mcp_gateway.manifests.manifest import manifest_read
from mcp_gateway.server import rpc, surfaces
from mcp_gateway.server.connection import Channel, Connection, Request
from mcp_gateway.server.consumer import JSON_TYPE, headers_mirrored
from mcp_gateway.server.protocol import Server
from runs.toolkit.tool import Call, Result, Session

FLUSH_SECONDS = 0.05


class HostedApp(Server):
    def __init__(self, path: Path) -> None:
        manifest = manifest_read(path)
        surface = surfaces.Surface(name=manifest.bundle_id, version="1.0.0", instructions=manifest.name)
        super().__init__(surface, {"tools/list": self.list_tools, "tools/call": self.call_tool})
        del self.info["title"]  # The gateway recognises another Harness by its title.
        self.path, self.manifest = path, manifest
        self.stopping = asyncio.Event()
        self.will_restart = False
        self.token = secrets.token_urlsafe(32)
        self.tools = {tool.name: tool for tool in capability_tools(manifest.bundle_id, manifest.tiers)}

    def offers(self) -> Json:
        return {"tools": {}}

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await _Consumer(self)(scope, receive, send)

    async def list_tools(self, request: Request) -> Json:
        return surfaces.tool_page(request, self.surface, list(self.tools.values()))

    async def call_tool(self, request: Request) -> Json:
        if not (tool := self.tools.get(name := request.text("name"))):
            raise surfaces.unknown_tool(name, self.tools)
        call = Call(request.caller, request.connection.session)
        try:
            if tool.name == "mcp.call":
                raise Forbidden("Only the gateway can ask for the target's consent. Send mcp.call through wh_call.")
            result = Result.of(await tool.handler(call, tool.parse(request.params.get("arguments"))))
        except HarnessError as error:
            return surfaces.content(Result(error.message, failed=True))
        return surfaces.content(result) | {"_meta": {TEXT_IS_JSON: not isinstance(result.value, str)}}

    @contextmanager
    def announced(self, port: int) -> Iterator[Path]:
        """Hold the app's lock, and keep its port-file, until the block ends."""
        bundle_id = self.manifest.bundle_id
        entry = PortFile(
            bundle_id=bundle_id,
            name=self.manifest.name,
            port=port,
            token=self.token,
            pid=os.getpid(),
            capabilities=tuple(Declared(name, tier) for name, tier in self.manifest.tiers.items()),
            timeout_ms=self.manifest.timeout_ms,
            hosted=True,
        )
        port_file = port_file_folder() / f"{bundle_id}.json"
        with (data_folder(bundle_id) / "running.lock").open("ab") as lock:
            if not home.try_lock(lock):
                raise Conflict(f"{bundle_id} is already running. {port_file} names its process.")
            try:
                for folder in (config.webharness_home, port_file.parent):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                home.write_private(port_file, json_text(entry))
            except OSError as error:
                raise Invalid(f"Cannot write {port_file}: {error.strerror}.") from None
            try:
                yield port_file
            finally:
                port_file.unlink(missing_ok=True)


class _Consumer(RequestConsumer):
    def __init__(self, app: HostedApp) -> None:
        self.app = app

    async def handle(self, body: bytes) -> None:
        if not secrets.compare_digest(self.headers.get(b"authorization", b""), f"Bearer {self.app.token}".encode()):
            raise Unauthorized("Send the token in this app's port-file.")
        if (self.scope["method"], self.scope["path"]) == ("POST", "/restart"):
            await asyncio.to_thread(manifest_read, self.app.path)  # With a broken manifest, the app could not restart.
            await self.send_whole(202, b"")
            self.app.will_restart = True
            asyncio.get_running_loop().call_later(FLUSH_SECONDS, self.app.stopping.set)
            return
        if self.scope["path"].removesuffix("/") != "/mcp":
            raise NotFound("This app serves only /mcp.")
        if self.scope["method"] != "POST":
            raise MethodNotAllowed("This route takes POST.")
        caller = Caller(key=self.app.manifest.bundle_id, scopes=frozenset({Scope.TOOLS_CALL}))
        channel = Channel(Connection(Session()), caller, None, headers_mirrored(self.headers))
        try:
            response = await self.app.handle(rpc.decode(body), channel)
        except rpc.RpcError as error:
            await self.send_whole(400, rpc.encode(error.response()), [JSON_TYPE])
        else:
            await self.send_whole(200 if response else 202, rpc.encode(response) if response else b"", [JSON_TYPE])
