"""How a server is described: to the API, in `HARNESS_MCP_SERVERS`, and in a host's config."""

import os
import re
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from harness_site import home
from harness_site.config import LOOPBACK_HOSTS
from harness_site.errors import Invalid
from harness_site.schemas import parser_for
from mcp_gateway.apps.app import BUNDLE_ID, IS_HARNESS, RESERVED_NAMES
from mcp_gateway.hosts.table import SCRIPTS
from mcp_gateway.models import Server
from mcp_gateway.models.server import DEFAULT_TIMEOUT_SECONDS
from runs.toolkit.tool import Args, Tier

Seconds = Annotated[float, Meta(gt=0, le=86400)]


class ServerSpec(Args):
    name: str
    command: str = ""
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = {}
    sse: bool = False
    tier: Tier | None = None
    timeout_seconds: Seconds = DEFAULT_TIMEOUT_SECONDS
    enabled: bool = True
    shared: bool = False


spec_parse = parser_for(ServerSpec)


def spec_of(server: Server) -> ServerSpec:
    values = {field: getattr(server, field) for field in ServerSpec.__struct_fields__}
    return msgspec.convert(values | {"tier": server.tier or None}, ServerSpec)


def spec_apply(spec: ServerSpec, server: Server) -> Server:
    for field, value in msgspec.structs.asdict(spec).items():
        setattr(server, field, "" if value is None else value)
    return server


def spec_check(spec: ServerSpec) -> ServerSpec:
    """No message here repeats a value, which may be a secret."""
    if not BUNDLE_ID.fullmatch(spec.name) or len(spec.name) > 64:
        raise Invalid(f"{spec.name!r} cannot be a server's name: use 1 to 64 letters, digits, _, - or dots.")
    if Path(spec.command).name in SCRIPTS or _is_own_address(spec.url):
        raise Invalid(f"{spec.name} {IS_HARNESS}", code="is_harness")
    if spec.name.lower() in RESERVED_NAMES:
        raise Invalid(f"{spec.name!r} is the name of a built-in app. Choose another.")
    if bool(spec.command) == bool(spec.url):
        raise Invalid(f"Give {spec.name} either a command or a url.")
    if (spec.args or spec.env or spec.cwd) if spec.url else (spec.headers or spec.sse):
        raise Invalid(f"{spec.name}: args, env and cwd need a command; headers and sse need a url.")
    if spec.url and not _host_and_port(spec.url):
        raise Invalid(f"The url of {spec.name} must be like https://example.com/mcp.")
    if spec.cwd and not os.path.isabs(spec.cwd):
        raise Invalid(f"The cwd of {spec.name} must be an absolute path.")
    if not all(re.fullmatch(r"[^=\s]+", name) for name in spec.env):
        raise Invalid(f"A variable of {spec.name} has an empty name, or = or a space in its name.")
    for name, value in spec.headers.items():
        if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) and re.fullmatch(r"[!-~]+([ \t]+[!-~]+)*", value)):
            raise Invalid(f"A header of {spec.name} is not valid: a name, and one line of ASCII with no outer spaces.")
    return spec


def _host_and_port(url: str) -> tuple[str, int] | None:
    try:
        parts = urlsplit(url)
        port = parts.port or {"http": 80, "https": 443}.get(parts.scheme)
    except ValueError:
        return None
    if not (parts.scheme in ("http", "https") and parts.hostname and port):
        return None
    return "localhost" if parts.hostname in {*LOOPBACK_HOSTS, "0.0.0.0", "::"} else parts.hostname, port


def _is_own_address(url: str) -> bool:
    running = home.daemon_running()
    return bool(running and (place := _host_and_port(url)) and place == _host_and_port(running.url))


def with_absolute_paths(spec: ServerSpec) -> ServerSpec:
    """With paths that were written relative to the current folder made absolute.

    A server does not start in that folder by default: a run may write there, and `npx` or `python -m` would
    then run what it wrote, outside the sandbox.
    """
    if spec.cwd:
        return msgspec.structs.replace(spec, cwd=os.path.abspath(os.path.expanduser(spec.cwd)))

    def absolute(word: str, marks: str) -> str:
        is_path = any(mark in word for mark in marks) and not os.path.isabs(word) and os.path.exists(word)
        return os.path.abspath(word) if is_path else word

    args = [absolute(word, "/.") for word in spec.args]
    return msgspec.structs.replace(spec, command=absolute(spec.command, "/"), args=args)
