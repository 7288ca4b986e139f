"""Post a body to a provider, and return the reply's events as bytes.

A reply is hundreds of small chunks. aiohttp parses them in C, for a fraction of the CPU time that the providers' SDKs
take.
"""

import asyncio
import base64
import io
import ipaddress
import os
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, suppress
from email.utils import parsedate_to_datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlsplit

from conversations.providers.base import ProviderError
from conversations.providers.endpoints import OPENAI, Endpoint
from conversations.providers.failures import Failure
from harness_site import outbound
from harness_site.config import MIB, config
from harness_site.errors import HarnessError
from harness_site.text import json_decode

if TYPE_CHECKING:
    import aiohttp

CONNECT_SECONDS = 10
GET_SECONDS = 5
DRAIN_SECONDS = 0.5
# Long enough for most tool calls, so that the next turn needs no new handshake.
KEEP_ALIVE_SECONDS = 60
MAX_REPLY_BYTES = 128 * MIB
_PROXY = re.compile(r"https?://([^/?#\[\]\\]*@)?[^@]*")
"""A login with one of those characters, not percent-encoded, would be read as the host."""


class Client:
    """One endpoint's open connections. Making one blocks, so it is done in a thread."""

    def __init__(self, endpoint: Endpoint) -> None:
        import aiohttp

        address = urlsplit(endpoint.url)
        host, port = address.hostname or "", address.port or (443 if address.scheme == "https" else 80)
        proxy = None if _is_loopback(host) else outbound.proxy_for(address.scheme, host, port)
        if proxy and not _PROXY.fullmatch(proxy):
            raise ValueError(outbound.NOT_AN_HTTP_PROXY)
        self.has_answered = False
        self._url, self._key, self._headers = _without_login(endpoint.url), endpoint.key, _headers_for(endpoint)
        self._options: dict[str, Any] = {
            "proxy": proxy,
            "ssl": outbound.tls_context() if address.scheme == "https" else True,
            "allow_redirects": False,  # A redirect would forward the key.
            "timeout": aiohttp.ClientTimeout(connect=CONNECT_SECONDS, sock_read=config.model_idle_seconds),
        }

    @cached_property
    def session(self) -> "aiohttp.ClientSession":
        """It has no headers of its own, since aiohttp would also send those to a proxy."""
        import aiohttp

        connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS)
        return aiohttp.ClientSession(connector=connector, cookie_jar=aiohttp.DummyCookieJar())

    async def get(self, url: str, *, key_header: str = "") -> Any:
        """The JSON at one of the endpoint's URLs, or None if it is not available."""
        import aiohttp

        headers = dict(self._headers)
        if key_header:
            del headers["authorization"]
            headers[key_header] = self._key
        with suppress(aiohttp.ClientError, Failure, HarnessError, TimeoutError):
            async with (
                asyncio.timeout(GET_SECONDS),
                self.session.get(_without_login(url), headers=headers, **self._options) as response,
            ):
                return json_decode(await _whole(response)) if response.status == 200 else None
        return None

    async def stream(self, path: str, body: bytes, feed: Callable[[bytes], bool]) -> None:
        """`feed` is called with each event, and returns whether it was the last."""
        import aiohttp

        response = None
        try:
            async with asyncio.timeout(CONNECT_SECONDS + config.model_idle_seconds):  # The upload can stall too.
                url, data = self._url + path, io.BytesIO(body)
                response = await self.session.post(url, data=data, headers=self._headers, **self._options)
            self.has_answered = True
            async with response:
                if response.status >= 300:
                    error_body = _error_body(await _whole(response))
                    raise Failure.of(error_body, response.status, _retry_after(response.headers))
                await _read_events(response, feed)
        except (aiohttp.ClientError, TimeoutError) as error:
            if isinstance(error, TimeoutError) and not isinstance(error, aiohttp.ConnectionTimeoutError):
                raise _idle_failure() from None
            # The text of these two would quote the proxy's URL, with its password.
            reason = "" if isinstance(error, aiohttp.InvalidURL) else str(error)
            if isinstance(error, aiohttp.ClientResponseError):
                reason = f"{error.status} {error.message}"
            raise Failure("broken" if response else "unreachable", reason or type(error).__name__) from None


def _headers_for(endpoint: Endpoint) -> dict[str, str]:
    """As the providers' own SDKs send them, with the variables that those read."""
    headers = {
        "accept": "application/json",
        "content-type": "application/json",
        "user-agent": "Harness",
        "authorization": f"Bearer {endpoint.key or 'none'}",
        **endpoint.wire.headers,
    }
    if endpoint.key_variable == OPENAI.key_variable:
        account = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
        headers |= {name: os.environ[variable] for name, variable in account.items() if os.environ.get(variable)}
    lines = os.environ.get(f"{endpoint.variable_prefix}_CUSTOM_HEADERS", "").splitlines()
    pairs = (line.split(":", 1) for line in lines if ":" in line)
    headers |= {name.strip().lower(): value.strip() for name, value in pairs}
    if (address := urlsplit(endpoint.url)).username or address.password:
        login = unquote(f"{address.username}:{address.password or ''}")
        headers["authorization"] = f"Basic {base64.b64encode(login.encode()).decode()}"
    return headers


