"""MCP, as a server and as a client."""
