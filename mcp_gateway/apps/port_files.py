"""Apps that register themselves with a file in `WEBHARNESS_HOME/apps`."""

import asyncio
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness_site.errors import Conflict, Invalid
from harness_site.text import shorten
from mcp_gateway.apps.announcement import Declared, PortFile, is_alive, port_file_folder, port_file_read
from mcp_gateway.apps.app import AppError, Failure, Kind, Status
from mcp_gateway.apps.foreign_schemas import ANY_OBJECT, foreign_parser, plain_schema
from mcp_gateway.apps.pending import PendingCall
from mcp_gateway.apps.relay import MAX_DESCRIPTION_CHARACTERS, MAX_START_SECONDS, RelayedApp, sdk_loaded
from mcp_gateway.capabilities import KNOWN, SECRET_READERS, TIERS, capability_tools
from mcp_gateway.models import ListedTool
from runs.toolkit.tool import Call, Result, Tier, Tool

if TYPE_CHECKING:
    import psutil

RESCAN_SECONDS = 1
PROBE_WAIT_SECONDS = 2
RESTART_POLL_SECONDS = 0.1
FINGERPRINT = "port-file"


class PortFileApp(RelayedApp):
    kind = Kind.PORT_FILE

    def __init__(self, path: Path, file: PortFile, process: "psutil.Process | None") -> None:
        super().__init__(file.bundle_id, file.name or file.bundle_id)
        self.path, self.file, self.process = path, file, process
        self.port, self.timeout_seconds = file.port, file.timeout_ms / 1000
        self._one_at_a_time = asyncio.Lock()
        self._listed: dict[str, ListedTool] = {}
        self._make_tools()
        if not process:
            self.status, self.error = Status.DOWN, self._gone().message

    @property
    def is_gone(self) -> bool:
        return not self.process

    @property
    def is_shared(self) -> bool:
        return self.file.shared

    def _gone(self) -> AppError:
        problem = f"is not running: process {self.file.pid} has ended without removing {self.path}. Start it again."
        return self.error_of("app_unreachable", problem)

    def _make_tools(self) -> None:
        declared = (Declared(each) if isinstance(each, str) else each for each in self.file.capabilities)
        self.tools = {each.name: self._tool(each) for each in declared if self.process}

    def _served(self, capability: str) -> ListedTool:
        """An app may spell `vault.read` as `vault_read`, since many hosts refuse a dot."""
        listed = self._listed.get(capability) or self._listed.get(capability.replace(".", "_"))
        return listed or ListedTool(capability, "", ANY_OBJECT)

    def _tool(self, declared: Declared) -> Tool:
        served, known = self._served(declared.name), KNOWN.get(declared.name)
        if self.file.hosted and known and known.name == "mcp.call":
            relay = capability_tools(self.bundle_id, [known.name])[0]
            return dataclasses.replace(relay, tier=_strictest(declared.tier, known.tier))
        plain = plain_schema(served.schema)
        return Tool(
            app=self.bundle_id,
            name=declared.name,
            description=known.description if known else shorten(served.description, MAX_DESCRIPTION_CHARACTERS),
            schema=known.schema if known and not plain["properties"] else plain,
            parse=foreign_parser(served.schema, plain),
            handler=functools.partial(_call, self.bundle_id, declared.name),
            tier=_strictest(declared.tier, TIERS.get(declared.name)),
            tags=known.tags if known else (),
            read_only=known.read_only if known else served.read_only,
            must_ask=known.must_ask if known and self.file.hosted else None,
            returns_secret=declared.name in SECRET_READERS,
            fingerprint=FINGERPRINT,
        )

    async def call(self, call: Call, capability: str, arguments: dict[str, Any]) -> Result:
        if not self.is_connected:
            await self.connect()
            arguments = self.tools[capability].parse(arguments)  # Only now is its schema known.
        pending = PendingCall(call, self.bundle_id, self._served(capability).name, self.timeout_seconds)
        async with self._one_at_a_time:
            return await self.use(lambda link: link.call_tool(pending, arguments))

    async def look_for(self, capability: str) -> Tool | None:
        self.check_can_connect()
        return None

    async def refresh(self) -> None:
        await self.connect_within(0 if self.error else PROBE_WAIT_SECONDS)

    async def restart(self) -> None:
        problem = "Harness did not launch it. Quit it and start it again."
        if self.file.hosted and not (problem := await self._ask_to_restart()):
            deadline = time.monotonic() + MAX_START_SECONDS
            while time.monotonic() < deadline:
                if (app := (await port_file_apps()).get(self.bundle_id)) and app.file.token != self.file.token:
                    return
                await asyncio.sleep(RESTART_POLL_SECONDS)
            raise self.error_of("app_unreachable", "has stopped and did not restart. See its terminal for the cause.")
        raise Conflict(f"Cannot restart {self.bundle_id}: {problem}", code="cannot_restart", bundleId=self.bundle_id)

    async def _ask_to_restart(self) -> str:
        """Returns the app's reason for refusing, or an empty string."""
        await sdk_loaded()
        import httpx2

        from mcp_gateway.apps.transports import http_client

        self.check_can_connect()
        headers = {"Authorization": f"Bearer {self.file.token}"}
        try:
            async with http_client(headers=headers, timeout=self.timeout_seconds) as client:
                answer = await client.post(f"http://127.0.0.1:{self.port}/restart")
            return "" if answer.is_success else str(answer.json()["error"]["message"])
        except (httpx2.HTTPError, ValueError, LookupError, TypeError):
            return "it does not answer. Quit it and start it again."

    def check_can_connect(self) -> None:
        if not is_alive(self.process):
            raise self._gone()

    def transport(self, ended: Callable[[str], None]) -> AbstractAsyncContextManager[Any]:
        from mcp_gateway.apps import transports

        # Once the process has ended, any program may own its port, so the token must not be sent.
        headers, may_send = {"Authorization": f"Bearer {self.file.token}"}, lambda: is_alive(self.process)
        return transports.http(f"http://127.0.0.1:{self.port}/mcp", headers, log=self.log, may_send=may_send)

    async def on_tools_listed(self, tools: list[ListedTool]) -> None:
        self._listed = {tool.name: tool for tool in tools}
        self._make_tools()

    def secrets(self) -> Iterable[str]:
        return [self.file.token]

    def advice(self, failure: Failure) -> str:
        stale = f"The token in {self.path} is out of date. " if failure.code == "unauthorized" else ""
        return f"{stale}Restart the app."


