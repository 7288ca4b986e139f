"""The one HTTP client for URLs that a model or a caller chose. It keeps them off this machine and its network."""

import asyncio
import functools
import socket
import ssl
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import TYPE_CHECKING, NamedTuple

from harness_site.config import MIB, config
from harness_site.errors import Forbidden, Invalid, Unavailable
from harness_site.text import clean, shorten

if TYPE_CHECKING:
    import httpx2

Address = IPv4Address | IPv6Address

MAX_REDIRECTS = 5
CONNECT_SECONDS = 5
NOT_AN_HTTP_PROXY = "HTTPS_PROXY and the like must name an HTTP proxy."
_NAT64 = ip_network("64:ff9b::/96")
_IPV6_UNICAST = ip_network("2000::/3")


class Route(NamedTuple):
    proxy: str | None
    hosts: list[str]
    """The addresses to connect to, or to request from the proxy. Already checked, where that is possible."""


Router = Callable[[str, str, int], Awaitable[Route]]
"""Decides whether and how a scheme, host and port are reached."""


@dataclass(frozen=True)
class Reply:
    url: str
    """After any redirects."""
    status: int
    headers: Mapping[str, str]
    body: bytes
    charset: str
    """As the header declares it, or UTF-8."""
    cut: bool
    """The body was longer than `max_bytes`."""

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    @property
    def text(self) -> str:
        return clean(self.body.decode(self.charset, errors="replace"))


def is_public(address: Address) -> bool:
    if isinstance(address, IPv6Address):
        # These forms wrap an IPv4 address, which is where the packets end up.
        translated = IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        if wrapped := address.ipv4_mapped or address.sixtofour or translated:
            return is_public(wrapped)
        return address in _IPV6_UNICAST and address.is_global
    return address.is_global and not address.is_multicast


def is_allowed(host: str, port: int, address: Address, allowed_private_hosts: str) -> bool:
    """May `host`, which resolved to `address`, be reached?"""
    return is_public(address) or is_named(host, port, address, allowed_private_hosts)


def is_named(host: str, port: int, address: Address | None, allowed_private_hosts: str) -> bool:
    """Whether the setting names the host or, if that is known, its address."""
    entries = allowed_private_hosts.lower().replace(",", " ").split()
    for entry in entries:
        with suppress(ValueError):
            if address and address in ip_network(entry.strip("[]"), strict=False):
                return True
    names = {f"[{name}]" if ":" in name else name for name in (host.lower().rstrip("."), str(address or host))}
    return any(name in entries or f"{name}:{port}" in entries for name in names)


def parse_url(url: str) -> "httpx2.URL":
    import httpx2

    with suppress(httpx2.InvalidURL, UnicodeError):
        parsed = httpx2.URL(url.strip())
        if (
            parsed.scheme in ("http", "https")
            and parsed.host
            and "%" not in parsed.host
            and 0 < port_of(parsed) < 65536
        ):
            return parsed
    raise Invalid(f"{shorten(url, 200)!r} is not a URL that starts with http:// or https://.", code="invalid_url")


def port_of(url: "httpx2.URL") -> int:
    return url.port if url.port is not None else 443 if url.scheme == "https" else 80


async def resolve(host: str, port: int) -> list[Address]:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise Unavailable(f"Cannot find the host {host}: {error}", code="unreachable") from None
    return list(dict.fromkeys(ip_address(entry[4][0]) for entry in found))


def only_allowed(host: str, port: int, addresses: list[Address]) -> list[Address]:
    """Those of the host's addresses that may be reached. Raises `Forbidden` if there are none."""
    if allowed := [address for address in addresses if is_allowed(host, port, address, config.allowed_private_hosts)]:
        return allowed
    named = (f"[{host}]" if ":" in host else host) + ("" if port in (80, 443) else f":{port}")
    raise Forbidden(
        f"{host} is a private or local address. The owner can allow it by adding "
        f"{named} to HARNESS_ALLOWED_PRIVATE_HOSTS.",
        code="private_address",
    )


