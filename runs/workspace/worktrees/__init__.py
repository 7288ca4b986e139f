"""A conversation's own clone of the user's repository, whose work goes back as a branch.

A real `git worktree` would have to write the user's `.git`. A clone only reads it.
"""

from runs.workspace.worktrees.clones import branch_of, clone_keeper, deliverer_for, has_clone
from runs.workspace.worktrees.delivery import branch_lacks, branch_size, deliver

__all__ = ["branch_lacks", "branch_of", "branch_size", "clone_keeper", "deliver", "deliverer_for", "has_clone"]
