"""Configured MCP servers as apps: this process's view of the `Server` rows, and their tools."""

import asyncio
import functools
import hashlib
import math
import os
import re
import shutil
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import Any

from harness_site import home
from harness_site.db import bus, db, lock_rows, transaction
from harness_site.db.memo import Memo
from harness_site.errors import Conflict, Forbidden
from harness_site.text import shorten
from mcp_gateway.apps.app import AppError, Failure, Kind, Roots, Status
from mcp_gateway.apps.declared import servers_load
from mcp_gateway.apps.foreign_schemas import foreign_parser, plain_schema
from mcp_gateway.apps.pending import PendingCall
from mcp_gateway.apps.relay import MAX_DESCRIPTION_CHARACTERS, MAX_START_SECONDS, RelayedApp
from mcp_gateway.apps.roots import folders_named, roots_of
from mcp_gateway.capabilities import SECRET_READERS
from mcp_gateway.models import ListedTool, Server, ToolRule
from runs.agent.blocks import for_session
from runs.agent.session import RunSession
from runs.policy.grants import grants_forget
from runs.toolkit.registry import CHANGED_TOPIC, SERVER_PREFIX
from runs.toolkit.tool import Call, Result, Tool
from runs.workspace.sandbox import Launch, child_environment

# Hosts put up to 18 characters before a tool's name, and allow 64.
MAX_CATALOG_NAME_CHARACTERS = 46
KEPT_NAME_CHARACTERS = MAX_CATALOG_NAME_CHARACTERS - 9  # The rest is an underscore and a hash.
FIRST_LIST_SECONDS = 4
RELIST_AFTER_USE_SECONDS = 2
RESTARTS_WITHOUT_PAUSE = 2
MAX_PAUSE_SECONDS = 60


def launch_of(server: Server) -> Launch | None:
    """None if there is no such program."""
    variables = child_environment()
    folders = f"{server.search_path}{os.pathsep}{variables['PATH']}".split(os.pathsep)
    variables |= {"PATH": os.pathsep.join(dict.fromkeys(filter(os.path.isabs, folders))), **server.env}
    folder, command = server.cwd or str(Path.home()), os.path.expanduser(server.command)
    if "/" in command:
        command = os.path.join(folder, command)
    if not (program := shutil.which(command, path=variables["PATH"])):
        return None
    return Launch(
        argv=[program, *server.args],
        folder=folder,
        variables=variables,
        rules=None,
        network=True,
        abi=0,
        stand_ins=[],
        files={},
        links={},
    )


