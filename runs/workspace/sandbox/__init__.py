"""Programs that run for a caller: what they may access, what environment they get, and how they end."""

from runs.workspace.sandbox.enforcement import Enforcement, enforcement, unenforced
from runs.workspace.sandbox.environment import child_environment
from runs.workspace.sandbox.keeper.messages import Launch
from runs.workspace.sandbox.process import Peer, Process
from runs.workspace.sandbox.programs import Finished, git, run, start

__all__ = [
    "Enforcement",
    "Finished",
    "Launch",
    "Peer",
    "Process",
    "child_environment",
    "enforcement",
    "git",
    "run",
    "start",
    "unenforced",
]
