"""Start this home's daemon in the background. Free of Django."""

import os
import select
import subprocess
import sys
import time
from collections.abc import Callable, Mapping

from harness_site import home
from harness_site.config import config
from harness_site.errors import Unavailable

START_SECONDS = 40
LOG_NAME = "daemon.log"


class Unreachable(Unavailable):
    """The request was certainly not delivered."""

    code = "daemon_unreachable"


def serve_command() -> list[str]:
    return [sys.executable, "-P", "-m", "harness_site", "serve", f"--log-file={home.path(LOG_NAME)}"]


def shell_environment() -> dict[str, str]:
    """This process's variables. Paths are made absolute, since the daemon runs in another folder."""
    names = ("HARNESS_HOME", "WEBHARNESS_HOME", "HARNESS_WORKSPACE", "HARNESS_FAKE_TURNS")
    paths = {name: os.path.abspath(path) for name in names if os.path.exists(path := os.environ.get(name, ""))}
    return {**os.environ, **paths}


def daemon_start(environment: Mapping[str, str], *, is_wanted: Callable[[], bool] = lambda: True) -> None:
    """Return once a daemon runs, or is no longer wanted."""
    with home.locked("start"):
        if not is_wanted() or home.daemon_running():
            return
        log = home.path(LOG_NAME)
        if log.exists() and log.stat().st_size > config.max_log_bytes:
            log.replace(f"{log}.1")  # A daemon that cannot start does not rotate its log.
        alive, held = os.pipe()  # The daemon holds the write end, so EOF shows that it has exited.
        with open(os.open(log, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "a+b") as file, open(alive) as died:
            offset = file.tell()
            with open(held, "w"):
                # Start it through a shell that exits at once, because some hosts kill a server's whole process tree.
                subprocess.run(
                    ["/bin/sh", "-c", '"$@" &', "sh", *serve_command()],
                    cwd="/",
                    env=environment,
                    stdin=subprocess.DEVNULL,
                    stdout=file,
                    stderr=file,
                    pass_fds=[held],
                    start_new_session=True,
                )
            deadline = time.monotonic() + START_SECONDS
            while True:
                # The process also exits if another daemon started first, such as the login service's.
                has_failed = select.select([died], [], [], 0)[0] and not home.daemon_is_starting()
                if not is_wanted() or home.daemon_running():
                    return
                if has_failed or time.monotonic() > deadline:
                    file.seek(offset)
                    last_line = file.read().decode(errors="replace").strip().rpartition("\n")[2]
                    raise Unreachable(f"The Harness daemon did not start. {last_line} (See {log}.)")
                time.sleep(0.02)
