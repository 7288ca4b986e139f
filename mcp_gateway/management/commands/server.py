import argparse
import asyncio
import os
import re
from pathlib import Path
from typing import Any

from django.core.management import CommandError

from harness_site.auth.caller import DEFAULT_TENANT, HOME_KEY, owner
from harness_site.commands import HarnessCommand, command
from harness_site.errors import HarnessError, Invalid
from harness_site.text import printable, shorten
from mcp_gateway.apps import servers
from mcp_gateway.apps.app import Status
from mcp_gateway.apps.configured import ServerApp
from mcp_gateway.apps.importing import host_entries_read, spec_of_host_entry
from mcp_gateway.apps.server_spec import ServerSpec, spec_parse, with_absolute_paths
from mcp_gateway.hosts.table import HOSTS, Machine
from runs.toolkit.tool import Tier

TIERS = [tier.value for tier in Tier]


class Command(HarnessCommand):
    help = "Offer other MCP servers through Harness, as apps."

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        add = actions.add_parser(
            "add", usage="%(prog)s NAME [options] (URL | -- COMMAND [ARG]...)", help="Add a server."
        )
        add.add_argument("name")
        add.add_argument("target", nargs="*", help="Its URL, or after -- its command line.")
        add.add_argument("--url", help=argparse.SUPPRESS)
        add.add_argument(
            "--env", "-e", action="append", default=[], metavar="NAME[=VALUE]", help="An environment variable."
        )
        add.add_argument("--header", "-H", action="append", default=[], metavar="'NAME: VALUE'")
        add.add_argument("--cwd", help="Where it starts. Default: your home folder.")
        add.add_argument("--sse", action="store_true", help="The URL speaks the older HTTP+SSE transport.")
        add.add_argument("--timeout", type=float, metavar="SECONDS", help="For each call. Default: 300.")
        importing = actions.add_parser("import", help="Add the servers of a host's config.")
        importing.add_argument(
            "source", nargs="?", help=f"A file, or one of: {', '.join(HOSTS)}. Default: all of those."
        )
        for action in (add, importing):
            action.add_argument("--tier", choices=TIERS, help="For all of its tools.")
            action.add_argument(
                "--allow-read-only", action="store_true", help="Let the read-only tools run without asking."
            )
            action.add_argument("--replace", action="store_true", help="Replace a server of the same name.")
            action.add_argument("--tenant", default=DEFAULT_TENANT, help="The tenant that owns it.")
            action.add_argument("--shared", action="store_true", help="Let every tenant use it.")
        actions.add_parser("list", help="List the servers.").add_argument(
            "name", nargs="?", help="List this server's tools instead."
        )
        tool = actions.add_parser("tool", help="Set one tool's tier, or disable it.")
        tool.add_argument("name")
        tool.add_argument("tool")
        tool.add_argument("--tier", choices=TIERS, help="Default: what its server's settings give it.")
        tool.add_argument("--off", action="store_true", help="Disable it.")
        actions.add_parser("sign-in", help="Sign in to a remote server, in the browser.").add_argument("name")
        actions.add_parser("remove", help="Stop a server and remove it.").add_argument("name")
        # A command line that lacks its -- is refused by this parser, not by that of add.
        parser.usage = (
            f"%(prog)s {{{','.join(actions.choices)}}} ...\n       {add.format_usage().removeprefix('usage: ')}"
        )

    def run_from_argv(self, argv: list[str]) -> None:
        # argparse loses a command line or a URL when options come between it and the name.
        cut = argv.index("--") if "--" in argv else len(argv)
        self.command_line = argv[cut + 1 :]
        words = (word for word in argv[:cut] if word != "--url")
        super().run_from_argv([f"--url={word}" if re.match(r"\w+://", word) else word for word in words])

    def handle(self, *, action: str, **options: Any) -> None:
        self.options, self.caller = options, owner(options.get("tenant", DEFAULT_TENANT))
        getattr(self, f"_{action.replace('-', '_')}")()

    def _say(self, text: str) -> None:
        self.stdout.write(printable(text))

    def _add(self) -> None:
        options = self.options
        words = [*options["target"], *getattr(self, "command_line", ())] or [""]
        headers = (header.partition(":") for header in options["header"])
        values = {
            **{field: options[field] for field in ("name", "url", "cwd", "sse")},
            "command": words[0],
            "args": words[1:],
            "env": dict(map(_variable, options["env"])),
            "headers": {name.strip(): value.strip() for name, _, value in headers},
            "timeout_seconds": options["timeout"],
        }
        app = asyncio.run(self._store(spec_parse(values)))
        if app.status is Status.NEEDS_SIGN_IN and self.at_terminal:
            app = asyncio.run(servers.server_sign_in_here(caller=self.caller, name=app.bundle_id))
        self._report(app)
        if app.status is Status.DOWN:
            raise CommandError(f"{app.bundle_id} is stored, but does not work yet. To correct it, add it again.")

    async def _store(self, spec: ServerSpec) -> ServerApp:
        spec.tier, spec.shared = self.options["tier"] and Tier(self.options["tier"]), self.options["shared"]
        path, replace = os.environ.get("PATH", ""), self.options["replace"]
        return await servers.server_add(
            caller=self.caller, spec=with_absolute_paths(spec), search_path=path, replace=replace
        )

    def _report(self, app: ServerApp) -> None:
        name, count = app.bundle_id, len(app.tools)
        if app.error or app.status is Status.OFF:
            return self._say(app.error or f"Added {name}, switched off as in the host.")
        self._say(f"{name} has {count} tool{'s' * (count != 1)}: {shorten(', '.join(app.tools), 1000) or 'none'}.")
        for clash in app.clashes:
            self._say(clash)
        if not (readers := servers.server_read_only_tools(app)):
            return None
        offer, grant = f"{len(readers)} of them say that they only read", ["grant", name, "--read-only"]
        if app.server.tenant != DEFAULT_TENANT:  # The home's token belongs to another tenant.
            grant += ["--key", "NAME"]
        elif self.options.get("allow_read_only") or self.agrees(f"{offer}. Let those run without asking?"):
            servers.server_readers_allow(caller=self.caller, app=app, key=HOME_KEY)
            return self._say(f"Allowed: {', '.join(tool.name for tool in readers)}.")
        return self._say(f"{offer}. To let those run without asking: {command(*grant)}")

    def _import(self) -> None:
        entries, failures = self._entries(self.options["source"])
        self._say(f"Trying {', '.join(entries)}." if entries else "Found no servers to add.")
        for name, outcome in zip(entries, asyncio.run(self._store_each(entries)), strict=True):
            if isinstance(outcome, HarnessError):
                self._say(f"Skipped {name}: {outcome.message}")
                failures += outcome.code not in ("is_harness", "server_exists")
            else:
                self._report(outcome)
                failures += outcome.status is Status.DOWN
        if failures:
            raise CommandError(f"Not everything could be imported: {failures} failed. See above.")

    async def _store_each(self, entries: dict[str, Any]) -> list[ServerApp | HarnessError]:
        slots = asyncio.Semaphore(4)

        async def store(name: str) -> ServerApp | HarnessError:
            try:
                async with slots:
                    return await self._store(spec_of_host_entry(name, entries[name]))
            except HarnessError as error:
                return error

        return await asyncio.gather(*map(store, entries))

    def _entries(self, source: str | None) -> tuple[dict[str, Any], int]:
        """The servers by name, and how many files could not be read."""
        if source and source not in HOSTS:
            if not (path := Path(source).expanduser()).exists():
                raise Invalid(f"{source} is neither a file nor one of: {', '.join(HOSTS)}.")
            if not (found := host_entries_read(path)):
                raise Invalid(f'{source} names no servers. Each needs a "command" or a "url", as under "mcpServers".')
            return found, 0
        entries: dict[str, Any] = {}
        failures = 0
        for host in [HOSTS[source]] if source else HOSTS.values():
            try:
                for path in host.files(Machine()):
                    entries = host_entries_read(path) | entries
            except HarnessError as error:
                self._say(error.message)
                failures += 1
        return entries, failures

    def _list(self) -> None:
        if self.options["name"]:
            app = asyncio.run(servers.server_get(caller=self.caller, name=self.options["name"]))
            rows = [(printable(t.name), t.tier if t.enabled else "off", t.catalog_name) for t in app.tools.values()]
            return self.write_table(("TOOL", "TIER", "IN RUNS"), rows, if_empty="It has no known tools.")
        apps = asyncio.run(servers.server_list(caller=self.caller))
        self.write_table(
            ("NAME", "STATUS", "TOOLS", "TENANT", "COMMAND OR URL"),
            map(_row, apps),
            if_empty=f"There are no servers. See: {command('server', 'add', '--help')}",
        )
        for error in filter(None, (app.error for app in apps)):
            self._say(f"\n{error}")
        return None

    def _tool(self) -> None:
        name, tool, tier = self.options["name"], self.options["tool"], self.options["tier"]
        setting = servers.server_tool_set(
            caller=self.caller, name=name, tool=tool, tier=tier and Tier(tier), enabled=not self.options["off"]
        )
        changed = asyncio.run(setting).tools[tool]
        self._say(f"{changed.full_name} is {changed.tier if changed.enabled else 'off'}.")

    def _sign_in(self) -> None:
        app = asyncio.run(servers.server_sign_in_here(caller=self.caller, name=self.options["name"]))
        if app.error:
            raise CommandError(printable(app.error))
        self._report(app)

    def _remove(self) -> None:
        asyncio.run(servers.server_remove(caller=self.caller, name=self.options["name"]))
        self._say(f"Removed {self.options['name']}.")


def _variable(text: str) -> tuple[str, str]:
    """A bare name takes this shell's value, which keeps a secret out of the command line."""
    name, has_value, value = text.partition("=")
    if not has_value and name not in os.environ:
        raise Invalid("Each --env is NAME=VALUE, or the NAME of a variable that is set here.")
    return name, value if has_value else os.environ[name]


def _row(app: ServerApp) -> tuple[object, ...]:
    server = app.server
    status = "ready" if app.status is Status.IDLE else app.status
    return server.name, status, len(app.tools), "(all)" if server.shared else server.tenant, printable(server.shown)