def _without_login(url: str) -> str:
    address = urlsplit(url)
    return address._replace(netloc=address.netloc.rpartition("@")[2]).geturl()


async def _chunks(response: "aiohttp.ClientResponse") -> AsyncGenerator[bytes, None]:
    import aiohttp

    size = 0
    try:
        while chunk := await response.content.readany():
            if (size := size + len(chunk)) > MAX_REPLY_BYTES:
                raise Failure("refused", f"its reply was over {MAX_REPLY_BYTES} bytes", status=response.status)
            yield chunk
    except aiohttp.ClientError:
        # No public method gives what arrived just before the connection broke, and that may be the whole reply.
        yield response.content._read_nowait(-1)
        raise


async def _whole(response: "aiohttp.ClientResponse") -> bytes:
    return b"".join([chunk async for chunk in _chunks(response)])


async def _read_events(response: "aiohttp.ClientResponse", feed: Callable[[bytes], bool]) -> None:
    """Feed each `data:` line. In every wire, one line holds one whole JSON value."""
    if "json" in (kind := response.headers.get("content-type", "")) or "html" in kind:
        body = _error_body(content := await _whole(response))
        if isinstance(body, dict) and body.get("error"):
            raise Failure.of(body)
        if isinstance(body, dict) and body.get("choices"):  # Some compatible servers never stream.
            feed(content)
            return
        raise Failure("refused", f"it sent {kind}, not a stream of events", status=response.status)
    unfinished: list[bytes] = []
    last_event = time.monotonic()
    async with aclosing(_chunks(response)) as chunks:
        async for chunk in chunks:
            unfinished.append(chunk)
            if b"\n" not in chunk:
                continue
            *lines, rest = b"".join(unfinished).split(b"\n")
            unfinished = [rest]
            for line in lines:
                if line.startswith(b"data:") and (data := line[5:].strip()):
                    last_event = time.monotonic()
                    if feed(data):
                        await _drain(chunks)
                        return
            # A proxy's keep-alive comments would otherwise prevent the read timeout forever.
            if time.monotonic() - last_event > config.model_idle_seconds:
                raise _idle_failure()
    if (rest := b"".join(unfinished)).startswith(b"data:"):
        feed(rest[5:].strip())


async def _drain(chunks: AsyncIterator[bytes]) -> None:
    """A connection is used again only if its response was read to the end."""
    with suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_SECONDS):
            async for _ in chunks:
                pass


def _idle_failure() -> Failure:
    return Failure("broken", f"it sent nothing for {config.model_idle_seconds:g} s (HARNESS_MODEL_IDLE_SECONDS)")


def _error_body(content: bytes) -> Any:
    try:
        return json_decode(content)
    except HarnessError:
        return content.decode(errors="replace")


def _retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("retry-after", "")
    with suppress(ValueError):
        return max(0, float(value))
    with suppress(ValueError):
        return max(0, parsedate_to_datetime(value).timestamp() - time.time())
    return 0


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost" or host.endswith(".localhost")


_Key = tuple[asyncio.AbstractEventLoop, str, str, str]
_clients: dict[_Key, tuple["asyncio.Future[Client]", AsyncGenerator[Client, None]]] = {}


async def client_for(endpoint: Endpoint) -> Client:
    key = (asyncio.get_running_loop(), endpoint.name, endpoint.url, endpoint.key)
    if key not in _clients:
        lifetime = _client_until_loop_ends(key, endpoint)
        _clients[key] = asyncio.ensure_future(anext(lifetime)), lifetime
    # Shielded, since a run that is cancelled must not cancel the others' client.
    return await asyncio.shield(_clients[key][0])


async def _client_until_loop_ends(key: _Key, endpoint: Endpoint) -> AsyncGenerator[Client, None]:
    """Connections belong to one event loop. A loop closes its generators when it ends, which closes this client."""
    try:
        try:
            client = await asyncio.to_thread(Client, endpoint)
        except Exception as error:
            raise ProviderError(
                f"Cannot set up a connection to {endpoint.name} ({type(error).__name__}). "
                f"Check {endpoint.url_variable}, and any proxy and certificate settings."
            ) from error
        try:
            yield client
        finally:
            await client.session.close()
    finally:
        del _clients[key]
