"""The official Python SDK, with a tool that does nothing. Over HTTP if given a port, else stdio."""

import sys

from mcp.server.mcpserver import MCPServer

server = MCPServer("peer", log_level="WARNING")


@server.tool()
async def echo(message: str) -> str:
    """Answer with the message."""
    return message


if sys.argv[1:]:
    import uvicorn

    app = server.streamable_http_app(json_response=True)
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="warning", access_log=False)
else:
    server.run()
