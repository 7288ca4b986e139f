"""Foundation: settings, keys and callers, errors, the database thread and the bus."""

reads_settings = True
"""A command that needs only the home turns this off before `config` loads, and so works while a setting is wrong."""
