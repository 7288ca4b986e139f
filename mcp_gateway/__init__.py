"""Speak MCP, in both directions."""
