import asyncio
from argparse import ArgumentParser
from typing import Any

from django.core.management import CommandError

from harness_site.auth.caller import HOME_CALLER
from harness_site.commands import HarnessCommand, database_prepare
from harness_site.config import config
from mcp_gateway.server import launch, stdio, surfaces
from mcp_gateway.server.connection import Connection
from mcp_gateway.server.local import LocalServer
from mcp_gateway.server.session import HostSession
from runs.worker.supervisor import supervise
from runs.workspace.workspaces import workspace_default


class Command(HarnessCommand):
    help = "Serve MCP over stdio: the whole tool catalog, or a connection to the daemon."
    needs_database = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        launch.add_arguments(parser)

    def handle(self, *, mode: str | None, start: bool, mcp_workspace: str, **options: Any) -> None:
        stdio.take_pipes()
        if mode:
            return asyncio.run(launch.relay(mode, start=start))
        if start:
            raise CommandError("The catalog needs no daemon. --start needs --proxy, --gateway or --all.")
        config.workspace = mcp_workspace or config.workspace
        workspace = str(workspace_default())
        database_prepare()
        return asyncio.run(_serve_catalog(workspace))


async def _serve_catalog(workspace: str) -> None:
    caller = HOME_CALLER.replace(workspace=workspace, workspace_granted=True)
    async with supervise():
        await stdio.serve(LocalServer(surfaces.CATALOG), Connection(HostSession()), caller)
