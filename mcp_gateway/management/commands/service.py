import os
import time
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

import msgspec

from harness_site import home
from harness_site.commands import HarnessCommand, command
from harness_site.config import Config, config
from harness_site.daemon_start import START_SECONDS
from harness_site.errors import Unavailable
from harness_site.login_service import Manager, manager_find
from harness_site.text import json_text
from mcp_gateway.hosts.saved import (
    ENV_FILE,
    model_settings_unsaved,
    search_path,
    settings_save,
    settings_saved,
    toolchain_settings_unsaved,
)


class Command(HarnessCommand):
    help = "Start the daemon at login, as a systemd user unit or a launchd agent."
    needs_database = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True)
        actions.add_parser("install", help="Start it now and at each login, with this shell's PATH.")
        actions.add_parser("remove", help="Stop the service and remove it. Runs and settings stay.")
        status = actions.add_parser("status", help="Say whether it is installed, and whether the daemon runs.")
        status.add_argument("--json", action="store_true", help="Print it as JSON.")

    def handle(self, *, action: str, **options: Any) -> None:
        manager = manager_find()
        if action == "install":
            self._install(manager)
        elif action == "status":
            self._status(manager, json=options["json"])
        elif manager.file.exists():
            manager.remove()
            self.stdout.write(f"Removed {manager.file}.")
        else:
            self.stdout.write("The service is not installed.")

    def _install(self, manager: Manager) -> None:
        variables = _variables()
        manager.install(variables)
        self.stdout.write(f"Wrote {manager.file}. Harness now starts at login.")
        self._offer_to_save_settings(variables)
        if daemon := home.daemon_running():
            self.stdout.write(
                f"The daemon that already runs at {daemon.url} keeps running. To replace it now:\n"
                f"  {command('stop')} && {command('service', 'install')}"
            )
            return
        manager.start()
        deadline = time.monotonic() + START_SECONDS
        while manager.state() == "running" and not home.daemon_running() and time.monotonic() < deadline:
            time.sleep(0.2)
        if manager.state() == "failed":
            raise Unavailable(f"The service is installed, but the daemon did not start. See: {manager.errors}")
        self.stdout.write(_daemon_line())

    def _offer_to_save_settings(self, given: dict[str, str]) -> None:
        """Any setting may be a secret, so they are saved in the home's private file and never in the service's file."""
        saved, names = settings_saved(), {field.encode_name for field in msgspec.structs.fields(Config)} - given.keys()
        unsaved = toolchain_settings_unsaved() | model_settings_unsaved()
        unsaved |= {
            name: value for name in sorted(names) if (value := os.environ.get(name)) and value != saved.get(name)
        }
        if unsaved:
            self.stdout.write(f"The service will not see this shell's {', '.join(unsaved)}.")
            if self.agrees(f"Save in {ENV_FILE}?", default=True):
                settings_save(values=unsaved)
            else:
                self.stdout.write(f"Put those that it needs in {ENV_FILE}.")

    def _status(self, manager: Manager, *, json: bool) -> None:
        state = manager.state() if manager.file.exists() else None
        if json:
            url = daemon.url if (daemon := home.daemon_running()) else None
            self.stdout.write(
                json_text({"installed": bool(state), "file": str(manager.file), "state": state, "url": url})
            )
            return
        if state:
            self.stdout.write(f"The service is installed, in {manager.file}, and is {state}.")
        else:
            self.stdout.write(f"The service is not installed. To add it: {command('service', 'install')}")
        self.stdout.write(_daemon_line())
        if state == "failed":
            self.stdout.write(f"For the cause, see: {manager.errors}")
        if state and not home.daemon_running():
            self.stdout.write(f"To start it now: {command('service', 'install')}")


def _daemon_line() -> str:
    daemon = home.daemon_running()
    return f"The daemon runs at {daemon.url} (process {daemon.pid})." if daemon else "No daemon is running."


def _variables() -> dict[str, str]:
    """What the daemon needs to find its homes and the user's tools. It reads the rest from the home's `.env`."""
    variables = {"PATH": search_path(), "HOME": str(Path.home()), "HARNESS_HOME": str(config.home)}
    saved = settings_saved()
    # Only if this shell sets them, since a value here would override later changes to that file.
    for name, value in {"WEBHARNESS_HOME": str(config.webharness_home), "HARNESS_ADDR": config.addr}.items():
        if os.environ.get(name) not in (None, "", saved.get(name)):
            variables[name] = value
    return variables | {name: os.environ[name] for name in ("LANG",) if os.environ.get(name)}
