"""MCP hosts for tests: the official client, and a raw one for what it will not send. Both check all they receive."""

import asyncio
import itertools
import json
import sys
from contextlib import asynccontextmanager

import httpx2

from tests.support.daemon import BIN, SECONDS
from tests.support.mcp_schemas import HANDSHAKE, STATELESS, check

VERSION_KEY = "io.modelcontextprotocol/protocolVersion"


def script(name):
    return str(BIN / name)


class Host:
    def __init__(self, era=HANDSHAKE, name="tests", capabilities=None):
        self.era, self.info, self.capabilities = era, {"name": name, "version": "1"}, capabilities or {}
        self.received = []
        self._unread = []
        self._methods = {}
        self._ids = itertools.count(1)
        self._arrived = asyncio.Event()

    def _receive(self, message):
        self.received.append(message)
        self._unread.append(message)
        self._arrived.set()

    def check_all(self):
        for received in self.received:
            for message in received if isinstance(received, list) else [received]:
                check(message, self.era, self._methods.get(message.get("id")))

    async def next(self, method=None, *, where=None):
        """The oldest unread message of that method, or of which `where` holds."""
        async with asyncio.timeout(SECONDS):
            while True:
                for message in self._unread:
                    if where(message) if where else message.get("method") == method:
                        self._unread.remove(message)
                        return message
                self._arrived.clear()
                await self._arrived.wait()

    def message(self, method, params=None):
        params = dict(params or {})
        if self.era == STATELESS:
            params["_meta"] = {
                VERSION_KEY: STATELESS,
                "io.modelcontextprotocol/clientInfo": self.info,
                "io.modelcontextprotocol/clientCapabilities": self.capabilities,
            } | params.get("_meta", {})
        self._methods[id := next(self._ids)] = method
        return {"jsonrpc": "2.0", "id": id, "method": method, "params": params}

    async def begin(self, method, params=None):
        """Send a request and return its id, without waiting for the response."""
        await self.send(message := self.message(method, params))
        return message["id"]

    async def response(self, id):
        return await self.next(where=lambda message: message.get("id") == id and "method" not in message)

    async def request(self, method, params=None):
        return await self.response(await self.begin(method, params))

    async def result(self, method, params=None):
        response = await self.request(method, params)
        assert "result" in response, response
        return response["result"]

    async def notify(self, method, params=None):
        await self.send({"jsonrpc": "2.0", "method": method, "params": params or {}})

    async def reply(self, request, **result):
        await self.send({"jsonrpc": "2.0", "id": request["id"], "result": result})

    async def greet(self):
        if self.era == STATELESS:
            return await self.result("server/discover")
        hello = {"protocolVersion": self.era, "capabilities": self.capabilities, "clientInfo": self.info}
        result = await self.result("initialize", hello)
        await self.notify("notifications/initialized")
        return result

    async def call(self, tool, /, **arguments):
        """The value of a call that must succeed."""
        result = await self.result("tools/call", {"name": tool, "arguments": arguments})
        assert not result.get("isError"), result
        return value(result)

    async def failure(self, tool, /, **arguments):
        """The error of a call that must fail."""
        result = await self.result("tools/call", {"name": tool, "arguments": arguments})
        assert result["isError"], result
        return value(result)["error"]


def value(result):
    """What a tool returned. A host may show its model either form, so they must agree."""
    text = result["content"][0]["text"]
    if "structuredContent" not in result:
        return text
    assert json.loads(text) == result["structuredContent"]
    return result["structuredContent"]


class StdioHost(Host):
    process = None

    async def send(self, message):
        await self.send_raw(json.dumps(message, ensure_ascii=False).encode())

    async def send_raw(self, data):
        self.process.stdin.write(data + b"\n")
        await self.process.stdin.drain()

    async def listen(self):
        """Notifications need no stream of their own here."""

    async def read(self):
        async for line in self.process.stdout:
            (text,) = line.decode().splitlines()  # Which also ends a line at U+2028, as some hosts do.
            self._receive(json.loads(text))

    async def cancel(self, id):
        await self.notify("notifications/cancelled", {"requestId": id})


@asynccontextmanager
async def stdio_host(command, env, *, cwd="/", greet=True, **options):
    host = StdioHost(**options)
    pipe = asyncio.subprocess.PIPE
    host.process = await asyncio.create_subprocess_exec(
        *command, env=env, cwd=cwd, stdin=pipe, stdout=pipe, limit=2**25
    )
    reader = asyncio.create_task(host.read())
    try:
        host.greeting = await host.greet() if greet else None
        yield host
    finally:
        host.process.stdin.close()
        try:
            await asyncio.wait_for(host.process.wait(), SECONDS)
        finally:
            if host.process.returncode is None:
                host.process.kill()
            await reader
    assert host.process.returncode == 0
    host.check_all()


