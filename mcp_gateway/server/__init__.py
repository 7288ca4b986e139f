"""Harness as an MCP server: one protocol core, five tool sets (surfaces), two transports."""
