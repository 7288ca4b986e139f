"""Do the work, under one policy."""
