"""Keeps a command from writing Harness's own code, even if that is in its workspace."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from runs.workspace.links import activity_logs
from runs.workspace.own_code import read_only_in, why_read_only
from runs.workspace.own_links import unshare_own_files
from runs.workspace.sandbox.enforcement import Protection, enforcement
from runs.workspace.sandbox.machine import Rule, is_under
from runs.workspace.sandbox.process import Peer


class _Carved(Peer):
    def receive(self, message: str) -> None:
        self.process.notes.append(why_read_only(message))


def protected(rules: list[Rule]) -> list[Rule]:
    """The same rules, without write access to Harness's own code. This blocks."""
    unshare_own_files(path for path, access in rules if access == "write")
    kept: list[Rule] = []
    for path, access in rules:
        if access != "write" or not (own := read_only_in(path)):
            kept.append((path, access))
            continue
        kept += ((each, "protect") for each in own)
        if own == [path]:
            # Python loads nothing from `.git`, and a worktree's work is delivered there.
            kept += [(path, "read"), *([(git, "write")] if not read_only_in(git := f"{path}/.git") else ())]
        else:
            kept += _beside(path, own) if sys.platform == "linux" else [(path, access)]
    return kept


def _beside(folder: str, own: list[str]) -> Iterator[Rule]:
    yield folder, "carved"
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            if entry.path in own or entry.is_symlink():
                continue
            if any(is_under(path, entry.path) for path in own):
                yield from _beside(entry.path, own)
            elif entry.is_dir() or not enforcement().listener:
                yield entry.path, "write"


def protection_peers(rules: list[Rule], writable: Iterable[str | Path]) -> list[Peer]:
    """The handlers of a confined command that can write in these folders. This blocks."""
    needs_keeper = enforcement().listener and any(access == "protect" for _, access in rules)
    return [Peer("activity", activity_logs([*map(str, writable)])), *([_Carved("carved")] if needs_keeper else ())]


def workspace_protections() -> list[Protection]:
    """What holds inside a workspace on this machine, for `doctor`."""
    here = enforcement()
    if not here.mechanism:
        return []
    code = "No run can write the code or the environment that Harness runs from."
    if sys.platform == "linux" and not here.listener:
        code += " In a workspace that holds them, only the file tools can make new entries at the top."
    hooks = "Git hooks and settings that a command adds are disabled"
    if here.listener:
        return [Protection("own code", True, code), Protection("hooks", True, f"{hooks}.")]
    scanned = f"{hooks} only near the workspace's top, and so are those that you add while a command runs."
    return [Protection("own code", True, code), Protection("hooks", False, scanned)]
