"""`mcp_stdio`: its options, and the server that each chooses. Only the catalog loads Django."""

import argparse
import asyncio
import gc

from harness_site.auth.caller import HOME_CALLER
from harness_site.config import config
from mcp_gateway.server import stdio, surfaces
from mcp_gateway.server.bridge import Bridge
from mcp_gateway.server.connection import Connection
from mcp_gateway.server.daemon import Daemon
from mcp_gateway.server.proxy import Proxy
from runs.toolkit.tool import Session

HOST_OUTPUT_BYTES = 7_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--mcp-workspace", metavar="DIR", default="", help="the folder in which the catalog's tools work")
    for name, text in {
        "proxy": "serve the five run tools, over the daemon's REST API",
        "gateway": "bridge to the daemon's /mcp/gateway",
        "all": "bridge to the daemon's /mcp/all",
    }.items():
        mode.add_argument(f"--{name}", dest="mode", action="store_const", const=name, help=text)
    parser.add_argument("--start", action="store_true", help="with one of those three: start a daemon when none runs")


def run_without_django(arguments: list[str]) -> bool:
    """Serve the proxy or the bridge if that is all that the arguments ask for. Else leave them to the command."""
    parser = argparse.ArgumentParser(prog="harness mcp_stdio", add_help=False)
    add_arguments(parser)
    options, unknown = parser.parse_known_args(arguments)
    if unknown:
        return False
    stdio.take_pipes()  # Before any more code is loaded, and can print.
    gc.disable()  # Until `stdio.serve`: loading makes little garbage, and collections slow the start.
    # Before the tools are loaded, whose descriptions state it.
    config.max_tool_output_bytes = config.max_tool_output_bytes or HOST_OUTPUT_BYTES
    if options.mode:
        asyncio.run(relay(options.mode, start=options.start))
    return bool(options.mode)


async def relay(mode: str, *, start: bool) -> None:
    daemon, connection = Daemon(start=start), Connection(Session())
    server = Proxy(daemon) if mode == "proxy" else Bridge(surfaces.SERVED[f"/mcp/{mode}"], daemon)
    connection.start("daemon", daemon.start)
    try:
        await stdio.serve(server, connection, HOME_CALLER)  # The daemon decides who the caller really is.
    finally:
        await server.close()