class HttpHost(Host):
    def __init__(self, http, url, **options):
        super().__init__(**options)
        self.http, self.url = http, url
        self.exchanges = {}

    def headers(self, message):
        if self.era != STATELESS or not {"method", "id"} <= message.keys():
            return {"mcp-protocol-version": self.era}
        params = message["params"]
        name = params.get("name") or params.get("uri") or params.get("taskId")
        return {"mcp-protocol-version": params["_meta"][VERSION_KEY], "mcp-method": message["method"]} | (
            {"mcp-name": name} if name else {}
        )

    async def _read(self, response):
        try:
            if session := response.headers.get("mcp-session-id"):
                self.http.headers["mcp-session-id"] = session
            if response.headers.get("content-type", "").startswith("text/event-stream"):
                async for event in httpx2.EventSource(response, max_event_size=None):
                    self._receive(event.json())
            elif await response.aread():
                self._receive(response.json())
        finally:
            await response.aclose()

    async def _post(self, message):
        request = self.http.build_request("POST", self.url, json=message, headers=self.headers(message))
        await self._read(await self.http.send(request, stream=True))

    async def send(self, message):
        if "method" in message and "id" in message:
            self.exchanges[message["id"]] = asyncio.create_task(self._post(message))
        else:
            await self._post(message)

    async def send_raw(self, data):
        await self._read(await self.http.post(self.url, content=data))

    async def listen(self, refusable=False):
        """Open the GET stream, and return the task that reads it."""
        response = await self.http.send(self.http.build_request("GET", self.url), stream=True)
        if refusable and response.status_code == 429:
            return await response.aclose()
        assert response.status_code == 200
        self.exchanges[response] = asyncio.create_task(self._read(response))
        return self.exchanges[response]

    async def cancel(self, id):
        if self.era == STATELESS:
            self.exchanges[id].cancel()
        else:
            await self.notify("notifications/cancelled", {"requestId": id})


def http_client(key, **headers):
    headers = {"authorization": f"Bearer {key}", "accept": "application/json, text/event-stream"} | headers
    # Plain HTTP to loopback: loading the certificates would be most of a test's time.
    return httpx2.AsyncClient(headers=headers, trust_env=False, verify=False, timeout=SECONDS)


@asynccontextmanager
async def http_host(url, key, *, greet=True, **options):
    async with http_client(key) as http:
        host = HttpHost(http, url, **options)
        try:
            host.greeting = await host.greet() if greet else None
            yield host
        finally:
            for exchange in host.exchanges.values():
                exchange.cancel()
            await asyncio.gather(*host.exchanges.values(), return_exceptions=True)
    host.check_all()


class _Tap:
    """One of the official client's streams, with each message also shown to `see`."""

    def __init__(self, stream, see):
        self._stream, self._see = stream, see

    def __getattr__(self, name):
        return getattr(self._stream, name)

    def __aiter__(self):
        return self

    async def __aenter__(self):
        await self._stream.__aenter__()
        return self

    async def __aexit__(self, *error):
        return await self._stream.__aexit__(*error)

    async def __anext__(self):
        self._see(item := await anext(self._stream))
        return item

    async def send(self, item):
        self._see(item)
        await self._stream.send(item)


@asynccontextmanager
async def _official(transport, era, options):
    from mcp import Client

    sent, received = [], []

    def dumped(items):
        return [item.message.model_dump(by_alias=True, exclude_unset=True) for item in items]

    @asynccontextmanager
    async def tapped():
        async with transport as (read, write):
            yield _Tap(read, received.append), _Tap(write, sent.append)

    async with Client(tapped(), mode="auto" if era == STATELESS else "legacy", **options) as client:
        assert client.protocol_version == era
        yield client
    methods = {message.get("id"): message["method"] for message in dumped(sent) if "method" in message}
    assert received
    for message in dumped(received):
        check(message, era, methods.get(message.get("id")))


def official_stdio(command, env, *, era=HANDSHAKE, cwd="/", **options):
    from mcp.client.stdio import StdioServerParameters, stdio_client

    parameters = StdioServerParameters(command=command[0], args=command[1:], env=env, cwd=cwd)
    return _official(stdio_client(parameters, errlog=sys.__stderr__), era, options)


@asynccontextmanager
async def official_http(url, key, *, era=HANDSHAKE, **options):
    from mcp.client.streamable_http import streamable_http_client

    async with (
        http_client(key) as http,
        _official(streamable_http_client(url, http_client=http), era, options) as client,
    ):
        yield client


COMMANDS = {
    "proxy": [script("harness-mcp")],
    "gateway bridge": [script("harness-mcp"), "--gateway"],
    "all bridge": [script("harness-mcp"), "--all"],
    "catalog": [script("harnessd"), "--mcp"],
}
ENDPOINTS = ("/mcp", "/mcp/gateway", "/mcp/all")
WAYS = (*ENDPOINTS, *COMMANDS)


def connect_to(daemon, way, *, official=False, key=None, variables=None, **options):
    """A host of one of the `WAYS`. `key` is a key, or an HTTP client that has one."""
    if isinstance(key, httpx2.Client):
        key = key.headers["authorization"].removeprefix("Bearer ")
    if way in ENDPOINTS:
        return (official_http if official else http_host)(daemon.url + way, key or daemon.token, **options)
    env = daemon.env | ({"HARNESS_API_KEY": key} if key else {}) | (variables or {})
    return (official_stdio if official else stdio_host)(COMMANDS[way], env, **options)
