"""A port-file: its contents, and whether the process that wrote it still runs."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from msgspec import Meta

from harness_site.config import MIB, config
from harness_site.errors import Invalid
from mcp_gateway.apps.app import BUNDLE_ID, RESERVED_NAMES
from mcp_gateway.hosts.files import config_parse
from runs.toolkit.tool import Tier

if TYPE_CHECKING:
    import psutil


Name = Annotated[str, Meta(pattern=r"^\S+\Z", max_length=128)]


class Declared(msgspec.Struct, frozen=True):
    name: Name
    tier: Tier | None = None


class PortFile(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    bundle_id: Annotated[str, Meta(pattern=rf"^{BUNDLE_ID.pattern}\Z", max_length=128)]
    name: Annotated[str, Meta(max_length=200)] = ""
    port: Annotated[int, Meta(ge=1, le=65535)]
    token: Annotated[str, Meta(pattern=r"^[!-~]+\Z")]
    pid: Annotated[int, Meta(ge=1, lt=2**31)]
    capabilities: tuple[Name | Declared, ...] = ()
    timeout_ms: Annotated[int, Meta(ge=1, le=86_400_000)] = 5000
    shared: bool = False
    hosted: bool = False
    """`run_app` serves it, and relies on the gateway to ask for consent."""


def is_alive(process: "psutil.Process | None") -> bool:
    import psutil

    with suppress(psutil.Error):
        return bool(process and process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    return False


def _writer_of(file: PortFile, written_at: float) -> "psutil.Process | None":
    """The process that the file names, unless its pid has been reused, as after a reboot."""
    import psutil

    with suppress(psutil.Error):
        process = psutil.Process(file.pid)
        # A clock change can also make a process look newer than its file, so check who listens on the port.
        if process.create_time() < written_at + 2 or any(
            socket.status == psutil.CONN_LISTEN and socket.laddr.port == file.port
            for socket in process.net_connections("tcp")
        ):
            return process if is_alive(process) else None
    return None


def port_file_folder() -> Path:
    return config.webharness_home / "apps"


def port_file_read(path: Path) -> tuple[PortFile, "psutil.Process | None"]:
    status = path.stat()
    if not path.is_file() or status.st_size > MIB:
        raise Invalid(f"{path} is not a port-file: it must be a plain file of at most 1 MiB.")
    try:
        file = msgspec.convert(config_parse(path=path, data=path.read_bytes()), PortFile, strict=False)
    except msgspec.ValidationError as error:
        raise Invalid(f"{path} is not a port-file: {str(error).replace('$.', '')}.") from None
    if file.bundle_id.lower() in RESERVED_NAMES:
        raise Invalid(f"{path} is ignored: {file.bundle_id} is the name of a built-in app.")
    return file, _writer_of(file, status.st_mtime)
