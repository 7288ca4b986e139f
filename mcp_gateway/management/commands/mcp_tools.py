from argparse import ArgumentParser
from typing import Any

from harness_site.commands import HarnessCommand
from harness_site.text import json_text
from mcp_gateway.server import surfaces
from mcp_gateway.server.local import LocalServer


class Command(HarnessCommand):
    help = "Print the tools of one of the daemon's MCP endpoints, as JSON."
    needs_database = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("path", choices=surfaces.SERVED)

    def handle(self, *, path: str, **options: Any) -> None:
        surface = surfaces.SERVED[path]
        self.stdout.write(
            json_text([surfaces.describe(tool, surface) for tool in LocalServer(surface).tools_by_name.values()])
        )
