import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from harness_site import home
from harness_site.commands import HarnessCommand
from harness_site.config import config
from harness_site.errors import Unavailable

WAIT_SECONDS = 15


class Command(HarnessCommand):
    help = "Stop this home's daemon. Its runs resume when it next starts."
    needs_database = False

    def handle(self, **options: Any) -> None:
        _wait_while(home.daemon_is_starting, "A daemon is still starting. Try again in a moment.")
        if not (daemon := home.daemon_running()):
            self.stdout.write(f"No daemon is running for {config.home}.")
            return
        with suppress(ProcessLookupError):
            os.kill(daemon.pid, signal.SIGTERM)
        stuck = f"The daemon has not ended. To force it: kill -9 {daemon.pid}"
        _wait_while(lambda: home.daemon_running() == daemon, stuck)
        self.stdout.write(f"Stopped the daemon at {daemon.url}.")


def _wait_while(condition: Callable[[], bool], problem: str) -> None:
    deadline = time.monotonic() + WAIT_SECONDS
    while condition():
        if time.monotonic() > deadline:
            raise Unavailable(problem)
        time.sleep(0.05)