class ServerApp(RelayedApp):
    kind = Kind.SERVER

    def __init__(self, server: Server) -> None:
        super().__init__(server.name, server.name)
        self.server, self.timeout_seconds = server, server.timeout_seconds
        self.challenge: Any = None
        self.clashes: list[str] = []
        self.fixed_roots = folders_named(server)
        self._tools_source: object = None
        self._relist_at = 0.0

    @property
    def is_shared(self) -> bool:
        return self.server.shared

    def update(self, server: Server, taken: Counter[str]) -> None:
        """Apply the current row. `taken` counts the catalog names of all servers' tools."""
        if server.connection != self.server.connection:
            self.close()
            self.failures, self.fixed_roots = 0, folders_named(server)
        self.server, self.timeout_seconds = server, server.timeout_seconds
        if not self.is_connected:
            self.status, self.error = _stored_status(server), server.error
        names = {tool.name: _catalog_name(server.name, tool.name, taken) for tool in _tools_of(server)}
        source = (names, server.tools, server.rules, server.tier, server.enabled, server.fingerprint)
        if source != self._tools_source:
            self._tools_source = source
            self.tools = {tool.name: self._tool(tool, names[tool.name]) for tool in _tools_of(server)}
            self.clashes = [
                f"{tool.full_name} and another tool would both be {flat}, so runs call this one {tool.catalog_name}."
                for tool in self.tools.values()
                if taken[flat := _flat_name(server.name, tool.name)] > 1
            ]

    def _tool(self, listed: ListedTool, catalog_name: str) -> Tool:
        server, schema = self.server, plain_schema(listed.schema)
        rule = server.rules.get(listed.name, ToolRule())
        return Tool(
            app=server.name,
            name=listed.name,
            catalog_name=catalog_name,
            description=shorten(listed.description, MAX_DESCRIPTION_CHARACTERS),
            schema=schema,
            parse=foreign_parser(listed.schema, schema),
            handler=functools.partial(self._call, listed.name, server.fingerprint),
            tier=server.tier_of(listed),
            tags=("mcp", server.name),
            read_only=listed.read_only,
            deferred=True,
            returns_secret=listed.name in SECRET_READERS,
            enabled=server.enabled and rule.enabled,
            fingerprint=server.fingerprint,
        )

    async def _call(self, name: str, fingerprint: str, call: Call, arguments: dict[str, Any]) -> Result:
        # A call may have waited a day for consent, which applied to the server's earlier configuration.
        now = self.tools.get(name) if (await servers_known()).get(self.bundle_id) is self else None
        if not (now and now.enabled and now.fingerprint == fingerprint):
            raise self.error_of("app_unreachable", "was changed while this call waited, so it was not sent.")
        pending = await self.pending(call, name)
        try:
            with self.limit:
                result = await self.use(lambda link: link.call_tool(pending, arguments), pending.roots)
        except AppError as error:
            if not (error.blocks and isinstance(call.session, RunSession)):
                raise
            result = Result(f"Error: {error.message}", error.blocks, failed=True)
        finally:
            self._relist_soon()
        return await for_session(call, result)

    async def pending(self, call: Call, name: str) -> PendingCall:
        roots: Roots = self.fixed_roots or await roots_of(call.caller)
        return PendingCall(call, self.bundle_id, name, self.timeout_seconds, roots)

    def _relist_soon(self) -> None:
        """A server may report changes only in the newer protocol version, even if the link uses the older one."""
        if (now := time.monotonic()) >= self._relist_at:
            self._relist_at = now + RELIST_AFTER_USE_SECONDS
            asyncio.get_running_loop().call_later(RELIST_AFTER_USE_SECONDS, self.relist)

    async def look_for(self, capability: str) -> Tool | None:
        if self.is_connected:
            await self.on_tools_listed(await self.use_with_timeout(lambda link: link.list_tools()))
        await self.connect()
        return self.tools.get(capability)

    async def refresh(self) -> None:
        if self.is_connected:
            self._relist_soon()
        elif not self.server.is_listed:
            # Wait only on the first attempt, so that an unresponsive server causes a delay only once.
            await self.connect_within(0 if self.error else FIRST_LIST_SECONDS)

    async def reconnect(self) -> None:
        await self.close_and_wait()
        self.failures = 0
        await self.connect()

    async def restart(self) -> None:
        await self.reconnect()
        if self.server.url:
            message = f"Harness did not launch {self.bundle_id}, so it cannot restart it. It has reconnected."
            raise Conflict(message, code="cannot_restart", bundleId=self.bundle_id)

    def check_can_connect(self) -> None:
        if not self.server.enabled:
            raise Forbidden(f"The owner has switched {self.bundle_id} off.", code="tool_disabled")
        if self.server.command and self.failures > RESTARTS_WITHOUT_PAUSE:
            pause = min(MAX_PAUSE_SECONDS, 2 ** (self.failures - RESTARTS_WITHOUT_PAUSE - 1))
            if (left := self.failed_at + pause - time.monotonic()) > 0:
                problem = (
                    f"keeps failing, and is not started again for {left + 0.5:.0f} s. The last error: {self.error}"
                )
                raise self.error_of("app_unreachable", problem, retryAfterMs=round(left * 1000))

    def transport(self, ended: Callable[[str], None]) -> AbstractAsyncContextManager[Any]:
        from mcp_gateway.apps import oauth, transports

        server = self.server
        if server.url:
            auth = oauth.auth_for(server) if server.signs_in else None
            return transports.http(server.url, server.headers, log=self.log, auth=auth, sse=server.sse)
        if not (launch := launch_of(server)):
            raise Failure("app_unreachable", f"there is no program {server.command!r} on its PATH")
        return transports.child(launch, log=self.log, ended=ended)

    def secrets(self) -> Iterable[str]:
        headers = self.server.headers.values()
        return [*self.server.env.values(), *headers, *(value.rpartition(" ")[2] for value in headers)]

    def advice(self, failure: Failure) -> str:
        if failure.needs_sign_in:
            return f"The owner can sign in with: {home.command('server', 'sign-in', self.bundle_id)}"
        return "Check its headers." if failure.code == "unauthorized" else "Harness tries again at the next call."

    async def on_tools_listed(self, tools: list[ListedTool]) -> None:
        await self._record(tools=tools, tools_fingerprint=self.server.fingerprint, error="", needs_sign_in=False)

    async def on_failure(self, failure: Failure, error: AppError) -> None:
        self.challenge = failure.challenge
        await self._record(error=error.message, needs_sign_in=failure.needs_sign_in)

    async def _record(self, **fields: Any) -> None:
        """Store these fields, for other processes and the next start."""
        if not self.server.pk:  # It is being tested before it is added.
            vars(self.server).update(fields)
            return
        if any(getattr(self.server, name) != value for name, value in fields.items()):
            await db(_store, self.server.pk, fields)
        self.update((await servers_known()).get(self.bundle_id, self).server, _taken)


