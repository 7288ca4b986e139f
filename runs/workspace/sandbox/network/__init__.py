"""What commands and `fetch` may reach, and the proxy through which commands connect."""
