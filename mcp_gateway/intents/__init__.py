"""From an intent in plain words to a plan. Nothing here executes a plan."""
