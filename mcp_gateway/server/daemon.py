"""The daemon as the proxy and the bridge see it: where it is, which key it may be sent, and how to start it."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urlsplit

import msgspec

from harness_site import home
from harness_site.config import LOOPBACK_HOSTS, config, desktop_address
from harness_site.daemon_start import Unreachable as Unreachable
from harness_site.daemon_start import daemon_start
from harness_site.errors import HarnessError, Unauthorized, Unavailable
from harness_site.text import Json
from mcp_gateway.server.connection import member

if TYPE_CHECKING:
    import httpx2

T = TypeVar("T")

ALIASES = {"localhost": "127.0.0.1", "0.0.0.0": "127.0.0.1", "::": "::1"}
SYSTEM_PATH = "/opt/homebrew/bin:/usr/local/bin:/usr/bin:/bin"


class Interrupted(Unavailable):
    """The request may have taken effect."""

    code = "outcome_unknown"


def _address(url: str) -> tuple[str, str | None, int | None]:
    parts = urlsplit(url)
    return parts.scheme, ALIASES.get(parts.hostname or "", parts.hostname), parts.port


def _own_url() -> str | None:
    """The address of this home's daemon, if it runs and `HARNESS_ADDR` names no other."""
    running = home.daemon_running()
    any_port = not os.environ.get("HARNESS_ADDR") or config.port == 0
    return running.url if running and (any_port or _address(running.url) == _address(config.url)) else None


def _environment() -> dict[str, str]:
    """The daemon serves every host, so it takes its settings from the home's `.env`, not from the first to start it."""
    from dotenv import dotenv_values

    kept = {name: os.environ[name] for name in ("HOME", "USER", "LOGNAME", "LANG") if name in os.environ}
    kept |= desktop_address()  # The desktop is the user's, whichever host has passed it on.
    saved = dotenv_values(home.path(".env"), encoding="utf-8-sig", interpolate=False)
    return kept | {
        "PATH": saved.get("PATH") or SYSTEM_PATH,
        "HARNESS_HOME": str(config.home),
        "WEBHARNESS_HOME": str(config.webharness_home),
        "HARNESS_ADDR": config.addr,
    }


class Daemon:
    def __init__(self, *, start: bool) -> None:
        self.starts = start and config.host in LOOPBACK_HOSTS
        self.reached = False
        self._closed = False

    @cached_property
    def _http(self) -> "httpx2.AsyncClient":
        import httpx2

        return httpx2.AsyncClient(
            trust_env=config.host not in LOOPBACK_HOSTS,  # Through a proxy, loopback is the proxy's machine.
            timeout=httpx2.Timeout(None, connect=5),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=2),
        )

    async def close(self) -> None:
        self._closed = True
        if "_http" in vars(self):
            await self._http.aclose()

    async def start(self) -> None:
        if self.starts and not home.daemon_running():
            await asyncio.to_thread(daemon_start, _environment(), is_wanted=lambda: not self._closed)

    async def _send(self, method: str, path: str, headers: dict[str, str], **options: Any) -> "httpx2.Response":
        import httpx2

        # Looked up each time: once our daemon has exited, any program may own its port.
        own = _own_url()
        url, key = own or config.url, config.api_key or (own and home.token())
        headers = headers | ({"authorization": f"Bearer {key}"} if key else {})
        try:
            request = self._http.build_request(method, url + path, headers=headers, **options)
            return await self._http.send(request, stream=True)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError):
            running = home.daemon_running()
            fix = f"Set HARNESS_ADDR to {running.url}." if running else f"Start it with: {home.command('start')}"
            raise Unreachable(f"No Harness daemon answers at {url}. {fix}") from None

    @asynccontextmanager
    async def open(
        self, method: str, path: str, *, headers: dict[str, str] | None = None, may_start: bool = True, **options: Any
    ) -> AsyncIterator["httpx2.Response"]:
        """The response, unread. Only a request with `may_start` starts a daemon, so that no retry undoes `stop`."""
        import httpx2

        try:
            if may_start and not config.api_key:  # With a key, some other home's daemon may be the one that is meant.
                await self.start()
            try:
                response = await self._send(method, path, headers or {}, **options)
            except Unreachable:
                if not (may_start and self.starts):
                    raise
                await self.start()
                response = await self._send(method, path, headers or {}, **options)
            try:
                if response.is_error or response.is_redirect:
                    await _raise_unless_rpc_error(response)
                self.reached = True
                yield response
            finally:
                await response.aclose()
        except httpx2.TransportError:
            raise interrupted() from None

    async def json(self, kind: type[T], method: str, path: str, **options: Any) -> T:
        async with self.open(method, path, **options) as response:
            return await body(response, kind)


def interrupted() -> Interrupted:
    return Interrupted(
        "The connection to the Harness daemon broke before it answered, so the call may or may not have taken effect. "
        "Runs and jobs resume when it restarts: look them up before you repeat the call."
    )


async def body(response: "httpx2.Response", kind: type[T]) -> T:
    try:
        return msgspec.json.decode(await response.aread(), type=kind)
    except msgspec.DecodeError:
        raise _not_harness(response) from None


def _not_harness(response: "httpx2.Response") -> Unavailable:
    return Unavailable(
        f"The server at {config.url} (HTTP {response.status_code}) is not Harness. Check HARNESS_ADDR.",
        code="not_harness",
    )


async def _raise_unless_rpc_error(response: "httpx2.Response") -> None:
    answer = await body(response, Json)
    error: Any = answer.get("error")
    if not isinstance(member(error, "message"), str):
        raise _not_harness(response)
    if response.status_code == 401 and "authorization" not in response.request.headers:
        raise Unauthorized(
            f"The daemon at {config.url} does not belong to {config.home}, so it was not sent that home's token. "
            "In this server's entry, set HARNESS_HOME to the daemon's home, or HARNESS_API_KEY to a key of its own."
        )
    if "jsonrpc" not in answer:
        failure = HarnessError(**error)
        failure.status = response.status_code
        raise failure
