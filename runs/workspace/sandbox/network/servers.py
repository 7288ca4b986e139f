"""Which servers on this machine a run started itself."""

import functools
import os
import secrets
import socket
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from harness_site import home
from harness_site.errors import Unavailable
from runs.policy.hosts import LOCALHOST, Destination
from runs.toolkit.tool import Call
from runs.workspace.sandbox.keeper import linux
from runs.workspace.sandbox.keeper.network_owners import OwnSockets, receivers

if TYPE_CHECKING:
    import psutil

LOOPBACK = ("127.0.0.1", "::1")
GROUP_VARIABLE = "SANDBOX_GROUP"
"""Marks the processes of commands whose keeper does not note their sockets."""


def group_of(call: Call) -> str:
    """A run shares its servers with its subagents."""
    return call.caller.lineage[0] if call.caller.lineage else call.session.id


@functools.cache
def _boot_id() -> str:
    """The kernel's socket numbers are valid only on one machine, until it restarts."""
    return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]


def sockets_file(call: Call) -> str:
    """A new name for one keeper's list of sockets. The keepers of a group read each other's."""
    return f"{home.path('sockets')}/{group_of(call)}.{_boot_id()}.{secrets.token_hex(6)}"


def own_addresses(call: Call, destination: Destination) -> list[str]:
    """Where the run's own server listens for a loopback destination. Raises `Unavailable` if nothing at all does."""
    hosts = list(LOOPBACK) if destination.host == LOCALHOST else [destination.host]
    if linux.IS_LINUX:
        with suppress(OSError):
            found = {host: receivers(socket.SOCK_STREAM, host, destination.port) for host in hosts}
            if not any(found.values()):
                raise Unavailable(f"Nothing listens on {destination}.", code="connection_refused")
            own = OwnSockets(sockets_file(call))
            if served := [host for host, cookies in found.items() if cookies and own.holds(cookies)]:
                return served
    bound = [each.ip for each in group_sockets(call, status="LISTEN") if each.port == destination.port]
    return [host for host in hosts if {host, "::" if ":" in host else "0.0.0.0"} & set(bound)]


def group_sockets(call: Call, *, status: str) -> list["psutil._ntuples.addr"]:
    """The local addresses of the TCP sockets of the group's marked processes, and of what those started."""
    import psutil

    marked = set()
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid() and process.environ().get(GROUP_VARIABLE) == group_of(call):
                marked |= {process, *process.children(recursive=True)}
    found = []
    for process in marked:
        with suppress(psutil.Error):
            found += [each.laddr for each in process.net_connections("tcp") if each.status == status and each.laddr]
    return found
