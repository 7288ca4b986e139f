"""Foundation: settings, keys and callers, errors, the database thread and the bus."""

reads_settings = True
"""A command that needs only the home sets this to False before `config` loads, so it works with invalid settings."""
