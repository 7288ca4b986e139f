"""What a process does while it owns a run. Start at `loop.py`."""
