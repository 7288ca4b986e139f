import asyncio
import webbrowser
from argparse import ArgumentParser
from typing import Any

import msgspec
from django.core.management import CommandError

from conversations.providers import model_resolve
from conversations.providers.endpoints import ANTHROPIC, OPENAI
from harness_site import home
from harness_site.auth.login import login_link_create
from harness_site.commands import HarnessCommand, command, database_prepare
from harness_site.config import LOOPBACK_HOSTS, config, desktop_address
from harness_site.errors import HarnessError
from mcp_gateway.hosts import wsl
from mcp_gateway.hosts.entry import NAME, Entry, entry_register, entry_unregister, entry_wanted
from mcp_gateway.hosts.saved import (
    ENV_FILE,
    model_settings_unsaved,
    search_path,
    settings_save,
    settings_saved,
    toolchain_settings_unsaved,
)
from mcp_gateway.hosts.table import HOSTS, Host, Machine
from mcp_gateway.server.daemon import Daemon

DONE = {"add": "added to", "update": "updated in", "remove": "removed from"}


def _as_json(entry: Entry) -> str:
    return msgspec.json.format(msgspec.json.encode(entry), indent=0).decode()


class Command(HarnessCommand):
    help = f'Register Harness, as the server "{NAME}", in the MCP hosts that are installed.'
    needs_database = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--dry-run", action="store_true", help="Say what would change, and change nothing.")
        parser.add_argument("--remove", action="store_true", help="Remove the entry.")
        parser.add_argument(
            "--host",
            action="append",
            choices=HOSTS,
            metavar="NAME",
            help=f"Only this host, even if it is not found. May be repeated. One of: {', '.join(HOSTS)}.",
        )

    def handle(self, *, dry_run: bool, remove: bool, host: list[str] | None, **options: Any) -> None:
        self.dry_run, self.remove = dry_run, remove
        entry = "" if remove else _as_json(entry_wanted())
        self.machines = [Machine()]
        try:
            self.machines += filter(None, [wsl.windows()])
        except HarnessError as error:
            self.stdout.write(error.message)
        outcomes = {HOSTS[name]: self._edit(HOSTS[name], named=bool(host)) for name in dict.fromkeys(host or HOSTS)}
        is_failure = any("failed" in kinds for kinds in outcomes.values())

        if missing := [each.title for each, kinds in outcomes.items() if not kinds]:
            self.stdout.write(f"Not found: {', '.join(missing)}.")
        if entry and (dry_run or is_failure or not any(outcomes.values())):
            self.stdout.write(f'\nThe entry, to add to any host by hand: "{NAME}": {entry}')
            for windows in self.machines[1:]:
                self.stdout.write(f'To a host on Windows: "{NAME}": {_as_json(entry_wanted(windows.distribution))}')
        if not dry_run and (changed := [each for each, kinds in outcomes.items() if kinds & DONE.keys()]):
            self.stdout.write("\nFor this to take effect:")
            self.stdout.write("\n".join(f"  {each.title}: {each.restart}." for each in changed))
        if not remove:
            self._prepare_daemon()
        if is_failure:
            raise CommandError("Some files could not be changed. Correct them as above, and run this again.")

    def _edit(self, host: Host, *, named: bool) -> set[str]:
        """The outcomes of editing the host's files."""
        edit, kinds = entry_unregister if self.remove else entry_register, set[str]()

        def report(kind: str, text: str) -> None:
            self.stdout.write(f"{host.title:<15} {text}")
            kinds.add(kind)

        try:
            files = {path: machine for machine in self.machines for path in host.files(machine)}
            if named and not files:
                machine = self.machines[0 if host.runs_in_terminal else -1]
                files = {host.places(machine)[0]: machine}
        except HarnessError as error:
            report("failed", f"FAILED: {error.message}")
            return kinds
        for path, machine in files.items():
            try:
                kind, backup = edit(host=host, path=path, distribution=machine.distribution, dry_run=self.dry_run)
            except HarnessError as error:
                report("failed", f"FAILED: {error.message}")
                continue
            what = DONE.get(kind, "not in" if self.remove else "already in")
            would = "would be " if self.dry_run and kind in DONE else ""
            report(kind, f"{would}{what} {path}" + (f" (backup: {backup.name})" if backup else ""))
        return kinds

    def _prepare_daemon(self) -> None:
        if config.host not in LOOPBACK_HOSTS:
            self.stdout.write(f"\nHosts start no daemon for {config.url}. They need one that runs, and its key.")
            return
        before, values = settings_saved(), toolchain_settings_unsaved()
        if (path := search_path()) != before.get("PATH"):
            values = {"PATH": path} | values
        if values:
            if not self.dry_run:
                settings_save(values=values)
            verb = "Would save" if self.dry_run else "Saved"
            self.stdout.write(f"\n{verb} this shell's {', '.join(values)} in {ENV_FILE}, so that runs have your tools.")
        if self.dry_run:
            return
        # Many hosts do not pass these on. XAUTHORITY is left out, since it often names a new file at each login.
        desktop = {name: value for name, value in desktop_address().items() if name != "XAUTHORITY"}
        if desktop.items() - before.items():
            settings_save(values=desktop)
            self.stdout.write(f"Saved this desktop's address in {ENV_FILE}, for notifications and the clipboard.")
        self._save_model_settings()
        if settings_saved() != before and home.daemon_running():
            self.stdout.write(f"The running daemon keeps its old settings until you stop it: {command('stop')}")
        if self.agrees("\nStart Harness and open its admin, signed in? Runs ask for approval there.", default=True):
            self._open_admin()
        self.stdout.write(f"\nTo check the setup: {command('doctor')}")

    def _save_model_settings(self) -> None:
        if values := model_settings_unsaved():
            self.stdout.write(f"\nA daemon that a host starts will not see this shell's {', '.join(values)}.")
            if not self.agrees(f"Save in {ENV_FILE}?", default=True):
                self.stdout.write(f"Put them in {ENV_FILE}, or start it from this shell: {command('start')}")
                return
        else:
            try:
                model_resolve()
            except HarnessError as error:
                self.stdout.write(f"\n{error.message}")
                values = self._key_typed() if self.at_terminal else {}
        if values:
            settings_save(values=values)
            self.stdout.write(f"Saved {', '.join(values)}.")

    def _open_admin(self) -> None:
        database_prepare()
        asyncio.run(Daemon(start=True).start())
        link = login_link_create()
        opened = webbrowser.open(link)
        self.stdout.write(f"{'If no browser has opened, go to' if opened else 'Go to'} {link}")

    def _key_typed(self) -> dict[str, str]:
        key = self.ask("Paste an OpenAI or Anthropic key to save it there, or press Enter to skip: ", secretly=True)
        return {(ANTHROPIC if key.startswith("sk-ant-") else OPENAI).key_variable: key} if key else {}
