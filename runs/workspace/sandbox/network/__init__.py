"""What commands and `fetch` may reach, and the proxy that takes commands there."""
