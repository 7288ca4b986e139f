"""Patches as models write them: read in `parse`, and carried out in `apply`."""
