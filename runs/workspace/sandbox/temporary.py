"""Where a session's commands keep temporary files."""

import os
import tempfile
from contextlib import suppress

from runs.workspace.sandbox.enforcement import enforcement
from runs.workspace.sandbox.keeper.messages import Launch
from runs.workspace.sandbox.keeper.temporary import SHARED_MEMORY, Folder
from runs.workspace.sandbox.machine import is_under


class Temporary:
    def __init__(self) -> None:
        self._folders = {"/tmp": Folder(tempfile.gettempdir())}
        if enforcement().private_mounts:
            with suppress(OSError):
                self._folders[SHARED_MEMORY] = Folder(SHARED_MEMORY)

    @property
    def paths(self) -> list[str]:
        return [folder.path for folder in self._folders.values()]

    def give_to(self, launch: Launch) -> None:
        """As `$TMPDIR`, and where possible in place of /tmp and /dev/shm."""
        for target, folder in self._folders.items():
            if not os.path.isdir(folder.path):  # Something outside the sandbox cleared it away.
                self._folders[target] = Folder(os.path.dirname(folder.path))
                folder.remove()
        launch["variables"]["TMPDIR"] = self._folders["/tmp"].path
        if (rules := launch["rules"]) is None:
            return
        for target, folder in self._folders.items():
            # A mount would hide whatever else the command is given there, such as its workspace.
            is_free = not any(is_under(path, target) for path, access in rules if access not in ("protect", "share"))
            if enforcement().private_mounts and is_free and os.path.realpath(target) == target:
                launch.setdefault("mounts", {})[target] = folder.path
                rules[:] = [rule for rule in rules if not is_under(rule[0], target) or rule[1] != "share"]
            rules.append((folder.path, "write"))
        if "/tmp" in launch.get("mounts", ()):
            launch["variables"]["TMPDIR"] = "/tmp"

    def remove(self) -> None:
        for folder in self._folders.values():
            folder.remove()
