"""What a caller may do. REST, MCP, the admin and the commands all call these, and these check the caller."""
