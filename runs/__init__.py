"""Execute runs and tool calls, under one policy."""
