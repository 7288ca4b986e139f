"""Which version of each file a model knows, so that it does not overwrite what someone else has written since."""

import asyncio
import hashlib
import os
import stat
import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from harness_site.errors import Conflict, HarnessError
from runs.toolkit.tool import Call, Tool
from runs.workspace import mentions, paths, textfile

MAX_FILES = 1000


def _stamp(path: Path | str) -> str:
    """Empty unless it is a regular file."""
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):
            return f"{status.st_size:x}.{status.st_ctime_ns:x}"
    return ""


def version_of(path: Path) -> str:
    """Its stamp, then a digest: a file that is saved again unchanged is still known. Empty if there is no file."""
    if stamp := _stamp(path):
        with suppress(HarnessError):
            data = paths.read_bytes(path, max_bytes=textfile.MAX_EDIT_BYTES)
            return f"{stamp} {hashlib.sha256(data).hexdigest()[:16]}"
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

    def is_outdated(self, path: Path) -> bool:
        """A file that the model has never looked at is not: it has chosen to replace whatever is there."""
        if (known := self.versions.get(str(path))) is None:
            return False
        return _content(version_of(path)) not in ("", _content(known))

    def require_current(self, path: Path, name: str) -> None:
        if self.is_outdated(path):
            raise Conflict(
                f"Someone else has changed {name} since you saw it, and this would lose their work. "
                "Read it again, and keep their changes.",
                code="changed_since_read",
            )

    def before_command(self) -> dict[Path, str]:
        """The stamps of the files that the model knows as they are."""
        stamps = {Path(name): (_stamp(name), version) for name, version in self.versions.items()}
        moved = [path for path, (stamp, version) in stamps.items() if stamp != version.partition(" ")[0]]
        outdated = set(filter(self.is_outdated, moved))
        return {path: stamp for path, (stamp, _) in stamps.items() if path not in outdated}

    def after_command(self, before: dict[Path, str], named: Iterable[Path]) -> None:
        changed = [path for path, stamp in before.items() if _stamp(path) != stamp]
        shown = [path for path in named if str(path) not in self.versions and _stamp(path)]
        self.note({path: version_of(path) for path in (*changed, *shown)})


@asynccontextmanager
async def around_command(call: Call, tool: Tool, args: object) -> AsyncIterator[None]:
    """Surrounds each call. If it runs a command, the model knows what that changes, and the files that it names."""
    if not (tool.workspace and (command := getattr(args, "command", ""))):
        yield
        return
    seen, workspace = call.session.state(Seen), Path(call.caller.workspace)
    before = await asyncio.to_thread(seen.before_command) if seen.versions else {}
    yield
    await asyncio.to_thread(lambda: seen.after_command(before, mentions.in_command(workspace, command)))
