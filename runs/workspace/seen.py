"""Which version of each file a model knows, so that it does not overwrite what someone else has written since."""

import asyncio
import os
import stat
import threading
from collections.abc import AsyncIterator, Collection, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from harness_site.db import db
from harness_site.errors import HarnessError
from runs.models import FileChange
from runs.toolkit.tool import Call, Tool
from runs.workspace import mentions, paths, textfile
from runs.workspace.changes.capture import may_have_written
from runs.workspace.sandbox.keeper.contents import digest_of

MAX_FILES = 500


def _stamp(path: Path | str) -> str:
    """Empty unless it is a regular file."""
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return f"{status.st_size:x}.{status.st_ctime_ns:x}"
    return ""


def version_of(path: Path) -> str:
    """The file's size, time and digest, so that saving it unchanged keeps it known. Empty if there is no file."""
    if stamp := _stamp(path):
        with suppress(HarnessError):
            return f"{stamp} {digest_of(paths.read_bytes(path, max_bytes=textfile.MAX_EDIT_BYTES))}"
    return stamp


def _content(version: str) -> str:
    return version.rpartition(" ")[2]


class Seen:
    """Kept in `Session.state`. Its methods block."""

    def __init__(self) -> None:
        self.versions: dict[str, str] = {}
        """By path, the oldest first. It is replaced and never changed, since a run stores it from another thread."""
        self._lock = threading.Lock()

    def note(self, versions: dict[Path, str]) -> None:
        new = {str(path): version for path, version in versions.items() if str(path).isprintable()}
        with self._lock:
            kept = [item for item in self.versions.items() if item[0] not in new]
            self.versions = dict([*kept, *new.items()][-MAX_FILES:])

    def outdated(self, files: Iterable[Path]) -> dict[Path, str]:
        """The outdated files, with their new versions. A file that the model never read may be replaced."""
        now = {path: version_of(path) for path in files if str(path) in self.versions}
        return {path: new for path, new in now.items() if _content(new) not in ("", self.content_of(path))}

    def content_of(self, path: Path) -> str:
        return _content(self.versions.get(str(path), ""))

    def current(self) -> dict[Path, str]:
        """The stamps of the files whose current version the model knows."""
        stamps = {Path(name): (_stamp(name), version) for name, version in self.versions.items()}
        outdated = self.outdated(
            path for path, (stamp, version) in stamps.items() if stamp != version.partition(" ")[0]
        )
        return {path: stamp for path, (stamp, _) in stamps.items() if path not in outdated}


def _recorded(run_id: str, files: Collection[Path]) -> dict[Path, tuple[str, str]]:
    """The digests before and after the run's latest unbroken series of changes to each file. ORM code."""
    rows = FileChange.objects.filter(run_id=run_id, path__in=list(map(str, files))).order_by("updated_at", "id")
    return {
        Path(path): (before.digest if before else "", after.digest if after else "")
        for path, before, after in rows.values_list("path", "before", "after")
    }


async def background_changes_note(call: Call, files: Collection[Path]) -> None:
    """Mark as known the changes that the run's own shells made to these files between its calls."""
    seen = call.session.state(Seen)
    if call.caller.run_id and (outdated := await asyncio.to_thread(seen.outdated, files)):
        recorded = await db(_recorded, call.caller.run_id, outdated)
        seen.note(
            {
                path: new
                for path, new in outdated.items()
                if recorded.get(path) == (seen.content_of(path), _content(new))
            }
        )


@asynccontextmanager
async def around_command(call: Call, tool: Tool, args: object) -> AsyncIterator[None]:
    """Wraps each call and its recording. Marks the files that the model's command changes or names as known.

    Where there is no record of its writes, all that changes while a command runs counts as the command's.
    """
    if not (tool.workspace and (command := getattr(args, "command", ""))):
        yield
        return
    seen = call.session.state(Seen)
    stamps = await asyncio.to_thread(seen.current) if seen.versions else {}
    yield

    def look() -> None:
        changed = [path for path, stamp in stamps.items() if _stamp(path) != stamp and may_have_written(call, path)]
        named = mentions.in_command(Path(call.caller.workspace), command)
        shown = [path for path in named if str(path) not in seen.versions and _stamp(path)]
        seen.note({path: version_of(path) for path in (*changed, *shown)})

    await asyncio.to_thread(look)
