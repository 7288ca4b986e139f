"""Post a body through a provider's SDK and hand over the reply's events as bytes.

The SDKs' typed requests and events cost several times the rest of a turn, so the wires bring their own.
"""

import asyncio
import importlib
import ipaddress
import os
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

from conversations.providers.base import ProviderError
from conversations.providers.endpoints import OPENAI, Endpoint
from conversations.providers.failures import Failure
from harness_site.config import config
from harness_site.errors import HarnessError
from harness_site.text import json_decode

CONNECT_SECONDS = 10
GET_SECONDS = 5
DRAIN_SECONDS = 0.5
# Long enough for most tool calls, so that the next turn needs no new handshake.
KEEP_ALIVE_SECONDS = 60
MAX_REPLY_BYTES = 128 * 1024 * 1024


class Client:
    """One endpoint's SDK client and its open connections. Making one is slow, and is done in a thread."""

    def __init__(self, endpoint: Endpoint) -> None:
        import httpx2

        self.sdk = importlib.import_module(endpoint.wire.sdk)
        self.has_answered = False
        limits = httpx2.Limits(
            max_connections=None,
            max_keepalive_connections=config.max_concurrent_runs,
            keepalive_expiry=KEEP_ALIVE_SECONDS,
        )
        # A client that is given its transport takes no proxy from the environment.
        direct = httpx2.AsyncHTTPTransport(limits=limits) if _is_loopback(endpoint.url) else None
        options = {
            "base_url": endpoint.url,
            # Given none, an SDK would look for a key that is meant for someone else.
            "api_key": endpoint.key or "none",
            "max_retries": 0,
            "timeout": httpx2.Timeout(config.model_idle_seconds, connect=CONNECT_SECONDS),
            "http_client": httpx2.AsyncClient(limits=limits, transport=direct),
        }
        if endpoint.wire.sdk == "anthropic":
            self.api = self.sdk.AsyncAnthropic(**options)
        elif endpoint.key_variable == OPENAI.key_variable:
            self.api = self.sdk.AsyncOpenAI(**options)
        else:
            self.api = self.sdk.AsyncOpenAI(**options, default_headers=dict.fromkeys(_openai_headers(), self.sdk.omit))

    async def get(self, url: str, *, key_header: str = "") -> Any:
        """The JSON at one of the endpoint's URLs, or None if there is none to be had."""
        import httpx2

        headers = {"Authorization": self.sdk.omit, key_header: self.api.api_key} if key_header else {}
        with suppress(self.sdk.APIError, HarnessError, TimeoutError):
            async with asyncio.timeout(GET_SECONDS):
                response = await self.api.get(url, cast_to=httpx2.Response, options={"headers": headers})
            return json_decode(response.content)
        return None

    async def stream(self, path: str, body: bytes, feed: Callable[[bytes], bool]) -> None:
        """`feed` takes each event, and says whether it was the last."""
        import httpx2

        response = None
        try:
            response = await self.api.post(path, cast_to=httpx2.Response, content=body, stream=True)
            self.has_answered = True
            try:
                await _read_events(response, feed)
            finally:
                await response.aclose()
        except self.sdk.APIStatusError as error:
            self.has_answered = True
            answer = error.response
            raise Failure.of(_error_body(answer.content), answer.status_code, _retry_after(answer.headers)) from None
        except (self.sdk.APIConnectionError, httpx2.RequestError) as error:
            cause = error if isinstance(error, httpx2.RequestError) else error.__cause__ or error
            if isinstance(cause, httpx2.ReadTimeout):
                raise _silence() from None
            raise Failure("broken" if response else "unreachable", str(cause) or type(cause).__name__) from None


async def _read_events(response: Any, feed: Callable[[bytes], bool]) -> None:
    """Feed each `data:` line. Every wire puts one whole JSON value on one.

    `httpx2.EventSource` takes more CPU for each reply, and hides the comments that a silent server may still send.
    """
    if "json" in (kind := response.headers.get("content-type", "")) or "html" in kind:
        body = _error_body(await response.aread())
        if isinstance(body, dict) and body.get("error"):
            raise Failure.of(body)
        if isinstance(body, dict) and body.get("choices"):  # Some compatible servers never stream.
            feed(response.content)
            return
        raise Failure("refused", f"it sent {kind}, not a stream of events", status=response.status_code)
    unfinished: list[bytes] = []
    last_event, size = time.monotonic(), 0
    # A reply is hundreds of tiny chunks, so the layers that decode one are skipped where there is nothing to decode.
    chunks = response.aiter_bytes() if "content-encoding" in response.headers else aiter(response.stream)
    async for chunk in chunks:
        if (size := size + len(chunk)) > MAX_REPLY_BYTES:
            raise Failure("refused", f"its reply passed {MAX_REPLY_BYTES} bytes", status=response.status_code)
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
        # A proxy's keep-alive comments would hold off the read timeout for good.
        if time.monotonic() - last_event > config.model_idle_seconds:
            raise _silence()
    if (rest := b"".join(unfinished)).startswith(b"data:"):
        feed(rest[5:].strip())


async def _drain(chunks: AsyncIterator[bytes]) -> None:
    """A connection is used again only if its response was read to the end."""
    with suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_SECONDS):
            async for _ in chunks:
                pass


def _silence() -> Failure:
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


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        address = ipaddress.ip_address(host)
        return address.is_loopback or address.is_unspecified
    return host == "localhost" or host.endswith(".localhost")


def _openai_headers() -> list[str]:
    """The headers that the SDK fills from OpenAI's variables, which no other provider should see."""
    custom = (line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines())
    return ["OpenAI-Organization", "OpenAI-Project", *(name for name in custom if name.lower() != "authorization")]


_Key = tuple[asyncio.AbstractEventLoop, str, str, str]
_clients: dict[_Key, tuple["asyncio.Future[Client]", AsyncGenerator[Client, None]]] = {}


async def client_for(endpoint: Endpoint) -> Client:
    key = (asyncio.get_running_loop(), endpoint.name, endpoint.url, endpoint.key)
    if key not in _clients:
        life = _life(key, endpoint)
        _clients[key] = asyncio.ensure_future(anext(life)), life
    # Shielded, since a run that is cancelled must not cancel the others' client.
    return await asyncio.shield(_clients[key][0])


async def _life(key: _Key, endpoint: Endpoint) -> AsyncGenerator[Client, None]:
    """Connections belong to one event loop. A loop closes its generators as it ends, and so this client."""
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
            await client.api.close()
    finally:
        del _clients[key]
