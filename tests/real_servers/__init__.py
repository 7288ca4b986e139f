"""Popular MCP servers, called directly with the official client and through `wh_call`."""
