import os
import signal
import time
from contextlib import suppress
from typing import Any

from harness_site import home
from harness_site.commands import HarnessCommand
from harness_site.config import config
from harness_site.errors import Unavailable

PATIENCE_SECONDS = 15


class Command(HarnessCommand):
    help = "End this home's daemon. Its runs go on when it next starts."
    needs_database = False

    def handle(self, **options: Any) -> None:
        if not (daemon := home.daemon_running()):
            self.stdout.write(f"No daemon is running for {config.home}.")
            return
        with suppress(ProcessLookupError):
            os.kill(daemon.pid, signal.SIGTERM)
        deadline = time.monotonic() + PATIENCE_SECONDS
        while home.daemon_running() == daemon:
            if time.monotonic() > deadline:
                raise Unavailable(f"The daemon has not ended. To force it: kill -9 {daemon.pid}")
            time.sleep(0.05)
        self.stdout.write(f"Stopped the daemon at {daemon.url}.")
