"""Moved to `runs.workspace.worktrees`."""

from runs.workspace.worktrees import clone_keeper, deliver, has_clone

__all__ = ["clone_keeper", "deliver", "has_clone"]
