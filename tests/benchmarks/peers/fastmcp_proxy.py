"""FastMCP's proxy, on one session with a stdio server. Arguments: port, then that server's command."""

import asyncio
import logging
import sys

import uvicorn
import uvloop
from fastmcp import Client
from fastmcp.client.transports import StdioTransport
from fastmcp.server import create_proxy


async def main():
    logging.getLogger("fastmcp").setLevel(logging.WARNING)
    async with Client(StdioTransport(sys.argv[2], sys.argv[3:])) as upstream:
        app = create_proxy(upstream).http_app(json_response=True)
        options = uvicorn.Config(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning", access_log=False)
        await uvicorn.Server(options).serve()


with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
    runner.run(main())
