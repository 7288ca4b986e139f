import asyncio
from argparse import ArgumentParser
from typing import Any

from harness_site.auth.caller import DEFAULT_TENANT, HOME_KEY, Caller, owner
from harness_site.commands import HarnessCommand, command
from harness_site.errors import Invalid, NotFound
from harness_site.models import ApiKey
from harness_site.text import printable
from mcp_gateway.apps.servers import server_get, server_read_only_tools
from runs.models import Grant
from runs.policy.grants import grant_give, grant_revoke
from runs.toolkit import registry
from runs.toolkit.names import tool_resolve
from runs.toolkit.tool import HARNESS_APP
from runs.tools.bash import UNCONFINED_GRANT
from runs.workspace.worktrees.remotes import is_push_grant, push_grant


class Command(HarnessCommand):
    help = "Let a key call a tool without asking. With no tool, list the grants."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "tools", nargs="*", metavar="APP.TOOL", help="harness.push:FOLDER lets runs push that repository."
        )
        parser.add_argument("--key", metavar="NAME", help="Default: the home's token, which local hosts use.")
        mode = parser.add_mutually_exclusive_group()
        mode.add_argument("--read-only", action="store_true", help="Name a server, and allow its read-only tools.")
        mode.add_argument("--revoke", action="store_true", help="Remove the grant.")

    def handle(self, *, tools: list[str], key: str | None, read_only: bool, revoke: bool, **options: Any) -> None:
        if not tools and (read_only or revoke):
            raise Invalid("Name the server to allow." if read_only else "Name the tool whose grant to remove.")
        if tools in ([], ["list"]):
            return self._list(key)
        key = key or HOME_KEY
        caller = owner(_tenant_of(key))
        if revoke:
            return self._revoke(caller, key, tools)
        for tool, fingerprint in asyncio.run(self._grantable(caller, tools, read_only)).items():
            grant_give(caller=caller, key=key, tool=tool, fingerprint=fingerprint)
            self.stdout.write(printable(f"The key {key!r} may now call {tool} without asking."))
        return None

    async def _grantable(self, caller: Caller, names: list[str], read_only: bool) -> dict[str, str]:
        """Each grant's name and fingerprint."""
        grants: dict[str, str] = {}
        for name in names:
            if read_only:
                if not (readers := server_read_only_tools(await server_get(caller=caller, name=name))):
                    self.stdout.write(f"{name} has no read-only tool that needs consent.")
                grants |= {tool.full_name: tool.fingerprint for tool in readers}
            elif is_push_grant(name):
                grants.update([await push_grant(caller, name)])
            elif name == f"{HARNESS_APP}.{UNCONFINED_GRANT}":  # A grant, but not a tool.
                grants[name] = ""
            else:
                catalog = (
                    await registry.catalog(caller, wanted=[name]) if name.startswith(registry.SERVER_PREFIX) else {}
                )
                tool = catalog.get(name) or await tool_resolve(caller, name)
                grants[tool.full_name] = tool.fingerprint
        return grants

    def _revoke(self, caller: Caller, key: str, names: list[str]) -> None:
        for name in names:
            # By its stored name first: the app may be gone, and its grant still there.
            if not (held := Grant.objects.filter(key=key, tool=name)):
                held = Grant.objects.filter(key=key, tool__in=asyncio.run(self._grantable(caller, [name], False)))
            if not held:
                raise NotFound(f"The key {key!r} has no grant for {name}. List them with: {command('grant')}")
            for grant in held:
                grant_revoke(caller=caller, grant_id=grant.id)
            self.stdout.write(printable(f"The key {key!r} must ask again for {held[0].tool}."))

    def _list(self, key: str | None) -> None:
        grants = Grant.objects.filter(only_for="", **({"key": key} if key else {})).order_by("key", "tool")
        self.write_table(
            ("KEY", "TOOL", "GIVEN BY", "ON"),
            [(grant.key, printable(grant.tool), grant.given_by, grant.created_at.date()) for grant in grants],
            if_empty="There are no grants.",
        )


def _tenant_of(key: str) -> str:
    if key == HOME_KEY:
        return DEFAULT_TENANT
    if not (found := ApiKey.objects.filter(name=key, revoked_at=None).first()):
        raise NotFound(f"There is no active key named {key!r}. List them with: {command('key', 'list')}")
    return found.tenant
