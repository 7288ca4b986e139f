"""The hosts and local ports that the owner lets commands and `fetch` reach."""

import re
import socket
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import PurePath
from typing import NamedTuple

from harness_site import home, outbound
from harness_site.auth.caller import DEFAULT_TENANT, Caller, Scope
from harness_site.auth.revocations import revocations_add
from harness_site.db import bus, transaction
from harness_site.db.memo import Memo
from harness_site.errors import Forbidden, Invalid, NotFound
from harness_site.text import shorten
from runs.models import AllowedHost, AuditEntry
from runs.policy.audit import audit_store

HOSTS_TOPIC = "hosts"
NETWORK = "harness.network"
"""The name under which a connection is asked about and audited."""
LOCALHOST = "localhost"

_NAME = re.compile(r"(?=.{1,253}\Z)[a-z0-9_][a-z0-9_-]*(\.[a-z0-9_-]+)*")
_ENTRY = re.compile(r"(?P<any>\*\.)?(?P<host>\[[^\]]+\]|[^:/]*)(:(?P<port>[0-9]{1,5}))?")


def address_in(host: str) -> outbound.Address | None:
    """The host as an IP address, or None if it is a name."""
    with suppress(ValueError):
        address = ip_address(host)
        return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
    if re.fullmatch(r"[0-9][0-9a-fx.]*", host):
        with suppress(OSError):  # Resolvers also take forms such as 127.1 and 0x7f000001.
            return ip_address(socket.inet_aton(host))
    return None


def _canonical(host: str) -> str:
    name = host.lower().strip("[]").removesuffix(".")
    if "%" not in name and (address := address_in(name)):
        return LOCALHOST if address.is_unspecified or str(address) in ("127.0.0.1", "::1") else str(address)
    with suppress(UnicodeError):
        if _NAME.fullmatch(name := name.encode("idna").decode()):
            return LOCALHOST if name.endswith(f".{LOCALHOST}") else name
    raise Invalid(f"{shorten(host, 100)!r} is not a host's name or address.", code="invalid_host")


class Destination(NamedTuple):
    host: str
    port: int

    @classmethod
    def of(cls, host: str, port: int) -> "Destination":
        """With one spelling for each host."""
        if not 0 < port < 65536:
            raise Invalid(f"{port} is not a port. They go from 1 to 65535.", code="invalid_host")
        return cls(_canonical(host), port)

    @classmethod
    def of_url(cls, url: str) -> "Destination":
        parsed = outbound.parse_url(url)
        return cls.of(parsed.raw_host.decode(), outbound.port_of(parsed))

    def __str__(self) -> str:
        return f"{_bracketed(self.host)}:{self.port}"

    @property
    def is_private(self) -> bool:
        """Whether the host is written as a local or private address. Names are not resolved here."""
        address = address_in(self.host)
        return not outbound.is_public(address) if address else self.host == LOCALHOST

    @property
    def is_loopback(self) -> bool:
        address = address_in(self.host)
        return address.is_loopback if address else self.host == LOCALHOST

    @property
    def entry(self) -> str:
        """What a person is asked about, and what their answer adds to the list."""
        return _bracketed(self.host) if self.port in (80, 443) and not self.is_private else str(self)

    def is_covered_by(self, entry: str) -> bool:
        if entry.startswith("*."):
            return not address_in(self.host) and any(name.endswith(entry[1:]) for name in (self.host, str(self)))
        return entry in (_bracketed(self.host), str(self))


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


def entry_parse(text: str) -> str:
    """A host, `*.domain`, either with a port, a URL, or a local port's number, in the form that the list keeps."""
    if "://" in (text := text.strip()):
        return Destination.of_url(text).entry
    if re.fullmatch(r":?[0-9]{1,5}", text):
        text = f"{LOCALHOST}:{text.removeprefix(':')}"
    if not (parts := _ENTRY.fullmatch(f"[{text}]" if text.count(":") > 1 and "[" not in text else text)):
        raise Invalid(
            f"{shorten(text, 100)!r} is not a host. Write example.com, *.example.com or localhost:5432.",
            code="invalid_host",
        )
    named = Destination.of(parts["host"], int(parts["port"] or 443))
    if parts["any"] and (address_in(named.host) or named.host == LOCALHOST):
        raise Invalid(f"{text} is not a domain. Leave out the *.", code="invalid_host")
    return (parts["any"] or "") + (str(named) if parts["port"] else _bracketed(named.host))


