"""The daemon's end of one command's network under `permissions.network: "ask"`."""

import errno
import socket
from contextlib import suppress
from dataclasses import replace
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from harness_site import home, outbound
from harness_site.errors import Forbidden, HarnessError
from runs.policy.hosts import LOCALHOST, Destination, address_in
from runs.toolkit.tool import Call
from runs.workspace.sandbox.enforcement import enforcement
from runs.workspace.sandbox.keeper.messages import Launch
from runs.workspace.sandbox.keeper.network import PROXY_ADDRESS
from runs.workspace.sandbox.network import relay
from runs.workspace.sandbox.network.asking import is_allowed_beforehand
from runs.workspace.sandbox.network.indexes import Preloader, writable_folders
from runs.workspace.sandbox.network.package_tools import proxies_in_settings
from runs.workspace.sandbox.network.proxy import Proxy, Requests, Tunnel
from runs.workspace.sandbox.network.reach import Reach
from runs.workspace.sandbox.network.servers import GROUP_VARIABLE, group_of, sockets_file
from runs.workspace.sandbox.process import Peer
from runs.workspace.sandbox.tool_settings import read_text

MAX_NOTES = 10
HOSTS_FILE = "/etc/hosts"

_PROXY_VARIABLES = ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY")


def network_give(launch: Launch, call: Call, *, public_hosts: bool) -> list[Peer]:
    """Set the launch's variables for its network, and return the peer that it needs, if any."""
    variables, network = launch["variables"], call.caller.permissions.network
    if network == "allow" or not enforcement().listener:
        variables[GROUP_VARIABLE] = group_of(call)
    if network != "ask":
        return []
    call.session.state(Preloader).start(call)
    peer = CommandNetwork(call, launch["argv"][-1], public_hosts=public_hosts)
    variables |= peer.variables(variables.get("JAVA_TOOL_OPTIONS", ""))
    if not enforcement().listener:
        launch["proxy_port"] = peer.proxy.port()
    return [peer]


