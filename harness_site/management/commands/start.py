from typing import Any

from harness_site import home
from harness_site.commands import HarnessCommand, command
from harness_site.daemon_start import daemon_start, shell_environment
from harness_site.errors import Unavailable


class Command(HarnessCommand):
    help = "Start this home's daemon in the background, with this shell's settings, unless it is already running."
    needs_database = False

    def handle(self, **options: Any) -> None:
        what = "The daemon already runs" if home.daemon_running() else "Started the daemon"
        daemon_start(shell_environment())
        if not (daemon := home.daemon_running()):
            raise Unavailable(f"The daemon has just ended. To see why, run: {command('serve')}")
        self.stdout.write(f"{what} at {daemon.url}. To end it: {command('stop')}")
