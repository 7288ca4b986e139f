"""Where a session's commands keep temporary files."""

import os
import tempfile
from contextlib import suppress

from runs.workspace.sandbox.enforcement import enforcement
from runs.workspace.sandbox.keeper.messages import Launch
from runs.workspace.sandbox.keeper.temporary import SHARED_MEMORY, Folder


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
            if not os.path.isdir(folder.path):  # Something outside the sandbox deleted it.
                self._folders[target] = Folder(os.path.dirname(folder.path))
                folder.remove()
        launch["variables"]["TMPDIR"] = self._folders["/tmp"].path
        if (rules := launch["rules"]) is None:
            return
        for target, folder in self._folders.items():
            # A mount would hide whatever else the command is given there, such as its workspace.
            inside = [rule for rule in rules if f"{rule[0]}/".startswith(f"{target}/")]
            is_free = all(access in ("protect", "share") for _, access in inside)
            if enforcement().private_mounts and is_free and os.path.realpath(target) == target:
                launch.setdefault("mounts", {})[target] = folder.path
                rules[:] = [rule for rule in rules if rule[1] != "share" or rule not in inside]
            rules.append((folder.path, "write"))
        if "/tmp" in launch.get("mounts", ()):
            launch["variables"]["TMPDIR"] = "/tmp"

    def remove(self) -> None:
        for folder in self._folders.values():
            folder.remove()
