"""Reading a host's config file."""

import tomllib
from pathlib import Path
from typing import Any

from harness_site.errors import Invalid
from mcp_gateway.hosts import jsonc
from mcp_gateway.hosts.table import HOSTS


def config_parse(*, path: Path, data: bytes) -> dict[str, Any]:
    try:
        text = data.decode("utf-8-sig")
        document = tomllib.loads(text) if path.suffix.lower() == ".toml" else jsonc.loads(text)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Invalid(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{path} cannot be parsed: {error}. Correct that line.") from None
    if not isinstance(document, dict):
        raise Invalid(f"{path} must hold one JSON object, from line 1: {{...}}.")
    return document


def config_bytes(*, path: Path) -> bytes:
    """A file that is not there is as good as an empty one."""
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror}.") from None


def servers_in(*, path: Path, document: dict[str, Any], key: str) -> dict[str, Any]:
    servers = document.get(key)
    if not isinstance(servers, dict | None):
        raise Invalid(f'In {path}, "{key}" must map the names of servers to their settings.')
    return servers or {}


def servers_read(*, path: Path, key: str = "") -> dict[str, Any]:
    """The server entries in a config, by name and as written. With no `key`, those under any host's."""
    document = config_parse(path=path, data=config_bytes(path=path))
    keys = [key] if key else dict.fromkeys(host.key for host in HOSTS.values())
    return {name: entry for key in keys for name, entry in servers_in(path=path, document=document, key=key).items()}
