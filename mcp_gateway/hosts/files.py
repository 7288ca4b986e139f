"""Read a config file, and replace one without losing anything."""

import os
import stat
import tomllib
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from harness_site import home
from harness_site.errors import Conflict, Invalid
from mcp_gateway.hosts import jsonc
from mcp_gateway.hosts.table import HOSTS


def is_toml(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def config_parse(*, path: Path, data: bytes) -> dict[str, Any]:
    try:
        text = data.decode("utf-8-sig")
        document = tomllib.loads(text) if is_toml(path) else jsonc.loads(text)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Invalid(f"{path} is not UTF-8 text (line {line}). Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{path} cannot be parsed: {error}. Correct that line.") from None
    if not isinstance(document, dict):
        raise Invalid(f"{path} must hold one JSON object, from line 1: {{...}}.")
    return document


def config_bytes(*, path: Path) -> bytes:
    """A missing file counts as empty."""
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


def is_switched_off(entry: dict[str, Any]) -> bool:
    return entry.get("enabled") is False or entry.get("disabled") is True


def newline_of(text: str) -> str:
    return "\r\n" if text.partition("\n")[0].endswith("\r") else "\n"


def config_save(*, path: Path, old: bytes, text: str, back_up: bool = True) -> Path | None:
    """Replace the file that held `old`, through any link, keeping its mode and owner. Returns the backup."""
    target = Path(os.path.realpath(path))
    backup = path.with_name(f"{path.name}.harness-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.bak")
    try:
        before = target.stat() if target.exists() else None
        # A rename would replace a read-only file too, so check first.
        if before and not (before.st_mode & stat.S_IWUSR and os.access(target, os.W_OK)):
            raise Invalid(f"{path} is read-only. Make it writable, or change it where it is generated.")
        target.parent.mkdir(parents=True, exist_ok=True)
        if old and back_up:
            home.write_private(backup, old.decode())
        if config_bytes(path=path) != old:
            raise Conflict(f"Another program has just changed {path}. Try again.")
        home.write_private(target, text)
        if before:
            target.chmod(stat.S_IMODE(before.st_mode))
            with suppress(PermissionError):
                os.chown(target, before.st_uid, before.st_gid)
    except OSError as error:
        raise Invalid(f"{path} cannot be written: {error.strerror}.") from None
    return backup if old and back_up else None
