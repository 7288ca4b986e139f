"""Keep other web pages from calling the daemon: a request's `Host` and `Origin` must be ours."""

import functools
import ipaddress
from urllib.parse import urlsplit

from harness_site.config import LOOPBACK_HOSTS, config


def _is_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


@functools.lru_cache(maxsize=64)
def refusal(host: bytes, origin: bytes | None) -> str:
    """Why a request with these headers is refused, or "" if it is not."""
    public = urlsplit(config.public_url.lower())
    authority = host.decode("latin-1").lower()
    try:
        asked = urlsplit(f"//{authority}")
        name, port = asked.hostname or "", asked.port
    except ValueError:
        name, port = "", None
    # DNS rebinding needs a host name, so a daemon that listens on all addresses accepts any IP address as its Host.
    by_address = config.host in {"0.0.0.0", "::"} and _is_address(name)
    if "@" in authority or not (name in LOOPBACK_HOSTS or name in {config.host, public.hostname} or by_address):
        return f"The Host {authority!r} is not this server's. If it should be, set HARNESS_PUBLIC_URL."
    ours = {f"http://{authority}", f"{public.scheme}://{public.netloc}"}
    if name in LOOPBACK_HOSTS:
        ours |= {f"http://{alias}:{port}" for alias in ("localhost", "127.0.0.1", "[::1]")}
    if origin is not None and (page := origin.decode("latin-1").lower()) not in ours:
        return f"Pages from {page!r} may not call this server. If that is its address, set HARNESS_PUBLIC_URL."
    return ""
