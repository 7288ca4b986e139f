import asyncio
import os
import signal
import socket
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from harness_site.commands import HarnessCommand
from harness_site.serving import server
from mcp_gateway.manifests.hosting import HostedApp


class Command(HarnessCommand):
    help = "Host the capabilities that a manifest declares, as an app of the gateway, until interrupted."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("manifest", type=Path, nargs="?", default="webharness.yml", help="Default: %(default)s.")

    def handle(self, manifest: Path, **options: Any) -> None:
        app = HostedApp(manifest)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setblocking(False)
            server.serve_with_daphne(app, listener, lambda: self._serve(app, listener.getsockname()[1]))
        if app.will_restart:
            os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])
        os._exit(0)  # A thread that is stuck in a call must not delay the exit.

    async def _serve(self, app: HostedApp, port: int) -> None:
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, app.stopping.set)
        with app.announced(port) as port_file:
            # One write, since a script that waits for the first line may then close the pipe.
            self.stdout.write(
                f"{app.manifest.bundle_id} is running, with {', '.join(app.tools)}.\n"
                f"The gateway finds it by {port_file}. Stop it with Ctrl-C."
            )
            self.stdout.flush()
            await app.stopping.wait()