class CommandNetwork(Peer):
    def __init__(self, call: Call, command: str, *, public_hosts: bool) -> None:
        self.is_guarded = enforcement().listener
        spec = {"sockets": sockets_file(call), "copies": enforcement().copies_descriptors} if self.is_guarded else None
        super().__init__("network", spec)
        # The command already runs, so the call cannot be deferred and repeated.
        call = replace(call, consent="deny" if call.consent == "deny" else "wait", max_wait_seconds=None)
        self.reach = Reach(call, command, public_hosts=public_hosts, clock=lambda: self.process.clock)
        self.proxy = Proxy(self.reach, self._note)
        self._users_proxies: list[str] | None = None
        self._noted: set[str] = set()
        self._notes_on_failure: list[str] = []

    def variables(self, java_options: str) -> dict[str, str]:
        if self.is_guarded:
            url, exempt = (
                "http://{}:{}".format(*PROXY_ADDRESS),
                f"localhost,127.0.0.1,::1,0.0.0.0,{socket.gethostname()}",
            )
            # Any name resolves in the sandbox, so the machine's search domains must not be added to it.
            more = {"LOCALDOMAIN": "invalid", "RES_OPTIONS": "ndots:0" if self.spec["copies"] else "ndots:0 use-vc"}
        else:
            url, exempt = self.proxy.url, ""
            java = [
                f"-D{each}.proxyHost=127.0.0.1 -D{each}.proxyPort={self.proxy.port()}" for each in ("http", "https")
            ]
            java += ["-Dhttp.nonProxyHosts= -Daether.connector.http.useSystemProperties=true"]
            more = {
                "NODE_USE_ENV_PROXY": "1",
                "JAVA_TOOL_OPTIONS": " ".join([java_options, *java]).strip(),
            }
        proxies = dict.fromkeys(_PROXY_VARIABLES, url) | {"NO_PROXY": exempt}
        return proxies | {name.lower(): value for name, value in proxies.items()} | more

    def current_notes(self) -> list[str]:
        return [
            f"Its connection to {entry} waits for a person's approval. They can see it with: {home.command('approve')}"
            for entry in sorted({each.entry for each in self.reach.asked_for})
        ]

    def receive(self, message: Any) -> None:
        match message:
            case ("note", text):
                self._note(text)
            case ("connect", id, *_) if self.proxy.is_full:
                self.send((id, errno.EMFILE, None))
            case (kind, id, *details):
                self.proxy.spawn(self._answer(kind, id, details))

    def ended(self) -> None:
        for entry in sorted({each.entry for each in self.reach.asked_for}):
            self._note(f"The command ended while its connection to {entry} still waited for a person's approval.")
        for text in self._notes_on_failure if self.process.exit_code else ():
            self._note(text)
        self.reach.asked_for.clear()
        self.process.cleanups += self.proxy.close()

    async def _answer(self, kind: str, id: int, details: list[Any]) -> None:
        """Answer with an error number, or another address. With neither, the call uses its original address."""
        error, target = errno.EIO, None
        try:
            target = await (self._connect(*details) if kind == "connect" else self._datagram(*details))
            error = 0
        except HarnessError as refusal:
            # Programs connect a UDP socket only to learn their own address, and still work if that fails.
            if kind == "probe":
                self._notes_on_failure.append(refusal.message)
            else:
                self._note(refusal.message)
            failure = errno.ECONNREFUSED if refusal.code == "connection_refused" else errno.EHOSTUNREACH
            error = errno.EACCES if isinstance(refusal, Forbidden) else failure
        finally:
            self.send((id, error, target))

    async def _connect(self, host: str, port: int, source_port: int, loopback: str) -> tuple[str, int] | None:
        destination = Destination.of(host, port)
        purpose: Tunnel | Requests
        if (host, port) == PROXY_ADDRESS:
            purpose = Requests()
        elif users_proxy := await self._users_proxy_at(destination):
            purpose = Requests(users_proxy)  # Direct access to that proxy would give access to every host.
        elif (named := await self._name_for(destination)).is_loopback:
            await self.reach.permit(named)
            return None
        else:
            route = await self.reach.route("https" if port == 443 else "", named)
            purpose = Tunnel(named, await relay.tunnel(route, named))
        self.proxy.expect(source_port, purpose)
        return loopback, self.proxy.port(loopback)

    async def _datagram(self, host: str, port: int) -> tuple[str, int] | None:
        await self.reach.permit(destination := Destination.of(host, port), may_ask=False)
        if address_in(host):
            return None
        addresses = outbound.only_allowed(host, port, await outbound.resolve(*destination))
        return str(min(addresses, key=lambda address: address.version)), port

    async def _users_proxy_at(self, destination: Destination) -> str | None:
        if self._users_proxies is None:
            in_settings = proxies_in_settings(await writable_folders(self.reach.call.caller))
            self._users_proxies = [*(url for scheme, url in getproxies().items() if scheme != "no"), *in_settings]
        for text in self._users_proxies:
            with suppress(ValueError, HarnessError):
                url = urlsplit(text := text if "://" in text else f"http://{text}")
                names = (destination.host, *_names_in_hosts_file(destination))
                proxy = Destination.of(url.hostname or "", url.port or 80)
                if url.scheme == "http" and proxy.port == destination.port and proxy.host in names:
                    return text
        return None

    async def _name_for(self, destination: Destination) -> Destination:
        """A program that found a name in /etc/hosts connects to its address, and sends no query that names it."""
        named = [destination._replace(host=name) for name in _names_in_hosts_file(destination)]
        if not named or await is_allowed_beforehand(self.reach.call, destination):
            return destination
        for each in named:
            is_allowed = not destination.is_private and await is_allowed_beforehand(self.reach.call, each)
            if is_allowed or await self.reach.is_index(each):
                return each
        return destination if destination.is_private else named[0]

    def _note(self, text: str) -> None:
        if text not in self._noted and len(self._noted) < MAX_NOTES:
            self._noted.add(text)
            self.process.notes.append(text)


def _names_in_hosts_file(destination: Destination) -> list[str]:
    names = []
    for words in (line.partition("#")[0].split() for line in read_text(HOSTS_FILE).splitlines()):
        with suppress(HarnessError):
            if words and Destination.of(words[0], destination.port) == destination:
                names += [Destination.of(name, destination.port).host for name in words[1:]]
    return [name for name in dict.fromkeys(names) if name != LOCALHOST]