def _load(tenant: str) -> list[tuple[str, str]]:
    return list(AllowedHost.objects.filter(tenant=tenant).values_list("host", "workspace"))


_allowed = Memo(_load, topic=HOSTS_TOPIC)


def _covers(rows: list[tuple[str, str]], caller: Caller, destination: Destination) -> bool:
    folder = PurePath(caller.folder)
    return any(destination.is_covered_by(entry) and (not top or folder.is_relative_to(top)) for entry, top in rows)


async def is_host_allowed(caller: Caller, destination: Destination) -> bool:
    return _covers(await _allowed.aget(caller.tenant), caller, destination)


def allow_command(caller: Caller, destination: Destination) -> str:
    workspace = ("--workspace", caller.folder) if caller.folder else ()
    tenant = () if caller.tenant == DEFAULT_TENANT else ("--tenant", caller.tenant)
    return home.command("network", "allow", destination.entry, *workspace, *tenant)


def webhook_host_check(caller: Caller, url: str) -> None:
    """Check the host, because a run that starts another run chooses its webhook's content and destination."""
    if not (caller.lineage and caller.permissions.network == "ask"):
        return
    if not _covers(_allowed.get(caller.tenant), caller, destination := Destination.of_url(url)):
        raise Forbidden(
            f"A run can send a webhook only to an allowed host. To allow {destination.entry}, "
            f"a person can run: {allow_command(caller, destination)}",
            code="network_refused",
        )


@transaction()
def host_allow(*, caller: Caller, host: str, workspace: str = "", by: str = "") -> AllowedHost:
    """`workspace` is a resolved folder, or "" for all. `by` names the person, where the key does not."""
    caller.require(Scope.APPROVE)
    allowed, is_new = AllowedHost.objects.get_or_create(
        tenant=caller.tenant, host=entry_parse(host), workspace=workspace, defaults={"given_by": by or caller.key}
    )
    if is_new:
        _changed(caller, "allow", allowed, by)
    return allowed


@transaction()
def host_revoke(*, caller: Caller, host: str, workspace: str | None = None, by: str = "") -> list[AllowedHost]:
    """With no workspace, every entry for the host is deleted. "" deletes only the entry for all workspaces."""
    caller.require(Scope.APPROVE)
    entry = entry_parse(host)
    revoked = [row for row in host_list(caller=caller) if row.host == entry and workspace in (None, row.workspace)]
    if not revoked:
        where = f" for {workspace}" if workspace else ""
        raise NotFound(f"{entry} is not on the list{where}. See it with: {home.command('network', 'list')}")
    revocations_add(*map(host_identity, revoked))
    for allowed in revoked:
        if allowed.delete()[0]:
            _changed(caller, "revoke", allowed, by)
    return revoked


def host_identity(allowed: AllowedHost) -> str:
    """Its row's id would not do, since a restored database gives the same ids again."""
    return f"{allowed.host}@{allowed.created_at.timestamp()}"


def host_list(*, caller: Caller) -> list[AllowedHost]:
    caller.require(Scope.RUNS_READ, Scope.APPROVE)
    return list(AllowedHost.objects.filter(tenant=caller.tenant))


def _changed(caller: Caller, action: str, allowed: AllowedHost, by: str) -> None:
    detail = f"{allowed.host} for {allowed.workspace or 'all workspaces'}, by {by or caller.key}"
    audit_store(caller, f"{NETWORK}.{action}", AuditEntry.Decision.ALLOWED, detail)
    bus.publish(HOSTS_TOPIC)
