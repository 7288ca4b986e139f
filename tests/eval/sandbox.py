"""Runs what a model wrote, outside of a run, in the sandbox that a run has."""

import asyncio

from harness_site.auth.caller import HOME_CALLER, Permissions
from runs.workspace.sandbox import programs


def confined(folder, *argv, seconds, read_paths=()):
    """It can write only in the folder, and has no network."""
    caller = HOME_CALLER.replace(workspace=str(folder), permissions=Permissions(network="deny"))
    if not programs.is_confined(caller):
        raise SystemExit("This machine has no sandbox, so the agents could read the answers. See `harness doctor`.")
    return asyncio.run(programs.run(caller, list(map(str, argv)), timeout_seconds=seconds, read_paths=read_paths))
