"""A private git repository that remembers how a workspace last looked, so that a scan finds what has changed since.

It needs nothing of the user's repository and touches nothing in it. It is only a cache: what a run changed is in the
database, so it can be deleted whenever no call is being watched.
"""

import asyncio
import os
import re
import shutil
import stat
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from harness_site.auth.caller import HOME_CALLER, Caller
from harness_site.config import MIB
from harness_site.errors import TooLarge, Unavailable
from runs.workspace import sandbox
from runs.workspace.changes.stillness import is_still
from runs.workspace.changes.versions import MAX_FILE_BYTES, Version, is_private, pack
from runs.workspace.sandbox.layout import layout

DEPENDENCY_FOLDERS = (
    *("node_modules", ".venv", "venv", "site-packages", ".tox", ".nox", ".gradle", ".terraform", ".next"),
    *("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache"),
)
MAX_FILES = 200_000
MAX_TOTAL_BYTES = 2048 * MIB
MAX_GROWTH_BYTES = 512 * MIB
MAX_IGNORED_LOOKS = 3_000
QUICKLY_SCANNED_FILES = 1_000

IGNORED = "ignored, or a dependency folder"
TOO_LARGE = f"over {MAX_FILE_BYTES // MIB} MiB"
MOVED_IN = "it may have been moved here from a place that is left out"
UNREADABLE = "not a file that the sandbox can read"
FULL = f"past the {MAX_FILES:,} files or {MAX_TOTAL_BYTES // MIB:,} MiB that are followed in one workspace"

# Bytes are kept as they are, whatever the workspace's own attributes ask for.
_ATTRIBUTES = "* -text -filter -ident -working-tree-encoding\n"
# Compressing would be most of the first scan's time, for half of the space.
_CONFIG = "[core]\nfsync = none\ncompression = 0\n[user]\nname = Harness\nemail = harness@localhost\n"
_UNSTAGED = re.compile(rb"\0.([^ ]) ([^\0]+)")
_NOTHING = "0" * 40
_EARLIER_INDEX = "index.earlier"
_PLACEHOLDER = ".harness-placeholder"


class State(msgspec.Struct):
    tree: str = ""
    head: str = ""
    """The commit that the user's repository was on."""
    at_ns: int = 0
    """When the scan began, by the file system's clock."""
    left_out: dict[bytes, str] = {}
    """With the reason. A folder ends in a slash."""
    private: set[bytes] = set()
    files: int = 0
    total_bytes: int = 0
    """Of all that was ever stored, old versions too."""
    first_bytes: int = 0
    """Of what the first scan stored."""
    was_still: bool = False
    """The kernel had seen no change, so the files were not looked at."""


@dataclass
class Delta:
    since_ns: int = 0
    changed: list[tuple[str, Version | None, Version | None]] = field(default_factory=list)
    missed: dict[str, str] = field(default_factory=dict)
    """What changed and cannot be put back, with the reason."""
    commits: list[str] = field(default_factory=list)


def ways_into(repositories: Iterable[bytes]) -> bytes:
    """For `--index-info`. Git stops at a nested repository unless it has an entry inside. These show as deleted."""
    return b"".join(b"100644 %b\t%b%b\0" % (b"1" * 40, path, _PLACEHOLDER.encode()) for path in repositories)


def is_dependency(path: bytes) -> bool:
    return Path(os.fsdecode(path)).name in DEPENDENCY_FOLDERS


def confined(caller: Caller) -> Caller:
    """Runs share a shadow, so each must see the same files, whatever its own permissions."""
    return HOME_CALLER.replace(workspace=caller.workspace, origin=caller.origin)


