"""Harness as an MCP server: one protocol core, five surfaces, two transports."""
