import asyncio
import gc
import json
import logging
import os
import signal
import sys
from argparse import ArgumentParser
from pathlib import Path
from typing import Any

from django.conf import settings
from django.urls import get_resolver
from django.utils.module_loading import import_string

from conversations.providers import model_resolve, warm_up
from harness_site import home, logs, server
from harness_site.commands import HarnessCommand
from harness_site.config import Config, config
from harness_site.errors import HarnessError
from harness_site.login import login_link_create
from runs import registry
from runs.supervisor import supervise
from runs.workspaces import workspace_default


class Command(HarnessCommand):
    help = "Serve REST, MCP and the admin on one port, and execute runs."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--server", choices=server.SERVERS, default="daphne", help="uvicorn is faster.")
        parser.add_argument(
            "--log-file",
            type=Path,
            help="Log there instead of to stderr, within a size limit, and print no login link.",
        )

    def handle(self, **options: Any) -> None:
        with home.daemon_lock() as lock:
            workspace_default()
            listener, url = server.listen()
            home.token()
            home.secret("vault_key")
            home.daemon_announce(lock, url)
            application = import_string(settings.ASGI_APPLICATION)
            get_resolver().check()
            registry.built_in()
            if options["log_file"]:
                logs.log_to(options["log_file"])
            greeting = _greeting(url, with_link=not options["log_file"])
            server.SERVERS[options["server"]](application, listener, lambda: self._live(greeting))
            # All is saved. A thread that is stuck in a download or a view must not keep the process.
            logging.shutdown()
            sys.stdout.flush()
            os._exit(0)

    async def _live(self, greeting: str) -> None:
        stopping = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopping.set)
        async with supervise(adopt=True):
            self.stdout.write(greeting)
            self.stdout.flush()
            await warm_up()
            gc.freeze()  # What is loaded by now stays, so the collector need not walk it again.
            await stopping.wait()


def _greeting(url: str, *, with_link: bool) -> str:
    try:
        model = model_resolve().name
    except HarnessError as error:
        model = f"none. {error.message}"
    variables = {"HARNESS_ADDR": url}
    if config.home != Config().home.expanduser().resolve():
        variables["HARNESS_HOME"] = str(config.home)
    entry = {"mcpServers": {"harness": {"command": str(home.script("harness-mcp")), "env": variables}}}
    admin = f"{login_link_create()}  (signs you in, once)" if with_link else f"For a link: {home.command('login')}"
    return f"""Harness is serving at {url}

  Admin      {admin}
  REST       {url}/v1/runs
  MCP        {url}/mcp
  Key        {config.home / "token"}
  Model      {model}
  Workspace  {workspace_default()}
             To let runs work elsewhere too: {home.command("workspace", "add", "FOLDER")}

To connect Claude Desktop, Cursor and other hosts: {home.command("init_hosts")}
Or put this in a host's config: {json.dumps(entry)}
"""