def _stored_status(server: Server) -> Status:
    if not server.enabled:
        return Status.OFF
    if not server.error:
        return Status.IDLE
    return Status.NEEDS_SIGN_IN if server.needs_sign_in else Status.DOWN


def _tools_of(server: Server) -> list[ListedTool]:
    return server.tools if server.is_listed else []


def _flat_name(server: str, tool: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", f"{SERVER_PREFIX}{server}_{tool}")


def _catalog_name(server: str, tool: str, taken: Counter[str]) -> str:
    """Neither of two tools that clash keeps the plain name, so a call by that name cannot reach the wrong one."""
    if len(flat := _flat_name(server, tool)) <= MAX_CATALOG_NAME_CHARACTERS and taken[flat] <= 1:
        return flat
    return f"{flat[:KEPT_NAME_CHARACTERS]}_{hashlib.sha256(f'{server} {tool}'.encode()).hexdigest()[:8]}"


def grants_expire(old: Server, new: Server) -> None:
    """A grant ends when its server is replaced, or its tool's tier is raised. In a transaction."""
    before = {tool.name: old.tier_of(tool).rank for tool in old.tools}
    if old.fingerprint != new.fingerprint:
        grants_forget(fingerprint=old.fingerprint)
    elif raised := [tool for tool in new.tools if new.tier_of(tool).rank > before.get(tool.name, math.inf)]:
        grants_forget(fingerprint=old.fingerprint, tools=[f"{new.name}.{tool.name}" for tool in raised])


@transaction()
def _store(id: int, fields: dict[str, Any]) -> None:
    lock_rows(Server, [id])
    row = Server.objects.filter(id=id)
    if old := row.first():
        row.update(**fields)
        grants_expire(old, row.get())
    bus.publish(CHANGED_TOPIC)


_rows: Memo[None, list[Server]] = Memo(lambda _: servers_load(), topic=CHANGED_TOPIC)
_rows_seen: list[Server] | None = None
_apps: dict[str, ServerApp] = {}
_taken: Counter[str] = Counter()


async def servers_known() -> dict[str, ServerApp]:
    """Every tenant's, by name. A server that has been changed or removed is stopped."""
    global _rows_seen, _apps, _taken
    if (rows := await _rows.aget(None)) is not _rows_seen:
        _rows_seen, before = rows, dict(_apps)
        _apps = {row.name: before.pop(row.name) if row.name in before else ServerApp(row) for row in rows}
        _taken = Counter(_flat_name(row.name, tool.name) for row in rows for tool in _tools_of(row))
        for row in rows:
            _apps[row.name].update(row, _taken)
        for removed in before.values():
            removed.close()
    return _apps


async def servers_list_untried(apps: Iterable[ServerApp], wanted: Sequence[str] = ()) -> None:
    """Ask the servers that have never been tried for their tools. Wait longer for one that may have a `wanted` tool."""

    def seconds(app: ServerApp) -> float:
        prefix = _flat_name(app.bundle_id, "")[:KEPT_NAME_CHARACTERS]
        return MAX_START_SECONDS if any(name.startswith(prefix) for name in wanted) else FIRST_LIST_SECONDS

    if new := [app for app in apps if app.status is Status.IDLE and not app.server.is_listed]:
        await asyncio.gather(*(app.connect_within(seconds(app)) for app in new))


async def servers_refresh() -> None:
    await servers_list_untried((await servers_known()).values())