def _strictest(*tiers: Tier | None) -> Tier:
    return max(filter(None, tiers), key=lambda tier: tier.rank, default=Tier.DANGEROUS)


async def _call(bundle_id: str, capability: str, call: Call, arguments: dict[str, Any]) -> Result:
    """Finds the app again: it may have restarted, on another port, while the call waited for consent."""
    app = (await port_file_apps()).get(bundle_id)
    if not app or capability not in app.tools:
        message = f"{bundle_id} is no longer running with {capability}. Start it again."
        raise AppError(message, code="app_unreachable", bundleId=bundle_id)
    with app.limit:
        return await app.call(call, capability, arguments)


def _stamp(path: str | Path) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_ctime_ns, status.st_size


class _Scan:
    def __init__(self, earlier: dict[str, PortFileApp]) -> None:
        """Blocks. An app whose file and process are the same keeps its connection."""
        self.at, self.stamps = time.monotonic(), {str(port_file_folder()): _stamp(port_file_folder())}
        self.apps: dict[str, PortFileApp] = {}
        self.problems: list[str] = []
        found = []
        for path in sorted(port_file_folder().glob("[!.]*.[jJ][sS][oO][nN]")):
            self.stamps[str(path)] = _stamp(path)
            try:
                found.append((path, *port_file_read(path)))
            except Invalid as error:
                self.problems.append(error.message)
            except OSError as error:
                self.problems.append(f"{path} cannot be read: {error.strerror}.")
        for path, file, process in sorted(found, key=lambda each: (not each[2], each[0].stem != each[1].bundle_id)):
            if first := self.apps.get(file.bundle_id):
                self.problems.append(f"{path} is ignored: {first.path} is {file.bundle_id} too.")
            elif (old := earlier.get(file.bundle_id)) and (old.file, old.process) == (file, process):
                self.apps[file.bundle_id] = old
            else:
                self.apps[file.bundle_id] = PortFileApp(path, file, process)

    @property
    def is_fresh(self) -> bool:
        """Checked at each call, so that a new app is found at once. `stat` is too quick to need a thread."""
        is_recent = time.monotonic() - self.at < RESCAN_SECONDS
        return is_recent and all(_stamp(path) == stamp for path, stamp in self.stamps.items())


_scan: _Scan | None = None


async def port_file_apps(*, rescan: bool = False) -> dict[str, PortFileApp]:
    """By bundleId, including those whose process has ended."""
    global _scan
    if rescan or not (_scan and _scan.is_fresh):
        base = _scan
        scan = await asyncio.to_thread(_Scan, base.apps if base else {})
        if _scan is not base:  # Another scan finished first. Two objects for one app would each have their own lock.
            return await port_file_apps()
        _scan = scan
        for name, app in base.apps.items() if base else ():
            if scan.apps.get(name) is not app:
                app.retire()
    return _scan.apps


def port_file_problems() -> list[str]:
    """The problems that the latest scan found."""
    return _scan.problems if _scan else []
