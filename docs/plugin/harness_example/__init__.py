"""A plugin with a tool, a provider, a rule before each call, and a receiver for ended runs."""
