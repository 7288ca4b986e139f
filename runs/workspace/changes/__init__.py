"""What runs change in their workspaces: recording it, showing it, undoing it, and keeping it in a clone."""
