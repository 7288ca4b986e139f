"""The MCP hosts on this machine: where their config files are, reading them, and keeping our entry in them."""
