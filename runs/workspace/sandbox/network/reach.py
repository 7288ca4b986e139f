"""The one policy for what a command or `fetch` may reach, and by which route."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from weakref import WeakValueDictionary

from harness_site import outbound
from harness_site.config import config
from harness_site.errors import Forbidden, Unavailable
from harness_site.outbound import Route
from harness_site.text import shorten
from runs.models import AuditEntry
from runs.notify.notices import notice_add
from runs.policy.approvals import ConsentDenied
from runs.policy.audit import audit_add
from runs.policy.hosts import LOCALHOST, NETWORK, Destination, address_in, allow_command
from runs.toolkit.tool import Call
from runs.workspace.sandbox.clock import Clock
from runs.workspace.sandbox.network.asking import Questions, is_allowed_beforehand
from runs.workspace.sandbox.network.indexes import is_index
from runs.workspace.sandbox.network.servers import LOOPBACK, own_addresses

Decision = AuditEntry.Decision

MAX_AUDITED = 200
"""For one call."""
MAX_NOTICES = 10
"""For one run, so that they leave room for its other notices."""


class _Noticed(set[str]):
    """Kept in `Session.state`."""


class Reach:
    """The connections of one call. A one-time approval lasts for as long as this object does."""

    def __init__(
        self, call: Call, asker: str, *, public_hosts: bool = False, clock: Callable[[], Clock] = Clock
    ) -> None:
        """`asker` is the command or URL, which the person is shown. `public_hosts` allows each without a question."""
        self.call = call
        self.asked_for: set[Destination] = set()
        """The destinations that are waiting for a person's answer."""
        self._asker = shorten(asker, 500)
        self._clock = clock
        self._public_hosts = public_hosts
        self._approved: set[str] = set()
        self._indexes: set[Destination] = set()
        self._checking = WeakValueDictionary[Destination, asyncio.Lock]()
        self._audited: set[tuple[Destination, bool]] = set()

    async def route(self, scheme: str, destination: Destination, *, proxy: str | None = None) -> Route:
        """Raises `Forbidden` with advice, or `Unavailable`. `proxy` replaces the one in the user's variables.

        Nothing is looked up before the host is allowed, since a DNS query would leak its name.
        """
        host, port = destination
        if destination.is_loopback and (own := await asyncio.to_thread(own_addresses, self.call, destination)):
            return Route(None, own)
        await self.permit(destination)
        if destination.is_private:
            return Route(None, list(LOOPBACK) if host == LOCALHOST else [host])
        proxy = proxy or (outbound.proxy_for(scheme, host, port) if scheme else None)
        try:
            addresses = await outbound.resolve(host, port)
        except Unavailable:
            if proxy:  # Often only a proxy can look a name up.
                return Route(proxy, [host])
            raise
        if all(map(outbound.is_public, addresses)) or await self.is_index(destination):
            return Route(proxy, [host] if proxy else list(map(str, addresses)))
        try:
            return Route(None, list(map(str, outbound.only_allowed(host, port, addresses))))
        except Forbidden as error:
            await self._audit(destination, Decision.REFUSED, "it leads to a private address")
            await self._notify(destination, error.message)
            raise

    async def permit(self, destination: Destination, *, may_ask: bool = True) -> None:
        """Return once it may be reached, or raise `Forbidden`."""
        if destination.entry in self._approved:
            return
        if await is_allowed_beforehand(self.call, destination):
            await self._audit(destination, Decision.GRANTED, "allowed beforehand")
        elif self._public_hosts and not destination.is_private:
            await self._audit(destination, Decision.ALLOWED, "setup may reach public hosts")
        elif not may_ask:
            await self._audit(destination, Decision.REFUSED, "UDP")
            raise Forbidden(
                f"The sandbox refused UDP to {destination}. To allow it, a person can run: {self._fix(destination)}",
                code="network_refused",
            )
        elif await self.is_index(destination):
            await self._audit(destination, Decision.ALLOWED, "a package index")
        else:
            await self._ask(destination)

    async def is_index(self, destination: Destination) -> bool:
        # An installer opens many connections at once, and one check serves them all.
        async with self._checking.setdefault(destination, asyncio.Lock()):
            if destination not in self._indexes:
                with self._clock().stopped():  # The first time, this starts the package tools.
                    if await is_index(self.call.caller, destination, hint=self._asker):
                        self._indexes.add(destination)
        return destination in self._indexes

    async def _ask(self, destination: Destination) -> None:
        entry, call = destination.entry, self.call
        try:
            if call.caller.unattended or call.consent == "deny":
                raise Forbidden("It is not on the list of allowed hosts, and nobody is there to ask.")
            self.asked_for.add(destination)
            with self._clock().stopped():
                approval = await call.session.state(Questions).ask(call, destination, self._asker)
        except Forbidden as error:
            self.asked_for.discard(destination)
            is_denied = isinstance(error, ConsentDenied)
            await self._audit(destination, Decision.DENIED if is_denied else Decision.REFUSED, error.message)
            fix = f"To allow it, a person can run: {self._fix(destination)}"
            await self._notify(destination, fix)
            advice = "" if is_denied else f" Do without it, or tell the user. {fix}"
            raise Forbidden(
                f"The sandbox refused a connection to {entry}. {error.message}{advice}", code="network_refused"
            ) from None
        self.asked_for.discard(destination)
        if approval:
            self._approved.add(entry)
            await self._audit(destination, Decision.APPROVED, f"{approval.id} by {approval.decided_by}")
        else:
            await self._audit(destination, Decision.GRANTED, "allowed while it waited")

    async def _notify(self, destination: Destination, advice: str) -> None:
        noticed = self.call.session.state(_Noticed)
        if destination.entry not in noticed and len(noticed) <= MAX_NOTICES:
            noticed.add(destination.entry)
            text = f"A connection to {destination.entry} was refused. {advice}"
            more = "Connections to more hosts were refused. The audit log has them."
            await notice_add(self.call.caller, text if len(noticed) <= MAX_NOTICES else more)

    def _fix(self, destination: Destination) -> str:
        return allow_command(self.call.caller, destination)

    async def _audit(self, destination: Destination, decision: Decision, why: str) -> None:
        key = destination, decision in (Decision.DENIED, Decision.REFUSED)
        if key not in self._audited and len(self._audited) < MAX_AUDITED:
            self._audited.add(key)
            await audit_add(self.call, NETWORK, decision, f"{destination}: {why}")


def router_for(call: Call, url: str) -> outbound.Router:
    """For a request that Harness itself sends for a model. Raises `Forbidden` if the network is off."""
    if (network := call.caller.permissions.network) == "deny":
        raise Forbidden("The network is off for this run. Work from what is in the workspace.", code="network_denied")
    reach = Reach(call, url)

    async def route(scheme: str, host: str, port: int) -> Route:
        destination = Destination.of(host, port)
        address = address_in("127.0.0.1" if host == LOCALHOST else host)
        if outbound.is_named(host, port, address, config.allowed_private_hosts):
            return await outbound.public_route(scheme, host, port)
        if network == "ask":
            return await reach.route(scheme, destination)
        with suppress(Unavailable):
            if destination.is_loopback and (own := await asyncio.to_thread(own_addresses, call, destination)):
                return Route(None, own)
        if destination.is_private and await is_allowed_beforehand(call, destination):
            return await reach.route(scheme, destination)
        return await outbound.public_route(scheme, host, port)

    return route
