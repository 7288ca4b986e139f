"""The log of one call of a file tool, which knows beforehand which files it will change. All of this blocks."""

import time
from pathlib import Path

from harness_site.auth.caller import Caller
from runs.workspace.changes import files, logs
from runs.workspace.sandbox.keeper import writes_log
from runs.workspace.sandbox.keeper.contents import Contents, Saved, Signature, Unrecorded, signature, status_of

OUTSIDE = "outside the workspace"


class Edit:
    def __init__(self, caller: Caller, targets: set[Path]) -> None:
        self.log = logs.Log(caller, files.pending_path(caller.run_id, logs.SUFFIX))
        self._contents = Contents(str(files.contents_folder(caller.run_id)))
        self._before: dict[Path, Saved | None] = {}
        self._missed: dict[Path, tuple[str, Signature]] = {}
        self._writer, self._since_ns = writes_log.Writer(str(self.log.path)), time.time_ns()
        inside = {path for path in targets if path.is_relative_to(caller.workspace)}
        folders = {folder for path in inside for folder in path.parents if not folder.exists()}
        for path in targets - inside:
            self._missed[path] = OUTSIDE, signature(status_of(str(path)))
        for path in inside | folders:
            try:
                self._before[path] = files.read(self._contents, path, "undo")
                self._writer.add(writes_log.BEGIN, str(path), self._before[path], self._since_ns)
            except Unrecorded as error:
                self._missed[path] = str(error), signature(status_of(str(path)))

    def end(self) -> None:
        for path, before in self._before.items():
            try:
                after = files.read(self._contents, path, "diff")
                self._writer.add(writes_log.END, str(path), before, after, False, self._since_ns, time.time_ns())
            except Unrecorded as error:
                self._writer.add(writes_log.MISSED, str(path), str(error), True)
        for path, (reason, seen) in self._missed.items():
            if signature(status_of(str(path))) != seen:
                self._writer.add(writes_log.MISSED, str(path), reason, True)
        self._writer.close()
