"""Git in the sandbox, whatever the run's permissions: a clone's settings, attributes and scripts are the agent's."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self, Unpack

from harness_site.auth.caller import Caller, Permissions
from harness_site.errors import Unavailable
from runs.models import Run
from runs.workspace import sandbox
from runs.workspace.sandbox.programs import Options

TIMEOUT_SECONDS = 600

_SETTINGS = ("-c", "gc.auto=0", "-c", "maintenance.auto=false", "-c", "submodule.recurse=false")


@dataclass(frozen=True)
class Git:
    caller: Caller

    @classmethod
    def at(cls, run: Run, folder: str | Path, *, origin: str = "") -> Self:
        """In no run's name, since what it writes is not the agent's work."""
        confined = Permissions(network="deny")
        return cls(run.caller.replace(workspace=str(folder), origin=origin, permissions=confined, lineage=()))

    async def attempt(self, *arguments: str, **options: Unpack[Options]) -> sandbox.Finished:
        options.setdefault("timeout_seconds", TIMEOUT_SECONDS)
        return await sandbox.git(self.caller, *_SETTINGS, *arguments, **options)

    async def __call__(self, *arguments: str, **options: Unpack[Options]) -> str:
        """Its output, without the last line's end. Raises `Unavailable` if it fails."""
        done = await self.attempt(*arguments, **options)
        if not done.ok:
            raise Unavailable(f"git {arguments[0]} failed: {done.error}")
        return os.fsdecode(done.stdout).removesuffix("\n")

    async def names(self, command: str, *arguments: str, **options: Unpack[Options]) -> list[str]:
        return (await self(command, "-z", *arguments, **options)).split("\0")[:-1]


def listing(entries: Iterable[str]) -> bytes:
    """For a command that reads its input with `-z`."""
    return b"".join(os.fsencode(entry) + b"\0" for entry in entries)
