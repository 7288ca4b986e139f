"""Programs that run for a caller: what they may touch, what they are told, and how they end."""

from runs.sandbox.enforcement import Enforcement, enforcement, unenforced
from runs.sandbox.environment import child_environment
from runs.sandbox.process import Process
from runs.sandbox.programs import Finished, git, run, start

__all__ = [
    "Enforcement",
    "Finished",
    "Process",
    "child_environment",
    "enforcement",
    "git",
    "run",
    "start",
    "unenforced",
]
