import json
import sys
from argparse import ArgumentParser
from functools import partial
from pathlib import Path
from typing import Any

from django.conf import settings
from django.urls import get_resolver
from django.utils.module_loading import import_string

from conversations.providers import model_resolve
from harness_site import home, logs
from harness_site.auth.login import login_link_create
from harness_site.commands import HarnessCommand
from harness_site.config import Config, config
from harness_site.db import IS_SQLITE
from harness_site.engines import scale_out_require
from harness_site.errors import HarnessError
from harness_site.serving import server
from runs.toolkit import registry
from runs.worker.supervisor import supervise_until_stopped
from runs.workspace.workspaces import workspace_default


class Command(HarnessCommand):
    help = "Serve REST, MCP and the admin on one port, and execute runs."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("--server", choices=server.SERVERS, default="daphne", help="uvicorn is faster.")
        parser.add_argument(
            "--log-file",
            type=Path,
            help="Log there instead of to stderr, within a size limit, and print no login link.",
        )
        parser.add_argument("--unless-running", action="store_true", help="Exit 0 if this home has a daemon already.")
        parser.add_argument("--web-only", action="store_true", help="Scaled out: leave the runs to other processes.")

    def handle(self, **options: Any) -> None:
        if options["web_only"]:
            scale_out_require("--web-only")
        elif config.redis_url and not config.is_scaled_out:
            self.stderr.write("REDIS_URL is not used, since DATABASE_URL is not set. Scaling out takes both.")
        with home.daemon_lock(required=not (config.is_scaled_out or options["unless_running"])) as lock:
            if options["unless_running"] and not lock:
                self.stdout.write(f"A daemon for {config.home} is already running.")
                return
            workspace_default()
            listener, url = server.listen()
            home.token()
            home.secret("vault_key")
            if lock:
                home.daemon_announce(lock, url)
            home.daemon_starting().close()
            if IS_SQLITE:  # DRF would load PostgreSQL's driver just because it is installed, and that takes 15 MB.
                sys.modules.setdefault("psycopg", None)  # type: ignore[arg-type]
            application = import_string(settings.ASGI_APPLICATION)
            get_resolver().check()
            registry.built_in()
            if options["log_file"]:
                logs.log_to(options["log_file"])
            greeting = _greeting(url, with_link=not options["log_file"])
            life = partial(supervise_until_stopped, greeting, web_only=options["web_only"])
            server.SERVERS[options["server"]](application, listener, life)


def _greeting(url: str, *, with_link: bool) -> str:
    try:
        model = model_resolve().name
    except HarnessError as error:
        model = f"none. {error.message}"
    variables = {"HARNESS_ADDR": url}
    if config.home != Config().home.expanduser().resolve():
        variables["HARNESS_HOME"] = str(config.home)
    bridge = {"command": str(home.script("harness-mcp")), "args": ["--all", "--start"], "env": variables}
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
Or put this in a host's config: {json.dumps({"mcpServers": {"harness": bridge}})}
"""