def proxy_for(scheme: str, host: str, port: int) -> str | None:
    """The URL of the user's own proxy, with its login, unless the host is exempt from it."""
    from urllib.request import getproxies, proxy_bypass

    proxies = getproxies()
    if not (proxy := proxies.get(scheme) or proxies.get("all")) or proxy_bypass(f"{host}:{port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


async def public_route(scheme: str, host: str, port: int) -> Route:
    proxy = proxy_for(scheme, host, port)
    # Proxies filter by name, and often only the proxy can resolve a name. TLS then verifies the host.
    by_name = bool(proxy) and scheme == "https"
    try:
        addresses = only_allowed(host, port, await resolve(host, port))
    except Unavailable as error:
        if by_name:
            return Route(proxy, [host])
        advice = " Only an https:// URL is left to the proxy to look up." if proxy else ""
        raise Unavailable(error.message + advice, code=error.code) from None
    if not all(map(is_public, addresses)):
        # The owner has allowed this private host. A proxy would look for it on another network.
        return Route(None, list(map(str, addresses)))
    return Route(proxy, [host] if by_name else list(map(str, addresses)))


def _transport(tls: ssl.SSLContext, proxy: str | None) -> "httpx2.AsyncHTTPTransport":
    import httpx2

    try:
        return httpx2.AsyncHTTPTransport(verify=tls, proxy=proxy)
    except (ValueError, ImportError, httpx2.InvalidURL):  # The library's own message would quote the proxy's password.
        raise Unavailable(NOT_AN_HTTP_PROXY, code="unreachable") from None


@functools.cache
def tls_context() -> ssl.SSLContext:
    import httpx2

    return httpx2.create_ssl_context()


async def request(
    method: str,
    url: str,
    *,
    headers: Mapping[str, str] | None = None,
    content: bytes | None = None,
    timeout_seconds: float = 30,
    max_bytes: int = 5 * MIB,
    router: Router | None = None,
) -> Reply:
    """Send a request. An error status does not raise.

    Only GET and HEAD follow redirects, so a body is sent only to the named host. `router` is called before each hop. It
    may wait for a person, so its time does not count toward the timeout.
    """
    tls = await asyncio.to_thread(tls_context)  # Also keeps the first, slow import off the event loop.
    import httpx2

    target = parse_url(url)
    sent = httpx2.Headers({"user-agent": "Harness"})
    sent.update(headers)
    try:
        async with asyncio.timeout(timeout_seconds) as limit:
            for _ in range(MAX_REDIRECTS + 1):
                hop = target.scheme, target.raw_host.decode(), port_of(target)
                proxy, addresses = await (_untimed(limit, router(*hop)) if router else public_route(*hop))
                # A transport for each hop: a pooled connection would be reused for any name at the same address.
                async with (
                    _transport(tls, proxy) as transport,
                    aclosing(await _send(transport, method, target, addresses, sent, content)) as response,
                ):
                    if not (response.has_redirect_location and method.upper() in ("GET", "HEAD")):
                        return await _read(response, target, max_bytes)
                previous, target = target, parse_url(str(target.join(response.headers["location"])))
                if (previous.scheme, previous.netloc) != (target.scheme, target.netloc):
                    sent = httpx2.Headers({name: sent[name] for name in ("user-agent", "accept") if name in sent})
    except TimeoutError:
        raise Unavailable(f"{target.host} did not finish within {timeout_seconds:g} s.", code="timeout") from None
    except (httpx2.HTTPError, httpx2.InvalidURL, ssl.SSLError) as error:
        reason = str(error) or type(error).__name__
        raise Unavailable(f"The request to {target.host} failed: {reason}", code="unreachable") from None
    raise Unavailable(f"{target.host} redirects more than {MAX_REDIRECTS} times.", code="too_many_redirects")


async def _untimed(limit: asyncio.Timeout, routing: Awaitable[Route]) -> Route:
    now = asyncio.get_running_loop().time
    left = (limit.when() or 0) - now()
    limit.reschedule(None)
    route = await routing
    limit.reschedule(now() + left)
    return route


async def _send(
    transport: "httpx2.AsyncHTTPTransport",
    method: str,
    url: "httpx2.URL",
    addresses: list[str],
    headers: "httpx2.Headers",
    content: bytes | None,
) -> "httpx2.Response":
    """Connect to the addresses that the router chose. A second DNS lookup could return different ones."""
    import httpx2

    async def send_to(address: str) -> httpx2.Response:
        extensions = {"sni_hostname": url.raw_host.decode(), "timeout": {"connect": CONNECT_SECONDS}}
        pinned = httpx2.Request(
            method, url.copy_with(host=address), headers=headers, content=content, extensions=extensions
        )
        pinned.headers["host"] = url.netloc.decode()
        if url.userinfo:
            pinned = next(httpx2.BasicAuth(url.username, url.password).auth_flow(pinned))
        return await transport.handle_async_request(pinned)

    *others, last = addresses
    for address in others:
        with suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
            return await send_to(address)
    return await send_to(last)


async def _read(response: "httpx2.Response", url: "httpx2.URL", max_bytes: int) -> Reply:
    body = bytearray()
    async with aclosing(response.aiter_bytes()) as chunks:
        async for chunk in chunks:
            body += chunk
            if len(body) > max_bytes:
                break
    return Reply(
        url=str(url.copy_with(userinfo=b"")),
        status=response.status_code,
        headers=response.headers,
        body=bytes(body[:max_bytes]),
        charset=response.encoding or "utf-8",
        cut=len(body) > max_bytes,
    )
