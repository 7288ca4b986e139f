"""Foundation: settings, keys and callers, errors, the database thread and the bus."""