class Shadow:
    """Whoever uses one holds the workspace's lock. `scan`, record the `delta`, and only then `save`."""

    def __init__(self, folder: Path, caller: Caller) -> None:
        self._caller, self._root = confined(caller), os.fsencode(caller.workspace)
        self._git_dir, self._state_file, self._scanning = folder / "git", folder / "state", folder / "scanning"

    async def _git(
        self, *arguments: str, stdin: bytes = b"", max_bytes: int = 128 * MIB, index: str = "index"
    ) -> bytes:
        variables = {
            "GIT_DIR": str(self._git_dir),
            "GIT_INDEX_FILE": str(self._git_dir / index),
            "GIT_WORK_TREE": self._caller.workspace,
            # A sandbox can write its own home, and settings can name programs, which could then write the shadow.
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_OPTIONAL_LOCKS": "1",
            "MALLOC_TOP_PAD_": str(4 * MIB),  # Or glibc returns zlib's buffers to the kernel after every file.
        }
        done = await sandbox.git(
            self._caller,
            *arguments,
            stdin=stdin,
            write_paths=[self._git_dir],
            variables=variables,
            timeout_seconds=180,
            max_output_bytes=max_bytes,
        )
        if done.truncated:
            raise TooLarge("The workspace has too many files.")
        if not done.ok:
            raise Unavailable(f"git failed: {done.error}")
        return done.stdout

    def _begin(self, may_reset: bool) -> bool:
        """Says whether the last scan was cut short, in which case the index may be ahead of the state."""
        self._old = State()
        with suppress(FileNotFoundError, msgspec.DecodeError):
            self._old = msgspec.msgpack.decode(self._state_file.read_bytes(), type=State)
        was_cut_short = self._scanning.exists()
        is_bloated = self._old.total_bytes - self._old.first_bytes > MAX_GROWTH_BYTES
        if not self._old.tree or not self._git_dir.exists() or (may_reset and is_bloated):
            self._old = State()
            self._state_file.unlink(missing_ok=True)
            shutil.rmtree(self._git_dir, ignore_errors=True)
            for name in ("objects", "refs", "info"):
                (self._git_dir / name).mkdir(parents=True)
            (self._git_dir / "HEAD").write_text("ref: refs/heads/main\n")
            (self._git_dir / "config").write_text(_CONFIG)
            (self._git_dir / "info/attributes").write_text(_ATTRIBUTES)
            (self._git_dir / "info/exclude").write_text("".join(f"{name}/\n" for name in DEPENDENCY_FOLDERS))
        (self._git_dir / "index.lock").unlink(missing_ok=True)
        (self._git_dir / _EARLIER_INDEX).unlink(missing_ok=True)
        with suppress(OSError):
            os.link(self._git_dir / "index", self._git_dir / _EARLIER_INDEX)
        self._scanning.touch()
        at_ns = self._scanning.stat().st_mtime_ns
        self._new = msgspec.structs.replace(self._old, at_ns=at_ns, left_out={}, private=set(self._old.private))
        self._place = layout(self._caller.workspace, self._caller.origin)
        ignored = frozenset(path for path in self._old.left_out if path.endswith(b"/"))
        is_large = self._old.files > QUICKLY_SCANNED_FILES
        self._new.was_still = is_large and is_still(self._root, ignored) and not was_cut_short
        return was_cut_short

    async def scan(self, *, may_reset: bool) -> None:
        was_cut_short = await asyncio.to_thread(self._begin, may_reset)
        if self._new.was_still:
            self._new.left_out, self._new.head = self._old.left_out, await self._users_head()
            return
        found, self._new.head = await asyncio.gather(self._unstaged(), self._users_head())
        if not self._old.tree:
            # A file that the user's repository tracks counts, even where a pattern would ignore it.
            patterns = (f"--exclude={name}/" for name in DEPENDENCY_FOLDERS)
            tracked = await self._ask_repository("ls-files", "-zci", "--exclude-standard", *patterns)
            found |= dict.fromkeys(os.fsencode(tracked).split(b"\0")[:-1], b"?")
        if may_reset and self._was_refreshed():
            # The user's `chmod` is no change to git, which only notes the file's new time. After a command the index is
            # nearly always rewritten, and asking would cost a second pass over the tree.
            stale = await self._git("diff-files", "--name-only", "-z", index=_EARLIER_INDEX)
            await asyncio.to_thread(self._note_privacy, stale.split(b"\0")[:-1])
        stored, dropped = await asyncio.to_thread(self._sort_out, found)
        if dropped:
            await self._git("update-index", "--force-remove", "-z", "--stdin", stdin=b"\0".join([*dropped, b""]))
        if stored:
            # Many files go into one pack, which is several times faster than a file for each.
            packing = ("-c", "core.bigFileThreshold=1") if len(stored) > 200 else ()
            options = ("--add", "--remove", "--replace", "-z", "--stdin")
            await self._git(*packing, "update-index", *options, stdin=b"\0".join([*stored, b""]))
        if stored or dropped or was_cut_short or not self._old.tree:
            self._new.tree = (await self._git("write-tree")).decode().strip()
            # Without a commit to compare the index with, `status` would list every file as new.
            await asyncio.to_thread(self._set_head, await self._git("commit-tree", self._new.tree))

    def _was_refreshed(self) -> bool:
        earlier = self._git_dir / _EARLIER_INDEX
        return earlier.exists() and not earlier.samefile(self._git_dir / "index")

    def _note_privacy(self, names: list[bytes]) -> None:
        private = self._new.private
        for name in names:
            with suppress(OSError):
                (private.add if is_private(os.lstat(self._root + b"/" + name)) else private.discard)(name)

    def _set_head(self, commit: bytes) -> None:
        (draft := self._git_dir / "HEAD.new").write_bytes(commit)
        draft.replace(self._git_dir / "HEAD")

    async def _users_head(self) -> str:
        return (await self._ask_repository("rev-parse", "--revs-only", "HEAD")).strip()

    async def _ask_repository(self, *arguments: str) -> str:
        if not (self._place.repository or os.path.lexists(self._root + b"/.git")):
            return ""
        done = await sandbox.git(self._caller, *arguments)
        return os.fsdecode(done.stdout) if done.ok else ""

    async def _unstaged(self) -> dict[bytes, bytes]:
        """Each path that differs from the index, with git's letter for how."""
        entered: set[bytes] = set()
        while True:
            listing = await self._git("status", "--porcelain", "-z", "-uall", "--ignored=matching", "--no-renames")
            found = {path: letter for letter, path in await asyncio.to_thread(_UNSTAGED.findall, b"\0" + listing)}
            nested = {path for path, letter in found.items() if letter == b"?" and path.endswith(b"/")} - entered
            if not nested:
                return found
            entered |= nested
            await self._git("update-index", "--replace", "-z", "--index-info", stdin=ways_into(nested))

    def _sort_out(self, found: dict[bytes, bytes]) -> tuple[list[bytes], list[bytes]]:
        """What to store in the index, and what to drop from it."""
        state, stored, dropped = self._new, [], []
        hidden = {os.fsencode(path) for path in self._place.hidden}
        for path, letter in found.items():
            if letter == b"!":
                state.left_out[path] = IGNORED
                continue
            full, is_new = b"%b/%b" % (self._root, path), letter == b"?"
            try:
                status = None if letter == b"D" else os.lstat(full)
            except OSError:
                status = None
            if not status:
                pass
            elif status.st_size > MAX_FILE_BYTES:
                state.left_out[path] = TOO_LARGE
            elif not stat.S_ISLNK(status.st_mode) and not (
                stat.S_ISREG(status.st_mode) and full not in hidden and os.access(full, os.R_OK)
            ):
                state.left_out[path] = UNREADABLE
            elif is_new and (state.files >= MAX_FILES or state.total_bytes > MAX_TOTAL_BYTES):
                state.left_out[path] = FULL
            else:
                stored.append(path)
                state.files += is_new
                state.total_bytes += status.st_size
                (state.private.add if is_private(status) else state.private.discard)(path)
                continue
            if not is_new:
                dropped.append(path)
                state.files -= 1
        if not self._old.tree:
            state.first_bytes = state.total_bytes
        return stored, dropped

    async def delta(self) -> Delta:
        old, new = self._old, self._new
        if not old.tree:
            return Delta(missed={".": "there was no earlier picture of the workspace to compare with"})
        listing = (
            await self._git("diff-tree", "-r", "-z", "--no-renames", old.tree, new.tree)
            if old.tree != new.tree
            else b""
        )
        delta = await asyncio.to_thread(self._compare, listing)
        if new.head and new.head != old.head:
            # By time too, since a checkout or a pull also moves HEAD.
            made = (f"--since=@{old.at_ns // 10**9}", new.head, *([f"^{old.head}"] if old.head else []))
            log = await self._ask_repository(
                "log", "--no-show-signature", "--format=%H %s", "-n200", "--reverse", *made, "--"
            )
            delta.commits = log.split("\n")[:-1]
        return delta

    def _compare(self, listing: bytes) -> Delta:
        old, new, fields = self._old, self._new, listing.split(b"\0")
        delta = Delta(since_ns=old.at_ns)
        missed = {path: new.left_out[path] for path in self._touched(new.left_out, old.at_ns)}
        missed |= {path: why for path, why in old.left_out.items() if not os.path.lexists(self._root + b"/" + path)}
        # A file that came from there may be the only copy, which undo would delete and could not put back.
        sources = (path for path in missed if path in old.left_out and not is_dependency(path))
        may_have_moved = any(path.endswith(b"/") or path not in new.left_out for path in sources)
        replaced = {header.split()[2].decode() for header in fields[:-1:2]}
        for header, path in zip(fields[::2], fields[1::2], strict=False):
            old_mode, new_mode, old_digest, new_digest, _ = header[1:].decode().split()
            before = Version(old_digest, old_mode, path in old.private) if old_digest != _NOTHING else None
            after = Version(new_digest, new_mode, path in new.private) if new_digest != _NOTHING else None
            if not before and (reason := _reason(old.left_out, path)):
                # It may have been there all along, so it is no new file, and undo must not delete it.
                missed |= dict.fromkeys(self._touched([path], old.at_ns), reason)
            elif may_have_moved and not before and new_digest not in replaced and self._was_written_before(path):
                missed[path] = MOVED_IN
            elif not after and path in new.left_out:
                missed[path] = new.left_out[path]
            elif not (old.was_still and before and after and self._is_older(path, old.at_ns)):
                delta.changed.append((os.fsdecode(path), before, after))
        delta.missed = {os.fsdecode(path): reason for path, reason in missed.items()}
        return delta

    def _was_written_before(self, path: bytes) -> bool:
        with suppress(OSError):
            return os.lstat(self._root + b"/" + path).st_mtime_ns < self._old.at_ns
        return False

    def _is_older(self, path: bytes, since_ns: int) -> bool:
        """The kernel reports no write through a mapping or another hard link, so a scan may find one late."""
        with suppress(OSError):
            # A file that came with its folder keeps its own time.
            return all(os.lstat(self._root + b"/" + name).st_ctime_ns < since_ns for name in _with_folders(path))
        return False

    def _touched(self, entries: Iterable[bytes], since_ns: int) -> set[bytes]:
        """Those that changed since then. Folders are searched breadth first, and only so far."""
        touched, queue = set(), deque((entry, self._root + b"/" + entry.rstrip(b"/")) for entry in entries)
        looks = MAX_IGNORED_LOOKS
        while queue:
            entry, path = queue.popleft()
            with suppress(OSError):
                if entry in touched or (status := os.lstat(path)).st_ctime_ns >= since_ns:
                    touched.add(entry)
                elif stat.S_ISDIR(status.st_mode) and looks > 0:
                    names = os.listdir(path)[:looks]
                    queue.extend((entry, path + b"/" + name) for name in names)
                    looks -= len(names) + 1
        return touched

    async def contents(self, digests: list[str]) -> dict[str, bytes]:
        """Compressed, by digest."""
        try:
            data = await self._git("cat-file", "--batch", "--buffer", stdin="\n".join([*digests, ""]).encode())
        except TooLarge:
            return await self.contents(digests[::2]) | await self.contents(digests[1::2])

        def split() -> dict[str, bytes]:
            found, at = {}, 0
            for digest in digests:
                start = data.index(b"\n", at) + 1
                end = start + int(data[at:start].split()[2])
                found[digest], at = pack(data[start:end]), end + 1
            return found

        return await asyncio.to_thread(split)

    def save(self) -> None:
        (draft := self._state_file.with_suffix(".new")).write_bytes(msgspec.msgpack.encode(self._new))
        draft.replace(self._state_file)
        self._scanning.unlink()

    def forget(self) -> None:
        """After a failure, so that the next scan charges nobody with what this one missed."""
        with suppress(OSError):
            self._state_file.unlink()


def _with_folders(path: bytes) -> list[bytes]:
    return [path, *(path[: slash.end()] for slash in re.finditer(b"/", path))]


def _reason(left_out: dict[bytes, str], path: bytes) -> str:
    return next((left_out[name] for name in _with_folders(path) if name in left_out), "")
