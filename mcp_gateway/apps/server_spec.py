"""How a server is described: to the API, in `HARNESS_MCP_SERVERS`, and in a host's config."""

import os
import re
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import msgspec
from msgspec import Meta

from harness_site import home
from harness_site.config import LOOPBACK_HOSTS, config
from harness_site.errors import HarnessError, Invalid
from harness_site.schemas import parser_for
from harness_site.text import json_decode
from mcp_gateway.apps.app import BUNDLE_ID, IS_HARNESS, RESERVED_NAMES
from mcp_gateway.hosts.table import SCRIPTS
from mcp_gateway.models import Server
from mcp_gateway.models.server import DEFAULT_TIMEOUT_SECONDS
from runs.tool import Args, Tier

Seconds = Annotated[float, Meta(gt=0, le=86400)]

_PLACEHOLDER = re.compile(r"\$\{(?:env:)?([^}]*?)(?::-([^}]*))?\}")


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
        raise Invalid(f"{spec.name}: args, env and cwd go with a command; headers and sse go with a url.")
    if spec.url and not _place(spec.url):
        raise Invalid(f"The url of {spec.name} must be like https://example.com/mcp.")
    if spec.cwd and not os.path.isabs(spec.cwd):
        raise Invalid(f"The cwd of {spec.name} must be an absolute path.")
    if not all(re.fullmatch(r"[^=\s]+", name) for name in spec.env):
        raise Invalid(f"A variable of {spec.name} has an empty name, or = or a space in its name.")
    for name, value in spec.headers.items():
        if not (re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII) and re.fullmatch(r"[!-~]+([ \t]+[!-~]+)*", value)):
            raise Invalid(f"A header of {spec.name} is not valid: a name, and one line of ASCII with no outer spaces.")
    return spec


def _place(url: str) -> tuple[str, int] | None:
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
    return bool(running and (place := _place(url)) and place == _place(running.url))


def anchored(spec: ServerSpec) -> ServerSpec:
    """With paths that were written relative to the current folder made absolute.

    A server does not start in that folder unless told to: a run may write there, and `npx` or `python -m` would
    then run what it wrote, outside the sandbox.
    """
    if spec.cwd:
        return msgspec.structs.replace(spec, cwd=os.path.abspath(os.path.expanduser(spec.cwd)))

    def absolute(word: str, marks: str) -> str:
        is_path = any(mark in word for mark in marks) and not os.path.isabs(word) and os.path.exists(word)
        return os.path.abspath(word) if is_path else word

    args = [absolute(word, "/.") for word in spec.args]
    return msgspec.structs.replace(spec, command=absolute(spec.command, "/"), args=args)


def specs_of_environment() -> tuple[dict[str, ServerSpec], list[str]]:
    """The servers of `HARNESS_MCP_SERVERS` by name, and what is wrong with the others."""
    specs, problems = {}, []
    try:
        entries = json_decode(config.mcp_servers or "[]")
    except HarnessError as error:
        return {}, [f"HARNESS_MCP_SERVERS: {error.message}"]
    if not isinstance(entries, list):
        return {}, ['HARNESS_MCP_SERVERS must be an array, like [{"name": "files", "command": "my-server"}].']
    for number, entry in enumerate(entries, 1):
        try:
            if (spec := anchored(spec_parse(entry))).name in specs:
                raise Invalid(f"An earlier entry is named {spec.name!r} too.")
            specs[spec.name] = spec_check(spec)
        except HarnessError as error:
            problems.append(f"HARNESS_MCP_SERVERS, entry {number}: {error.message}")
    return specs, problems


def spec_of_host_entry(name: str, entry: Any) -> ServerSpec:
    """An entry of any host's config. What it takes from the environment is taken now, from this process's."""
    if not isinstance(entry, dict):
        raise Invalid("Its entry is not an object.")
    if isinstance(old := entry.get("command"), dict):  # Zed's first form.
        entry = entry | old | {"command": old.get("path")}
    if entry.get("envFile"):
        raise Invalid("It reads an envFile. Add it by hand, with --env for each variable.")
    values = {
        "name": re.sub(r"[^A-Za-z0-9_.-]+", "-", name).strip("-."),
        "url": entry.get("url") or entry.get("serverUrl") or entry.get("httpUrl"),
        "headers": entry.get("headers") or entry.get("http_headers"),
        "timeout_seconds": entry.get("tool_timeout_sec"),
        "enabled": entry.get("enabled") is not False and entry.get("disabled") is not True,
        **{field: entry.get(field) for field in ("command", "args", "env", "cwd")},
    }
    spec = spec_parse(_expanded(values))
    spec.sse = entry.get("type", entry.get("transport")) == "sse" or spec.url.rstrip("/").endswith("/sse")
    try:  # Codex names the variables to take.
        spec.env |= {name: os.environ[name] for name in entry.get("env_vars", ()) if name in os.environ}
        spec.headers |= {header: _variable(name) for header, name in entry.get("env_http_headers", {}).items()}
        if name := entry.get("bearer_token_env_var", ""):
            spec.headers["Authorization"] = f"Bearer {_variable(name)}"
    except (TypeError, AttributeError):
        raise Invalid("Its env_vars, env_http_headers and bearer_token_env_var must name variables.") from None
    spec.cwd = os.path.expanduser(spec.cwd)
    return spec


def _variable(name: str, default: str | None = None) -> str:
    if (value := os.environ.get("HOME" if name == "userHome" else name, default)) is None:
        raise Invalid(f"It needs ${{{name}}}, which has no value here. Set that, or add the server by hand.")
    return value


def _expanded(value: Any, *, inside: bool = False) -> Any:
    if isinstance(value, dict):
        return {key: _expanded(item, inside=inside or key in ("args", "env", "headers")) for key, item in value.items()}
    if isinstance(value, list):
        return [_expanded(item, inside=inside) for item in value]
    if isinstance(value, str):
        return _PLACEHOLDER.sub(lambda found: _variable(found[1], found[2]), value)
    return str(value).lower() if inside and isinstance(value, int | float) else value  # Hosts take `"PORT": 80`.
