"""From an intent in plain words to a plan. Nothing here carries one out."""
