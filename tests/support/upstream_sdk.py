"""A server on the official SDK, which speaks both protocol eras, on the socket that it is handed."""

import socket
import sys

import anyio
import uvicorn
from mcp.server.mcpserver import Context, MCPServer
from pydantic import BaseModel

server = MCPServer("sdk", log_level="CRITICAL")
arrived = []


class Name(BaseModel):
    name: str


@server.tool()
async def greet_together(who: str, context: Context) -> str:
    """Asks once a second call is in progress too."""
    arrived.append(who)
    while len(arrived) % 2:
        await anyio.sleep(0.01)
    return f"{who} is {(await context.elicit(f'Who is {who}?', Name)).data.name}"


@server.tool()
async def repeat(text: str, times: int) -> str:
    return text * times


@server.tool()
async def grow(context: Context) -> list[str]:
    server.add_tool(lambda: "Grown.", name="grown")
    await context.notify_tools_changed()
    return ["one", "two"]


if __name__ == "__main__":
    app = server.streamable_http_app()
    app.routes.extend(server.sse_app().routes)
    config = uvicorn.Config(app, log_level="critical")
    uvicorn.Server(config).run(sockets=[socket.socket(fileno=int(sys.argv[1]))])
